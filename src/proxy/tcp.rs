//! TCP connects. Nothing here checks the policy.

use super::error::ConnectError;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

/// The delay before a connect to the next address starts, as in RFC 8305.
const CONNECT_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Connects to `addresses` in order, with overlapping attempts. Returns the first success or the last error.
pub(super) async fn connect_to_any(addresses: Vec<SocketAddr>) -> Result<TcpStream, ConnectError> {
    let mut untried = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut last_error = ConnectError::NoAddress;
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        let Ok(finished) = timeout(CONNECT_ATTEMPT_DELAY, attempts.join_next()).await else { continue };
        let Some(result) = finished else { return Err(last_error) };
        match result.map_err(io::Error::from)? {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => last_error = error.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[tokio::test]
    async fn connect_falls_back_to_the_next_address() {
        // A socket that is bound and not listening refuses connections.
        let refusing = tokio::net::TcpSocket::new_v4().unwrap();
        refusing.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let addresses = vec![refusing.local_addr().unwrap(), listener.local_addr().unwrap()];
        assert!(matches!(connect_to_any(addresses[..1].into()).await, Err(ConnectError::Io(_))));
        assert!(matches!(connect_to_any(Vec::new()).await, Err(ConnectError::NoAddress)));
        assert_eq!(connect_to_any(addresses).await.unwrap().peer_addr().unwrap(), listener.local_addr().unwrap());
    }
}
