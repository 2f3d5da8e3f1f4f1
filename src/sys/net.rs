//! Socket syscalls that take the raw addresses and numbers of an intercepted call, and descriptor passing.

use super::fd::take_new_fd;
use nix::errno::Errno;
use nix::sys::socket::{Backlog, ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// The maximum number of descriptors in one protocol message.
pub const MAX_PASSED_FDS: usize = 64;
/// The kernel's limit on the descriptors in one SCM_RIGHTS message.
const SCM_MAX_FD: usize = 253;

pub fn create_socket(family: i32, socket_type: i32, protocol: i32) -> nix::Result<OwnedFd> {
    // SAFETY: no argument is a pointer, and the result is a new descriptor.
    unsafe { take_new_fd(libc::socket(family, socket_type | libc::SOCK_CLOEXEC, protocol)) }
}

pub fn connect(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes and validates them.
    Errno::result(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

pub fn bind(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes and validates them.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

/// A `backlog` that is negative or above SOMAXCONN means `net.core.somaxconn`, where nix would return EINVAL.
pub fn listen(socket: BorrowedFd, backlog: i32) -> nix::Result<()> {
    nix::sys::socket::listen(&socket, Backlog::new(backlog).unwrap_or(Backlog::MAXALLOWABLE))
}

/// Returns the integer option `name` at level SOL_SOCKET.
pub fn get_socket_option(socket: BorrowedFd, name: i32) -> nix::Result<i32> {
    get_option_prefix(socket, libc::SOL_SOCKET, name).map(i32::from_ne_bytes)
}

/// Returns the first four bytes of a socket option.
fn get_option_prefix(socket: BorrowedFd, level: i32, name: i32) -> nix::Result<[u8; 4]> {
    let mut value = [0; 4];
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    let result = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length) };
    Errno::result(result).map(|_| value)
}

/// FIONREAD. For a SOCK_SEQPACKET socket it is the sum over all queued packets.
pub fn get_queued_byte_count(socket: BorrowedFd) -> nix::Result<usize> {
    let mut byte_count = 0i32;
    // SAFETY: FIONREAD writes one `c_int`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &mut byte_count) })?;
    Ok(byte_count as usize)
}

/// The ioctls that read an IPv4 address of an interface. Only an AF_INET socket implements them.
pub const INTERFACE_ADDRESS_REQUESTS: [u32; 4] =
    [libc::SIOCGIFADDR as u32, libc::SIOCGIFDSTADDR as u32, libc::SIOCGIFBRDADDR as u32, libc::SIOCGIFNETMASK as u32];
/// The bits in which the `INTERFACE_ADDRESS_REQUESTS` agree. The other requests that match are read-only or unimplemented.
pub const INTERFACE_REQUEST_MASK: u32 = !0xe;

/// The bytes of a `struct ifreq`.
pub type InterfaceRequest = [u8; size_of::<libc::ifreq>()];

/// Performs `request` on `interface`. Fails with EINVAL unless it is one of `INTERFACE_ADDRESS_REQUESTS`.
pub fn query_interface_address(request: u32, mut interface: InterfaceRequest) -> nix::Result<InterfaceRequest> {
    if !INTERFACE_ADDRESS_REQUESTS.contains(&request) {
        return Err(Errno::EINVAL);
    }
    let socket = create_socket(libc::AF_INET, libc::SOCK_STREAM, 0)?;
    // SAFETY: these requests read and write one `ifreq`, and follow no pointer in it.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as libc::Ioctl, interface.as_mut_ptr()) })?;
    Ok(interface)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpState {
    Closed,
    Connecting,
    Listening,
    /// Established, or shutting down.
    Other,
}

pub fn get_tcp_state(socket: BorrowedFd) -> nix::Result<TcpState> {
    const TCP_SYN_SENT: u8 = 2;
    const TCP_CLOSE: u8 = 7;
    const TCP_LISTEN: u8 = 10;
    let [tcpi_state, ..] = get_option_prefix(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    Ok(match tcpi_state {
        TCP_SYN_SENT => TcpState::Connecting,
        TCP_CLOSE => TcpState::Closed,
        TCP_LISTEN => TcpState::Listening,
        _ => TcpState::Other,
    })
}

/// Sends `bytes`, with `fds` as SCM_RIGHTS. Never raises SIGPIPE.
pub fn send_with_fds(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd], flags: MsgFlags) -> nix::Result<usize> {
    let raw_fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(&raw_fds));
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], rights.as_slice(), flags | MsgFlags::MSG_NOSIGNAL, None)
}

/// Receives into `buffer`, and appends any SCM_RIGHTS descriptors to `fds`.
pub fn receive_with_fds(
    socket: BorrowedFd,
    buffer: &mut [u8],
    fds: &mut Vec<OwnedFd>,
    flags: MsgFlags,
) -> nix::Result<usize> {
    // Sized for SCM_MAX_FD, because a truncated control message would leak its descriptors.
    let mut control_buffer = nix::cmsg_space!([RawFd; SCM_MAX_FD]);
    let mut slices = [IoSliceMut::new(buffer)];
    let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut slices, Some(&mut control_buffer), flags)?;
    for control_message in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(raw_fds) = control_message {
            // SAFETY: `recvmsg` has just installed each descriptor in this process.
            fds.extend(raw_fds.into_iter().filter_map(|fd| unsafe { take_new_fd(fd) }.ok()));
        }
    }
    Ok(message.bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;

    #[test]
    fn listen_accepts_any_backlog() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        for backlog in [i32::MIN, -1, 0, 128, 65_535, i32::MAX] {
            assert_eq!(listen(listener.as_fd(), backlog), Ok(()), "backlog {backlog}");
        }
        assert_eq!(get_tcp_state(listener.as_fd()), Ok(TcpState::Listening));
    }
}
