//! The state that the filesystem handlers share.

use crate::broker::event_reporter::EventReporter;
use crate::broker::fs::journal::BrokerJournal;
use crate::broker::fs::locks::{LockLevel, Locks, TreeLockGuard};
use crate::broker::fs::pty_table::PtyTable;
use crate::broker::path::locator::PathLocator;
use crate::broker::path::ownership::{CreatedEntries, OwnershipTracker};
use crate::broker::path::resolved::{ResolvedEntry, ResolvedFile};
use crate::broker::protection::git_layout::is_layout_sensitive;
use crate::broker::protection::state::ProtectionState;
use std::os::fd::AsFd;
use std::sync::Arc;

pub struct FilesystemState {
    locks: Arc<Locks>,
    locator: PathLocator,
    ownership: Arc<OwnershipTracker>,
    reporter: Arc<EventReporter>,
    protection: ProtectionState,
    journal: BrokerJournal,
}

impl FilesystemState {
    pub fn new(
        locks: Arc<Locks>,
        locator: PathLocator,
        ownership: Arc<OwnershipTracker>,
        reporter: Arc<EventReporter>,
        protection: ProtectionState,
        journal: BrokerJournal,
    ) -> Self {
        Self { locks, locator, ownership, reporter, protection, journal }
    }

    pub fn locks(&self) -> &Locks {
        &self.locks
    }

    pub fn locator(&self) -> &PathLocator {
        &self.locator
    }

    pub fn created_entries(&self) -> &CreatedEntries {
        self.ownership.created_entries()
    }

    pub fn ptys(&self) -> &PtyTable {
        self.ownership.ptys()
    }

    pub fn reporter(&self) -> &EventReporter {
        &self.reporter
    }

    pub(super) fn journal(&self) -> &BrokerJournal {
        &self.journal
    }

    pub fn protection(&self) -> &ProtectionState {
        &self.protection
    }

    /// Acquires at least `level` and refreshes the path of `entry`, so that a decision on that path stays valid until
    /// the guard is dropped.
    pub fn lock_entry(&self, entry: &mut ResolvedEntry, level: LockLevel) -> nix::Result<TreeLockGuard<'_>> {
        loop {
            // Whether a directory is a git directory depends on its other entries.
            let is_exclusive = level == LockLevel::Exclusive || is_layout_sensitive(entry.path());
            let guard = self.locks.acquire(if is_exclusive { LockLevel::Exclusive } else { level })?;
            if !self.locator.refresh_entry_path(entry)? || is_exclusive || !is_layout_sensitive(entry.path()) {
                return Ok(guard);
            }
        }
    }

    /// As [`Self::lock_entry`], if `file` is a regular file whose verdict depends on the surrounding entries.
    pub(super) fn lock_file(&self, file: &mut ResolvedFile) -> nix::Result<Option<TreeLockGuard<'_>>> {
        let is_regular = file.file_type() == libc::S_IFREG;
        let Some(resolved) =
            file.resolved.as_mut().filter(|resolved| is_regular && is_layout_sensitive(&resolved.path))
        else {
            return Ok(None);
        };
        let guard = self.locks.acquire(LockLevel::Exclusive)?;
        // `/proc` cannot show a path beyond PATH_MAX, and a decision on such a path fails closed.
        if let Ok(Some(path)) = self.locator.get_fd_path(file.path_fd.as_fd()) {
            resolved.path = path;
        }
        Ok(Some(guard))
    }
}
