//! Opens outbound connections: resolves an authorized host name, authorizes its addresses, and connects.

use super::alias_check::AliasCheck;
use super::authorizer::{ConnectionAuthorizer, RequiredAddresses};
use super::error::{ConnectError, ProxyError};
use super::limits::CONNECT_TIMEOUT;
use super::tcp;
use super::tls::{ALPN_HTTP1, ALPN_HTTP2, ServerStream, TlsClient};
use super::upstream::{TrafficKind, UpstreamConfig, UpstreamProxy};
use crate::policy::host::is_internal;
use crate::policy::{Endpoint, Host};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// A network that requires an upstream proxy often has no DNS server that responds.
const UPSTREAM_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

enum ConnectPath<'a> {
    Direct(Vec<SocketAddr>),
    Upstream(&'a UpstreamProxy),
}

/// A connection on which HTTP requests for one origin server can be sent.
pub(super) struct HttpTransport<'a> {
    pub stream: ServerStream,
    /// Set if `stream` ends at this upstream HTTP proxy instead of the origin server.
    pub upstream: Option<&'a UpstreamProxy>,
}

#[derive(Clone)]
pub(super) struct Dialer {
    authorizer: Arc<ConnectionAuthorizer>,
    alias_check: AliasCheck,
    upstream_config: Arc<UpstreamConfig>,
    tls: Arc<TlsClient>,
}

impl Dialer {
    pub(super) fn new(
        authorizer: Arc<ConnectionAuthorizer>,
        alias_check: AliasCheck,
        upstream_config: Arc<UpstreamConfig>,
        tls: Arc<TlsClient>,
    ) -> Self {
        Self { authorizer, alias_check, upstream_config, tls }
    }

    /// Connects to an `endpoint` whose host name is already authorized. `is_redirect` is false for a CONNECT request.
    pub(super) async fn open_authorized_tunnel(
        &self,
        endpoint: &Endpoint,
        is_redirect: bool,
    ) -> Result<ServerStream, ProxyError> {
        let traffic = if is_redirect && endpoint.port == 80 { TrafficKind::PlainHttp } else { TrafficKind::Other };
        let path = match endpoint.host {
            // The broker would have connected directly, if the connection needed no check.
            Host::Address(address) if is_redirect => ConnectPath::Direct(vec![SocketAddr::new(address, endpoint.port)]),
            _ => self.select_path(endpoint, traffic).await?,
        };
        self.open_connection(endpoint, path).await
    }

    /// Connects to an `endpoint` whose host name is already authorized, and performs a TLS handshake if `uses_tls`.
    pub(super) async fn open_authorized_transport(
        &self,
        endpoint: &Endpoint,
        uses_tls: bool,
        offers_http2: bool,
    ) -> Result<HttpTransport<'_>, ProxyError> {
        let to_error = |cause| ProxyError::from_connect_error(endpoint, cause);
        match self.select_path(endpoint, if uses_tls { TrafficKind::Other } else { TrafficKind::PlainHttp }).await? {
            // Most HTTP proxies allow CONNECT only to port 443, so plain HTTP is sent to them as requests.
            ConnectPath::Upstream(upstream) if upstream.is_http_proxy() && !uses_tls => {
                let stream =
                    apply_timeout(CONNECT_TIMEOUT, upstream.open_connection(&self.tls)).await.map_err(to_error)?;
                Ok(HttpTransport { stream, upstream: Some(upstream) })
            }
            path => {
                let mut stream = self.open_connection(endpoint, path).await?;
                if uses_tls {
                    let protocols: &[_] = if offers_http2 { &[ALPN_HTTP2, ALPN_HTTP1] } else { &[ALPN_HTTP1] };
                    stream = self
                        .tls
                        .start_session_with_protocols(stream, &endpoint.host, protocols)
                        .await
                        .map_err(to_error)?;
                }
                Ok(HttpTransport { stream, upstream: None })
            }
        }
    }

    /// Resolves the authorized `endpoint` once. `ConnectPath::Direct` holds the addresses that were authorized, so DNS
    /// rebinding has no effect.
    async fn select_path(&self, endpoint: &Endpoint, traffic: TrafficKind) -> Result<ConnectPath<'_>, ProxyError> {
        let upstream = match endpoint.host {
            Host::Address(address) if is_internal(address) => None,
            _ => self
                .upstream_config
                .select_proxy(endpoint, traffic)
                .map_err(|cause| ProxyError::from_connect_error(endpoint, cause))?,
        };
        let addresses = if let Host::Address(address) = endpoint.host {
            vec![SocketAddr::new(address, endpoint.port)]
        } else {
            let (lookup_timeout, required) = match upstream {
                Some(_) => (UPSTREAM_LOOKUP_TIMEOUT, RequiredAddresses::All),
                None => (CONNECT_TIMEOUT, RequiredAddresses::AtLeastOne),
            };
            match (apply_timeout(lookup_timeout, self.tls.system().resolve_endpoint(endpoint)).await, upstream) {
                (Ok(resolved), _) => {
                    let addresses = self.authorizer.authorize_addresses(endpoint, resolved, required).await?;
                    self.alias_check.check_addresses(endpoint, &addresses).await?;
                    addresses
                }
                (Err(_), Some(upstream)) => return Ok(ConnectPath::Upstream(upstream)),
                (Err(cause), None) => return Err(ProxyError::from_connect_error(endpoint, cause)),
            }
        };
        Ok(upstream.map_or(ConnectPath::Direct(addresses), ConnectPath::Upstream))
    }

    async fn open_connection(&self, endpoint: &Endpoint, path: ConnectPath<'_>) -> Result<ServerStream, ProxyError> {
        let attempt = async {
            match path {
                ConnectPath::Direct(addresses) => Ok(Box::new(tcp::connect_to_any(addresses).await?) as ServerStream),
                ConnectPath::Upstream(upstream) => upstream.open_tunnel(endpoint, &self.tls).await,
            }
        };
        apply_timeout(CONNECT_TIMEOUT, attempt).await.map_err(|cause| ProxyError::from_connect_error(endpoint, cause))
    }
}

async fn apply_timeout<T>(
    duration: Duration,
    operation: impl Future<Output = Result<T, impl Into<ConnectError>>>,
) -> Result<T, ConnectError> {
    timeout(duration, operation).await?.map_err(Into::into)
}
