//! Remembers the directory descriptor that a recursive search is reading through.
//!
//! `kcmp` recognizes it in a third of the time that `readlinkat` needs to name it. An entry only leads to CONTINUE in
//! an exact inner domain, so a stale one can lose a report, but never allows a read.

use crate::broker::tracee::Tracee;
use crate::sync::lock;
use crate::sys;
use nix::sys::stat::fstat;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

struct GrantedDirectory {
    /// The descriptor's number in the tracee.
    tracee_fd: i32,
    /// The same open file description, so it also keeps the tracee's lock on the directory alive.
    duplicate: OwnedFd,
    rename_sequence: u64,
}

pub struct GrantedDirectoryCache {
    broker_pid: i32,
    entry: Mutex<Option<GrantedDirectory>>,
    /// Set once `kcmp` is found to be missing or filtered.
    is_disabled: AtomicBool,
}

impl GrantedDirectoryCache {
    pub fn new() -> Self {
        Self { broker_pid: std::process::id() as i32, entry: Mutex::new(None), is_disabled: AtomicBool::new(false) }
    }

    /// Whether `tracee_fd` is the cached directory, and no rename has happened since it was inserted.
    #[inline]
    pub fn contains_directory(&self, tracee: &Tracee, tracee_fd: i32, rename_sequence: u64) -> bool {
        let entry = lock(&self.entry);
        let Some(entry) = entry.as_ref().filter(|entry| entry.tracee_fd == tracee_fd) else { return false };
        let comparison = sys::is_same_open_file(self.broker_pid, entry.duplicate.as_fd(), tracee.tid(), tracee_fd);
        if matches!(comparison, Err(nix::Error::ENOSYS | nix::Error::EPERM)) {
            self.is_disabled.store(true, Relaxed);
        }
        comparison == Ok(true) && entry.rename_sequence == rename_sequence
    }

    /// The inner domain must grant reading every entry of the directory `tracee_fd`.
    pub fn insert_directory(&self, tracee: &Tracee, tracee_fd: i32, rename_sequence: u64) {
        if !self.is_disabled.load(Relaxed)
            && let Some(Ok(duplicate)) = tracee.duplicate_fd(tracee_fd)
            // Another thread can have replaced the descriptor, and closing a lingering socket would block.
            && fstat(&duplicate).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFDIR)
        {
            *lock(&self.entry) = Some(GrantedDirectory { tracee_fd, duplicate, rename_sequence });
        }
    }

    /// Closes the duplicate. Call it at each tick, and before a non-blocking lock request.
    pub fn release_directory(&self) {
        *lock(&self.entry) = None;
    }
}
