//! Stores the digests of the contents that the user has had or has approved at a workspace's restricted paths.
//!
//! The file is a sequence of digests, oldest first. Its directory names the version of the format.

use crate::config::run_paths::{RunPaths, compute_workspace_key};
use crate::protocol::messages::ContentsDigest;
use crate::sys;
use rustc_hash::FxHashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

/// The oldest digests beyond this many are dropped, and their contents need an approval again.
const MAX_DIGEST_COUNT: usize = 32_768;

fn get_store_path(run_paths: &RunPaths) -> PathBuf {
    run_paths.state.join("known-contents-1").join(compute_workspace_key(&run_paths.workspace))
}

/// Returns those of `digests` that are stored.
pub(super) fn find_known_contents(run_paths: &RunPaths, mut digests: Vec<ContentsDigest>) -> Vec<ContentsDigest> {
    let bytes = std::fs::read(get_store_path(run_paths)).unwrap_or_default();
    let stored_digests = FxHashSet::<&ContentsDigest>::from_iter(bytes.as_chunks().0);
    digests.retain(|digest| stored_digests.contains(digest));
    digests
}

/// A failure only causes another approval request later.
pub(super) fn store_known_contents(run_paths: &RunPaths, digests: &[ContentsDigest]) {
    if let Err(error) = append_digests(run_paths, digests) {
        log::debug!("cannot store the digests of known contents: {error}");
    }
}

fn append_digests(run_paths: &RunPaths, digests: &[ContentsDigest]) -> io::Result<()> {
    let path = get_store_path(run_paths);
    sys::create_private_directory(path.parent().unwrap_or(&path))?;
    let mut file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
    file.lock()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let mut seen_digests = FxHashSet::default();
    let newest_first = bytes.as_chunks().0.iter().chain(digests).rev().filter(|digest| seen_digests.insert(**digest));
    let mut kept_digests = Vec::from_iter(newest_first.take(MAX_DIGEST_COUNT).copied());
    kept_digests.reverse();
    file.write_all_at(kept_digests.as_flattened(), 0)?;
    file.set_len(kept_digests.as_flattened().len() as u64)
}
