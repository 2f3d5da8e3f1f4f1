//! Serves a connection to a host that has a secret or request rules: terminates its TLS, and forwards each request.

use super::authorizer::ConnectionAuthorizer;
use super::certificate_authority::{CertificateAuthority, CertificateError};
use super::forward::HttpForwarder;
use super::http_service::serve_http;
use super::limits::{HEADER_TIMEOUT, TLS_READ_BUFFER_BYTES};
use super::origin::{OriginServer, is_name_of};
use super::sni;
use super::tls::ALPN_HTTP2;
use crate::policy::{Endpoint, Host};
use http_body_util::Either;
use rustls::server::Acceptor;
use std::io::{self, Cursor};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

const TLS_HANDSHAKE_CONTENT_TYPE: u8 = 22;

#[derive(Debug, thiserror::Error)]
enum TerminationError {
    #[error("its TLS server name is for {0}")]
    NameMismatch(String),
    #[error(
        "its HTTP rules were added after the launch, so the run trusts no certificate for it; start a run with them"
    )]
    NoAuthority,
    #[error("the host has a secret or HTTP rules, and the client did not send HTTP")]
    NotHttp,
    #[error("the TLS handshake with the client failed: {0}; the client must trust the CA in $SSL_CERT_FILE")]
    Handshake(io::Error),
    #[error("cannot create a certificate: {0}")]
    Certificate(#[from] CertificateError),
    /// The client has closed the connection, or left it idle.
    #[error(transparent)]
    Disconnected(#[from] io::Error),
}

pub(super) struct TerminatingServer {
    pub authorizer: Arc<ConnectionAuthorizer>,
    pub forwarder: Arc<HttpForwarder>,
    pub authority: Option<Arc<CertificateAuthority>>,
}

impl TerminatingServer {
    /// Serves a connection to the authorized `endpoint`. `initial_bytes` were already read from `client`.
    pub(super) async fn serve_client(&self, client: TcpStream, endpoint: &Endpoint, initial_bytes: Vec<u8>) {
        // Keeps the socket open until the reason is reported, because the client may exit once it is closed.
        self.authorizer.monitor_client(&client);
        match self.serve_stream(client, endpoint, initial_bytes).await {
            Ok(()) => {}
            Err(TerminationError::Disconnected(error)) => log::debug!("client of {endpoint} disconnected: {error}"),
            Err(error @ (TerminationError::Handshake(_) | TerminationError::Certificate(_))) => {
                self.authorizer.show_notice(format!("cannot reach {endpoint}: {error}")).await;
            }
            Err(error) => _ = self.authorizer.report_denied_tunnel(endpoint, error.to_string()).await,
        }
        self.authorizer.release_client();
    }

    async fn serve_stream(
        &self,
        client: TcpStream,
        endpoint: &Endpoint,
        mut buffer: Vec<u8>,
    ) -> Result<(), TerminationError> {
        if buffer.is_empty() {
            timeout(HEADER_TIMEOUT, sni::read_into_buffer(&client, &mut buffer)).await.map_err(io::Error::from)??;
        }
        let uses_tls = buffer.first() == Some(&TLS_HANDSHAKE_CONTENT_TYPE);
        let (reader, writer) = client.into_split();
        let stream =
            tokio::io::join(Cursor::new(buffer).chain(BufReader::with_capacity(TLS_READ_BUFFER_BYTES, reader)), writer);
        if !uses_tls {
            return self.serve_requests(stream, endpoint, false, false).await;
        }
        let handshake = async {
            let to_error = |error: io::Error| match error.kind() {
                io::ErrorKind::InvalidData => TerminationError::Handshake(error),
                _ => error.into(),
            };
            let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await.map_err(to_error)?;
            let host = match start.client_hello().server_name() {
                Some(name) => {
                    let host = name.parse::<Host>().ok().filter(|host| is_name_of(host, endpoint));
                    host.ok_or_else(|| TerminationError::NameMismatch(name.into()))?
                }
                None => endpoint.host.clone(),
            };
            let authority = self.authority.as_ref().filter(|authority| authority.covers_host(endpoint));
            let config = authority.ok_or(TerminationError::NoAuthority)?.get_server_config(&host)?;
            start.into_stream(config).await.map_err(to_error)
        };
        let stream = timeout(HEADER_TIMEOUT, handshake).await.map_err(io::Error::from)??;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
        self.serve_requests(stream, endpoint, true, is_http2).await
    }

    async fn serve_requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: &Endpoint,
        uses_tls: bool,
        is_http2: bool,
    ) -> Result<(), TerminationError> {
        let context = Arc::new((self.authorizer.clone(), self.forwarder.clone(), endpoint.clone()));
        let result = serve_http(stream, is_http2, move |request| {
            let context = context.clone();
            async move {
                let (authorizer, forwarder, endpoint) = &*context;
                let origin = match OriginServer::from_connection(endpoint, uses_tls, request.uri(), request.headers()) {
                    Ok(origin) => origin,
                    Err(error) => {
                        authorizer.report_denied_tunnel(endpoint, error.to_string()).await;
                        return Err(error.into());
                    }
                };
                Ok(forwarder.forward_request(request, &origin, &[]).await?.map(Either::Left))
            }
        });
        result
            .await
            .map_err(|error| if error.is_parse() { TerminationError::NotHttp } else { io::Error::other(error).into() })
    }
}
