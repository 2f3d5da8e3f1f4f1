//! Relays a tunnel in both directions: with `splice`, or through memory if the upstream proxy requires TLS.

use super::alias_check::AliasCheck;
use super::authorizer::ConnectionAuthorizer;
use super::connection_tracker::ConnectionPermit;
use super::pipe_pool::PipePool;
use super::sni::{self, ClientHelloError};
use super::tls::ServerStream;
use crate::policy::{Endpoint, Host};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

const COPY_BUFFER_BYTES: usize = 16 << 10;

/// The inputs of the check on a client's first bytes.
struct Verification<'a> {
    endpoint: &'a Endpoint,
    initial_bytes: Vec<u8>,
    is_redirect: bool,
}

pub(super) struct TunnelRelay {
    authorizer: Arc<ConnectionAuthorizer>,
    alias_check: AliasCheck,
    pipe_pool: Arc<PipePool>,
    permit: ConnectionPermit,
}

impl TunnelRelay {
    pub(super) fn new(
        authorizer: Arc<ConnectionAuthorizer>,
        alias_check: AliasCheck,
        pipe_pool: Arc<PipePool>,
        permit: ConnectionPermit,
    ) -> Self {
        Self { authorizer, alias_check, pipe_pool, permit }
    }

    /// Stops the end of the run from waiting for this connection.
    pub(super) fn finish_upload(&self) {
        self.permit.finish_upload();
    }

    /// Relays until both directions end, an error occurs or a runtime rule denies `endpoint`. `initial_bytes` were
    /// already read from `client`. `is_redirect` is false for a CONNECT request.
    pub(super) async fn relay_tunnel(
        &self,
        mut client: TcpStream,
        mut server: ServerStream,
        endpoint: &Endpoint,
        initial_bytes: Vec<u8>,
        is_redirect: bool,
    ) {
        let verification = Verification { endpoint, initial_bytes, is_redirect };
        let transfer = async {
            match server.as_tcp_stream() {
                Some(socket) => self.relay_by_splice(&client, socket, verification).await,
                None => self.relay_by_copy(&mut client, &mut server, verification).await,
            }
        };
        let result = tokio::select! {
            result = transfer => result,
            () = self.authorizer.wait_until_tunnel_denied(endpoint) => Err(io::ErrorKind::PermissionDenied.into()),
        };
        if let Err(error) = result {
            log::debug!("resetting the tunnel to {endpoint}: {error}");
            set_reset_on_close(&client);
            if let Some(socket) = server.as_tcp_stream() {
                set_reset_on_close(socket);
            }
        }
    }

    async fn relay_by_splice(
        &self,
        client: &TcpStream,
        server: &TcpStream,
        verification: Verification<'_>,
    ) -> io::Result<()> {
        let upload = async {
            write_all_bytes(server, &self.verify_initial_bytes(client, verification).await?).await?;
            splice_stream(client, server, &self.pipe_pool, |byte_count| self.permit.add_uploaded_bytes(byte_count))
                .await?;
            self.permit.finish_upload();
            Ok(())
        };
        tokio::try_join!(upload, splice_stream(server, client, &self.pipe_pool, drop)).map(drop)
    }

    async fn relay_by_copy(
        &self,
        client: &mut TcpStream,
        server: &mut ServerStream,
        verification: Verification<'_>,
    ) -> io::Result<()> {
        let (client_reader, client_writer) = client.split();
        let (server_reader, server_writer) = tokio::io::split(server);
        let upload = async {
            let verified = self.verify_initial_bytes(client_reader.as_ref(), verification).await?;
            copy_stream(client_reader, server_writer, verified, |byte_count| {
                self.permit.add_uploaded_bytes(byte_count)
            })
            .await?;
            self.permit.finish_upload();
            Ok(())
        };
        tokio::try_join!(upload, copy_stream(server_reader, client_writer, Vec::new(), drop)).map(drop)
    }

    /// Checks the server name in the first bytes of `client`, and returns every byte that was read.
    async fn verify_initial_bytes(&self, client: &TcpStream, verification: Verification<'_>) -> io::Result<Vec<u8>> {
        let Verification { endpoint, initial_bytes: mut buffer, is_redirect } = verification;
        if buffer.is_empty() && sni::read_into_buffer(client, &mut buffer).await? == 0 {
            return Ok(buffer);
        }
        // A client that connects to an address has resolved the name itself.
        let accepts_any_name = is_redirect && matches!(endpoint.host, Host::Address(_));
        let error = match sni::read_server_host(client, &mut buffer, endpoint.port).await {
            Ok(Some(host)) if host != endpoint.host && !accepts_any_name => {
                ClientHelloError::NameMismatch(Endpoint { host, port: endpoint.port })
            }
            Ok(host) => {
                let result = self.alias_check.check_destination(endpoint, host.as_ref()).await;
                return result.map(|()| buffer).map_err(|_| io::ErrorKind::PermissionDenied.into());
            }
            Err(error) => error,
        };
        self.authorizer.report_denied_tunnel(endpoint, error.to_string()).await;
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

/// Makes closing `stream` send RST, so that the peer does not mistake an aborted transfer for a complete one.
pub(super) fn set_reset_on_close(stream: &TcpStream) {
    _ = setsockopt(stream, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
}

/// Like `write_all`, which needs a mutable reference that the concurrent download does not allow.
async fn write_all_bytes(stream: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        stream.writable().await?;
        match stream.try_write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => bytes = &bytes[result?..],
        }
    }
    Ok(())
}

/// Splices `source` to `destination` until end of stream, and passes each byte count to `report_progress`. A write
/// error returns `Ok`, because a response may still be readable from `destination`.
async fn splice_stream(
    source: &TcpStream,
    destination: &TcpStream,
    pipe_pool: &PipePool,
    report_progress: impl Fn(usize),
) -> io::Result<()> {
    loop {
        let mut pipe = source.async_io(Interest::READABLE, || pipe_pool.splice_from(source.as_fd())).await?;
        if pipe.is_empty() {
            _ = shutdown(destination.as_raw_fd(), Shutdown::Write);
            return Ok(());
        }
        while !pipe.is_empty() {
            match destination.async_io(Interest::WRITABLE, || pipe.splice_to(destination.as_fd())).await {
                Ok(byte_count) => report_progress(byte_count),
                Err(_) => return Ok(()),
            }
        }
    }
}

/// Like `splice_stream`, but copies through `buffer`, whose initial contents are written first.
async fn copy_stream(
    mut source: impl AsyncRead + Unpin,
    mut destination: impl AsyncWrite + Unpin,
    mut buffer: Vec<u8>,
    report_progress: impl Fn(usize),
) -> io::Result<()> {
    while destination.write_all(&buffer).await.is_ok() && destination.flush().await.is_ok() {
        report_progress(buffer.len());
        buffer.clear();
        buffer.reserve(COPY_BUFFER_BYTES);
        match source.read_buf(&mut buffer).await {
            Ok(1..) => {}
            // Many proxies close without TLS `close_notify`. The tunneled protocol detects truncation itself.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => {
                _ = destination.shutdown().await;
                break;
            }
        }
    }
    Ok(())
}
