//! Lists TCP listeners through sock_diag(7). `/proc/net/tcp` takes milliseconds, because it walks the whole table of
//! established connections too.

use super::net::{create_socket, send_with_fds};
use super::procfs::InetSocketEntry;
use nix::errno::Errno;
use nix::sys::socket::MsgFlags;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

const TCPDIAG_GETSOCK: u16 = 18;
const TCP_LISTEN: u32 = 10;
/// The sizes of `nlmsghdr` and of the `inet_diag_req` after it.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 60;
/// Offsets in both `inet_diag_req` and `inet_diag_msg`.
const SOURCE_PORT_OFFSET: usize = 4;
const SOURCE_IP_OFFSET: usize = 8;
/// Of `idiag_states` in `inet_diag_req`.
const STATES_OFFSET: usize = 52;
/// Of `idiag_inode` in `inet_diag_msg`.
const INODE_OFFSET: usize = 68;
/// The kernel fills no more than the reader's buffer, if that has at least this size.
const BUFFER_BYTES: usize = 8192;

pub struct SocketDiag(OwnedFd);

impl SocketDiag {
    pub fn new() -> nix::Result<Self> {
        create_socket(libc::AF_NETLINK, libc::SOCK_DGRAM, libc::NETLINK_SOCK_DIAG).map(Self)
    }

    /// The IPv4 and IPv6 listeners on `port`. After an error, unread messages may remain, so discard `self`.
    pub fn list_tcp_listeners(&mut self, port: u16) -> nix::Result<Vec<InetSocketEntry>> {
        send_with_fds(self.0.as_fd(), &build_request(port), &[], MsgFlags::empty())?;
        let mut listeners = Vec::new();
        let mut buffer = [0; BUFFER_BYTES];
        loop {
            let length = nix::unistd::read(&self.0, &mut buffer)?;
            let mut messages = &buffer[..length];
            while !messages.is_empty() {
                let message_length = u32::from_ne_bytes(read_field(messages, 0)?) as usize;
                let payload = messages.get(HEADER_BYTES..message_length).ok_or(Errno::EBADMSG)?;
                match u16::from_ne_bytes(read_field(messages, 4)?) {
                    TCPDIAG_GETSOCK => listeners.push(parse_listener(payload)?),
                    // Both NLMSG_DONE and NLMSG_ERROR start with a negated errno.
                    _ => match i32::from_ne_bytes(read_field(payload, 0)?) {
                        0 => return Ok(listeners),
                        error => return Err(Errno::from_raw(-error)),
                    },
                }
                messages = messages.get(message_length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// This older request type covers both address families in one pass.
fn build_request(port: u16) -> Vec<u8> {
    let mut request = [0; REQUEST_BYTES];
    request[SOURCE_PORT_OFFSET..][..2].copy_from_slice(&port.to_be_bytes());
    request[STATES_OFFSET..][..4].copy_from_slice(&(1u32 << TCP_LISTEN).to_ne_bytes());
    let length = (HEADER_BYTES + REQUEST_BYTES) as u32;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    [&length.to_ne_bytes()[..], &TCPDIAG_GETSOCK.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &request].concat()
}

fn parse_listener(payload: &[u8]) -> nix::Result<InetSocketEntry> {
    let ip = match read_field(payload, 0)? {
        [family] if i32::from(family) == libc::AF_INET => IpAddr::from(read_field::<4>(payload, SOURCE_IP_OFFSET)?),
        _ => IpAddr::from(read_field::<16>(payload, SOURCE_IP_OFFSET)?),
    };
    Ok(InetSocketEntry {
        address: SocketAddr::new(ip, u16::from_be_bytes(read_field(payload, SOURCE_PORT_OFFSET)?)),
        inode: u32::from_ne_bytes(read_field(payload, INODE_OFFSET)?).into(),
    })
}

fn read_field<const N: usize>(bytes: &[u8], offset: usize) -> nix::Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EBADMSG)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpListener;

    #[test]
    fn listeners_on_a_port_equal_those_in_procfs() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let _ipv6_listener = TcpListener::bind(("::1", port));
        let mut expected = crate::sys::procfs::list_tcp_listeners().unwrap();
        expected.retain(|entry| entry.address.port() == port);
        match SocketDiag::new().and_then(|mut socket_diag| socket_diag.list_tcp_listeners(port)) {
            Ok(mut listeners) => {
                listeners.sort_by_key(|entry| entry.address);
                assert_eq!(listeners, expected);
            }
            Err(errno @ (Errno::ENOENT | Errno::EPROTONOSUPPORT)) => eprintln!("skipped: no tcp_diag module: {errno}"),
            Err(errno) => panic!("{errno}"),
        }
    }
}
