//! Parses `sockaddr` bytes, and compares the addresses of bound sockets.

use crate::broker::tracee::Tracee;
use crate::sys;
use libc::{AF_INET, AF_INET6, AF_UNIX, SO_TYPE};
use nix::errno::Errno;
use nix::sys::socket::{SockaddrStorage, UnixAddr, getsockname, getsockopt, sockopt};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

/// The local address of a socket that is not bound to a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum BoundAddress {
    Tcp(InetBinding),
    /// Each socket type has its own abstract namespace.
    Abstract {
        socket_type: i32,
        name: Vec<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct InetBinding {
    pub address: SocketAddr,
    /// Whether an IPv6 wildcard also accepts IPv4.
    pub is_dual_stack: bool,
}

impl InetBinding {
    /// Whether a socket with this binding would receive a connection or datagram to `target`.
    pub fn matches_address(self, target: SocketAddr) -> bool {
        let bound_ip = self.address.ip().to_canonical();
        let target_ip = target.ip().to_canonical();
        let covers_family = match (bound_ip, target_ip) {
            (IpAddr::V6(_), IpAddr::V4(_)) => self.is_dual_stack,
            _ => bound_ip.is_ipv4() == target_ip.is_ipv4(),
        };
        self.address.port() == target.port() && (bound_ip.is_unspecified() && covers_family || bound_ip == target_ip)
    }

    /// Whether some address matches both bindings.
    pub fn overlaps(self, other: Self) -> bool {
        self.matches_address(other.address) || other.matches_address(self.address)
    }

    /// The binding of a socket that `/proc/net` lists with `address`. It does not show IPV6_V6ONLY.
    pub fn from_listed_address(address: SocketAddr) -> Self {
        Self { address, is_dual_stack: true }
    }
}

/// Copies the `sockaddr` argument of `bind` or `connect`.
pub(super) fn read_address_argument(tracee: &Tracee) -> nix::Result<Vec<u8>> {
    let length = usize::try_from(tracee.get_int_argument(2)).ok();
    let length = length.filter(|length| *length <= size_of::<libc::sockaddr_storage>()).ok_or(Errno::EINVAL)?;
    tracee.read_bytes(tracee.get_argument(1), length)
}

pub(super) fn parse_family(address: &[u8]) -> Option<i32> {
    address.first_chunk().map(|family| u16::from_ne_bytes(*family).into())
}

/// Parses `address` as the kernel does for a socket of `family`.
pub(super) fn parse_inet_address(family: i32, address: &[u8]) -> nix::Result<SocketAddr> {
    let port = u16::from_be_bytes(*address.get(2..).and_then(<[u8]>::first_chunk).ok_or(Errno::EINVAL)?);
    let ip = match family {
        AF_INET if address.len() >= 16 => address[4..].first_chunk::<4>().map(|octets| IpAddr::from(*octets)),
        AF_INET6 if address.len() >= 24 => address[8..].first_chunk::<16>().map(|octets| IpAddr::from(*octets)),
        _ => None,
    };
    Ok(SocketAddr::new(ip.ok_or(Errno::EINVAL)?, port))
}

/// Replaces an unspecified IP with the loopback IP. The kernel would choose a local one that depends on the socket.
pub(super) fn replace_unspecified_ip(family: i32, address: &mut [u8]) -> nix::Result<()> {
    let ipv4_range = if family == AF_INET { 4..8 } else { 20..24 };
    match parse_inet_address(family, address)?.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address[ipv4_range].copy_from_slice(&Ipv4Addr::LOCALHOST.octets()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address[8..24].copy_from_slice(&Ipv6Addr::LOCALHOST.octets()),
        _ => {}
    }
    Ok(())
}

/// The `sun_path` of a Unix address, or `None` if the address is abstract or unnamed.
pub(super) fn parse_unix_path(address: &[u8]) -> nix::Result<Option<&[u8]>> {
    if parse_family(address) != Some(AF_UNIX) || address.len() > size_of::<libc::sockaddr_un>() {
        return Err(Errno::EINVAL);
    }
    Ok(address[2..].split(|&byte| byte == 0).next().filter(|path| !path.is_empty()))
}

pub(super) fn build_unix_address(path: &[u8]) -> Vec<u8> {
    [&(AF_UNIX as u16).to_ne_bytes(), path].concat()
}

/// Fails with EINVAL for a Unix socket that has no abstract name.
pub(super) fn get_bound_address(socket: BorrowedFd) -> nix::Result<BoundAddress> {
    let address: SockaddrStorage = getsockname(socket.as_raw_fd())?;
    if let Some(address) = address.as_sockaddr_in() {
        return Ok(BoundAddress::Tcp(InetBinding { address: (*address).into(), is_dual_stack: false }));
    }
    if let Some(address) = address.as_sockaddr_in6() {
        let is_dual_stack = !getsockopt(&socket, sockopt::Ipv6V6Only)?;
        return Ok(BoundAddress::Tcp(InetBinding { address: (*address).into(), is_dual_stack }));
    }
    let name = getsockname::<UnixAddr>(socket.as_raw_fd())?.as_abstract().ok_or(Errno::EINVAL)?.to_vec();
    Ok(BoundAddress::Abstract { socket_type: sys::get_socket_option(socket, SO_TYPE)?, name })
}

pub(super) fn get_tcp_binding(socket: BorrowedFd) -> nix::Result<InetBinding> {
    match get_bound_address(socket)? {
        BoundAddress::Tcp(binding) => Ok(binding),
        BoundAddress::Abstract { .. } => Err(Errno::EINVAL),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_ipv6_address(ip: &str) -> Vec<u8> {
        let octets = ip.parse::<Ipv6Addr>().unwrap().octets();
        [&(AF_INET6 as u16).to_ne_bytes()[..], &80u16.to_be_bytes(), &[0; 4], &octets].concat()
    }

    #[test]
    fn truncated_inet_address_is_invalid() {
        let address = build_ipv6_address("::1");
        assert_eq!(parse_inet_address(AF_INET6, &address).ok(), "[::1]:80".parse().ok());
        for length in 0..address.len() {
            assert_eq!(parse_inet_address(AF_INET6, &address[..length]), Err(Errno::EINVAL));
        }
    }

    #[test]
    fn only_unspecified_ips_become_loopback() {
        for (ip, expected) in [("::", "::1"), ("::ffff:0.0.0.0", "::ffff:127.0.0.1"), ("2001:db8::1", "2001:db8::1")] {
            let mut address = build_ipv6_address(ip);
            replace_unspecified_ip(AF_INET6, &mut address).unwrap();
            assert_eq!(address, build_ipv6_address(expected));
        }
    }

    #[test]
    fn unix_path_ends_at_the_first_nul() {
        assert_eq!(parse_unix_path(&build_unix_address(b"a/b\0c")), Ok(Some(&b"a/b"[..])));
        assert_eq!(parse_unix_path(&build_unix_address(b"\0abstract")), Ok(None));
        assert_eq!(parse_unix_path(&build_unix_address(&[b'a'; 109])), Err(Errno::EINVAL));
    }

    #[test]
    fn wildcard_matches_another_family_only_if_dual_stack() {
        for (address, is_dual_stack, target, expected) in [
            ("0.0.0.0:80", false, "127.0.0.9:80", true),
            ("0.0.0.0:80", false, "127.0.0.1:81", false),
            ("0.0.0.0:80", true, "[::1]:80", false),
            ("[::]:80", true, "127.0.0.1:80", true),
            ("[::]:80", false, "127.0.0.1:80", false),
            ("127.0.0.1:80", false, "[::ffff:127.0.0.1]:80", true),
            ("127.0.0.1:80", false, "127.0.0.2:80", false),
        ] {
            let binding = InetBinding { address: address.parse().unwrap(), is_dual_stack };
            assert_eq!(binding.matches_address(target.parse().unwrap()), expected, "{binding:?} and {target}");
        }
    }
}
