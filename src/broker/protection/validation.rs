//! Content validation: a change to a protected file needs no approval if its new contents are inert.
//!
//! The command may keep a descriptor or a hard link for the file that it wrote. So the validated bytes are always
//! installed in a new inode.

use crate::broker::authorize::evaluator::PathEvaluator;
use crate::broker::path::file_id::FileId;
use crate::broker::path::resolved::ResolvedEntry;
use crate::broker::protection::agent_settings::validate_settings;
use crate::broker::protection::contents::FileContents;
use crate::broker::protection::format::ProtectedFormat;
use crate::broker::protection::state::ProtectionState;
use crate::broker::protection::validation_error::ValidationError;
use crate::broker::protection::{gitfile, submodules};
use crate::git::config_validation::{ChangeContext, validate_change_in};
use std::os::fd::AsFd;

/// Whether `entry` is one of git's files, and would be inert as a new file that contains `bytes`.
pub fn is_inert_git_file(
    evaluator: PathEvaluator,
    protection: &ProtectionState,
    entry: &ResolvedEntry,
    bytes: &[u8],
) -> bool {
    ProtectedFormat::detect_git_format(entry.path())
        .is_some_and(|format| validate_contents(evaluator, protection, &format, entry, &[], bytes).is_ok())
}

/// Succeeds if changing `entry` from `old_bytes` to `new_bytes` is inert. The caller holds `LockLevel::Exclusive`.
pub(super) fn validate_contents(
    evaluator: PathEvaluator,
    protection: &ProtectionState,
    format: &ProtectedFormat,
    entry: &ResolvedEntry,
    old_bytes: &[u8],
    new_bytes: &[u8],
) -> Result<(), ValidationError> {
    let path = entry.path();
    match format {
        ProtectedFormat::GitConfig => {
            let directory = FileId::from_fd(entry.directory.as_fd()).ok_or(ValidationError::UnidentifiedDirectory)?;
            let initial_bytes = protection.get_initial_config(directory, &entry.name, old_bytes);
            let is_worktree_config = entry.name != *"config";
            let context =
                ChangeContext { git_directory: path.parent(), initial: Some(&initial_bytes), is_worktree_config };
            validate_change_in(context, old_bytes, new_bytes)?;
            submodules::validate_checkouts(evaluator, protection, path.parent().unwrap_or(path), old_bytes, new_bytes)
        }
        ProtectedFormat::Gitfile | ProtectedFormat::CommonDirectory
            if !old_bytes.is_empty() && old_bytes == new_bytes =>
        {
            Ok(())
        }
        ProtectedFormat::Gitfile if path.parent() == Some(protection.workspace()) => {
            Err(ValidationError::WorkspaceGitfile)
        }
        ProtectedFormat::Gitfile => gitfile::validate_gitfile(evaluator.policy(), protection, path, new_bytes),
        ProtectedFormat::CommonDirectory => gitfile::validate_common_directory(path, new_bytes),
        ProtectedFormat::AgentSettings(schema) => Ok(validate_settings(schema, old_bytes, new_bytes)?),
        // `Provenance::is_restoration` accepts a matching file before this call.
        ProtectedFormat::Restoration | ProtectedFormat::Masked(_) => Err(ValidationError::DiffersFromRemovedFile),
        ProtectedFormat::Replica(original) => match FileContents::read_path(original) {
            Ok(contents) if contents.bytes == new_bytes => Ok(()),
            _ => Err(ValidationError::DiffersFromOriginal(original.clone())),
        },
    }
}
