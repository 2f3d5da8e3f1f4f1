//! Maps the synthetic addresses that a broker's DNS server returns back to host names.

use crate::policy::host::SYNTHETIC_ADDRESS_RANGE;
use crate::policy::{Endpoint, Host};
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::timeout;

/// The broker's message about a DNS query can arrive after the connection that uses the address.
const ENTRY_TIMEOUT: Duration = Duration::from_secs(1);

/// The host name of each synthetic address of one broker. Clones share the table.
#[derive(Clone, Default)]
pub struct SyntheticAddressTable(watch::Sender<FxHashMap<IpAddr, String>>);

impl SyntheticAddressTable {
    pub fn insert(&self, address: IpAddr, name: String) {
        self.0.send_modify(|names| _ = names.insert(address, name));
    }

    /// Replaces a synthetic address in `endpoint` with its host name, for a client that resolved the name itself.
    pub(super) async fn restore_host_name(&self, endpoint: Endpoint) -> Endpoint {
        let address = match endpoint.host {
            Host::Address(address @ IpAddr::V4(ipv4)) if SYNTHETIC_ADDRESS_RANGE.contains(&ipv4) => address,
            _ => return endpoint,
        };
        let mut updates = self.0.subscribe();
        _ = timeout(ENTRY_TIMEOUT, updates.wait_for(|names| names.contains_key(&address))).await;
        Endpoint { host: self.0.borrow().get(&address).cloned().map_or(endpoint.host, Host::Name), ..endpoint }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn host_name_is_restored_even_if_its_entry_arrives_late() {
        let table = SyntheticAddressTable::default();
        let (restored, ()) = tokio::join!(biased; table.restore_host_name("198.18.0.1:80".parse().unwrap()), async {
            table.insert("198.18.0.1".parse().unwrap(), "example.com".into());
        });
        assert_eq!(restored.to_string(), "example.com:80");
    }
}
