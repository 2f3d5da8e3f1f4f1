//! Range requests to a host with a secret. A range could contain only part of a value, which redaction would miss, so
//! the server is asked for a wider range, and the redacted response is trimmed to the client's.

use super::error::ConnectError;
use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, RANGE};
use hyper::http::{request, response};
use hyper::{Method, StatusCode};
use std::ops::Range;

/// These describe the bytes of the wider range.
const DIGEST_HEADERS: [&str; 2] = ["content-digest", "content-md5"];

#[derive(Clone, Copy)]
enum ByteRange {
    /// `last` is inclusive, and `None` for the end of the resource.
    Offsets {
        first: u64,
        last: Option<u64>,
    },
    Suffix {
        length: u64,
    },
}

impl ByteRange {
    /// Returns `None` unless `value` is exactly one valid range.
    fn parse_header(value: &HeaderValue) -> Option<Self> {
        let (first, last) = value.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
        if first.is_empty() {
            return Some(Self::Suffix { length: last.parse().ok()? });
        }
        let first = first.parse().ok()?;
        let last = if last.is_empty() { None } else { Some(last.parse().ok().filter(|last| *last >= first)?) };
        Some(Self::Offsets { first, last })
    }
}

/// The range that the client has asked for, and the number of bytes that were added on each side.
pub struct WidenedRange {
    requested: ByteRange,
    margin: u64,
}

impl WidenedRange {
    /// Widens the byte range in `head` by `margin`. Removes one that is not a single range of a GET, so that the server
    /// sends the whole resource.
    pub fn widen_request(head: &mut request::Parts, margin: u64) -> Option<Self> {
        let values = Vec::from_iter(head.headers.get_all(RANGE));
        // Some APIs paginate with another unit, as in `items=0-9`.
        if !values.iter().any(|value| value.as_bytes().trim_ascii().to_ascii_lowercase().starts_with(b"bytes")) {
            return None;
        }
        let requested = match values[..] {
            [value] if head.method == Method::GET => ByteRange::parse_header(value),
            _ => None,
        };
        head.headers.remove(RANGE);
        let text = match requested? {
            ByteRange::Offsets { first, last } => {
                let last = last.map(|last| last.saturating_add(margin).to_string());
                format!("bytes={}-{}", first.saturating_sub(margin), last.unwrap_or_default())
            }
            ByteRange::Suffix { length } => format!("bytes=-{}", length.saturating_add(margin)),
        };
        head.headers.insert(RANGE, text.try_into().ok()?);
        Some(Self { requested: requested?, margin })
    }

    /// Rewrites a 206 response for the client's range. Returns the offsets of the body's bytes to forward.
    pub fn narrow_response(&self, head: &mut response::Parts) -> Result<Range<u64>, ConnectError> {
        let content_range = head.headers.get(CONTENT_RANGE).and_then(parse_content_range);
        let (received, total_length) = content_range.ok_or(ConnectError::UnexpectedRange)?;
        let (start, end) = match self.requested {
            ByteRange::Offsets { first, last } => (first, last.unwrap_or(u64::MAX).saturating_add(1)),
            ByteRange::Suffix { length } => (received.end.saturating_sub(length), received.end),
        };
        if received.start > start.saturating_sub(self.margin) {
            return Err(ConnectError::UnexpectedRange);
        }
        // A server can limit the length of a range, and so end it within a value.
        let is_complete = total_length == Some(received.end);
        let end = end.min(if is_complete { received.end } else { received.end.saturating_sub(self.margin) }).max(start);
        let total_text = total_length.map_or("*".into(), |length| length.to_string());
        let text = if start == end {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            format!("bytes */{total_text}")
        } else {
            format!("bytes {start}-{}/{total_text}", end - 1)
        };
        head.headers.insert(CONTENT_RANGE, text.try_into().map_err(|_| ConnectError::UnexpectedRange)?);
        head.headers.insert(CONTENT_LENGTH, (end - start).into());
        for name in DIGEST_HEADERS {
            head.headers.remove(name);
        }
        Ok(start - received.start..end - received.start)
    }
}

/// Returns the offsets in `value`, and the length of the resource if the server knows it.
fn parse_content_range(value: &HeaderValue) -> Option<(Range<u64>, Option<u64>)> {
    let (offsets, total_length) = value.to_str().ok()?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = offsets.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, total_length.parse().ok()))
}
