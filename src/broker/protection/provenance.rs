//! The protected files that this run created or removed without an approval. It may undo either change.

use crate::broker::path::file_id::FileId;
use crate::broker::path::resolved::{ResolvedEntry, has_execute_bit};
use crate::broker::protection::contents::FileContents;
use crate::sync::lock;
use rustc_hash::{FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// Each collection stops growing at this size. Undoing a further change needs an approval.
const MAX_ENTRY_COUNT: usize = 10_000;

#[derive(PartialEq)]
enum RemovedEntry {
    Directory,
    File { digest: [u8; 32], is_executable: bool },
}

impl From<&FileContents> for RemovedEntry {
    fn from(contents: &FileContents) -> Self {
        Self::File { digest: Sha256::digest(&contents.bytes).into(), is_executable: has_execute_bit(contents.mode) }
    }
}

#[derive(Default)]
pub struct Provenance {
    created_files: Mutex<FxHashSet<FileId>>,
    removed_entries: Mutex<FxHashMap<PathBuf, RemovedEntry>>,
}

impl Provenance {
    pub fn record_creation(&self, entry: &ResolvedEntry) {
        let mut created_files = lock(&self.created_files);
        if created_files.len() < MAX_ENTRY_COUNT {
            created_files.extend(FileId::from_entry(entry));
        }
    }

    pub(super) fn was_created(&self, file_id: Option<FileId>) -> bool {
        file_id.is_some_and(|file_id| lock(&self.created_files).contains(&file_id))
    }

    /// Call it before `entry` is removed.
    pub fn record_removal(&self, entry: &ResolvedEntry, is_dir: bool) {
        let read_file = || FileContents::read_entry(entry).ok().as_ref().map(RemovedEntry::from);
        let Some(removed) = (if is_dir { Some(RemovedEntry::Directory) } else { read_file() }) else { return };
        let mut removed_entries = lock(&self.removed_entries);
        if removed_entries.len() < MAX_ENTRY_COUNT {
            removed_entries.insert(entry.path().into(), removed);
        }
    }

    pub(super) fn was_removed(&self, path: &Path, is_dir: bool) -> bool {
        lock(&self.removed_entries).get(path).is_some_and(|removed| is_dir == (*removed == RemovedEntry::Directory))
    }

    /// Whether the run removed a file with `contents` from `path`.
    pub(super) fn is_restoration(&self, path: &Path, contents: &FileContents) -> bool {
        lock(&self.removed_entries).get(path).is_some_and(|removed| *removed == contents.into())
    }
}
