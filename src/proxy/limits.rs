//! The size limit and timeouts that several parts of the proxy share.

use std::time::Duration;

/// The maximum size of an HTTP header block or a TLS ClientHello.
pub(super) const MAX_HEADER_BYTES: usize = 64 << 10;
/// The time that a client has to send an HTTP header block, a SOCKS5 request or a TLS ClientHello.
pub(super) const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout of each step of an outbound connection: DNS lookup, connect and TLS handshake.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Large enough that flow control does not limit a transfer over a long path.
pub(super) const HTTP2_STREAM_WINDOW_BYTES: u32 = 4 << 20;
pub(super) const HTTP2_CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
/// rustls reads a few KiB at a time, so a buffer beneath it saves most syscalls of a bulk transfer.
pub(super) const TLS_READ_BUFFER_BYTES: usize = 64 << 10;
