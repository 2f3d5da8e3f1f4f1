//! A rename onto a file that needs an approval, and that already has the new contents.

use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::file_id::FileId;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry, has_execute_bit};
use crate::broker::protection::contents::FileContents;
use crate::broker::protection::credentials::is_redacted_entry;
use crate::broker::reply::{HandlerResult, Reply};
use crate::policy::{Rights, Verdict};
use nix::unistd::UnlinkatFlags;

/// Unlinks `source` and leaves `destination` as it is. Returns None if the rename would change it, or needs no approval.
pub(super) fn try_identical_rename(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
) -> HandlerResult<Option<Reply>> {
    let evaluator = context.evaluator();
    let [source_target, target] = [source, destination].map(|entry| AccessTarget::from_existing_entry(entry, false));
    if evaluator.evaluate_path(Rights::WRITE, target).decision.verdict != Verdict::Ask
        || destination.has_trailing_slash
        || FileId::from_entry(source) == FileId::from_entry(destination)
    {
        return Ok(None);
    }
    // The result of the comparison reveals the contents.
    let read_contents = |entry, target| {
        let is_readable = evaluator.evaluate_path(Rights::READ, target).is_allowed()
            && !is_redacted_entry(context.policy(), filesystem.protection(), entry);
        let contents = is_readable.then(|| FileContents::read_entry(entry).ok()).flatten();
        contents.map(|contents| (contents.bytes, has_execute_bit(contents.mode)))
    };
    let old_contents = read_contents(destination, target);
    let permit = evaluator.authorize_write(source_target, None);
    if permit.is_none() || old_contents.is_none() || old_contents != read_contents(source, source_target) {
        return Ok(None);
    }
    let mutation = Mutation::Unlink { entry: source, flags: UnlinkatFlags::NoRemoveDir };
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorize_mutation(mutation, permit.as_slice())?)?;
    Ok(Some(Reply::SUCCESS))
}
