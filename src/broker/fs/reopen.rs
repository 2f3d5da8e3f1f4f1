//! Opens a resolved file on behalf of the tracee, and builds the reply that passes the descriptor.

use crate::broker::context::SyscallContext;
use crate::broker::path::resolved::has_execute_bit;
use crate::broker::proc_path::ProcPath;
use crate::broker::reply::{HandlerResult, Reply};
use libc::{O_ACCMODE, O_CLOEXEC, O_CREAT, O_NOCTTY, O_NOFOLLOW, O_RDONLY};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use std::os::fd::{BorrowedFd, OwnedFd};

/// The tracee's `flags`, adjusted so that the broker's copy is close-on-exec and never its controlling terminal.
pub(super) fn to_broker_flags(flags: i32) -> OFlag {
    OFlag::from_bits_retain(flags | O_CLOEXEC | O_NOCTTY)
}

/// Opens the file of `path_fd` again with the tracee's `flags`, through `/proc/self/fd`.
pub fn reopen_fd(
    context: &SyscallContext,
    path_fd: BorrowedFd,
    flags: i32,
    is_likely_to_block: bool,
) -> HandlerResult<OwnedFd> {
    let name = ProcPath::from_broker_fd(path_fd);
    let flags = to_broker_flags(flags & !(O_CREAT | O_NOFOLLOW));
    let open_file = || openat(context.locator().fd_directory(), name.as_bytes(), flags, Mode::empty());
    Ok(context.run_blocking(is_likely_to_block, open_file)??)
}

/// The reply to an open with `flags`. If `fd` is writable, the broker closes its copy before the tracee resumes.
pub(super) fn create_open_reply(fd: OwnedFd, flags: i32) -> Reply {
    Reply::Descriptor { fd, close_on_exec: flags & O_CLOEXEC != 0, close_before_reply: flags & O_ACCMODE != O_RDONLY }
}

/// As [`create_open_reply`], for a regular file with `mode`. Without an execute bit the broker's copy cannot cause
/// ETXTBSY, so one ioctl suffices.
pub(super) fn create_regular_file_reply(fd: OwnedFd, flags: i32, mode: u32) -> Reply {
    if has_execute_bit(mode) {
        return create_open_reply(fd, flags);
    }
    Reply::Descriptor { fd, close_on_exec: flags & O_CLOEXEC != 0, close_before_reply: false }
}
