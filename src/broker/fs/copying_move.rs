//! Checks a rename that is going to fail with EXDEV, after which `mv` copies the source and removes it.
//!
//! If a rule would stop that halfway, the rename fails with EACCES instead, and `mv` changes nothing.

use crate::broker::authorize::overrides::Restriction;
use crate::broker::context::SyscallContext;
use crate::broker::path::resolved::{
    AccessTarget, ResolvedEntry, ResolvedPath, get_file_type, is_directory_or_symlink, list_directory,
};
use crate::broker::protection::credentials::deny_if_redacted;
use crate::broker::protection::exceptions::{is_removable, may_be_inert_copy};
use crate::broker::protection::state::ProtectionState;
use crate::broker::reply::HandlerResult;
use crate::plan::open_path_fd;
use crate::policy::{Decision, PathDecision, Request, Rights, Verdict};
use crate::protocol::ask_details::{AskDetails, FileChange};
use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// The files of a moved directory that need an approval.
#[derive(Default)]
struct GuardedFiles {
    removed: BTreeSet<PathBuf>,
    added: BTreeSet<PathBuf>,
}

/// Returns the files beneath `source` whose removal has been approved.
pub(super) fn check_copying_move(
    context: &SyscallContext,
    protection: &ProtectionState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
) -> HandlerResult<BTreeSet<PathBuf>> {
    let Ok(file_type) = source.stat().map(|stat| get_file_type(&stat)) else { return Ok(BTreeSet::new()) };
    let is_dir = is_directory_or_symlink(file_type);
    let destination_target = match destination.stat() {
        Ok(_) => AccessTarget::from_existing_entry(destination, is_dir),
        Err(_) => AccessTarget::from_new_entry(destination, is_dir),
    };
    for target in [AccessTarget::from_existing_entry(source, is_dir), destination_target] {
        if context.evaluator().evaluate_path(Rights::WRITE, target).decision.verdict == Verdict::Deny {
            context.authorizer().authorize_path(Rights::WRITE, target)?;
        }
    }
    let mut files = GuardedFiles::default();
    check_entry(context, protection, source, destination.path(), &mut files)?;
    if file_type != libc::S_IFDIR {
        return Ok(BTreeSet::new());
    }
    let mut pending = vec![(source.path().to_owned(), destination.path().to_owned())];
    while let Some((old_directory, new_directory)) = pending.pop() {
        let Ok(directory) = open_path_fd(&old_directory) else { continue };
        let children = list_directory(directory.as_fd(), ".".as_ref()).unwrap_or_default();
        let mut entry = ResolvedEntry::new(directory, Default::default(), PathBuf::new());
        for child in children {
            let new_path = new_directory.join(&child.name);
            entry.resolved.path = old_directory.join(&child.name);
            entry.name = child.name;
            check_entry(context, protection, &entry, &new_path, &mut files)?;
            pending.extend(child.may_be_dir.then(|| (entry.path().to_owned(), new_path)));
        }
    }
    require_approval(context, &files)?;
    Ok(files.removed)
}

/// Fails if a rule denies copying `entry` to `new_path` or removing it, and adds to `files` if one asks.
fn check_entry(
    context: &SyscallContext,
    protection: &ProtectionState,
    entry: &ResolvedEntry,
    new_path: &Path,
    files: &mut GuardedFiles,
) -> HandlerResult<()> {
    let Ok(file_type) = entry.stat().map(|stat| get_file_type(&stat)) else { return Ok(()) };
    let (authorizer, evaluator) = (context.authorizer(), context.evaluator());
    let is_dir = is_directory_or_symlink(file_type);
    let resolved = &ResolvedPath::new(new_path.into());
    let old_target = AccessTarget::from_existing_entry(entry, is_dir);
    let new_target = AccessTarget::NewEntry { resolved, is_dir };
    let removal = evaluator.evaluate_path(Rights::WRITE, old_target);
    let creation = evaluator.evaluate_path(Rights::WRITE, new_target);
    // An implicit deny can end when `mv` creates the destination, and so owns it.
    for PathDecision { request, decision } in [removal, evaluator.evaluate_path(Rights::READ, old_target), creation] {
        if decision.is_explicit_deny() {
            return authorizer.enforce_decision(Request::Path(request), decision);
        }
    }
    deny_if_redacted(context, protection, entry)?;
    for path in [entry.path(), new_path].into_iter().filter(|_| file_type == libc::S_IFLNK) {
        if let Some(rule) = evaluator.find_descendant_restriction(path).filter(|rule| !rule.is_protection()) {
            return authorizer.restrict_write(path, Restriction::RestrictedAncestor(rule));
        }
    }
    if file_type == libc::S_IFDIR {
        return Ok(());
    }
    if removal.decision.verdict == Verdict::Ask && !is_removable(evaluator, protection, entry) {
        // The protections of the workspace's repository are anchored at its path.
        if let Some(rule) = removal.decision.rule().filter(|_| entry.path() == protection.git_config()) {
            return authorizer.restrict_write(entry.path(), Restriction::DirectoryRename(rule));
        }
        files.removed.insert(entry.path().into());
    }
    if creation.decision.verdict == Verdict::Ask && !may_be_inert_copy(evaluator, protection, new_target) {
        files.added.insert(new_path.into());
    }
    Ok(())
}

fn require_approval(context: &SyscallContext, files: &GuardedFiles) -> HandlerResult<()> {
    let Some(first_path) = files.removed.iter().chain(&files.added).next() else { return Ok(()) };
    let describe_move = || {
        let removals = files.removed.iter().map(|path| FileChange::new(path, Some(&[]), None));
        let additions = files.added.iter().map(|path| FileChange::new(path, None, Some(&[])));
        AskDetails::from_files(removals.chain(additions)).with_operation("move")
    };
    let target = AccessTarget::NewEntry { resolved: &ResolvedPath::new(first_path.clone()), is_dir: false };
    let PathDecision { request, decision } = context.evaluator().evaluate_path(Rights::WRITE, target);
    let decision = Decision { verdict: decision.verdict.max(Verdict::Ask), ..decision };
    context.authorizer().with_details(&describe_move).enforce_decision(Request::Path(request), decision)
}
