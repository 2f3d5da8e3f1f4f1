//! Relative paths under `/proc`, formatted on the stack because nearly every intercepted syscall needs one.

use std::os::fd::{AsRawFd, BorrowedFd};

/// Enough for two `i32` values in decimal and the text between them.
const CAPACITY: usize = 32;

pub struct ProcPath {
    buffer: [u8; CAPACITY],
    length: usize,
}

impl ProcPath {
    const EMPTY: Self = Self { buffer: [0; CAPACITY], length: 0 };

    /// The name of `fd` in `/proc/self/fd`.
    pub fn from_broker_fd(fd: BorrowedFd) -> Self {
        Self::EMPTY.append_number(fd.as_raw_fd())
    }

    /// `TID/fd/FD`, or `TID/cwd` for AT_FDCWD.
    pub fn from_tracee_fd(tid: i32, fd: i32) -> Self {
        let thread = Self::EMPTY.append_number(tid);
        if fd == libc::AT_FDCWD { thread.append_bytes(b"/cwd") } else { thread.append_bytes(b"/fd/").append_number(fd) }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    fn append_bytes(mut self, bytes: &[u8]) -> Self {
        self.buffer[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
        self
    }

    fn append_number(self, number: i32) -> Self {
        self.append_bytes(number.format_into(&mut core::fmt::NumBuffer::new()).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracee_path_names_the_descriptor_or_the_working_directory() {
        assert_eq!(ProcPath::from_tracee_fd(12, 0).as_bytes(), b"12/fd/0");
        assert_eq!(ProcPath::from_tracee_fd(12, libc::AT_FDCWD).as_bytes(), b"12/cwd");
        assert_eq!(ProcPath::from_tracee_fd(i32::MIN, i32::MIN).as_bytes(), b"-2147483648/fd/-2147483648");
    }
}
