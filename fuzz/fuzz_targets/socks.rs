//! A SOCKS5 request or reply. The endpoint that is authorized is the one that is displayed and forwarded.
#![no_main]

use sandrun::internals::proxy::socks::{SocksMessage, read_message};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(SocksMessage { endpoint: Some(endpoint), .. }) =
        sandrun_fuzz::read_from_stream(bytes, async |mut stream| read_message(&mut stream).await)
    {
        let shown = endpoint.to_string();
        assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()));
        assert!(endpoint.port == 0 || shown.parse() == Ok(endpoint));
    }
});
