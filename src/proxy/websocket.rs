//! WebSocket upgrades. No other upgrade is forwarded, because one to HTTP/2 would carry requests that nothing checks.

use super::response_redaction::redact_bytes;
use hyper::header::{CONNECTION, HeaderMap, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

/// The limit on a server's message from which secrets are redacted.
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
/// The bits of the first byte of a frame, in RFC 6455.
const FINAL_FRAME_BIT: u8 = 0x80;
const EXTENSION_BITS: u8 = 0x70;
const CONTROL_FRAME_BIT: u8 = 0x08;
/// The values of the second byte that precede a longer length field. A higher one marks a masked frame.
const LENGTH_16_MARKER: u8 = 126;
const LENGTH_64_MARKER: u8 = 127;

pub(super) fn is_upgrade_request<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET
        && request.headers().get(UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub(super) fn add_upgrade_headers(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Relays until the server closes.
pub(super) async fn relay_frames(client: OnUpgrade, server: OnUpgrade, secret_values: Vec<String>) {
    let Ok((client, server)) = tokio::try_join!(client, server) else { return };
    let (mut client_reader, mut client_writer) = tokio::io::split(TokioIo::new(client));
    let (mut server_reader, mut server_writer) = tokio::io::split(TokioIo::new(server));
    let upload = async {
        _ = tokio::io::copy(&mut client_reader, &mut server_writer).await;
        _ = server_writer.shutdown().await;
        std::future::pending().await
    };
    let download = async {
        if secret_values.is_empty() {
            tokio::io::copy(&mut server_reader, &mut client_writer).await?;
        } else {
            copy_redacted_messages(BufReader::new(server_reader), &mut client_writer, &secret_values).await?;
        }
        client_writer.shutdown().await
    };
    let result: io::Result<()> = tokio::select! {
        result = upload => result,
        result = download => result,
    };
    if let Err(error) = result {
        log::debug!("WebSocket relay failed: {error}");
    }
}

/// Forwards each message as one frame, so that a secret is redacted however frames and reads divide it.
pub async fn copy_redacted_messages(
    mut reader: impl AsyncRead + Unpin,
    writer: &mut (impl AsyncWrite + Unpin),
    secret_values: &[String],
) -> io::Result<()> {
    // The union of the first bytes of its frames, and their payloads. A continuation frame has opcode 0.
    let mut data_message = (0, Vec::new());
    while let Ok(first_byte) = reader.read_u8().await {
        let length = match reader.read_u8().await? {
            length @ ..LENGTH_16_MARKER => length.into(),
            LENGTH_16_MARKER => reader.read_u16().await?.into(),
            LENGTH_64_MARKER => reader.read_u64().await?,
            _ => return Err(io::Error::other("the server sent a masked frame")),
        };
        // A control frame can arrive between the frames of a data message.
        let mut control_message = (0, Vec::new());
        let (flags, payload) =
            if first_byte & CONTROL_FRAME_BIT == 0 { &mut data_message } else { &mut control_message };
        if first_byte & EXTENSION_BITS != 0 || length > MAX_MESSAGE_BYTES - payload.len() as u64 {
            return Err(io::Error::other(format!("a message is compressed, or exceeds {MAX_MESSAGE_BYTES} bytes")));
        }
        if (&mut reader).take(length).read_to_end(payload).await? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        *flags |= first_byte;
        if first_byte & FINAL_FRAME_BIT != 0 {
            redact_bytes(payload, secret_values);
            writer.write_all(&encode_frame(std::mem::take(flags), std::mem::take(payload))).await?;
            writer.flush().await?;
        }
    }
    Ok(())
}

fn encode_frame(first_byte: u8, payload: Vec<u8>) -> Vec<u8> {
    let length_field = match u16::try_from(payload.len()) {
        Ok(length) if length < u16::from(LENGTH_16_MARKER) => vec![length as u8],
        Ok(length) => [&[LENGTH_16_MARKER][..], &length.to_be_bytes()].concat(),
        Err(_) => [&[LENGTH_64_MARKER][..], &(payload.len() as u64).to_be_bytes()].concat(),
    };
    [vec![first_byte], length_field, payload].concat()
}
