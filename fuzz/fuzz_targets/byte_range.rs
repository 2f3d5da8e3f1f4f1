//! A `Range` value, a line break, and a `Content-Range` value. The response's length is that of the forwarded bytes.
#![no_main]

use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use sandrun::internals::proxy::byte_range::WidenedRange;

const MARGIN_BYTES: u64 = 8;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (range, content_range) = input.split_once('\n').unwrap_or((input, "bytes 0-99/100"));
    let Ok(request) = http::Request::builder().header(RANGE, range).body(()) else { return };
    let Ok(response) = http::Response::builder().header(CONTENT_RANGE, content_range).body(()) else { return };
    let Some(widened) = WidenedRange::widen_request(&mut request.into_parts().0, MARGIN_BYTES) else { return };
    let (mut head, ()) = response.into_parts();
    if let Ok(offsets) = widened.narrow_response(&mut head) {
        assert_eq!(head.headers[CONTENT_LENGTH], (offsets.end - offsets.start).to_string());
    }
});
