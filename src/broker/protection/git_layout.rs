//! Recognizes git directories of any name by their entries.
//!
//! A path pattern can match only the name `.git`. For any other directory that git would accept, the broker applies
//! the same rules.

use crate::plan::is_case_insensitive;
use crate::policy::{CaseMode, Decision, PathRequest, Policy, Rights, Verdict};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::fstatat;
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The entries by which git recognizes a git directory, or the common directory of a linked worktree.
pub(super) const MARKER_NAMES: [&str; 5] = ["HEAD", "objects", "refs", "worktrees", "commondir"];
const CONFIG_NAMES: [&str; 2] = ["config", "config.worktree"];

/// Whether a case-insensitive filesystem treats `name` as one of `candidates`.
fn matches_folded(name: &OsStr, candidates: &[&str]) -> bool {
    let is_candidate = |name: &[u8]| candidates.iter().any(|candidate| name.eq_ignore_ascii_case(candidate.as_bytes()));
    let name = name.as_bytes();
    if name.is_ascii() { is_candidate(name) } else { is_candidate(&CaseMode::Folded.to_key(name)) }
}

/// Whether the filesystem of `path` treats its last component as `expected`.
pub(super) fn has_file_name(path: &Path, expected: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name == expected || matches_folded(name, &[expected]) && is_case_insensitive(path))
}

pub fn is_marker_name(name: &OsStr) -> bool {
    matches_folded(name, &MARKER_NAMES)
}

pub(super) fn is_config_name(name: &OsStr) -> bool {
    matches_folded(name, &CONFIG_NAMES)
}

/// Whether a change at `path` can make a directory a git directory, or has a verdict that depends on that. Such a
/// change needs `LockLevel::Exclusive`.
pub fn is_layout_sensitive(path: &Path) -> bool {
    // This runs for every write, and splitting bytes is faster than `Path::components`.
    let names = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/');
    let mut names = names.filter(|name| !matches!(*name, b"" | b".")).map(OsStr::from_bytes).peekable();
    names.peek().is_some_and(|name| is_marker_name(name) || is_config_name(name) || matches_folded(name, &[".git"]))
        || names.any(|name| matches_folded(name, &["hooks"]))
}

/// Whether `path` is beneath `.git/modules` or `.git/worktrees`, where gitfiles point.
pub(super) fn is_in_linked_directories(path: &Path) -> bool {
    let mut adjacent_names = path.iter().zip(path.iter().skip(1));
    adjacent_names
        .any(|(parent, child)| matches_folded(parent, &[".git"]) && matches_folded(child, &["modules", "worktrees"]))
}

/// Whether `directory`, relative to `base`, has the entries of a git directory once `added_name` is among them.
///
/// Only their existence counts. Their types and permissions can change without a syscall that takes the lock.
pub fn has_git_layout(base: BorrowedFd, directory: &Path, added_name: Option<&str>) -> nix::Result<bool> {
    let has_entry = |name: &str| match fstatat(base, &directory.join(name), AtFlags::AT_SYMLINK_NOFOLLOW) {
        _ if added_name == Some(name) => Ok(true),
        Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(false),
        result => result.map(|_| true),
    };
    let has_head = has_entry("HEAD")?;
    Ok(has_head && has_entry("commondir")?
        || has_entry("objects")? && has_entry("refs")? && (has_head || has_entry("worktrees")?))
}

/// Whether the parent of `path` is a git directory. True if that cannot be determined.
pub(super) fn is_in_git_directory(path: &Path) -> bool {
    let added_name = has_file_name(path, "commondir").then_some("commondir");
    path.parent().is_some_and(|parent| {
        has_file_name(parent, ".git") || has_git_layout(AT_FDCWD, parent, added_name) != Ok(false)
    })
}

/// Whether `path` is the `hooks` entry of a git directory.
pub(super) fn is_hooks_directory(path: &Path) -> bool {
    has_file_name(path, "hooks") && is_in_git_directory(path)
}

/// The decision on `path` under the protection of `.git/config` in its parent, or None for an allow. `unprotect`
/// entries and approvals apply by the real path.
pub fn decide_as_config<'p>(policy: &'p Policy, path: &Path) -> Option<Decision<'p>> {
    decide_as_git_file(policy, path.parent()?, "config".as_ref(), path)
}

/// As [`decide_as_config`], under the protection of `directory/.git/equivalent`. `path` is beneath `directory`.
fn decide_as_git_file<'p>(
    policy: &'p Policy,
    directory: &Path,
    equivalent: &Path,
    path: &Path,
) -> Option<Decision<'p>> {
    let equivalent_path = directory.join(".git").join(equivalent);
    let relative_path = path.strip_prefix(directory).ok()?;
    let decisions = policy.iter_chain().filter_map(|policy| {
        let equivalent_cursor = policy.create_cursor(&equivalent_path, false, CaseMode::Exact);
        let (rule_index, _) = equivalent_cursor.list_restrictions().find(|(_, rule)| rule.is_git_protection())?;
        let mut cursor = policy.create_cursor(directory, true, CaseMode::Exact).with_matched_rule(rule_index);
        for name in relative_path {
            cursor = cursor.descend(name.as_bytes(), false);
        }
        Some(cursor.decide(Rights::WRITE, true))
    });
    decisions.filter(|decision| decision.verdict != Verdict::Allow).reduce(Decision::select_stricter)
}

/// The decision on writing `path`, if it is a protected file of a git directory that no pattern matches.
pub fn decide_by_layout<'p>(policy: &'p Policy, path: &Path) -> Option<Decision<'p>> {
    if !is_layout_sensitive(path) {
        return None;
    }
    if CONFIG_NAMES.iter().chain(&["commondir"]).any(|name| has_file_name(path, name))
        && is_in_git_directory(path)
        && let Some(decision) = decide_as_config(policy, path)
    {
        return Some(decision);
    }
    path.ancestors().skip(1).filter(|ancestor| is_hooks_directory(ancestor)).find_map(|hooks_directory| {
        let equivalent = Path::new("hooks").join(path.strip_prefix(hooks_directory).ok()?);
        decide_as_git_file(policy, hooks_directory.parent()?, &equivalent, path)
    })
}

/// Whether only [`decide_by_layout`] can restrict `path`. The run can write any contents there while the layout is
/// incomplete, so earlier contents of that path are not trusted.
pub fn depends_on_layout(policy: &Policy, path: &Path) -> bool {
    let request = PathRequest::new(Rights::WRITE, path, false);
    is_layout_sensitive(path) && policy.decide_path(request, &[], || true, is_case_insensitive).is_allowed()
}

/// Whether a symlink that moved from `old_path` to `new_path` would enter a directory that gitfiles point to.
pub fn enters_linked_directories(policy: &Policy, old_path: &Path, new_path: &Path) -> bool {
    let is_protected = |path| is_in_linked_directories(path) && decide_as_config(policy, path).is_some();
    is_protected(new_path) && !is_protected(old_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_configs_and_hooks_are_layout_sensitive_in_any_case() {
        for path in ["/w/HEAD", "/w/head", "/w/.git", "/w/CONFIG", "/w/hooks", "/w/hooks/a/b", "/w/hoo\u{212a}s/a"] {
            assert!(is_layout_sensitive(path.as_ref()), "{path}");
        }
        for path in ["/", "/w/src/main.rs", "/w/config/a", "/w/.git/index", "/w/webhooks/a"] {
            assert!(!is_layout_sensitive(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn directory_has_a_git_layout_once_its_last_marker_is_added() {
        let directory = tempfile::tempdir().unwrap();
        let has_layout = |added_name| has_git_layout(AT_FDCWD, directory.path(), added_name).unwrap();
        std::fs::create_dir(directory.path().join("objects")).unwrap();
        assert!(!has_layout(Some("HEAD")));
        std::fs::create_dir(directory.path().join("refs")).unwrap();
        assert!(!has_layout(None));
        assert!(has_layout(Some("HEAD")));
    }
}
