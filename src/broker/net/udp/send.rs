//! Emulates `sendto`, `sendmsg` and `sendmmsg`. Control messages are ignored.

use crate::broker::net::udp::calls::{UdpCall, enforce_restriction};
use crate::broker::net::udp::message::{MessageHeader, RemoteBuffer, read_buffers, transfer_messages};
use crate::broker::net::udp::network::get_max_payload_length;
use crate::broker::reply::HandlerResult;
use nix::errno::Errno;

/// Returns the number of bytes.
pub(super) fn send_to(call: &UdpCall) -> HandlerResult<usize> {
    let tracee = call.tracee();
    let name = RemoteBuffer { address: tracee.get_argument(4), length: tracee.get_argument(5) as u32 as usize };
    let buffers = [RemoteBuffer::from_arguments(tracee, 1)];
    send_datagram(call, Some(name).filter(|name| name.address != 0), &buffers, tracee.get_int_argument(3))
}

/// Returns the number of bytes.
pub(super) fn send_message(call: &UdpCall, header_address: u64, flags: i32) -> HandlerResult<usize> {
    let header = MessageHeader::read(call.tracee(), header_address)?;
    send_datagram(call, header.name, &header.buffers, flags)
}

/// Returns the number of messages.
pub(super) fn send_messages(call: &UdpCall) -> HandlerResult<usize> {
    transfer_messages(call.tracee(), |_, address| send_message(call, address, call.tracee().get_int_argument(3)))
}

fn send_datagram(
    call: &UdpCall,
    name: Option<RemoteBuffer>,
    buffers: &[RemoteBuffer],
    flags: i32,
) -> HandlerResult<usize> {
    let tracee = call.tracee();
    if flags & (libc::MSG_OOB | libc::MSG_MORE) != 0 {
        return Err(Errno::EOPNOTSUPP.into());
    }
    if name.is_some_and(|name| name.length > size_of::<libc::sockaddr_storage>()) {
        return Err(Errno::EINVAL.into());
    }
    let name = name.map(|name| tracee.read_bytes(name.address, name.length)).transpose()?;
    let payload = read_buffers(tracee, buffers, get_max_payload_length(false))?;
    tracee.validate_notification()?;

    let mut table = call.network.lock_table();
    let sender = call.get_socket(&mut table)?;
    let destination = match &name {
        Some(name) => {
            Some(sender.parse_destination(name)?).filter(|address| address.port() != 0).ok_or(Errno::EINVAL)?
        }
        None => sender.peer.ok_or(Errno::EDESTADDRREQ)?,
    };
    if payload.len() > get_max_payload_length(destination.is_ipv4()) {
        return Err(Errno::EMSGSIZE.into());
    }
    if let Some(errno) = sender.pending_error.take() {
        return Err(errno.into());
    }
    let route = call.network.find_route(&mut table, call.inode, destination)?;
    let sender = table.get_socket(call.inode)?;
    enforce_restriction(call.context, sender, destination, route.find_restriction(call.context.policy(), sender))?;
    // A program that sends with `sendmsg` on a connected socket, such as Node.js, receives with `recvmsg`.
    call.network.deliver_datagram(&mut table, &route, &payload, name.is_none())?;
    Ok(payload.len())
}
