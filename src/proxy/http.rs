//! The HTTP server for one client connection, as a forward proxy or as the local URL of a credential endpoint.

use super::authorizer::ConnectionAuthorizer;
use super::credentials;
use super::error::{ProxyError, RequestError};
use super::forward::HttpForwarder;
use super::http_service::{ProxyResponse, serve_http};
use super::origin::OriginServer;
use super::response_redaction::RedactedBody;
use super::synthetic_addresses::SyntheticAddressTable;
use super::tunnel::{TunnelServer, TunnelSource};
use crate::config::secrets::CredentialEndpoint;
use crate::policy::Endpoint;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use std::sync::Arc;
use tokio::net::TcpStream;

/// What determines the origin server of a request.
pub(super) enum HttpServerMode {
    /// The request target, in which a synthetic address stands for its host name.
    ForwardProxy(SyntheticAddressTable),
    /// `endpoints[index]`, whatever the request target and `Host` say.
    CredentialEndpoint { endpoints: Arc<[CredentialEndpoint]>, index: usize },
}

pub(super) struct HttpServer {
    pub mode: HttpServerMode,
    pub authorizer: Arc<ConnectionAuthorizer>,
    pub forwarder: Arc<HttpForwarder>,
    pub tunnel_server: TunnelServer,
}

impl HttpServer {
    pub(super) async fn serve_client(self, client: TcpStream) {
        self.authorizer.monitor_client(&client);
        let server = Arc::new(self);
        if let Err(error) = serve_http(client, false, move |request| server.clone().handle_request(request)).await {
            log::debug!("HTTP client connection failed: {error}");
        }
    }

    async fn handle_request(self: Arc<Self>, request: Request<Incoming>) -> Result<ProxyResponse, ProxyError> {
        if let (HttpServerMode::ForwardProxy(address_table), &Method::CONNECT) = (&self.mode, request.method()) {
            let endpoint = Endpoint::from_uri(request.uri(), 443).map_err(RequestError::from)?;
            let endpoint = address_table.restore_host_name(endpoint).await;
            return self.start_tunnel(request, endpoint).await;
        }
        // An HTTP client waits for its response, so the end of the run need not.
        self.tunnel_server.relay.finish_upload();
        let response = match &self.mode {
            HttpServerMode::CredentialEndpoint { endpoints, index } => {
                let endpoint = endpoints.get(*index).ok_or(RequestError::UnknownCredentialEndpoint(*index))?;
                self.forward_with_credentials(request, endpoint).await?
            }
            HttpServerMode::ForwardProxy(address_table) => {
                let mut origin = OriginServer::from_absolute_target(request.uri())?;
                let endpoint = address_table.restore_host_name(origin.endpoint.clone()).await;
                if endpoint != origin.endpoint {
                    origin = OriginServer::new(endpoint, origin.uses_tls);
                }
                self.forwarder.authorize_origin(&origin).await?;
                self.forwarder.forward_request(request, &origin, &[]).await?
            }
        };
        Ok(response.map(Either::Left))
    }

    async fn forward_with_credentials(
        &self,
        request: Request<Incoming>,
        endpoint: &CredentialEndpoint,
    ) -> Result<Response<RedactedBody>, ProxyError> {
        let origin = OriginServer::new(endpoint.url.endpoint.clone(), endpoint.url.uses_tls);
        self.forwarder.authorize_origin(&origin).await?;
        match self.forwarder.forward_request(request, &origin, &endpoint.secrets).await {
            Ok(mut response) => {
                credentials::rewrite_location(response.headers_mut(), endpoint);
                Ok(response)
            }
            Err(error) => {
                // The client's own error message would name only the local URL.
                self.authorizer.report_if_unreachable(&error).await;
                Err(error)
            }
        }
    }

    /// Opens a tunnel to `endpoint`, and serves it once hyper has sent the returned response.
    async fn start_tunnel(
        self: Arc<Self>,
        request: Request<Incoming>,
        endpoint: Endpoint,
    ) -> Result<ProxyResponse, ProxyError> {
        let tunnel = self.tunnel_server.open_tunnel(endpoint, TunnelSource::ConnectRequest).await?;
        self.authorizer.release_client();
        tokio::spawn(async move {
            let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
            if let Ok(parts) = upgraded.downcast::<TokioIo<TcpStream>>() {
                self.tunnel_server.serve_tunnel(tunnel, parts.io.into_inner(), parts.read_buf.into()).await;
            }
        });
        Ok(Response::new(Either::Right(Full::default())))
    }
}
