//! The start of a tunnel. Reading it ends, and loses none of the bytes that the server must get.
#![no_main]

use sandrun::internals::proxy::sni::read_server_name;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for port in [443, 8443] {
        let (prefix, suffix) = bytes.split_at(bytes.len() / 2);
        let mut buffer = prefix.to_vec();
        let name =
            sandrun_fuzz::read_from_stream(suffix, async |stream| read_server_name(&stream, &mut buffer, port).await);
        assert!(bytes.starts_with(&buffer));
        assert!(name.ok().flatten().is_none_or(|name| name.bytes().all(|byte| byte.is_ascii_graphic())));
    }
});
