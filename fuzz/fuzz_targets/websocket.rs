//! The frames of a WebSocket server. The forwarded frames are valid, and a second pass finds nothing to redact.
#![no_main]

use sandrun::internals::proxy::websocket::copy_redacted_messages;

fn redact_frames(bytes: &[u8]) -> Vec<u8> {
    let mut output = Vec::new();
    sandrun_fuzz::read_from_stream(bytes, async |stream| {
        _ = copy_redacted_messages(stream, &mut output, &["canary51".into()]).await;
    });
    output
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let forwarded = redact_frames(bytes);
    assert_eq!(redact_frames(&forwarded), forwarded);
});
