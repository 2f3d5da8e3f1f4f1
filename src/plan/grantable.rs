//! The part of the broker's domain that serves live grants.
//!
//! A Landlock domain cannot be widened, so it must cover at launch what may be granted later. Landlock cannot exclude
//! a path from a tree, so each ancestor of a credential store is listed, and its other entries are granted instead.

use super::grant::{GrantAccess, LandlockGrant};
use crate::config::approval_data::list_excluded_directories;
use crate::config::ecosystems::served_files::list_served_paths;
use crate::config::run_paths::RunPaths;
use crate::policy::{CaseMode, Layer, PathCursor, Policy, Rights, Verdict, is_beneath};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

/// Bounds the launch time in a home directory with many entries. The remaining ones cannot be granted live.
const MAX_ENTRIES_PER_DIRECTORY: usize = 512;

pub(super) fn list_grantable_paths(policy: &Policy, run_paths: &RunPaths) -> Vec<LandlockGrant> {
    let excluded_paths = [list_excluded_directories(run_paths), list_served_paths(run_paths)].concat();
    let built_in_denies =
        policy.rules().iter().filter(|rule| rule.verdict == Verdict::Deny && rule.source.layer == Layer::BuiltIn);
    let denied_patterns = built_in_denies
        .filter_map(|rule| rule.as_path_rule())
        .filter(|(rights, _)| rights.intersects(Rights::READ))
        .flat_map(|(_, patterns)| patterns.iter().filter(|pattern| !pattern.is_unanchored()));
    let denied_parents = denied_patterns
        .filter_map(|pattern| if pattern.segments.is_empty() { pattern.root.parent() } else { Some(&*pattern.root) });
    let mut listed_directories =
        Vec::from_iter(denied_parents.chain(excluded_paths.iter().filter_map(|path| path.parent())));
    listed_directories.sort_unstable_by_key(|path| path.as_os_str());
    listed_directories.dedup_by_key(|path| path.as_os_str());
    let mut collector = GrantCollector { excluded_paths: &excluded_paths, listed_directories, grants: Vec::new() };
    let root = Path::new("/");
    collector.add_entries(root, &policy.create_cursor(root, true, CaseMode::Exact));
    collector.grants
}

struct GrantCollector<'a> {
    excluded_paths: &'a [PathBuf],
    /// These directories and their ancestors contain an excluded path, or could later.
    listed_directories: Vec<&'a Path>,
    grants: Vec<LandlockGrant>,
}

impl GrantCollector<'_> {
    /// A symlink needs no grant, because rules match resolved paths.
    fn add_entries(&mut self, directory: &Path, cursor: &PathCursor) {
        let listed_directories =
            Vec::from_iter(self.listed_directories.iter().copied().filter(|listed| is_beneath(listed, directory)));
        let mut granted_count = 0;
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let (path, Ok(file_type)) = (entry.path(), entry.file_type()) else { continue };
            let is_listed = file_type.is_dir() && listed_directories.iter().any(|listed| is_beneath(listed, &path));
            let is_excluded = self.excluded_paths.iter().any(|excluded| is_beneath(&path, excluded));
            if is_excluded || !is_listed && granted_count >= MAX_ENTRIES_PER_DIRECTORY {
                continue;
            }
            let cursor = cursor.descend(entry.file_name().as_bytes(), file_type.is_dir());
            let accesses: &[GrantAccess] = if cursor.decide(Rights::READ, false).is_explicit_deny() {
                &[]
            } else if is_listed {
                self.add_entries(&path, &cursor);
                &[]
            } else if file_type.is_socket() {
                &[GrantAccess::Connect]
            } else if file_type.is_dir() && !cursor.list_restrictions().any(|(_, rule)| rule.is_protection()) {
                &[GrantAccess::Write, GrantAccess::Connect]
            } else if file_type.is_dir() || file_type.is_file() {
                // Replacing a file needs a right on its directory, and a protected directory is executed at login.
                &[GrantAccess::Read]
            } else {
                &[]
            };
            granted_count += usize::from(!accesses.is_empty());
            self.grants.extend(accesses.iter().map(|&access| LandlockGrant { path: path.clone(), access }));
        }
    }
}
