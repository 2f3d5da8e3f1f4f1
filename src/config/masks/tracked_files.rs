//! Determines which files count as tracked by git, and so are exempt from masks.
//!
//! A run can add any path to the index without reading the file. So a path counts only if it was in the index at the
//! repository's first launch, or once a launch has found the file equal to its blob. Those paths are stored.

use super::examples::has_example_name;
use super::index_cache::read_cached_entries;
use super::matching::MaskedNames;
use crate::config::run_paths::{RunPaths, compute_workspace_key};
use crate::git::repository::{Repository, find_top_level};
use crate::output::replace_file;
use crate::sys::create_private_directory;
use crate::sys::paths::read_bounded_file;
use crate::text::Escaped;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const FORMAT_VERSION: u32 = 1;
/// The subdirectory of `RunPaths::state` that has a record for each repository, and the caches of large indexes.
const STORE_DIRECTORY: &str = "tracked";

#[derive(Serialize, Deserialize)]
struct TrackedFilesRecord {
    version: u32,
    /// Absolute, because linked worktrees share the record.
    paths: BTreeSet<PathBuf>,
}

/// None if the file does not exist. An invalid file has no paths.
fn read_record(path: &Path) -> Option<BTreeSet<PathBuf>> {
    let bytes = read_bounded_file(path).unwrap_or(Some(Vec::new()))?;
    let record = serde_json::from_slice::<TrackedFilesRecord>(&bytes).ok();
    Some(record.filter(|record| record.version == FORMAT_VERSION).map(|record| record.paths).unwrap_or_default())
}

fn write_record(run_paths: &RunPaths, path: &Path, mut paths: BTreeSet<PathBuf>) -> io::Result<()> {
    paths.retain(|path| path.to_str().is_some());
    create_private_directory(&run_paths.state)?;
    create_private_directory(&run_paths.state.join(STORE_DIRECTORY))?;
    replace_file(path, &serde_json::to_vec(&TrackedFilesRecord { version: FORMAT_VERSION, paths })?)
}

/// The tracked files of the workspace's checkout that satisfy `is_selected`, among examples and those that `names`
/// may match. Only an outermost run updates the record, because a command can start a sub-run at any time.
pub(super) fn list_tracked_files(
    run_paths: &RunPaths,
    is_outermost_run: bool,
    names: &MaskedNames,
    is_selected: impl Fn(&Path) -> bool,
) -> Vec<PathBuf> {
    let top_level = find_top_level(&run_paths.workspace).unwrap_or(&run_paths.workspace);
    let key = compute_workspace_key(&Repository::discover(top_level).common_directory);
    let record_path = run_paths.state.join(STORE_DIRECTORY).join(key + ".json");
    let record = read_record(&record_path);
    // A run in an outer repository could have written this index.
    let is_first_launch = record.is_none() && run_paths.outermost_repository == top_level;
    let (previous_paths, mut recorded_paths): (BTreeSet<_>, BTreeSet<_>) =
        record.iter().flatten().cloned().partition(|path| path.starts_with(top_level));
    let previous_names = BTreeSet::from_iter(
        previous_paths.iter().filter_map(|path| Some(path.strip_prefix(top_level).ok()?.as_os_str().as_bytes())),
    );
    let is_candidate = |name: &[u8]| {
        let path = Path::new(OsStr::from_bytes(name));
        names.may_match(path) || has_example_name(path) || previous_names.contains(name)
    };
    let cache_path = record_path.with_file_name(compute_workspace_key(top_level) + ".index.json");

    let mut tracked_paths = Vec::new();
    for entry in read_cached_entries(&cache_path, top_level, (names, &previous_names), is_candidate) {
        let path = top_level.join(OsStr::from_bytes(&entry.path));
        let is_unmodified = || matches!(read_bounded_file(&path), Ok(Some(bytes)) if entry.has_contents(&bytes));
        let is_exempt = is_selected(&path) && (is_first_launch || previous_paths.contains(&path) || is_unmodified());
        if is_exempt || previous_paths.contains(&path) {
            recorded_paths.insert(path.clone());
        }
        tracked_paths.extend(is_exempt.then_some(path));
    }
    if record.as_ref().is_none_or(|record| is_outermost_run && *record != recorded_paths)
        && let Err(error) = write_record(run_paths, &record_path, recorded_paths)
    {
        log::debug!("cannot write {}: {error}", Escaped(&record_path));
        // Without a record, every launch would count as the first.
        if is_first_launch {
            return Vec::new();
        }
    }
    tracked_paths
}
