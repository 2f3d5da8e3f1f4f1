//! Validates the two files that point git at another directory: a `.git` file, and `commondir`.
//!
//! Either is inert if it can only ever lead to a directory whose config and hooks are validated.

use crate::broker::protection::git_layout::{decide_as_config, has_file_name, is_in_linked_directories};
use crate::broker::protection::state::ProtectionState;
use crate::broker::protection::validation_error::ValidationError;
use crate::config::references::checkouts::list_git_programs;
use crate::git::repository;
use crate::policy::{PathRequest, Policy, Request, Rights, Verdict, normalize_path};
use crate::sys::symlinks::has_no_symlinks;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// Whether `path` is `worktrees/NAME/FILE`.
pub(super) fn is_in_worktree_registration(path: &Path) -> bool {
    let mut directories = path.ancestors().skip(1);
    directories.next().is_some_and(|directory| !has_file_name(directory, ".git"))
        && directories.next().is_some_and(|parent| parent.ends_with("worktrees"))
}

pub(super) fn validate_common_directory(path: &Path, contents: &[u8]) -> Result<(), ValidationError> {
    let is_inert = is_in_worktree_registration(path) && matches!(contents, b"../..\n" | b"../..");
    if is_inert { Ok(()) } else { Err(ValidationError::InvalidCommonDirectory) }
}

/// The path in a gitfile, if git and sandrun cannot parse it differently.
fn parse_gitdir(contents: &[u8]) -> Option<&Path> {
    let line = contents.strip_prefix(b"gitdir: ")?;
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    (!line.iter().any(u8::is_ascii_control)).then(|| Path::new(OsStr::from_bytes(line)))
}

/// The repository whose config applies in `git_directory`.
fn get_common_directory(git_directory: &Path) -> &Path {
    let worktrees = git_directory.parent().filter(|parent| parent.ends_with("worktrees"));
    worktrees.and_then(Path::parent).unwrap_or(git_directory)
}

/// Whether `gitdir` is a normalized absolute path, or only ascends to a `.git` and descends from there. The latter
/// passes through no unprotected name that could become a symlink, wherever the checkout is moved.
fn is_direct_path(gitdir: &Path) -> bool {
    let mut descent = gitdir.components().skip_while(|component| *component == Component::ParentDir);
    descent.next().is_some_and(|first| first == Component::RootDir || first.as_os_str() == ".git")
        && descent.all(|component| matches!(component, Component::Normal(_)))
}

pub(super) fn validate_gitfile(
    policy: &Policy,
    protection: &ProtectionState,
    path: &Path,
    contents: &[u8],
) -> Result<(), ValidationError> {
    let checkout = path.parent().unwrap_or(path);
    let gitdir = parse_gitdir(contents).ok_or(ValidationError::MalformedGitfile)?;
    let target = normalize_path(&checkout.join(gitdir));
    let is_linked = if gitdir.is_absolute() {
        is_in_linked_directories(&target) || get_common_directory(&target) != target
    } else {
        is_in_linked_directories(&gitdir.iter().skip_while(|name| *name == "..").take(2).collect::<PathBuf>())
    };
    let is_protected =
        decide_as_config(policy, &target.join("config")).is_some_and(|decision| decision.verdict == Verdict::Ask);
    if !is_direct_path(gitdir) || !is_linked || !is_protected || !has_no_symlinks(&target) {
        return Err(ValidationError::UnprotectedGitfileTarget(gitdir.into()));
    }
    validate_relative_programs(policy, checkout, &target)?;
    let workspace_git_directory = protection.get_git_directory();
    if get_common_directory(&target) == workspace_git_directory {
        validate_hook_scripts(policy, protection.workspace(), checkout)?;
    }
    let is_in_workspace_repository =
        workspace_git_directory.ends_with(".git") && target.starts_with(workspace_git_directory);
    if gitdir.is_absolute() && !is_in_workspace_repository {
        protection.gitfile_targets().record_target(&target).map_err(ValidationError::UnrecordedGitfileTarget)?;
    }
    Ok(())
}

fn is_writable(policy: &Policy, path: &Path) -> bool {
    policy.decide(Request::Path(PathRequest::new(Rights::WRITE, path, false))).verdict == Verdict::Allow
}

/// The repository's hooks run the copies of their scripts in `checkout`, a new worktree, so those must be protected.
fn validate_hook_scripts(policy: &Policy, workspace: &Path, checkout: &Path) -> Result<(), ValidationError> {
    let is_exposed =
        |script: &&Path| is_writable(policy, &checkout.join(script)) && !is_writable(policy, &workspace.join(script));
    match list_git_programs(policy, workspace).find(is_exposed) {
        Some(script) => Err(ValidationError::WritableHookScript(script.into())),
        None => Ok(()),
    }
}

/// git resolves a relative `core.hooksPath` or `core.fsmonitor` in each checkout, so `checkout` could supply the
/// program.
fn validate_relative_programs(policy: &Policy, checkout: &Path, git_directory: &Path) -> Result<(), ValidationError> {
    let config_paths = [get_common_directory(git_directory).join("config"), git_directory.join("config.worktree")];
    for setting in config_paths.iter().flat_map(|path| repository::read_settings(path)) {
        let text = setting.get_value().as_bytes();
        let value = Path::new(OsStr::from_bytes(text.strip_prefix(b":(optional)").unwrap_or(text)));
        let program = match setting.key.as_str() {
            _ if setting.section != "core" || value.is_absolute() || value.starts_with("~") => continue,
            "hookspath" => value.join("post-index-change"),
            "fsmonitor" if value.as_os_str().as_bytes().contains(&b'/') => value.into(),
            _ => continue,
        };
        if is_writable(policy, &normalize_path(&checkout.join(program))) {
            return Err(ValidationError::WritableProgramSetting(setting.key.clone()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gitdir_must_be_a_single_line() {
        assert_eq!(parse_gitdir(b"gitdir: ../.git/modules/a\n"), Some(Path::new("../.git/modules/a")));
        assert_eq!(parse_gitdir(b"gitdir: a\r\n"), None);
        assert_eq!(parse_gitdir(b"gitdir: a\nb"), None);
    }

    #[test]
    fn relative_gitdir_may_only_ascend_to_a_git_directory() {
        assert!(is_direct_path("../../.git/modules/a".as_ref()));
        assert!(!is_direct_path("../other/.git/modules/a".as_ref()));
        assert!(!is_direct_path("/w/.git/modules/../../a".as_ref()));
    }

    #[test]
    fn commondir_is_inert_only_in_a_worktree_registration() {
        let validate = |path: &str, contents| validate_common_directory(path.as_ref(), contents).is_ok();
        assert!(validate("/w/.git/worktrees/a/commondir", b"../..\n"));
        assert!(!validate("/w/.git/worktrees/a/commondir", b"/other"));
        assert!(!validate("/w/.git/commondir", b"../.."));
    }
}
