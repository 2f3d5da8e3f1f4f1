//! Chooses between relaying a connection and terminating it, whichever way the client has asked for it.

use super::authorizer::ConnectionAuthorizer;
use super::dial::Dialer;
use super::error::ProxyError;
use super::host_counter::HostCounter;
use super::relay::TunnelRelay;
use super::termination::TerminatingServer;
use super::tls::ServerStream;
use crate::policy::{Endpoint, Request, Verdict};
use std::sync::Arc;
use tokio::net::TcpStream;

/// Who has chosen the endpoint of a tunnel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TunnelSource {
    /// An HTTP or SOCKS5 CONNECT request, which is not yet authorized.
    ConnectRequest,
    /// A `connect` that the broker has authorized.
    Redirect,
}

pub(super) struct Tunnel {
    endpoint: Endpoint,
    source: TunnelSource,
    /// `None` if the connection is terminated, and so reaches the server only with an authorized request.
    server: Option<ServerStream>,
}

pub(super) struct TunnelServer {
    pub authorizer: Arc<ConnectionAuthorizer>,
    pub dialer: Dialer,
    pub relay: TunnelRelay,
    pub terminating_server: TerminatingServer,
    pub host_counter: Arc<HostCounter>,
}

impl TunnelServer {
    pub(super) async fn open_tunnel(&self, endpoint: Endpoint, source: TunnelSource) -> Result<Tunnel, ProxyError> {
        loop {
            let policy = self.authorizer.policy();
            // The broker's policy can be older than the proxy's.
            if source == TunnelSource::ConnectRequest || policy.decide(Request::Net(&endpoint)).verdict == Verdict::Deny
            {
                self.authorizer.authorize_endpoint(&endpoint).await?;
            }
            // Either policy may have authorized it, and only through an `Http` rule.
            if policy.needs_termination(&endpoint) || self.authorizer.policy().needs_termination(&endpoint) {
                return Ok(Tunnel { endpoint, source, server: None });
            }
            let server = self.dialer.open_authorized_tunnel(&endpoint, source == TunnelSource::Redirect).await?;
            if !self.authorizer.policy().needs_termination(&endpoint) {
                self.host_counter.add_connection(&endpoint);
                return Ok(Tunnel { endpoint, source, server: Some(server) });
            }
        }
    }

    /// `initial_bytes` were already read from `client`.
    pub(super) async fn serve_tunnel(&self, tunnel: Tunnel, client: TcpStream, initial_bytes: Vec<u8>) {
        let Tunnel { endpoint, source, server } = tunnel;
        match server {
            Some(server) => {
                self.relay
                    .relay_tunnel(client, server, &endpoint, initial_bytes, source == TunnelSource::Redirect)
                    .await;
            }
            None => {
                self.relay.finish_upload();
                self.terminating_server.serve_client(client, &endpoint, initial_bytes).await;
            }
        }
    }
}
