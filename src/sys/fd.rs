//! Ownership of the descriptors that raw syscalls return.

use nix::errno::Errno;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Converts the return value of a syscall that creates a descriptor.
///
/// # Safety
/// `result` must be -1, or a descriptor that the kernel has just created and nothing else owns.
pub(super) unsafe fn take_new_fd(result: impl Into<i64>) -> nix::Result<OwnedFd> {
    // SAFETY: the caller guarantees exclusive ownership.
    Errno::result(result.into()).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
