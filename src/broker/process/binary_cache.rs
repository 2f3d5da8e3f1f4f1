//! Remembers which executed files are ELF binaries, so that a repeated `execve` does not open them to look for `#!`.
//!
//! Each worker has its own cache, so a lookup takes no lock.

use nix::sys::stat::FileStat;
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// A cache that reaches this size is cleared.
const MAX_ENTRIES: usize = 256;

thread_local! {
    /// By the path argument of `execve`.
    static BINARIES: RefCell<FxHashMap<Vec<u8>, CachedBinary>> = RefCell::default();
}

/// Changes when a file is replaced, written, renamed or linked.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion {
    device: u64,
    inode: u64,
    size: i64,
    change_seconds: i64,
    change_nanoseconds: i64,
}

impl From<&FileStat> for FileVersion {
    fn from(metadata: &FileStat) -> Self {
        Self {
            device: metadata.st_dev,
            inode: metadata.st_ino,
            size: metadata.st_size,
            change_seconds: metadata.st_ctime,
            change_nanoseconds: metadata.st_ctime_nsec,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct CachedBinary {
    version: FileVersion,
    has_directory_grant: bool,
}

impl CachedBinary {
    /// Whether `metadata` describes the cached file, unchanged.
    pub fn matches_metadata(&self, metadata: &FileStat) -> bool {
        self.version == metadata.into()
    }

    /// Whether the inner domain grants a directory above the file's resolved path.
    pub fn has_directory_grant(&self) -> bool {
        self.has_directory_grant
    }
}

pub(super) fn find_cached_binary(path: &[u8]) -> Option<CachedBinary> {
    BINARIES.with_borrow(|binaries| binaries.get(path).copied())
}

pub(super) fn cache_binary(path: &[u8], metadata: &FileStat, has_directory_grant: bool) {
    BINARIES.with_borrow_mut(|binaries| {
        if binaries.len() >= MAX_ENTRIES {
            binaries.clear();
        }
        binaries.insert(path.into(), CachedBinary { version: metadata.into(), has_directory_grant });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::stat::fstat;
    use std::io::Write;

    #[test]
    fn entry_stops_matching_after_a_write() {
        let mut file = tempfile::tempfile().unwrap();
        cache_binary(b"/program", &fstat(&file).unwrap(), true);
        let cached = find_cached_binary(b"/program").unwrap();
        assert!(cached.matches_metadata(&fstat(&file).unwrap()));
        file.write_all(b"#!/bin/sh").unwrap();
        assert!(!cached.matches_metadata(&fstat(&file).unwrap()));
    }
}
