//! Counts the proxy's outbound connections and requests, for the run log.

use crate::policy::Endpoint;
use crate::protocol::host_usage::{HostUsage, HostUsageTable};
use crate::sync::lock;
use std::sync::Mutex;

#[derive(Default)]
pub(super) struct HostCounter(Mutex<HostUsageTable>);

impl HostCounter {
    pub(super) fn add_connection(&self, endpoint: &Endpoint) {
        lock(&self.0).add_usage(HostUsage::from_connection(endpoint));
    }

    pub(super) fn add_request(&self, endpoint: &Endpoint) {
        lock(&self.0).add_usage(HostUsage { host: endpoint.to_string(), connections: 0, requests: 1 });
    }

    pub(super) fn take_usage(&self) -> Vec<HostUsage> {
        lock(&self.0).take_usage()
    }
}
