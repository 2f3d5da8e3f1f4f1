//! A Unix stream socket that carries length-prefixed JSON messages and file descriptors.

use crate::sync::lock;
use crate::sys;
use nix::errno::Errno;
use nix::sys::socket::MsgFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

/// Large enough for the largest policy together with an environment.
const MAX_FRAME_BYTES: usize = 64 << 20;
/// A frame starts with the length of its JSON payload, as a little-endian `u32`.
const HEADER_BYTES: usize = size_of::<u32>();
/// The receive buffer grows by at most this much per read, so a forged header alone allocates little.
const MAX_READ_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    /// Held for a whole frame, so that the frames of concurrent senders do not interleave.
    send_lock: Mutex<()>,
    partial_frame: Mutex<PartialFrame>,
}

/// The bytes and descriptors of the next frame that have been received so far.
#[derive(Debug, Default)]
struct PartialFrame {
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self { socket: socket.into(), send_lock: Mutex::default(), partial_frame: Mutex::default() }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel {
    pub fn create_pair() -> io::Result<(Self, Self)> {
        let (first, second) = UnixStream::pair()?;
        Ok((OwnedFd::from(first).into(), OwnedFd::from(second).into()))
    }

    /// Sends `message` with `fds` attached. Blocks while the socket buffer is full.
    pub fn send(&self, message: &impl Serialize, mut fds: &[BorrowedFd]) -> io::Result<()> {
        let frame = encode_frame(message)?;
        let mut sent_count = 0;
        let _guard = lock(&self.send_lock);
        while sent_count < frame.len() {
            match sys::send_with_fds(self.as_fd(), &frame[sent_count..], fds, MsgFlags::empty()) {
                Ok(count) => {
                    sent_count += count;
                    fds = &[];
                }
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Like [`Self::send`], but fails with `WouldBlock` if the socket buffer stays full for `timeout`.
    pub fn send_with_timeout(&self, message: &impl Serialize, timeout: Duration, fds: &[BorrowedFd]) -> io::Result<()> {
        self.socket.set_write_timeout(Some(timeout))?;
        self.send(message, fds)
    }

    /// Blocks until a whole message has arrived. Fails with `UnexpectedEof` once the peer has closed the socket.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.read_frame(MsgFlags::empty())
    }

    /// Like [`Self::receive`], but fails with `WouldBlock` while the message is incomplete.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.read_frame(MsgFlags::MSG_DONTWAIT)
    }

    fn read_frame<T: DeserializeOwned>(&self, flags: MsgFlags) -> io::Result<(T, Vec<OwnedFd>)> {
        let PartialFrame { bytes, fds } = &mut *lock(&self.partial_frame);
        loop {
            let received_count = bytes.len();
            let payload_length = bytes.first_chunk().map_or(0, |header| u32::from_le_bytes(*header) as usize);
            let frame_length = HEADER_BYTES + payload_length;
            if frame_length > MAX_FRAME_BYTES || fds.len() > sys::MAX_PASSED_FDS {
                let message = format!(
                    "a message of {frame_length} bytes with {} descriptors exceeds the limit of {MAX_FRAME_BYTES} \
                     bytes and {} descriptors",
                    fds.len(),
                    sys::MAX_PASSED_FDS
                );
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            if received_count == frame_length {
                let frame = std::mem::take(bytes);
                return Ok((serde_json::from_slice(&frame[HEADER_BYTES..])?, std::mem::take(fds)));
            }
            bytes.resize(frame_length.min(received_count + MAX_READ_BYTES), 0);
            let result = sys::receive_with_fds(self.as_fd(), &mut bytes[received_count..], fds, flags);
            bytes.truncate(received_count + result.unwrap_or(0));
            match result {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

fn encode_frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    serde_json::to_writer(&mut frame, message)?;
    let payload_length = (frame.len() - HEADER_BYTES) as u32;
    frame[..HEADER_BYTES].copy_from_slice(&payload_length.to_le_bytes());
    Ok(frame)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn descriptors_arrive_with_their_own_message() {
        let (sender, receiver) = Channel::create_pair().unwrap();
        sender.send(&"first", &[]).unwrap();
        sender.send(&"second", &[sender.as_fd()]).unwrap();
        for (expected_text, expected_fd_count) in [("first", 0), ("second", 1)] {
            let (text, fds) = receiver.receive::<String>().unwrap();
            assert_eq!((&*text, fds.len()), (expected_text, expected_fd_count));
        }
    }

    #[test]
    fn try_receive_buffers_a_partial_frame() {
        let (sender, receiver) = Channel::create_pair().unwrap();
        for byte in encode_frame(&42).unwrap() {
            assert_eq!(receiver.try_receive::<u32>().unwrap_err().kind(), io::ErrorKind::WouldBlock);
            (&sender.socket).write_all(&[byte]).unwrap();
        }
        assert_eq!(receiver.try_receive::<u32>().unwrap().0, 42);
    }

    #[test]
    fn an_oversized_frame_is_rejected_at_its_header() {
        let (sender, receiver) = Channel::create_pair().unwrap();
        (&sender.socket).write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(receiver.receive::<u32>().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
