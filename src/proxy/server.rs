//! Accepts the connections that brokers redirect to the proxy, and dispatches each by protocol.

use super::alias_check::{AddressCache, AliasCheck};
use super::authorizer::ConnectionAuthorizer;
use super::certificate_authority::CertificateAuthority;
use super::connection_pool::ConnectionPool;
use super::connection_tracker::ConnectionTracker;
use super::dial::Dialer;
use super::error::ProxyError;
use super::forward::HttpForwarder;
use super::host_counter::HostCounter;
use super::http::{HttpServer, HttpServerMode};
use super::limits::HEADER_TIMEOUT;
use super::messages::ProxyConfig;
use super::pipe_pool::PipePool;
use super::policy_client::PolicyClient;
use super::relay::{TunnelRelay, set_reset_on_close};
use super::socks::{self, ReplyCode, SOCKS_VERSION};
use super::synthetic_addresses::SyntheticAddressTable;
use super::system::SystemAccess;
use super::termination::TerminatingServer;
use super::tls::TlsClient;
use super::tunnel::{TunnelServer, TunnelSource};
use super::upstream::UpstreamConfig;
use crate::config::secrets::{BoundSecret, CredentialEndpoint};
use crate::policy::Endpoint;
use crate::protocol::access_event::ProcessInfo;
use crate::protocol::host_usage::HostUsage;
use crate::protocol::messages::RedirectDestination;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::net::TcpStream;
use tokio::time::timeout;

const MIN_CONNECTIONS: u64 = 8;
const MAX_CONNECTIONS: u64 = 4096;
/// Two sockets, and a pipe for each direction while bytes are in flight.
const FDS_PER_CONNECTION: u64 = 6;
/// Left free, so that the descriptors in the launcher's messages are not lost.
const RESERVED_FDS: u64 = 256;

/// What a connection needs from the run that opened it.
pub(super) struct RunContext {
    pub policy_client: PolicyClient,
    pub address_table: SyntheticAddressTable,
    pub authority: Option<Arc<CertificateAuthority>>,
}

/// The state that all proxy connections share.
pub(super) struct ProxyServer {
    credential_endpoints: Arc<[CredentialEndpoint]>,
    host_secrets: Arc<[BoundSecret]>,
    upstream_config: Arc<UpstreamConfig>,
    tls: Arc<TlsClient>,
    address_cache: Arc<AddressCache>,
    pipe_pool: Arc<PipePool>,
    connections: ConnectionTracker,
    host_counter: Arc<HostCounter>,
}

impl ProxyServer {
    pub(super) fn new(config: ProxyConfig, system: SystemAccess, max_fd_count: u64) -> Self {
        let max_connections =
            (max_fd_count.saturating_sub(RESERVED_FDS) / FDS_PER_CONNECTION).clamp(MIN_CONNECTIONS, MAX_CONNECTIONS);
        Self {
            credential_endpoints: config.credential_endpoints.into(),
            host_secrets: config.host_secrets.into(),
            upstream_config: UpstreamConfig::from_environment(&config.environment).into(),
            address_cache: AddressCache::new(system.clone()).into(),
            tls: TlsClient::new(system).into(),
            pipe_pool: Arc::default(),
            connections: ConnectionTracker::new(max_connections as usize),
            host_counter: Arc::default(),
        }
    }

    /// Spawns a task that serves `socket`, which `process` opened to `destination`.
    pub(super) fn serve_connection(
        &self,
        socket: OwnedFd,
        destination: RedirectDestination,
        process: ProcessInfo,
        RunContext { policy_client, address_table, authority }: RunContext,
    ) {
        let Some(permit) = self.connections.try_acquire_permit() else {
            let message = format!("the proxy's limit of {} connections is reached", self.connections.max_connections());
            tokio::spawn(async move { policy_client.show_notice(message).await });
            return;
        };
        let authorizer = Arc::new(ConnectionAuthorizer::new(policy_client, process));
        let alias_check = AliasCheck::new(authorizer.clone(), self.address_cache.clone());
        let dialer =
            Dialer::new(authorizer.clone(), alias_check.clone(), self.upstream_config.clone(), self.tls.clone());
        let pool = ConnectionPool::new(dialer.clone(), self.host_counter.clone());
        let forwarder =
            Arc::new(HttpForwarder::new(authorizer.clone(), alias_check.clone(), pool, self.host_secrets.clone()));
        let tunnel_server = TunnelServer {
            authorizer: authorizer.clone(),
            dialer,
            relay: TunnelRelay::new(authorizer.clone(), alias_check, self.pipe_pool.clone(), permit),
            terminating_server: TerminatingServer {
                authorizer: authorizer.clone(),
                forwarder: forwarder.clone(),
                authority,
            },
            host_counter: self.host_counter.clone(),
        };
        let credential_endpoints = self.credential_endpoints.clone();
        let handler = ConnectionHandler { authorizer, forwarder, tunnel_server, address_table, credential_endpoints };
        tokio::spawn(async move {
            if let Err(error) = handler.serve_socket(socket.into(), destination).await {
                log::debug!("proxy connection failed: {error}");
            }
        });
    }

    /// Forwards what the run has sent, since a command may write and exit at once as it could with a direct socket.
    /// Returns the hosts that were reached.
    pub(super) async fn drain_connections(&self) -> Vec<HostUsage> {
        self.connections.drain_uploads().await;
        self.host_counter.take_usage()
    }
}

/// Serves one client connection.
struct ConnectionHandler {
    authorizer: Arc<ConnectionAuthorizer>,
    forwarder: Arc<HttpForwarder>,
    tunnel_server: TunnelServer,
    address_table: SyntheticAddressTable,
    credential_endpoints: Arc<[CredentialEndpoint]>,
}

impl ConnectionHandler {
    async fn serve_socket(self, socket: std::net::TcpStream, destination: RedirectDestination) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let client = TcpStream::from_std(socket)?;
        let mode = match destination {
            RedirectDestination::Host(endpoint) => {
                self.serve_redirected_tunnel(client, endpoint).await;
                return Ok(());
            }
            RedirectDestination::CredentialEndpoint(index) => {
                HttpServerMode::CredentialEndpoint { endpoints: self.credential_endpoints, index }
            }
            RedirectDestination::Proxy => {
                let mut first_byte = [0];
                timeout(HEADER_TIMEOUT, client.peek(&mut first_byte)).await??;
                if first_byte == [SOCKS_VERSION] {
                    return self.serve_socks(client).await;
                }
                HttpServerMode::ForwardProxy(self.address_table)
            }
        };
        let Self { authorizer, forwarder, tunnel_server, .. } = self;
        HttpServer { mode, authorizer, forwarder, tunnel_server }.serve_client(client).await;
        Ok(())
    }

    async fn serve_redirected_tunnel(&self, client: TcpStream, endpoint: Endpoint) {
        match self.tunnel_server.open_tunnel(endpoint, TunnelSource::Redirect).await {
            Ok(tunnel) => self.tunnel_server.serve_tunnel(tunnel, client, Vec::new()).await,
            Err(error) => {
                // The client's `connect` has already succeeded, so it sees only a reset.
                self.authorizer.report_if_unreachable(&error).await;
                set_reset_on_close(&client);
            }
        }
    }

    async fn serve_socks(&self, mut client: TcpStream) -> io::Result<()> {
        let endpoint = match timeout(HEADER_TIMEOUT, socks::read_connect_request(&mut client)).await?? {
            Ok(endpoint) => self.address_table.restore_host_name(endpoint).await,
            Err(code) => return socks::write_reply(&mut client, code).await,
        };
        match self.tunnel_server.open_tunnel(endpoint, TunnelSource::ConnectRequest).await {
            Ok(tunnel) => {
                socks::write_reply(&mut client, ReplyCode::Succeeded).await?;
                self.tunnel_server.serve_tunnel(tunnel, client, Vec::new()).await;
                Ok(())
            }
            Err(ProxyError::Denied(_)) => socks::write_reply(&mut client, ReplyCode::NotAllowed).await,
            Err(error) => {
                log::debug!("SOCKS5 CONNECT failed: {error}");
                socks::write_reply(&mut client, ReplyCode::HostUnreachable).await
            }
        }
    }
}
