//! Selects how the broker obtains a descriptor of the command.

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketAccess {
    /// The broker duplicates the descriptor with `pidfd_getfd` at each call.
    PidfdGetfd,
    /// A container's seccomp profile denies `pidfd_getfd`. The broker creates every socket, and retains a copy until
    /// the socket is connected or listening.
    RetainedCopies,
}

impl SocketAccess {
    /// An invalid pidfd gives EBADF only if the syscall reaches the kernel.
    pub fn probe() -> Self {
        Self::from_probe(crate::sys::process::pidfd_getfd(-1, 0).is_err_and(|errno| errno == Errno::EBADF))
    }

    pub fn from_probe(has_pidfd_getfd: bool) -> Self {
        if has_pidfd_getfd { Self::PidfdGetfd } else { Self::RetainedCopies }
    }
}
