//! `socket` and `socketpair`.

use crate::broker::context::SyscallContext;
use crate::broker::net::state::NetState;
use crate::broker::net::udp;
use crate::broker::reply::{HandlerResult, Reply};
use crate::plan::seccomp::intercepted::LAUNCHER_SOCKET_PROTOCOL;
use crate::protocol::messages::BrokerMessage;
use crate::sys;
use crate::sys::AddFdOptions;
use libc::{AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use std::os::fd::{AsFd, OwnedFd};

/// The bits of the `type` argument that are not flags.
const SOCK_TYPE_MASK: i32 = 0xf;

pub fn handle_socket(context: &SyscallContext, network: &NetState) -> HandlerResult {
    let tracee = context.tracee();
    let [family, type_and_flags, protocol] = [0, 1, 2].map(|index| tracee.get_int_argument(index));
    let close_on_exec = type_and_flags & SOCK_CLOEXEC != 0;
    if protocol == LAUNCHER_SOCKET_PROTOCOL {
        return connect_to_launcher(context, close_on_exec);
    }
    network.sockets().prune_if_due();
    if matches!(family, AF_INET | AF_INET6) && type_and_flags & SOCK_TYPE_MASK == SOCK_DGRAM {
        return udp::create_socket(tracee, network.udp(), family, type_and_flags);
    }
    let socket = sys::create_socket(family, type_and_flags, protocol)?;
    network.sockets().transfer_socket(tracee, socket, close_on_exec)
}

/// Creates a socket pair, and sends one end to the launcher.
fn connect_to_launcher(context: &SyscallContext, close_on_exec: bool) -> HandlerResult {
    let (client_end, launcher_end) = socketpair(AddressFamily::Unix, SockType::Stream, None, SockFlag::SOCK_CLOEXEC)?;
    context
        .reporter()
        .channel()
        .send(&BrokerMessage::ClientConnected, &[launcher_end.as_fd()])
        .or(Err(Errno::ECONNREFUSED))?;
    Ok(Reply::Descriptor { fd: client_end, close_on_exec, close_before_reply: true })
}

/// Substitutes SOCK_SEQPACKET for a SOCK_DGRAM pair, which could send to any path below Landlock ABI 9.
pub fn handle_socketpair(context: &SyscallContext) -> HandlerResult {
    let tracee = context.tracee();
    let type_and_flags = tracee.get_int_argument(1);
    let output_address = tracee.get_argument(3);
    let flags = SockFlag::from_bits_retain(type_and_flags & SOCK_NONBLOCK) | SockFlag::SOCK_CLOEXEC;
    let (first_end, second_end) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
    // A bad pointer must fail before descriptors are added, because they cannot be removed.
    tracee.write_bytes(output_address, &[0xff; 8])?;
    let add_fd = |fd: OwnedFd| tracee.add_fd(fd.as_fd(), type_and_flags & SOCK_CLOEXEC != 0, AddFdOptions::AddOnly);
    let fd_numbers = [add_fd(first_end)?, add_fd(second_end)?];
    tracee.write_bytes(output_address, fd_numbers.map(i32::to_ne_bytes).as_flattened())?;
    Ok(Reply::SUCCESS)
}
