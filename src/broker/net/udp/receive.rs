//! Emulates `recvfrom`, `recvmsg` and `recvmmsg`.

use crate::broker::net::socket_table::is_blocking;
use crate::broker::net::udp::calls::UdpCall;
use crate::broker::net::udp::message::{
    MessageHeader, RemoteBuffer, ReportedLength, encode_address, encode_packet_info, sum_lengths, transfer_messages,
    write_buffers, write_output_argument,
};
use crate::broker::net::udp::socket::{ReceivedDatagram, UdpSocket};
use crate::broker::reply::{HandlerError, HandlerResult};
use crate::broker::tracee::Tracee;
use libc::{IP_PKTINFO, IPPROTO_IP, IPPROTO_IPV6, IPV6_RECVPKTINFO, MSG_DONTWAIT, MSG_TRUNC};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::time::TimeValLike;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The broker's end gets no event for `shutdown(SHUT_RD)`, so a blocked receive checks the substitute this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A datagram, with its source and control messages encoded for the receiving socket.
struct ReceivedMessage {
    datagram: ReceivedDatagram,
    name: Vec<u8>,
    control: Vec<u8>,
}

impl ReceivedMessage {
    fn new(socket: &UdpSocket, datagram: ReceivedDatagram) -> Self {
        let Some(header) = datagram.header else { return Self { datagram, name: Vec::new(), control: Vec::new() } };
        let mut control = Vec::new();
        if socket.options.is_enabled((IPPROTO_IPV6, IPV6_RECVPKTINFO)) {
            control.extend(encode_packet_info(IPPROTO_IPV6, header.destination.ip()));
        }
        if socket.options.is_enabled((IPPROTO_IP, IP_PKTINFO)) && header.destination.is_ipv4() {
            control.extend(encode_packet_info(IPPROTO_IP, header.destination.ip()));
        }
        Self { datagram, name: encode_address(socket.family, header.source), control }
    }

    /// The syscall's return value.
    fn get_result_length(&self, flags: i32) -> usize {
        if flags & MSG_TRUNC != 0 { self.datagram.full_length } else { self.datagram.payload.len() }
    }
}

/// Returns the number of bytes.
pub(super) fn receive_from(call: &UdpCall) -> HandlerResult<usize> {
    let tracee = call.tracee();
    let flags = tracee.get_int_argument(3);
    let message = receive_into(call, &[RemoteBuffer::from_arguments(tracee, 1)], flags)?;
    write_output_argument(tracee, 4, &message.name, ReportedLength::Full)?;
    Ok(message.get_result_length(flags))
}

/// Returns the number of bytes.
pub(super) fn receive_message(call: &UdpCall, header_address: u64, flags: i32) -> HandlerResult<usize> {
    let header = MessageHeader::read(call.tracee(), header_address)?;
    let message = receive_into(call, &header.buffers, flags)?;
    let result_flags = if message.datagram.full_length > message.datagram.payload.len() { MSG_TRUNC } else { 0 };
    header.write_results(call.tracee(), &message.name, &message.control, result_flags)?;
    Ok(message.get_result_length(flags))
}

/// Returns the number of messages. As in the kernel, the timeout is checked only after each message.
pub(super) fn receive_messages(call: &UdpCall) -> HandlerResult<usize> {
    let tracee = call.tracee();
    let flags = tracee.get_int_argument(3);
    let deadline = read_deadline(tracee, tracee.get_argument(4))?;
    transfer_messages(tracee, |index, address| {
        if index > 0 && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Errno::EAGAIN.into());
        }
        let extra_flags = if index > 0 && flags & libc::MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
        receive_message(call, address, flags | extra_flags)
    })
}

/// The end of the timeout in the `struct timespec` at `address`, which may be null.
fn read_deadline(tracee: &Tracee, address: u64) -> nix::Result<Option<Instant>> {
    if address == 0 {
        return Ok(None);
    }
    let bytes = tracee.read_bytes(address, size_of::<libc::timespec>())?;
    let &[seconds, nanoseconds] = bytes.as_chunks().0 else { return Err(Errno::EINVAL) };
    let timeout = Duration::from_secs(u64::from_ne_bytes(seconds))
        .saturating_add(Duration::from_nanos(u64::from_ne_bytes(nanoseconds)));
    Ok(Instant::now().checked_add(timeout))
}

/// Receives one datagram into `buffers`, and blocks if the socket and `flags` say so.
fn receive_into(call: &UdpCall, buffers: &[RemoteBuffer], flags: i32) -> HandlerResult<ReceivedMessage> {
    if flags & libc::MSG_ERRQUEUE != 0 {
        return Err(Errno::EAGAIN.into());
    }
    let start_time = Instant::now();
    loop {
        let substitute = call.duplicate_substitute()?;
        let mut table = call.network.lock_table();
        // A tracee that was killed while it waited must not consume a datagram.
        call.tracee().validate_notification()?;
        let Ok(socket) = call.get_socket(&mut table) else {
            let datagram = ReceivedDatagram { payload: Vec::new(), full_length: 0, header: None };
            return Ok(ReceivedMessage { datagram, name: Vec::new(), control: Vec::new() });
        };
        if let Some(errno) = socket.pending_error.take() {
            return Err(errno.into());
        }
        match socket.dequeue_datagram(substitute.as_fd(), sum_lengths(buffers), flags & libc::MSG_PEEK != 0) {
            Err(Errno::EAGAIN) if flags & MSG_DONTWAIT == 0 && is_blocking(&substitute)? => {}
            result => {
                let message = ReceivedMessage::new(socket, result?);
                drop(table);
                write_buffers(call.tracee(), buffers, &message.datagram.payload)?;
                return Ok(message);
            }
        }
        let timeout = read_receive_timeout(&substitute)?;
        let remaining_time = timeout.unwrap_or(Duration::MAX).checked_sub(start_time.elapsed()).ok_or(Errno::EAGAIN)?;
        let waiter = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        socket.waiters.push(waiter.clone());
        // The duplicate would keep the port bound after the tracee is killed.
        drop((table, substitute));
        match wait_for_wakeup(call, &waiter, remaining_time.min(RECHECK_INTERVAL)) {
            // The kernel restarts no receive that has a timeout.
            Err(HandlerError::Interrupted) if timeout.is_some() => return Err(Errno::EINTR.into()),
            result => result?,
        }
    }
}

/// SO_RCVTIMEO.
fn read_receive_timeout(substitute: &OwnedFd) -> nix::Result<Option<Duration>> {
    let timeout = getsockopt(substitute, sockopt::ReceiveTimeout)?;
    let duration = Duration::from_secs(timeout.num_seconds() as u64) + Duration::from_micros(timeout.tv_usec() as u64);
    Ok(Some(duration).filter(|duration| !duration.is_zero()))
}

/// Blocks until `waiter` is signaled or `timeout` expires, and then removes it from the socket.
fn wait_for_wakeup(call: &UdpCall, waiter: &Arc<EventFd>, timeout: Duration) -> HandlerResult<()> {
    let timeout = PollTimeout::from(timeout.as_micros().div_ceil(1000) as u16);
    let result =
        call.context.run_blocking(true, || poll(&mut [PollFd::new(waiter.as_fd(), PollFlags::POLLIN)], timeout));
    if let Ok(socket) = call.network.lock_table().get_socket(call.inode) {
        socket.waiters.retain(|other| !Arc::ptr_eq(other, waiter));
    }
    result??;
    Ok(())
}
