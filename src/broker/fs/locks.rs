//! The locks that keep a path decision valid until its mutation is applied.
//!
//! # Lock order
//!
//! A thread acquires these from top to bottom:
//!
//! 1. The state of a git `Transaction` or of a deferred rewrite, then `StagedFiles::installation_lock`.
//! 2. `Locks::tree_lock`, then `Locks::shared_flock_count` and the flock on `Locks::lock_file`.
//! 3. `Locks::entry_lock`.
//! 4. The listener table of `net`, then its pending connects.
//! 5. The undo journal's mutex and flock, then `Locks::umask`.
//! 6. The leaf locks, under which none of the above is acquired: `Locks::fd_copies` and the state of `CreatedEntries`,
//!    `PtyTable`, `ProtectionState`, `RecentApprovals`, `ApprovalTable`, `EventReporter`, `LivePolicy` and `WorkerPool`.
//!
//! [`Locks::acquire`] takes 2 and 3. A path decision can call it, through `OwnershipTracker::is_owned`.
//!
//! No thread waits for an approval under any of these but a `Transaction`. A handler returns `HandlerError::NeedsApproval`, which drops
//! its guards, and runs again after the answer.

use crate::sync::lock;
use crate::sys;
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub struct Locks {
    /// Shared by all runs of this user. Its flock extends `tree_lock` to their brokers.
    lock_file: Arc<File>,
    tree_lock: RwLock<()>,
    /// The number of threads that rely on the shared flock of `lock_file`.
    shared_flock_count: Mutex<usize>,
    /// Held at [`LockLevel::Serialized`].
    entry_lock: Mutex<()>,
    /// The broker's current umask. It is process-wide, because a container may reject `unshare(CLONE_FS)`.
    umask: RwLock<Option<Mode>>,
    /// Read-locked while the broker still has a descriptor that the tracee may already be using.
    /// The value is whether the run has an inotify instance, to which a late close would be an event out of order.
    fd_copies: RwLock<bool>,
    /// A sequence counter that is odd during a directory rename.
    rename_sequence: AtomicU64,
}

/// Each level includes the guarantees of those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum LockLevel {
    Unlocked,
    /// No run of this user renames a directory to a path that has other rules beneath it.
    Shared,
    /// No other syscall of this run creates or renames a directory or a link.
    Serialized,
    /// No other syscall of any run of this user creates or renames an entry.
    Exclusive,
}

thread_local! {
    static HELD_LEVEL: Cell<LockLevel> = const { Cell::new(LockLevel::Unlocked) };
}

/// Holds a [`LockLevel`] until it is dropped.
pub struct TreeLockGuard<'a> {
    locks: &'a Locks,
    previous_level: LockLevel,
    _entry_guard: Option<MutexGuard<'a, ()>>,
    read_guard: Option<RwLockReadGuard<'a, ()>>,
    write_guard: Option<RwLockWriteGuard<'a, ()>>,
}

impl Drop for TreeLockGuard<'_> {
    fn drop(&mut self) {
        HELD_LEVEL.set(self.previous_level);
        if self.read_guard.is_some() || self.write_guard.is_some() {
            let mut shared_flock_count = lock(&self.locks.shared_flock_count);
            *shared_flock_count -= usize::from(self.read_guard.is_some());
            if *shared_flock_count == 0
                && let Err(errno) = sys::flock(self.locks.lock_file.as_fd(), libc::LOCK_UN)
            {
                log::debug!("cannot release the flock on names.lock: {errno}");
            }
        }
    }
}

impl Locks {
    pub fn new(lock_file: Arc<File>) -> Self {
        Self {
            lock_file,
            tree_lock: RwLock::new(()),
            shared_flock_count: Mutex::new(0),
            entry_lock: Mutex::new(()),
            umask: RwLock::new(None),
            fd_copies: RwLock::new(false),
            rename_sequence: AtomicU64::new(0),
        }
    }

    /// Reentrant: a thread may request a level that it holds, or raise `Shared` to `Serialized`. Raising either to
    /// `Exclusive` fails with EDEADLK.
    pub fn acquire(&self, level: LockLevel) -> nix::Result<TreeLockGuard<'_>> {
        let previous_level = HELD_LEVEL.get();
        let mut guard =
            TreeLockGuard { locks: self, previous_level, _entry_guard: None, read_guard: None, write_guard: None };
        if level <= previous_level {
            return Ok(guard);
        }
        match (previous_level, level) {
            (LockLevel::Unlocked, LockLevel::Exclusive) => {
                guard.write_guard = Some(self.tree_lock.write().unwrap_or_else(PoisonError::into_inner));
                sys::flock(self.lock_file.as_fd(), libc::LOCK_EX)?;
            }
            (LockLevel::Unlocked, _) => {
                let read_guard = self.tree_lock.read().unwrap_or_else(PoisonError::into_inner);
                let mut shared_flock_count = lock(&self.shared_flock_count);
                if *shared_flock_count == 0 {
                    sys::flock(self.lock_file.as_fd(), libc::LOCK_SH)?;
                }
                *shared_flock_count += 1;
                guard.read_guard = Some(read_guard);
            }
            (_, LockLevel::Exclusive) => return Err(Errno::EDEADLK),
            _ => {}
        }
        guard._entry_guard = (level == LockLevel::Serialized).then(|| lock(&self.entry_lock));
        HELD_LEVEL.set(level);
        Ok(guard)
    }

    /// Hold the result from the reply that passes a descriptor until the broker has closed its own copy. That copy
    /// would make `execve` fail with ETXTBSY, and would keep a flock that the tracee has released by a close.
    /// None if the copy must be closed before the reply.
    pub fn track_fd_copy(&self) -> Option<impl Sized + '_> {
        self.fd_copies.read().ok().filter(|has_inotify_instance| !**has_inotify_instance)
    }

    /// As [`Self::wait_for_fd_copies`], and [`Self::track_fd_copy`] returns None from then on.
    pub fn forbid_late_closes(&self) {
        *self.fd_copies.write().unwrap_or_else(PoisonError::into_inner) = true;
    }

    /// Waits until the broker has closed every copy that [`Self::track_fd_copy`] tracks now.
    pub fn wait_for_fd_copies(&self) {
        drop(self.fd_copies.write());
    }

    /// Runs `rename`, and invalidates earlier results of [`Self::get_rename_sequence`]. The caller holds at least
    /// [`LockLevel::Serialized`], so these calls do not overlap.
    pub fn track_directory_rename<T>(&self, rename: impl FnOnce() -> T) -> T {
        debug_assert!(HELD_LEVEL.get() >= LockLevel::Serialized);
        self.rename_sequence.fetch_add(1, Ordering::SeqCst);
        let result = rename();
        self.rename_sequence.fetch_add(1, Ordering::SeqCst);
        result
    }

    /// A value that changes at each directory rename of this run. None during such a rename.
    pub fn get_rename_sequence(&self) -> Option<u64> {
        Some(self.rename_sequence.load(Ordering::SeqCst)).filter(|sequence| sequence.is_multiple_of(2))
    }

    /// Runs `operation` with the broker's umask set to `mask`. The kernel applies it, and so ignores it under a
    /// default ACL.
    pub fn run_with_umask<T>(&self, mask: Mode, operation: impl FnOnce() -> T) -> T {
        let read_guard = self.umask.read().unwrap_or_else(PoisonError::into_inner);
        if *read_guard == Some(mask) {
            return operation();
        }
        drop(read_guard);
        let mut write_guard = self.umask.write().unwrap_or_else(PoisonError::into_inner);
        umask(mask);
        *write_guard = Some(mask);
        operation()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_locks() -> Locks {
        Locks::new(Arc::new(tempfile::tempfile().unwrap()))
    }

    #[test]
    fn lock_is_reentrant_but_cannot_be_raised_to_exclusive() {
        let locks = create_locks();
        let shared_guard = locks.acquire(LockLevel::Shared).unwrap();
        assert!(locks.acquire(LockLevel::Shared).is_ok());
        assert!(locks.acquire(LockLevel::Serialized).is_ok());
        assert_eq!(locks.acquire(LockLevel::Exclusive).err(), Some(Errno::EDEADLK));
        drop(shared_guard);
        assert!(locks.acquire(LockLevel::Exclusive).is_ok());
    }

    #[test]
    fn guard_excludes_other_brokers_until_it_is_dropped() {
        let locks = create_locks();
        let other_file = File::open(sys::get_proc_fd_path(locks.lock_file.as_fd())).unwrap();
        let try_exclusive_flock = || sys::flock(other_file.as_fd(), libc::LOCK_EX | libc::LOCK_NB);
        let guard = locks.acquire(LockLevel::Shared).unwrap();
        assert_eq!(try_exclusive_flock(), Err(Errno::EWOULDBLOCK));
        drop(guard);
        assert_eq!(try_exclusive_flock(), Ok(()));
    }

    #[test]
    fn directory_rename_invalidates_the_sequence() {
        let locks = create_locks();
        let _guard = locks.acquire(LockLevel::Serialized).unwrap();
        let initial_sequence = locks.get_rename_sequence().unwrap();
        assert_eq!(locks.track_directory_rename(|| locks.get_rename_sequence()), None);
        assert_ne!(locks.get_rename_sequence().unwrap(), initial_sequence);
    }
}
