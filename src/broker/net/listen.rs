//! `listen`.

use crate::broker::authorize::overrides::{Override, apply_override};
use crate::broker::context::SyscallContext;
use crate::broker::net::address::get_tcp_binding;
use crate::broker::net::listener_table::ListenerTable;
use crate::broker::net::state::NetState;
use crate::broker::reply::{HandlerResult, Reply};
use crate::policy::Request;
use crate::sys;
use crate::sys::TcpState;
use libc::{AF_INET, AF_INET6, AF_UNIX, SO_DOMAIN};
use nix::errno::Errno;
use nix::sys::socket::{SockaddrStorage, bind, getsockopt, setsockopt, sockopt};
use nix::sys::stat::fstat;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

const LOOPBACK_DEVICE: &str = "lo";

/// The interfaces on which a listener may accept connections.
#[derive(PartialEq)]
enum ListenScope {
    LoopbackOnly,
    AnyInterface,
}

pub fn handle_listen(context: &SyscallContext, network: &NetState) -> HandlerResult {
    let tracee = context.tracee();
    let backlog = tracee.get_int_argument(1);
    let Some(socket) = network.sockets().duplicate_socket(tracee)? else {
        // The retained copy has been released, so only a repeated `listen` can succeed.
        let inode = fstat(tracee.open_path_fd(tracee.get_int_argument(0))?)?.st_ino;
        return if network.lock_listeners().is_listening(inode) {
            Ok(Reply::SUCCESS)
        } else {
            Err(Errno::EINVAL.into())
        };
    };
    match sys::get_socket_option(socket.as_fd(), SO_DOMAIN)? {
        AF_UNIX => network.lock_listeners().listen_unix(socket.as_fd(), backlog)?,
        AF_INET | AF_INET6 => listen_tcp(context, network, socket.as_fd(), backlog)?,
        _ => return Err(Errno::EOPNOTSUPP.into()),
    }
    network.sockets().release_socket(&socket);
    Ok(Reply::SUCCESS)
}

fn listen_tcp(context: &SyscallContext, network: &NetState, socket: BorrowedFd, backlog: i32) -> HandlerResult<()> {
    let Some(authorized_address) = reserve_port(socket, &network.lock_listeners())? else { return Ok(()) };
    network.check_credential_port(authorized_address.port())?;
    if authorize_listen(context, authorized_address)? == ListenScope::LoopbackOnly {
        bind_to_loopback_device(socket)?;
    }
    // The lock was released during the authorization, so the address is checked again.
    let mut listeners = network.lock_listeners();
    match reserve_port(socket, &listeners)? {
        Some(address) if address == authorized_address => {}
        Some(_) => return Err(Errno::EINVAL.into()),
        None => return Ok(()),
    }
    // Otherwise a new listener would hide from the monitor thread that the port has been free.
    network.pending_connects().abort_expired_connects(&mut listeners);
    Ok(listeners.listen_tcp(socket, backlog)?)
}

/// A wildcard `address` that the policy denies is restricted to loopback instead of failing.
fn authorize_listen(context: &SyscallContext, address: SocketAddr) -> HandlerResult<ListenScope> {
    let ip = address.ip().to_canonical();
    if ip.is_loopback() {
        return Ok(ListenScope::LoopbackOnly);
    }
    let request = Request::Listen(address.port());
    let decision = context.policy().decide(request);
    if ip.is_unspecified() && apply_override(Override::LoopbackOnlyListen, &decision).is_some() {
        return Ok(ListenScope::LoopbackOnly);
    }
    context.authorizer().enforce_decision(request, decision)?;
    Ok(ListenScope::AnyInterface)
}

/// Once SO_BINDTODEVICE is set, changing or clearing it needs CAP_NET_RAW.
fn bind_to_loopback_device(socket: BorrowedFd) -> nix::Result<()> {
    let device = getsockopt(&socket, sockopt::BindToDevice)?;
    if device.as_bytes().strip_suffix(b"\0").unwrap_or(device.as_bytes()) == LOOPBACK_DEVICE.as_bytes() {
        return Ok(());
    }
    setsockopt(&socket, sockopt::BindToDevice, &LOOPBACK_DEVICE.into())
}

/// Returns the address on which the TCP `socket` would listen, or `None` if it is already listening.
///
/// A socket that disconnects loses a kernel-assigned port, although `getsockname` still reports it, and `listen` would
/// assign another without authorization. So only a closed socket may listen, and its port is assigned here. Neither
/// its state nor its port can change while `listeners` is locked.
fn reserve_port(socket: BorrowedFd, listeners: &ListenerTable) -> nix::Result<Option<SocketAddr>> {
    match sys::get_tcp_state(socket)? {
        TcpState::Listening => return Ok(None),
        TcpState::Closed if !listeners.is_connecting(socket)? => {}
        _ => return Err(Errno::EINVAL),
    }
    let mut current_address = get_tcp_binding(socket)?.address;
    current_address.set_port(0);
    let wildcard_ip =
        if current_address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    setsockopt(&socket, sockopt::IpBindAddressNoPort, &false)?;
    // Only for the wildcard does EINVAL prove that the socket already has a port.
    for address in [current_address, SocketAddr::new(wildcard_ip, 0)] {
        match bind(socket.as_raw_fd(), &SockaddrStorage::from(address)) {
            Err(Errno::EINVAL) => {}
            result => result?,
        }
    }
    let address = get_tcp_binding(socket)?.address;
    if address.port() == 0 { Err(Errno::EINVAL) } else { Ok(Some(address)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_port_is_stable_and_unavailable_during_a_connect() {
        let mut listeners = ListenerTable::default();
        let socket = sys::create_socket(AF_INET, libc::SOCK_STREAM, 0).unwrap();
        let address = reserve_port(socket.as_fd(), &listeners).unwrap().unwrap();
        assert_ne!(address.port(), 0);
        assert_eq!(reserve_port(socket.as_fd(), &listeners), Ok(Some(address)));
        listeners.begin_connect(fstat(&socket).unwrap().st_ino).unwrap();
        assert_eq!(reserve_port(socket.as_fd(), &listeners), Err(Errno::EINVAL));
    }
}
