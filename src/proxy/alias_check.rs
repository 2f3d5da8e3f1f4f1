//! Keeps a host that has `Http` or `GitPush` rules from being reached under its address, or under another name.

use super::authorizer::ConnectionAuthorizer;
use super::error::ProxyError;
use super::limits::CONNECT_TIMEOUT;
use super::system::SystemAccess;
use crate::policy::{Endpoint, Host};
use crate::sync::lock;
use rustc_hash::FxHashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::time::timeout;

const CACHE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_CACHED_ENDPOINTS: usize = 4096;

/// Saves each connection and request a lookup of every name that has rules.
pub(super) struct AddressCache {
    system: SystemAccess,
    entries: Mutex<FxHashMap<Endpoint, (Instant, Vec<SocketAddr>)>>,
}

impl AddressCache {
    pub(super) fn new(system: SystemAccess) -> Self {
        Self { system, entries: Mutex::default() }
    }

    /// Returns no address for a name that does not exist. Neither that result nor an error is cached.
    async fn resolve_addresses(&self, endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
        if let Some((_, addresses)) =
            lock(&self.entries).get(endpoint).filter(|(time, _)| time.elapsed() < CACHE_LIFETIME)
        {
            return Ok(addresses.clone());
        }
        let resolved = timeout(CONNECT_TIMEOUT, self.system.resolve_endpoint(endpoint)).await??;
        let addresses = Vec::from_iter(resolved.into_iter().map(|entry| entry.address));
        if addresses.is_empty() {
            return Ok(addresses);
        }
        let mut entries = lock(&self.entries);
        if entries.len() == MAX_CACHED_ENDPOINTS {
            entries.clear();
        }
        entries.insert(endpoint.clone(), (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

#[derive(Clone)]
pub(super) struct AliasCheck {
    authorizer: Arc<ConnectionAuthorizer>,
    cache: Arc<AddressCache>,
    /// The addresses that the dialer of this client connection has for each name. Another lookup could return others.
    dialed_addresses: Arc<Mutex<FxHashMap<Endpoint, Vec<SocketAddr>>>>,
}

impl AliasCheck {
    pub(super) fn new(authorizer: Arc<ConnectionAuthorizer>, cache: Arc<AddressCache>) -> Self {
        Self { authorizer, cache, dialed_addresses: Arc::default() }
    }

    /// Checks the `addresses` of the name in `endpoint` before they are connected to, and keeps them for later checks.
    pub(super) async fn check_addresses(
        &self,
        endpoint: &Endpoint,
        addresses: &[SocketAddr],
    ) -> Result<(), ProxyError> {
        {
            let mut dialed_addresses = lock(&self.dialed_addresses);
            if dialed_addresses.len() == MAX_CACHED_ENDPOINTS {
                dialed_addresses.clear();
            }
            dialed_addresses.insert(endpoint.clone(), addresses.into());
        }
        self.check_endpoint(endpoint, Some(&endpoint.host), Some(addresses.into())).await
    }

    /// Fails if the authorized `endpoint` may be another name for a host with request rules. `server_name` is the
    /// virtual host that the client selects, if it is known.
    pub(super) async fn check_destination(
        &self,
        endpoint: &Endpoint,
        server_name: Option<&Host>,
    ) -> Result<(), ProxyError> {
        let addresses = match endpoint.host {
            Host::Address(address) => Some(vec![SocketAddr::new(address, endpoint.port)]),
            Host::Name(_) => lock(&self.dialed_addresses).get(endpoint).cloned(),
        };
        self.check_endpoint(endpoint, server_name, addresses).await
    }

    /// `addresses` is `None` for a name that is not dialed yet, or that only an upstream proxy can resolve.
    async fn check_endpoint(
        &self,
        endpoint: &Endpoint,
        server_name: Option<&Host>,
        addresses: Option<Vec<SocketAddr>>,
    ) -> Result<(), ProxyError> {
        match self.find_conflict(endpoint, server_name, addresses).await {
            Some(reason) => Err(ProxyError::Denied(self.authorizer.report_denied_tunnel(endpoint, reason).await)),
            None => Ok(()),
        }
    }

    async fn find_conflict(
        &self,
        endpoint: &Endpoint,
        server_name: Option<&Host>,
        addresses: Option<Vec<SocketAddr>>,
    ) -> Option<String> {
        let policy = self.authorizer.policy();
        if !policy.has_ruled_name_on_port(endpoint.port) {
            return None;
        }
        if let Some(host) = server_name.filter(|host| **host != endpoint.host) {
            let named = Endpoint { host: host.clone(), port: endpoint.port };
            if policy.has_request_rules(&named) {
                return Some(format!("{named} has HTTP rules, and can be reached only by its name"));
            }
        }
        match (&endpoint.host, policy.is_granted_without_wildcard(endpoint)) {
            (Host::Name(_), true) if server_name.is_some() => return None,
            // A large site has more addresses than one lookup returns.
            (Host::Address(_), false) => {
                return Some("a host on this port has HTTP rules, so an address needs a rule of its own".into());
            }
            _ => {}
        }
        let addresses = addresses.filter(|addresses| !addresses.is_empty())?;
        for named in policy.list_ruled_names(endpoint.port).into_iter().filter(|named| named != endpoint) {
            match self.cache.resolve_addresses(&named).await {
                Ok(resolved) if resolved.iter().all(|address| !addresses.contains(address)) => {}
                Ok(_) => return Some(format!("it has the address of {named}, which has HTTP rules")),
                Err(error) => {
                    return Some(format!("it may have the address of {named}, which has HTTP rules: {error}"));
                }
            }
        }
        None
    }
}
