//! The proxy's TLS client, for origin servers and upstream proxies.

use super::error::ConnectError;
use super::limits::{CONNECT_TIMEOUT, TLS_READ_BUFFER_BYTES};
use super::system::SystemAccess;
use crate::policy::Host;
use rustls::pki_types::ServerName;
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// An outbound connection, with any number of TLS layers.
pub(super) type ServerStream = Box<dyn DuplexStream>;

pub(super) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(super) const ALPN_HTTP2: &[u8] = b"h2";

pub(super) trait DuplexStream: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// Returns the socket if there is no TLS layer, so that `splice` can write to it.
    fn as_tcp_stream(&self) -> Option<&TcpStream> {
        None
    }

    /// Whether the server has selected HTTP/2.
    fn is_http2(&self) -> bool {
        false
    }
}

impl DuplexStream for TcpStream {
    fn as_tcp_stream(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl DuplexStream for TlsStream<BufReader<ServerStream>> {
    fn is_http2(&self) -> bool {
        self.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2)
    }
}

/// Loads the root certificates on first use.
#[derive(Default)]
pub(super) struct TlsClient {
    system: SystemAccess,
    connector: OnceCell<TlsConnector>,
}

impl TlsClient {
    pub(super) fn new(system: SystemAccess) -> Self {
        Self { system, connector: OnceCell::new() }
    }

    pub(super) fn system(&self) -> &SystemAccess {
        &self.system
    }

    /// Performs a handshake over `stream`, and verifies the server's certificate for `host`.
    pub(super) async fn start_session(&self, stream: ServerStream, host: &Host) -> Result<ServerStream, ConnectError> {
        self.start_session_with_protocols(stream, host, &[]).await
    }

    /// As `start_session`, and offers `protocols` with ALPN.
    pub(super) async fn start_session_with_protocols(
        &self,
        stream: ServerStream,
        host: &Host,
        protocols: &[&[u8]],
    ) -> Result<ServerStream, ConnectError> {
        let server_name = match host {
            Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
            Host::Address(address) => ServerName::from(*address),
        };
        let connector = self.connector.get_or_try_init(|| self.build_connector()).await?;
        let connector = connector.with_alpn(protocols.iter().map(|protocol| protocol.to_vec()).collect());
        let handshake = connector.connect(server_name, BufReader::with_capacity(TLS_READ_BUFFER_BYTES, stream));
        Ok(Box::new(tokio::time::timeout(CONNECT_TIMEOUT, handshake).await??))
    }

    async fn build_connector(&self) -> io::Result<TlsConnector> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(self.system.load_root_certificates().await?);
        let config = rustls::ClientConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

#[expect(deprecated, reason = "for lack of post-quantum key exchange; the only alternative is to link aws-lc-rs")]
pub fn create_crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
