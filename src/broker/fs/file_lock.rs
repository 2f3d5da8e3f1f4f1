//! The syscalls that would notice the broker's copy of a descriptor: non-blocking lock requests, and `inotify_init`.

use crate::broker::fs::locks::Locks;
use crate::broker::reply::{ContinueReason, Reply};

/// A file lock lasts until the last copy of its descriptor is closed, and that copy can be the broker's. The request
/// is delayed until then, because it would otherwise fail on a lock that no process of the run holds.
pub fn handle_try_lock(locks: &Locks) -> Reply {
    locks.wait_for_fd_copies();
    Reply::continue_syscall(ContinueReason::RegistersOnly)
}

/// inotify reports the close of the last copy of a descriptor, which must be the tracee's for the events to be in order.
pub fn handle_inotify_init(locks: &Locks) -> Reply {
    locks.forbid_late_closes();
    Reply::continue_syscall(ContinueReason::RegistersOnly)
}
