//! Caches the few entries of a large git index that a launch needs, so that its cost does not grow with the tree.

use crate::git::index::{IndexEntry, find_index_path, read_index_entries};
use crate::output::replace_file;
use crate::sys::paths::read_bounded_file;
use crate::text::Escaped;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A smaller index is parsed in less time than the cache is written.
const MIN_INDEX_BYTES: u64 = 256 << 10;
const MAX_ENTRY_COUNT: usize = 1000;

#[derive(Serialize, Deserialize)]
struct CachedEntries {
    /// The hash of the index's `stat`, of the selector's inputs and of sandrun's version.
    key: u64,
    entries: Vec<IndexEntry>,
}

/// As [`read_index_entries`], through the file `cache_path`. `selector_inputs` must determine `is_selected`.
pub(super) fn read_cached_entries(
    cache_path: &Path,
    top_level: &Path,
    selector_inputs: impl Hash,
    is_selected: impl Fn(&[u8]) -> bool,
) -> Vec<IndexEntry> {
    let Some(stat) = find_index_path(top_level).metadata().ok().filter(|stat| stat.len() >= MIN_INDEX_BYTES) else {
        return read_index_entries(top_level, is_selected);
    };
    // A run can set the modification time, but not the change time.
    let index_version = (stat.dev(), stat.ino(), stat.len(), stat.ctime(), stat.ctime_nsec());
    let mut hasher = DefaultHasher::new();
    (index_version, selector_inputs, env!("CARGO_PKG_VERSION")).hash(&mut hasher);
    let key = hasher.finish();
    if let Ok(Some(bytes)) = read_bounded_file(cache_path)
        && let Ok(cached) = serde_json::from_slice::<CachedEntries>(&bytes)
        && cached.key == key
    {
        return cached.entries;
    }
    log::debug!("parsing the index of {}", Escaped(top_level));
    let cached = CachedEntries { key, entries: read_index_entries(top_level, is_selected) };
    if cached.entries.len() <= MAX_ENTRY_COUNT
        && let Ok(bytes) = serde_json::to_vec(&cached)
        && let Err(error) = replace_file(cache_path, &bytes)
    {
        log::debug!("cannot write {}: {error}", Escaped(cache_path));
    }
    cached.entries
}
