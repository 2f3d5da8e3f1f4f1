//! The broker's loopback listeners, to which it connects a redirected socket.

use crate::sync::lock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A loopback handshake nearly always completes before `connect` returns.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_POLL_MILLISECONDS: u8 = 100;
/// The default `somaxconn`.
const MAX_BACKLOG: usize = 4096;

pub(super) struct RedirectListener(TcpListener);

impl RedirectListener {
    fn bind_loopback() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn get_address(&self) -> nix::Result<SocketAddr> {
        self.0.local_addr().map_err(to_errno)
    }

    /// Closes the queued connections, so that other local processes cannot leave the backlog full.
    fn drain_backlog(&self) {
        for connection in self.0.incoming().take(MAX_BACKLOG) {
            if connection.is_err() {
                break;
            }
        }
    }

    /// Accepts the connection from `expected_peer`, and closes any other.
    pub fn accept_peer(&self, expected_peer: SocketAddr) -> nix::Result<OwnedFd> {
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        while Instant::now() < deadline {
            match self.0.accept() {
                Ok((stream, peer))
                    if peer.ip() == expected_peer.ip().to_canonical() && peer.port() == expected_peer.port() =>
                {
                    return Ok(stream.into());
                }
                Ok(_) => {}
                Err(_) => _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], ACCEPT_POLL_MILLISECONDS),
            }
        }
        Err(Errno::ETIMEDOUT)
    }
}

/// The idle listeners. Each connect in progress has exclusive use of one.
#[derive(Default)]
pub(super) struct RedirectListenerPool(Mutex<Vec<RedirectListener>>);

impl RedirectListenerPool {
    /// Calls `operation` with a listener whose backlog is empty.
    pub fn with_listener<T>(&self, operation: impl FnOnce(&RedirectListener) -> T) -> nix::Result<T> {
        let idle_listener = lock(&self.0).pop();
        let listener = idle_listener.map_or_else(RedirectListener::bind_loopback, Ok).map_err(to_errno)?;
        listener.drain_backlog();
        let output = operation(&listener);
        lock(&self.0).push(listener);
        Ok(output)
    }
}

fn to_errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpStream;

    #[test]
    fn only_the_expected_peer_is_accepted() {
        let listener = RedirectListener::bind_loopback().unwrap();
        let _other_client = TcpStream::connect(listener.get_address().unwrap()).unwrap();
        let client = TcpStream::connect(listener.get_address().unwrap()).unwrap();
        let server_end = TcpStream::from(listener.accept_peer(client.local_addr().unwrap()).unwrap());
        assert_eq!(server_end.peer_addr().unwrap(), client.local_addr().unwrap());
    }
}
