//! MCP input. Each message is serialized as one line that parses to the same message.
#![no_main]

use sandrun::internals::mcp::message::Message;

fn serialize_message(message: &Message) -> Vec<u8> {
    let mut line = Vec::new();
    message.write_to(&mut line).unwrap();
    line
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut input = bytes;
    for message in std::iter::from_fn(|| Message::read_from(&mut input)).flatten() {
        let serialized = serialize_message(&message);
        assert_eq!(serialized.iter().filter(|byte| b"\r\n".contains(byte)).count(), 1);
        assert_eq!(serialize_message(&Message::read_from(&mut &serialized[..]).unwrap().unwrap()), serialized);
    }
});
