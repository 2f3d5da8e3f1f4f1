//! The messages between the launcher and the proxy process.

use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::config::secrets::{BoundSecret, CredentialEndpoint};
use crate::policy::{Endpoint, HostPattern, Policy};
use crate::protocol::access_event::{AccessEvent, ProcessInfo};
use crate::protocol::host_usage::HostUsage;
use crate::protocol::messages::RedirectDestination;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};

/// The first message to the proxy.
#[derive(Serialize, Deserialize)]
pub struct ProxyConfig {
    /// Only the variables that configure upstream proxies.
    pub environment: Environment,
    pub run_paths: RunPaths,
    pub credential_endpoints: Vec<CredentialEndpoint>,
    /// The values for `Policy::iter_host_secrets`.
    pub host_secrets: Vec<BoundSecret>,
}

/// A message from the launcher to the proxy.
#[derive(Serialize, Deserialize)]
pub enum ProxyCommand {
    /// Precedes the first `ServeConnection` of a run, and follows each change of its policy.
    SetPolicy {
        run_id: u64,
        policy: Box<Policy>,
    },
    AddSyntheticName {
        run_id: u64,
        address: IpAddr,
        name: String,
    },
    RemoveRun(u64),
    /// Carries the server side of a connection that the run's broker has redirected.
    ServeConnection {
        run_id: u64,
        /// The run whose CA the client trusts.
        authority_run_id: u64,
        destination: RedirectDestination,
        process: ProcessInfo,
    },
    /// Carries a channel, on which the proxy sends the DER certificate of a new CA for `hosts`.
    CreateAuthority {
        run_id: u64,
        hosts: Vec<HostPattern>,
    },
    Reply {
        call_id: u64,
        reply: CallReply,
    },
    /// The proxy finishes the runs' uploads, and sends [`ProxyEvent::Drained`].
    Drain,
}

/// A message from the proxy to the launcher.
#[derive(Serialize, Deserialize)]
pub enum ProxyEvent {
    Denied {
        run_id: u64,
        event: Box<AccessEvent>,
    },
    Notice {
        run_id: u64,
        message: String,
    },
    Call {
        call_id: u64,
        call: LauncherCall,
    },
    /// The proxy no longer waits for the reply to this call.
    CancelCall(u64),
    Drained(Vec<HostUsage>),
}

/// A request that the launcher answers with the [`CallReply`] of the same name.
#[derive(Serialize, Deserialize)]
pub enum LauncherCall {
    Approval {
        run_id: u64,
        event: Box<AccessEvent>,
    },
    /// Answered once the earlier events of this run have been handled.
    Barrier {
        run_id: u64,
    },
    Addresses(Endpoint),
    RootCertificates,
}

#[derive(Serialize, Deserialize)]
pub enum CallReply {
    Approval(bool),
    Barrier,
    /// The error is the resolver's message.
    Addresses(Result<Vec<ResolvedAddress>, String>),
    /// Each is DER in base64.
    RootCertificates(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub struct ResolvedAddress {
    pub address: SocketAddr,
    /// Whether the address is private, or a host name resolved to the address of a local interface.
    pub is_internal: bool,
}
