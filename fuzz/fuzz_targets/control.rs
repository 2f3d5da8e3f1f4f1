//! Messages of the control socket, and between launcher and broker: as raw bytes, and in a valid frame.
#![no_main]

use sandrun::internals::launcher::control::socket::Command;
use sandrun::internals::protocol::channel::Channel;
use sandrun::internals::protocol::messages::{BrokerMessage, LauncherMessage};
use sandrun_fuzz::create_socket_with_input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let frame = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let channel = Channel::from(create_socket_with_input(&[&frame.repeat(3), bytes].concat()));
    // A malformed message does not affect the next one.
    if bytes.len() <= 4096 {
        assert_eq!(channel.receive::<Command>().is_ok(), serde_json::from_slice::<Command>(bytes).is_ok());
        assert_eq!(
            channel.receive::<LauncherMessage>().is_ok(),
            serde_json::from_slice::<LauncherMessage>(bytes).is_ok()
        );
        assert_eq!(channel.receive::<BrokerMessage>().is_ok(), serde_json::from_slice::<BrokerMessage>(bytes).is_ok());
    }
    while channel.receive::<Command>().is_ok() {}
});
