//! A rename onto a file that has a validator. git ends each change to its config with one.

use crate::broker::authorize::overrides::{Override, Restriction};
use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry};
use crate::broker::protection::contents::FileContents;
use crate::broker::protection::credentials::deny_if_redacted;
use crate::broker::protection::format::ProtectedFormat;
use crate::broker::protection::git_directory::check_layout_change;
use crate::broker::protection::state::ProtectionState;
use crate::broker::protection::validation::validate_contents;
use crate::broker::reply::{HandlerError, HandlerResult, Reply};
use crate::config::builtin::PROTECTED;
use crate::git::config::parse_config;
use crate::policy::Rights;
use crate::protocol::ask_details::{AskDetails, FileChange};
use nix::errno::Errno;
use std::path::{Path, PathBuf};

/// Validates the contents of `source` and installs them at `destination`. Returns None if the rename needs no
/// validation, and is left to the caller. The caller holds `LockLevel::Exclusive`.
pub fn try_validated_rename(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
) -> HandlerResult<Option<Reply>> {
    let Some(format) = ProtectedFormat::detect_git_format(destination.path()) else { return Ok(None) };
    if source.has_trailing_slash || destination.has_trailing_slash || source.path() == destination.path() {
        return Ok(None);
    }
    let Ok(mut contents) = FileContents::read_entry(source) else { return Ok(None) };
    let (old_contents, target) = match FileContents::read_entry(destination) {
        Ok(old_contents) => (Some(old_contents), AccessTarget::from_existing_entry(destination, false)),
        Err(Errno::ENOENT) => (None, AccessTarget::from_new_entry(destination, false)),
        Err(_) => return Ok(None),
    };
    let old_bytes = old_contents.as_ref().map_or(&[][..], |old_contents| &old_contents.bytes);

    let authorizer = context.authorizer();
    let protection = filesystem.protection();
    let describe_ask = || {
        let old_bytes = old_contents.as_ref().map(|_| old_bytes);
        let change = FileChange::new(destination.path(), old_bytes, Some(&contents.bytes));
        // A diff would show the credentials that the command sees redacted.
        let is_displayable = !format.has_credentials(old_bytes.unwrap_or_default());
        let details = AskDetails::from_files(is_displayable.then_some(change)).with_operation("update");
        match find_new_hook_directory(protection, destination.path(), old_bytes.unwrap_or_default(), &contents.bytes) {
            Some(directory) => {
                details.with_reason(format_args!("this also lets the caller install hooks in {}", directory.display()))
            }
            None => details,
        }
    };
    let destination_result = match authorizer.with_details(&describe_ask).authorize_path(Rights::WRITE, target) {
        Err(HandlerError::Errno(errno)) => return Err(errno.into()),
        result => result,
    };
    deny_if_redacted(context, protection, source)?;
    let source_permit = authorizer.authorize_path(Rights::FILE, AccessTarget::from_existing_entry(source, false))?;
    // Where no protection applies, or a runtime rule approves the path, there is nothing to validate.
    let path_decision = context.evaluator().evaluate_path(Rights::WRITE, target);
    if !format.has_credentials(old_bytes) && path_decision.is_allowed() {
        return Ok(None);
    }
    match format.restore_credentials(old_bytes, &contents.bytes) {
        Ok(restored_bytes) => contents.bytes = restored_bytes,
        // No approval lets a placeholder replace a credential.
        Err(error) => {
            context.reporter().report_validation_failure(destination.path(), &error);
            return authorizer.restrict_write(destination.path(), Restriction::RedactedFile).map(|()| None);
        }
    }
    let is_approved = destination_result.is_ok() && !path_decision.is_allowed();
    let hook_directory = is_approved
        .then(|| find_new_hook_directory(protection, destination.path(), old_bytes, &contents.bytes))
        .flatten();
    let destination_permit = destination_result.or_else(|needs_approval| {
        let evaluator = context.evaluator();
        if !evaluator.is_only_protected(target) {
            return Err(needs_approval);
        }
        if let Err(error) = validate_contents(evaluator, protection, &format, destination, old_bytes, &contents.bytes) {
            context.reporter().report_validation_failure(destination.path(), &error);
            return Err(needs_approval);
        }
        evaluator.authorize_write(target, Some(Override::ValidatedContents)).ok_or(needs_approval)
    })?;
    check_layout_change(context, filesystem, destination)?;

    contents.mode = old_contents.map_or(contents.mode, |old_contents| old_contents.mode);
    let mutation = Mutation::RenameByCopy { source, destination, contents: &contents };
    let authorized = authorize_mutation(mutation, &[source_permit, destination_permit])?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorized)?;
    if let Some(directory) = hook_directory {
        authorizer.approve_hook_directory(directory);
    }
    authorizer.finish_atomic_saves(source.path(), Some(destination.path()));
    Ok(Some(Reply::SUCCESS))
}

/// The missing directory of a hook manager that the change of the config at `path` makes git use.
fn find_new_hook_directory(
    protection: &ProtectionState,
    path: &Path,
    old_bytes: &[u8],
    new_bytes: &[u8],
) -> Option<PathBuf> {
    let find_hooks_path = |bytes| {
        let setting = parse_config(bytes)?.into_iter().rfind(|setting| setting.has_key("core", "hookspath"))?;
        Some(protection.workspace().join(setting.get_value()))
    };
    let hooks_path = find_hooks_path(new_bytes).filter(|_| path == protection.git_config())?;
    if find_hooks_path(old_bytes).as_ref() == Some(&hooks_path) {
        return None;
    }
    // The setting names the generated directory or its parent.
    let directory = PROTECTED.generated_hook_directories.iter().map(Path::new).find_map(|name| {
        let child = hooks_path.join(name.file_name()?);
        [hooks_path.clone(), child].into_iter().find(|directory| directory.ends_with(name))
    })?;
    directory.symlink_metadata().is_err().then_some(directory)
}
