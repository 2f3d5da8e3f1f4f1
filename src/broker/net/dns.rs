//! The run's stub DNS server. It forwards no query: each name gets a synthetic address, and a connect to that address
//! is authorized by the name, once the port is known too.

use crate::broker::authorize::live_policy::LivePolicy;
use crate::broker::event_reporter::EventReporter;
use crate::broker::net::dns_message::{DnsError, build_response};
use crate::policy::host::{HostSet, SYNTHETIC_ADDRESS_RANGE};
use crate::policy::{Host, Policy};
use crate::protocol::messages::BrokerMessage;
use crate::sync::lock;
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

pub(super) const DNS_PORT: u16 = 53;
const SYNTHETIC_ADDRESS_COUNT: u32 = 1 << (32 - SYNTHETIC_ADDRESS_RANGE.prefix_len());
const MAX_NAMES: usize = 65_536;
/// Each connection has a thread.
const MAX_CONNECTIONS: usize = 1024;
const MAX_QUERY_BYTES: usize = 512;
const THREAD_STACK_BYTES: usize = 128 << 10;

pub(super) struct DnsServer {
    names_by_address: Mutex<FxHashMap<IpAddr, String>>,
    connection_count: AtomicUsize,
    /// The search domains of `/etc/resolv.conf`, each with a leading dot.
    search_suffixes: OnceLock<Vec<String>>,
    reporter: Arc<EventReporter>,
    policy: Arc<LivePolicy>,
}

impl DnsServer {
    pub fn new(reporter: Arc<EventReporter>, policy: Arc<LivePolicy>) -> Self {
        Self {
            names_by_address: Mutex::default(),
            connection_count: AtomicUsize::new(0),
            search_suffixes: OnceLock::new(),
            reporter,
            policy,
        }
    }

    /// The name that was resolved to the synthetic `address`.
    pub fn find_name(&self, address: IpAddr) -> Option<String> {
        lock(&self.names_by_address).get(&address).cloned()
    }

    /// Answers the queries on the TCP `socket` from a new thread. Fails with ENOBUFS beyond `MAX_CONNECTIONS`.
    pub fn serve_in_background(self: &Arc<Self>, socket: OwnedFd) -> nix::Result<()> {
        self.connection_count
            .try_update(Relaxed, Relaxed, |count| (count < MAX_CONNECTIONS).then_some(count + 1))
            .or(Err(Errno::ENOBUFS))?;
        let server = self.clone();
        let serve_connection = move || {
            // An error is the usual end: the client has closed the connection.
            _ = server.answer_queries(socket.into());
            server.connection_count.fetch_sub(1, Relaxed);
        };
        if let Err(error) = std::thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(serve_connection) {
            log::debug!("cannot spawn a DNS thread: {error}");
            self.connection_count.fetch_sub(1, Relaxed);
            return Err(Errno::ENOBUFS);
        }
        Ok(())
    }

    fn answer_queries(&self, mut socket: File) -> io::Result<()> {
        // A and AAAA queries arrive together, and Nagle's algorithm would delay the second response.
        _ = setsockopt(&socket, sockopt::TcpNoDelay, &true);
        let mut buffer = [0; MAX_QUERY_BYTES];
        loop {
            let mut length_prefix = [0; 2];
            socket.read_exact(&mut length_prefix)?;
            let query = buffer.get_mut(..u16::from_be_bytes(length_prefix).into()).ok_or(io::ErrorKind::InvalidData)?;
            socket.read_exact(query)?;
            let Some(response) = self.answer_query(query) else { return Ok(()) };
            socket.write_all(&[&(response.len() as u16).to_be_bytes()[..], &response].concat())?;
        }
    }

    /// Returns `None` if `query` is shorter than a header.
    pub fn answer_query(&self, query: &[u8]) -> Option<Vec<u8>> {
        build_response(query, |name| self.resolve_name(name))
    }

    fn resolve_name(&self, name: &str) -> Result<Ipv4Addr, DnsError> {
        let Ok(Host::Name(name)) = name.parse() else { return Err(DnsError::NoSuchName) };
        if name.rsplit('.').next() == Some("localhost") {
            return Ok(Ipv4Addr::LOCALHOST);
        }
        let search_suffixes = self
            .search_suffixes
            .get_or_init(|| parse_search_suffixes(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()));
        if !is_resolvable(&name, search_suffixes, &self.policy.get_snapshot()) {
            return Err(DnsError::NoSuchName);
        }
        let mut names_by_address = lock(&self.names_by_address);
        let address = choose_address(&name, &names_by_address).ok_or(DnsError::ServerFailure)?;
        if !names_by_address.contains_key(&address.into()) {
            if names_by_address.len() >= MAX_NAMES {
                return Err(DnsError::ServerFailure);
            }
            self.reporter.send_message(&BrokerMessage::NameResolved(address.into(), name.clone()));
            names_by_address.insert(address.into(), name);
        }
        Ok(address)
    }
}

fn parse_search_suffixes(resolv_conf: &str) -> Vec<String> {
    let text = resolv_conf.to_ascii_lowercase();
    let domain_lists = text.lines().filter_map(|line| line.strip_prefix("search").or(line.strip_prefix("domain")));
    domain_lists.flat_map(str::split_whitespace).map(|domain| format!(".{}", domain.trim_matches('.'))).collect()
}

/// Whether `name` gets an address. A single label or a search-list expansion needs a granting rule, because a resolver
/// that gets an answer for an expansion never queries the original name.
fn is_resolvable(name: &str, search_suffixes: &[String], policy: &Policy) -> bool {
    let stem = search_suffixes.iter().filter_map(|suffix| name.strip_suffix(suffix)).max_by_key(|stem| stem.len());
    if stem.is_none() && name.contains('.') && !name.ends_with(".invalid") {
        return true;
    }
    let host = Host::Name(name.into());
    policy.rules().iter().filter(|rule| rule.is_grant()).any(|rule| match rule.subject.as_host_pattern() {
        Some(pattern) if pattern.hosts == HostSet::Any => stem.is_some_and(|stem| !stem.contains('.')),
        Some(pattern) => pattern.hosts.contains(&host),
        None => false,
    })
}

/// Probes linearly from the hash of `name`, so that it has the same address in every run, as ssh's known_hosts expects.
fn choose_address(name: &str, names_by_address: &FxHashMap<IpAddr, String>) -> Option<Ipv4Addr> {
    let first_offset = (FxBuildHasher.hash_one(name) >> 32) as u32 % SYNTHETIC_ADDRESS_COUNT;
    (first_offset..first_offset + SYNTHETIC_ADDRESS_COUNT)
        .map(|offset| Ipv4Addr::from(SYNTHETIC_ADDRESS_RANGE.addr().to_bits() + offset % SYNTHETIC_ADDRESS_COUNT))
        .find(|address| names_by_address.get(&(*address).into()).is_none_or(|assigned_name| assigned_name == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_list_expansions_and_single_labels_do_not_resolve_without_a_grant() {
        let suffixes = parse_search_suffixes("nameserver 10.0.0.1\nsearch Corp.Example. lan\n");
        assert_eq!(suffixes, [".corp.example", ".lan"]);
        assert!(is_resolvable("example.com", &suffixes, &Policy::default()));
        for name in ["example.com.corp.example", "printer", "name.invalid"] {
            assert!(!is_resolvable(name, &suffixes, &Policy::default()), "{name}");
        }
    }

    #[test]
    fn name_keeps_its_address_and_skips_one_that_is_assigned() {
        let address = choose_address("example.com", &FxHashMap::default()).unwrap();
        assert!(SYNTHETIC_ADDRESS_RANGE.contains(&address));
        let assign_to = |name: &str| FxHashMap::from_iter([(address.into(), name.to_owned())]);
        assert_eq!(choose_address("example.com", &assign_to("example.com")), Some(address));
        assert_ne!(choose_address("example.com", &assign_to("example.org")), Some(address));
    }
}
