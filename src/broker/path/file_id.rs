//! The identity of an inode.

use crate::broker::path::resolved::ResolvedEntry;
use crate::sys::get_proc_fd_path;
use std::fs::Metadata;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

/// Includes the birth time, because filesystems reuse an inode number immediately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    birth_time: Option<SystemTime>,
}

impl From<Metadata> for FileId {
    fn from(metadata: Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), birth_time: metadata.created().ok() }
    }
}

impl FileId {
    pub fn from_fd(fd: BorrowedFd) -> Option<Self> {
        get_proc_fd_path(fd).metadata().ok().map(Self::from)
    }

    /// Does not follow a symlink in the last component of `path`.
    pub fn from_path(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().map(Self::from)
    }

    pub fn from_entry(entry: &ResolvedEntry) -> Option<Self> {
        Self::from_path(&entry.to_proc_path())
    }
}
