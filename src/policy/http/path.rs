//! Normalized URL paths, and the patterns that match them.
//!
//! Servers disagree about an encoded slash, a backslash, a `;` parameter or a second layer of encoding. A segment with
//! one of those is *ambiguous*: a grant matches it only if every interpretation stays within the pattern, and a
//! restriction matches it if any interpretation could.

use crate::policy::wildcard;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// Everything but the unreserved characters of RFC 3986.
const RESERVED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The reserved characters that a path may contain unencoded. Encoding one can change its meaning.
const PATH_DELIMITERS: &[u8] = b"/!$&'()*+,;=:@";
const AMBIGUOUS_BYTES: &[u8] = b"/\\;%?#";
const MAX_ENCODING_DEPTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlPathError {
    #[error("the URL path does not start with `/`")]
    Relative,
    #[error("the URL path has a `%` without two hexadecimal digits")]
    InvalidEscape,
    #[error("the URL path has a `.` or `..` segment")]
    DotSegment,
    #[error("the URL path has a control character")]
    ControlCharacter,
    #[error("the URL path has more than {MAX_ENCODING_DEPTH} layers of percent-encoding")]
    NestedEncoding,
    #[error("the URL path pattern has an empty segment")]
    EmptySegment,
    #[error("a rule matches the URL path, and not the query or fragment")]
    QueryInPattern,
    #[error("`**` must be a whole segment of the URL path pattern")]
    PartialRecursiveWildcard,
}

/// An absolute path in the normal form of RFC 3986, with no dot segment under any interpretation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UrlPath(String);

impl FromStr for UrlPath {
    type Err = UrlPathError;

    fn from_str(text: &str) -> Result<Self, UrlPathError> {
        let mut remaining = text.as_bytes();
        if !text.starts_with('/') {
            return Err(UrlPathError::Relative);
        }
        let mut normalized = String::with_capacity(text.len());
        while let Some(&byte) = remaining.split_off_first() {
            if PATH_DELIMITERS.contains(&byte) {
                normalized.push(byte.into());
                continue;
            }
            let decoded = if byte == b'%' { decode_hex_pair(remaining.split_off(..2))? } else { byte };
            normalized.extend(percent_encode(&[decoded], RESERVED_BYTES));
        }
        let decoded = decode_all_layers(&normalized)?;
        if decoded.iter().any(u8::is_ascii_control) {
            return Err(UrlPathError::ControlCharacter);
        }
        if decoded.split(|byte| b"/\\".contains(byte)).any(is_dot_segment) {
            return Err(UrlPathError::DotSegment);
        }
        Ok(Self(normalized))
    }
}

fn decode_hex_pair(digits: Option<&[u8]>) -> Result<u8, UrlPathError> {
    let decode_digit = |index: usize| char::from(digits?[index]).to_digit(16);
    let (high, low) = decode_digit(0).zip(decode_digit(1)).ok_or(UrlPathError::InvalidEscape)?;
    Ok((high * 16 + low) as u8)
}

fn decode_all_layers(text: &str) -> Result<Vec<u8>, UrlPathError> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..=MAX_ENCODING_DEPTH {
        let decoded: Vec<u8> = percent_decode(&bytes).collect();
        if decoded.len() == bytes.len() {
            return Ok(bytes);
        }
        bytes = decoded;
    }
    Err(UrlPathError::NestedEncoding)
}

/// Servlet containers ignore a `;` parameter, and Windows servers ignore trailing spaces.
fn is_dot_segment(segment: &[u8]) -> bool {
    let name = segment.split(|byte| b";?#".contains(byte)).next().unwrap_or_default();
    matches!(name.trim_ascii(), b"." | b"..")
}

/// The length of the prefix of the decoded `segment` that every server reads alike. `None` if that is all of it.
fn find_ambiguity(segment: &[u8]) -> Option<usize> {
    let valid_length = segment.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
    let prefix = segment[..valid_length].split(|byte| AMBIGUOUS_BYTES.contains(byte)).next().unwrap_or_default();
    let length = prefix.trim_ascii_end().len();
    (segment.is_empty() || length < segment.len()).then_some(length)
}

impl UrlPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Yields each segment, decoded once. A trailing slash adds none.
    pub fn iter_segments(&self) -> impl DoubleEndedIterator<Item = Vec<u8>> {
        self.0[1..].split_terminator('/').map(|segment| percent_decode_str(segment).collect())
    }

    pub fn is_ambiguous(&self) -> bool {
        self.iter_segments().any(|segment| find_ambiguity(&segment).is_some())
    }

    /// Whether some interpretation of the path contains the lower-case `text`.
    pub fn may_contain(&self, text: &str) -> bool {
        let decoded = decode_all_layers(&self.0).unwrap_or_default().to_ascii_lowercase();
        memchr::memmem::find(&decoded, text.as_bytes()).is_some()
    }

    /// Returns the repository of a git URL that ends in `suffix`, without its `.git` extension.
    pub fn to_repository(&self, suffix: &str) -> Option<Self> {
        let path = strip_git_extension(self.0.strip_suffix(suffix)?);
        if path.is_empty() { "/" } else { path }.parse().ok()
    }
}

/// Hosting services serve a repository both with and without the extension.
pub(super) fn strip_git_extension(path: &str) -> &str {
    let path = path.strip_suffix('/').unwrap_or(path);
    let has_extension = |stem_length: &usize| path.as_bytes()[*stem_length..].eq_ignore_ascii_case(b".git");
    let stem = path.len().checked_sub(".git".len()).filter(has_extension).map_or(path, |length| &path[..length]);
    stem.strip_suffix('/').unwrap_or(stem)
}

impl fmt::Display for UrlPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Encodes `bytes` so that a pattern matches them literally.
pub fn encode_literal(bytes: &[u8]) -> String {
    percent_encode(bytes, RESERVED_BYTES).to_string()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SegmentPattern {
    /// `**`: any number of segments.
    Recursive,
    /// The decoded pieces of one segment, with a `*` between each two.
    Pieces(Vec<Vec<u8>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UrlPathPattern(Vec<SegmentPattern>);

impl FromStr for UrlPathPattern {
    type Err = UrlPathError;

    fn from_str(text: &str) -> Result<Self, UrlPathError> {
        if text.contains(['?', '#']) {
            return Err(UrlPathError::QueryInPattern);
        }
        let parse_segment = |segment: &str| match segment {
            "" => Err(UrlPathError::EmptySegment),
            "**" => Ok(SegmentPattern::Recursive),
            _ if segment.contains("**") => Err(UrlPathError::PartialRecursiveWildcard),
            _ => Ok(SegmentPattern::Pieces(
                segment.split('*').map(|piece| percent_decode_str(piece).collect()).collect(),
            )),
        };
        text.parse::<UrlPath>()?.0[1..].split_terminator('/').map(parse_segment).collect::<Result<_, _>>().map(Self)
    }
}

impl UrlPathPattern {
    pub fn from_exact(path: &UrlPath) -> Self {
        Self(path.iter_segments().map(|segment| SegmentPattern::Pieces(vec![segment])).collect())
    }

    /// The path that the pattern matches, or `None` if it has a wildcard.
    pub fn to_literal(&self) -> Option<UrlPath> {
        let segments = self.0.iter().map(|segment| match segment {
            SegmentPattern::Pieces(pieces) if pieces.len() == 1 => Some(encode_literal(&pieces[0])),
            _ => None,
        });
        format!("/{}", segments.collect::<Option<Vec<_>>>()?.join("/")).parse().ok()
    }

    pub fn segments(&self) -> &[SegmentPattern] {
        &self.0
    }

    /// An ambiguous segment matches only a literal segment or a final `**`.
    pub fn matches_grant(&self, path: &UrlPath) -> bool {
        let mut states = self.add_empty_matches([0]);
        for segment in path.iter_segments() {
            let is_ambiguous = find_ambiguity(&segment).is_some();
            states = self.advance_states(&states, |index, pattern| match pattern {
                SegmentPattern::Recursive => !is_ambiguous || index + 1 == self.0.len(),
                SegmentPattern::Pieces(pieces) => {
                    (!is_ambiguous || pieces.len() == 1)
                        && wildcard::matches_pieces(pieces.iter().map(Vec::as_slice), &segment)
                }
            });
        }
        states.contains(&self.0.len())
    }

    /// Ignores ASCII case, and assumes that anything can follow the start of an ambiguity.
    pub fn matches_restriction(&self, path: &UrlPath) -> bool {
        let mut states = self.add_empty_matches([0]);
        for segment in path.iter_segments().map(|segment| segment.to_ascii_lowercase()) {
            if let Some(length) = find_ambiguity(&segment) {
                let prefix = &segment[..length];
                return states.iter().any(|index| match self.0.get(*index) {
                    None => prefix.is_empty(),
                    Some(SegmentPattern::Recursive) => true,
                    Some(SegmentPattern::Pieces(pieces)) => pieces
                        .iter()
                        .take(1)
                        .flatten()
                        .zip(prefix)
                        .all(|(left, right)| left.eq_ignore_ascii_case(right)),
                });
            }
            states = self.advance_states(&states, |_, pattern| {
                let SegmentPattern::Pieces(pieces) = pattern else { return true };
                let pieces = Vec::from_iter(pieces.iter().map(|piece| piece.to_ascii_lowercase()));
                wildcard::matches_pieces(pieces.iter().map(Vec::as_slice), &segment)
            });
        }
        states.contains(&self.0.len())
    }

    /// Consumes one path segment. A state is the index of the next pattern segment, and `states` is sorted.
    fn advance_states(&self, states: &[usize], is_match: impl Fn(usize, &SegmentPattern) -> bool) -> Vec<usize> {
        self.add_empty_matches(states.iter().filter_map(|&index| {
            let pattern = self.0.get(index).filter(|pattern| is_match(index, pattern))?;
            Some(index + usize::from(*pattern != SegmentPattern::Recursive))
        }))
    }

    /// Adds to the sorted `states` those in which a `**` has matched no segment.
    fn add_empty_matches(&self, states: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut reachable: Vec<usize> = Vec::new();
        for index in states {
            if reachable.last().is_none_or(|last_index| *last_index < index) {
                let count = self.0[index..].iter().take_while(|pattern| **pattern == SegmentPattern::Recursive).count();
                reachable.extend(index..=index + count);
            }
        }
        reachable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalization_decodes_only_unreserved_characters() {
        for (text, expected) in [("/%61%2f%3a:b", "/a%2F%3A:b"), ("/é \\|", "/%C3%A9%20%5C%7C"), ("/a//b/", "/a//b/")]
        {
            assert_eq!(text.parse::<UrlPath>().unwrap().as_str(), expected);
        }
    }

    #[test]
    fn dot_segment_is_rejected_in_every_encoding() {
        for text in ["/..", "/a/./b", "/%2e%2E/b", "/a/..%2fb", "/a%5c..", "/..;x/b", "/%252e%252e/b", "/..%20/b"] {
            assert_eq!(text.parse::<UrlPath>(), Err(UrlPathError::DotSegment), "{text}");
        }
        assert_eq!("/a%2".parse::<UrlPath>(), Err(UrlPathError::InvalidEscape));
        assert_eq!("/a%2500".parse::<UrlPath>(), Err(UrlPathError::ControlCharacter));
        assert!("/compare/a...b/.well-known".parse::<UrlPath>().is_ok());
    }

    #[test]
    fn grant_matches_every_interpretation_and_restriction_matches_any() {
        for (pattern, path, is_granted, is_restricted) in [
            ("/**", "/", true, true),
            ("/a/**", "/a", true, true),
            ("/a/**", "/ab", false, false),
            ("/a/*", "/a/b/", true, true),
            ("/a/*", "/a/b/c", false, false),
            ("/**/b/**/c", "/a/b/b/c", true, true),
            ("/a", "/A", false, true),
            ("/a%2A", "/ab", false, false),
            ("/a/**", "/a/b%2Fc", true, true),
            ("/a/*/c", "/a/b%2Fb/c", false, true),
            ("/a%2Fb/*", "/a%2fb/c", true, true),
            ("/admin/**", "/admin%2Fusers", false, true),
            ("/admin/**", "/admin;x/users", false, true),
            ("/admin/**", "//admin", false, true),
            ("/admin/**", "/%2561dmin", false, true),
            ("/admin", "/admin//", false, true),
            ("/admin/**", "/@scope%2Fname", false, false),
        ] {
            let (parsed, url_path): (UrlPathPattern, UrlPath) = (pattern.parse().unwrap(), path.parse().unwrap());
            let actual = (parsed.matches_grant(&url_path), parsed.matches_restriction(&url_path));
            assert_eq!(actual, (is_granted, is_restricted), "{pattern} on {path}");
        }
    }
}
