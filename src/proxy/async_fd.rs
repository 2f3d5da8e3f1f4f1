//! Registers a descriptor with the tokio reactor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use tokio::io::unix::AsyncFd;

/// Registers a duplicate of `fd` with the current runtime, to await its readiness.
#[expect(unsafe_code, reason = "AsyncFd::register has no safe replacement")]
pub fn register_async_fd(fd: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let duplicate = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open and refers to the same file for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(duplicate) }?)
}
