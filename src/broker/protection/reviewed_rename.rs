//! A rename of a text file onto a path that needs an approval. The request shows the diff, and the bytes that it showed
//! are installed in a new inode, because the command could open the old one again. A file that is open for writing has
//! no final contents, and a copy would lose the later writes, so it is renamed without a diff.

use crate::broker::authorize::evaluator::PathEvaluator;
use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, RenameOperands, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry};
use crate::broker::protection::contents::{FileContents, open_entry};
use crate::broker::protection::credentials::is_redacted_entry;
use crate::broker::protection::git_directory::check_layout_change;
use crate::broker::reply::{HandlerResult, Reply};
use crate::policy::{Rights, Verdict};
use crate::protocol::ask_details::{AskDetails, FileChange};
use crate::sys;
use nix::errno::Errno;
use std::os::fd::AsFd;

/// Whether a file at `destination` needs an approval, so that a rename onto it needs `LockLevel::Exclusive`.
pub fn needs_review(evaluator: PathEvaluator, destination: &ResolvedEntry) -> bool {
    let target = AccessTarget::from_existing_entry(destination, false);
    evaluator.evaluate_path(Rights::WRITE, target).decision.verdict == Verdict::Ask
}

/// Returns None if the rename has no diff to show, and is left to the caller.
pub fn try_reviewed_rename(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
    operands: RenameOperands,
) -> HandlerResult<Option<Reply>> {
    let source_target = AccessTarget::from_existing_entry(source, false);
    let is_special = |entry: &ResolvedEntry| {
        entry.has_trailing_slash
            || filesystem.created_entries().is_top_level_entry(entry.path())
            || is_redacted_entry(context.policy(), filesystem.protection(), entry)
    };
    let source_decision = context.evaluator().evaluate_path(Rights::WRITE, source_target);
    let is_guarded_source = source_decision.decision.verdict == Verdict::Ask;
    if !needs_review(context.evaluator(), destination)
        || !(source_decision.is_allowed() || is_guarded_source)
        || operands.source.has_other_links
        || is_special(source)
        || is_special(destination)
    {
        return Ok(None);
    }
    filesystem.locks().wait_for_fd_copies();
    if operands.source.file_type != libc::S_IFREG
        || open_entry(source).and_then(|file| sys::check_no_writers(file.as_fd())).is_err()
    {
        return Ok(None);
    }
    let Some(contents) = FileContents::read_entry(source).ok().filter(|contents| !contents.bytes.contains(&0)) else {
        return Ok(None);
    };
    let (old_bytes, target, operation) = match FileContents::read_entry(destination) {
        Ok(old_contents) => {
            (Some(old_contents.bytes), AccessTarget::from_existing_entry(destination, false), "replace")
        }
        Err(Errno::ENOENT) => (None, AccessTarget::from_new_entry(destination, false), "create"),
        Err(_) => return Ok(None),
    };
    let describe_ask = || {
        let change = FileChange::new(destination.path(), old_bytes.as_deref(), Some(&contents.bytes));
        AskDetails::from_files([change]).with_operation(operation)
    };
    let authorizer = context.authorizer();
    // The approval of a temporary file covers a rename that changes no contents.
    if is_guarded_source
        && (old_bytes.as_ref() == Some(&contents.bytes) || !authorizer.start_save_review(source.path()))
    {
        return Ok(None);
    }
    let source_permit = authorizer.authorize_path(Rights::FILE, source_target)?;
    let destination_permit = authorizer.with_details(&describe_ask).authorize_path(Rights::WRITE, target)?;
    check_layout_change(context, filesystem, destination)?;
    let mutation = Mutation::RenameByCopy { source, destination, contents: &contents };
    let authorized = authorize_mutation(mutation, &[source_permit, destination_permit])?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorized)?;
    authorizer.finish_atomic_saves(source.path(), Some(destination.path()));
    Ok(Some(Reply::SUCCESS))
}
