//! Checks the changes that would create a git directory, or redirect git to other hooks or another config.
//!
//! Call each function before the change, under the lock on its entry.

use crate::broker::authorize::overrides::{Override, Restriction};
use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry, get_file_type, list_directory};
use crate::broker::protection::contents::FileContents;
use crate::broker::protection::format::ProtectedFormat;
use crate::broker::protection::git_layout::{
    MARKER_NAMES, decide_as_config, has_file_name, has_git_layout, is_hooks_directory, is_in_linked_directories,
};
use crate::broker::protection::state::ProtectionState;
use crate::broker::protection::submodules::{contains_submodule_config, list_submodule_checkouts};
use crate::broker::protection::validation::validate_contents;
use crate::broker::protection::validation_error::ValidationError;
use crate::broker::reply::HandlerResult;
use crate::policy::{Policy, Rights};
use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Requires an approval for `path`, if git directories are protected there. `reason` is shown beside the request.
fn require_git_approval(context: &SyscallContext, path: &Path, reason: ValidationError) -> HandlerResult<()> {
    let Some(decision) = decide_as_config(context.policy(), path) else { return Ok(()) };
    context.reporter().report_validation_failure(path, &reason);
    context.authorizer().restrict_write(path, Restriction::GitLayout(decision))
}

/// Whether creating `entry` completes a git directory that is not named `.git`.
pub fn completes_git_layout(entry: &ResolvedEntry) -> nix::Result<bool> {
    let path = entry.path();
    let Some(marker) = MARKER_NAMES.into_iter().find(|marker| has_file_name(path, marker)) else { return Ok(false) };
    let has_layout = |added_name| has_git_layout(entry.directory.as_fd(), ".".as_ref(), added_name);
    let is_in_dot_git = path.parent().is_some_and(|parent| has_file_name(parent, ".git"));
    Ok(!is_in_dot_git && has_layout(Some(marker))? && !has_layout(None)?)
}

/// If creating `entry` completes a git directory, the config and hooks already in that directory must be inert.
pub fn check_layout_change(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    entry: &ResolvedEntry,
) -> HandlerResult<()> {
    let path = entry.path();
    if !completes_git_layout(entry)? {
        return Ok(());
    }
    for (name, format) in [
        ("config", ProtectedFormat::GitConfig),
        ("config.worktree", ProtectedFormat::GitConfig),
        ("commondir", ProtectedFormat::CommonDirectory),
    ] {
        check_existing_file(context, filesystem, &entry.get_sibling(name)?, &format)?;
    }
    match list_directory(entry.directory.as_fd(), "hooks".as_ref()) {
        Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
        Ok(hooks) if hooks.iter().all(|hook| hook.name.as_bytes().ends_with(b".sample")) => Ok(()),
        _ => require_git_approval(context, &path.with_file_name("hooks"), ValidationError::HooksInNewGitDirectory),
    }
}

/// Validates `entry`, which is about to come under git's protection, and copies it to a new inode.
fn check_existing_file(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    entry: &ResolvedEntry,
    format: &ProtectedFormat,
) -> HandlerResult<()> {
    if entry.stat() == Err(Errno::ENOENT) || decide_as_config(context.policy(), entry.path()).is_none() {
        return Ok(());
    }
    let evaluator = context.evaluator();
    let target = AccessTarget::from_existing_entry(entry, false);
    // Replacing the inode of a denied file would lose its owner, xattrs and hard links.
    if evaluator.evaluate_path(Rights::WRITE, target).decision.is_explicit_deny() {
        context.authorizer().authorize_path(Rights::WRITE, target)?;
    }
    let Ok(contents) = FileContents::read_entry(entry) else {
        return require_git_approval(context, entry.path(), ValidationError::UnreadableFile);
    };
    if let Err(error) = validate_contents(evaluator, filesystem.protection(), format, entry, &[], &contents.bytes) {
        require_git_approval(context, entry.path(), error)?;
    }
    // The command may have a descriptor or a hard link for the old inode.
    let permit = evaluator.authorize_write(target, Some(Override::IdenticalContents));
    let authorized = authorize_mutation(Mutation::ReplaceInode { entry, contents: &contents }, permit.as_slice())?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorized).map(drop)
}

/// Checks a symlink that is about to be created at `path`, or moved there. `target` is None if it is unknown.
pub fn check_new_symlink(
    context: &SyscallContext,
    protection: &ProtectionState,
    path: &Path,
    target: Option<&[u8]>,
) -> HandlerResult<()> {
    let reason = find_symlink_error(context.policy(), protection, path, target)?;
    reason.map_or(Ok(()), |reason| require_git_approval(context, path, reason))
}

/// Whether [`check_new_symlink`] succeeds without an approval.
pub fn is_inert_symlink(policy: &Policy, protection: &ProtectionState, path: &Path, target: &[u8]) -> bool {
    matches!(find_symlink_error(policy, protection, path, Some(target)), Ok(None))
}

fn find_symlink_error(
    policy: &Policy,
    protection: &ProtectionState,
    path: &Path,
    target: Option<&[u8]>,
) -> HandlerResult<Option<ValidationError>> {
    // `git init` probes for symlink support with a symlink to a sibling, which cannot lead out of its directory.
    let is_to_sibling = target.is_some_and(|target| !target.contains(&b'/') && !matches!(target, b"." | b".."));
    let reason = if is_hooks_directory(path) {
        ValidationError::HooksSymlink
    } else if is_in_linked_directories(path) && !is_to_sibling
        || !protection.gitfile_targets().list_targets_beneath(path)?.is_empty()
    {
        ValidationError::SymlinkInGitfileTarget
    } else if !list_submodule_checkouts(policy, protection, path).is_empty() {
        ValidationError::SymlinkInSubmoduleCheckout
    } else {
        return Ok(None);
    };
    Ok(Some(reason))
}

/// Checks the rename of the directory `source` against git's layout at both paths.
pub fn check_git_directory_rename(
    context: &SyscallContext,
    protection: &ProtectionState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
) -> HandlerResult<()> {
    let new_path = destination.path();
    if is_hooks_directory(new_path) {
        require_git_approval(context, new_path, ValidationError::HooksDirectory)?;
    }
    if contains_submodule_config(protection, source.path()) {
        require_git_approval(context, new_path, ValidationError::MovedSubmoduleConfig)?;
    }
    if changes_common_directory(source, new_path)? {
        require_git_approval(context, new_path, ValidationError::MovedCommonDirectory)?;
    }
    let is_symlink = |path: &Path| match fstatat(&source.directory, path, AtFlags::AT_SYMLINK_NOFOLLOW) {
        Ok(stat) => get_file_type(&stat) == libc::S_IFLNK,
        Err(errno) => !matches!(errno, Errno::ENOENT | Errno::ENOTDIR),
    };
    let mut referenced_paths = protection.gitfile_targets().list_targets_beneath(new_path)?;
    referenced_paths.extend(list_submodule_checkouts(context.policy(), protection, new_path));
    if referenced_paths.iter().any(|relative| Path::new(&source.name).join(relative).ancestors().any(is_symlink)) {
        require_git_approval(context, new_path, ValidationError::SymlinkInRenamedDirectory)?;
    }
    Ok(())
}

/// Whether renaming `source` to `new_path` moves a worktree's `commondir`, which is a relative path.
fn changes_common_directory(source: &ResolvedEntry, new_path: &Path) -> nix::Result<bool> {
    let mut directories = Vec::new();
    // `../..` is the same from any name in one parent.
    if source.path().parent() != new_path.parent() {
        directories.push(PathBuf::from(&source.name));
    }
    if has_file_name(source.path(), "worktrees") {
        let children = list_directory(source.directory.as_fd(), source.name.as_ref())?;
        directories.extend(children.iter().map(|child| Path::new(&source.name).join(&child.name)));
    }
    let may_exist = |path: PathBuf| {
        !matches!(fstatat(&source.directory, &path, AtFlags::AT_SYMLINK_NOFOLLOW), Err(Errno::ENOENT | Errno::ENOTDIR))
    };
    Ok(directories.iter().any(|directory| may_exist(directory.join("commondir")) && may_exist(directory.join("HEAD"))))
}
