//! Connects that sandrun itself serves: the proxy, a credential endpoint, a synthetic address, or the DNS server.
//!
//! The broker connects the tracee's socket to a listener of its own, and accepts only that connection. The launcher
//! has no listening TCP socket, so no process outside the run can use the proxy.

use crate::broker::context::SyscallContext;
use crate::broker::net::address::get_tcp_binding;
use crate::broker::net::pending_connects::ConnectPermit;
use crate::broker::net::redirect_listener::HANDSHAKE_TIMEOUT;
use crate::broker::net::state::NetState;
use crate::broker::reply::HandlerResult;
use crate::protocol::messages::{BrokerMessage, RedirectDestination};
use nix::errno::Errno;
use nix::sys::socket::{SockaddrStorage, connect, setsockopt, sockopt};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

/// The receiver of the server end of a redirected connection.
pub(super) enum RedirectTarget {
    Launcher(RedirectDestination),
    DnsServer,
}

pub(super) fn redirect_tcp_connect(
    context: &SyscallContext,
    network: &NetState,
    socket: &OwnedFd,
    family: i32,
    target: RedirectTarget,
) -> HandlerResult<()> {
    network.redirect_listeners().with_listener(|listener| {
        let mut address = listener.get_address()?;
        if family == libc::AF_INET6 {
            _ = setsockopt(socket, sockopt::Ipv6V6Only, &false);
            address.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into());
        }
        let permit = ConnectPermit::Until(Instant::now() + HANDSHAKE_TIMEOUT);
        let connect_to_listener = || connect(socket.as_raw_fd(), &SockaddrStorage::from(address));
        let result = network.pending_connects().track_connect(context, socket, permit, false, connect_to_listener)?;
        if matches!(result, Ok(()) | Err(Errno::EINPROGRESS)) {
            let server_end = listener.accept_peer(get_tcp_binding(socket.as_fd())?.address)?;
            deliver_connection(context, network, server_end, target)?;
        }
        Ok(result?)
    })?
}

fn deliver_connection(
    context: &SyscallContext,
    network: &NetState,
    server_end: OwnedFd,
    target: RedirectTarget,
) -> nix::Result<()> {
    match target {
        RedirectTarget::DnsServer => network.dns_server().serve_in_background(server_end),
        RedirectTarget::Launcher(destination) => {
            let message = BrokerMessage::Redirected(destination, context.tracee().read_process_info());
            context.reporter().channel().send(&message, &[server_end.as_fd()]).or(Err(Errno::ECONNREFUSED))
        }
    }
}
