//! The hosts that a run has reached.

use crate::policy::Endpoint;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The run log lists this many hosts. A table keeps one more, so that the overflow is visible.
pub const MAX_LOGGED_HOSTS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostUsage {
    /// `HOST:PORT`.
    pub host: String,
    pub connections: u64,
    /// The HTTP requests that the proxy has forwarded. Those inside a tunnel are not visible to it.
    pub requests: u64,
}

impl HostUsage {
    pub fn from_connection(endpoint: &Endpoint) -> Self {
        Self { host: endpoint.to_string(), connections: 1, requests: 0 }
    }
}

#[derive(Default)]
pub struct HostUsageTable(BTreeMap<String, HostUsage>);

impl HostUsageTable {
    pub fn add_usage(&mut self, usage: HostUsage) {
        if let Some(total) = self.0.get_mut(&usage.host) {
            total.connections = total.connections.saturating_add(usage.connections);
            total.requests = total.requests.saturating_add(usage.requests);
        } else if !self.is_overflowing() {
            self.0.insert(usage.host.clone(), usage);
        }
    }

    pub fn is_overflowing(&self) -> bool {
        self.0.len() > MAX_LOGGED_HOSTS
    }

    /// Empties the table. The result is sorted by host.
    pub fn take_usage(&mut self) -> Vec<HostUsage> {
        std::mem::take(&mut self.0).into_values().collect()
    }
}
