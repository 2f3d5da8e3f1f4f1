//! Finds the worktrees of a repository, and relocates patterns from the workspace into them.

use super::builtin::BASE;
use crate::git::repository::get_main_worktree;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::Segment;
use crate::policy::{PathPattern, normalize_path};
use crate::sys::paths::read_bounded_file;
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Returns each linked worktree that is registered in `git_directory`, and the main worktree.
pub(super) fn list_existing_worktrees(git_directory: &Path) -> Vec<PathBuf> {
    let entries = git_directory.join("worktrees").read_dir().into_iter().flatten().flatten();
    let linked_worktrees = entries.filter_map(|entry| {
        let gitfile_path = read_bounded_file(&entry.path().join("gitdir")).ok()??;
        let gitfile_path = entry.path().join(OsStr::from_bytes(gitfile_path.trim_ascii()));
        Some(canonicalize_existing_prefix(&normalize_path(gitfile_path.parent()?)))
    });
    linked_worktrees.chain(get_main_worktree(git_directory).map(PathBuf::from)).collect()
}

/// Returns the patterns of the worktrees that agents create during a run.
pub(super) fn list_future_worktrees(workspace: &Path) -> impl Iterator<Item = PathPattern> {
    BASE.worktree_patterns.iter().filter_map(|text| PathPattern::parse(workspace, text).ok())
}

/// Relocates `pattern`, whose root is `relative_root` in the workspace, to the same relative path in `worktree`.
pub(super) fn join_pattern(worktree: &PathPattern, relative_root: &Path, pattern: &PathPattern) -> PathPattern {
    if worktree.segments.is_empty() {
        return PathPattern { root: normalize_path(&worktree.root.join(relative_root)), ..pattern.clone() };
    }
    let root_segments =
        relative_root.iter().map(|name| Segment::Component(ComponentPattern::Literal(name.as_bytes().into())));
    let segments = worktree.segments.iter().cloned().chain(root_segments).chain(pattern.segments.iter().cloned());
    PathPattern { root: worktree.root.clone(), segments: segments.collect(), ..*pattern }
}
