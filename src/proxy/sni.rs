//! Checks the TLS server name (SNI) at the start of a tunnel, because many sites can share one authorized address.

use super::limits::{HEADER_TIMEOUT, MAX_HEADER_BYTES};
use crate::policy::{Endpoint, Host};
use rustls::server::Acceptor;
use std::io;
use std::ops::RangeInclusive;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Every TLS content type, because a server may skip other records that precede the ClientHello.
const TLS_CONTENT_TYPES: RangeInclusive<u8> = 20..=24;
const TLS_MAJOR_VERSION: u8 = 3;
const READ_BUFFER_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ClientHelloError {
    #[error("its TLS server name is for {0}")]
    NameMismatch(Endpoint),
    #[error("its TLS server name is not a valid host name")]
    InvalidName,
    #[error("TLS ClientHello is incomplete after {0} bytes (limit {MAX_HEADER_BYTES})")]
    Incomplete(usize),
    #[error("TLS ClientHello is incomplete after {HEADER_TIMEOUT:?}")]
    Timeout,
    #[error("TLS ClientHello is malformed")]
    Malformed,
    #[error("cannot read the TLS ClientHello: {0}")]
    Io(#[from] io::Error),
}

/// Appends available bytes of `client` to `buffer`, and returns their count, which is 0 at end of stream.
pub(super) async fn read_into_buffer(client: &TcpStream, buffer: &mut Vec<u8>) -> io::Result<usize> {
    loop {
        client.readable().await?;
        buffer.reserve(READ_BUFFER_BYTES);
        match client.try_read_buf(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

/// Reads from `client` until `buffer` contains the whole ClientHello, and returns its server name.
pub async fn read_server_name(
    client: &TcpStream,
    buffer: &mut Vec<u8>,
    port: u16,
) -> Result<Option<String>, ClientHelloError> {
    let mut acceptor = Acceptor::default();
    let mut parsed_length = 0;
    loop {
        // On other ports, the first byte of another protocol can be a TLS content type by coincidence.
        if port != 443 && buffer.get(1).is_some_and(|version| *version != TLS_MAJOR_VERSION) {
            return Ok(None);
        }
        while parsed_length < buffer.len() {
            parsed_length += acceptor.read_tls(&mut &buffer[parsed_length..])?;
            if let Some(accepted) = acceptor.accept().map_err(|_| ClientHelloError::Malformed)? {
                return Ok(accepted.client_hello().server_name().map(String::from));
            }
        }
        if buffer.len() > MAX_HEADER_BYTES || read_into_buffer(client, buffer).await? == 0 {
            return Err(ClientHelloError::Incomplete(buffer.len()));
        }
    }
}

/// If `buffer` starts with a TLS record, completes the ClientHello from `client`, and returns its server name.
pub(super) async fn read_server_host(
    client: &TcpStream,
    buffer: &mut Vec<u8>,
    port: u16,
) -> Result<Option<Host>, ClientHelloError> {
    if !buffer.first().is_some_and(|content_type| TLS_CONTENT_TYPES.contains(content_type)) {
        return Ok(None);
    }
    let result = timeout(HEADER_TIMEOUT, read_server_name(client, buffer, port)).await;
    let name = result.map_err(|_| ClientHelloError::Timeout)??;
    name.map(|name| name.parse().map_err(|_| ClientHelloError::InvalidName)).transpose()
}
