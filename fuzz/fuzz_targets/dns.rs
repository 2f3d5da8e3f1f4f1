//! A query to the run's DNS server. The response has the QR bit and the query's id, and is at most 16 bytes longer.
#![no_main]

use sandrun::internals::broker::net::dns_message::{DnsError, build_response};
use sandrun::internals::policy::Host;
use std::net::Ipv4Addr;

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    let resolve_name = |name: &str| name.parse::<Host>().map(|_| Ipv4Addr::LOCALHOST).or(Err(DnsError::NoSuchName));
    if let Some(reply) = build_response(query, resolve_name) {
        assert!(reply[..2] == query[..2] && reply[2] & 0x80 != 0 && reply.len() <= query.len() + 16);
    }
});
