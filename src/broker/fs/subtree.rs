//! Checks a directory rename: every path beneath the directory must keep its verdict.

use crate::broker::authorize::evaluator::{PathEvaluator, find_in_either_case};
use crate::broker::authorize::overrides::Override;
use crate::broker::context::SyscallContext;
use crate::broker::fs::copying_move::check_copying_move;
use crate::broker::path::resolved::{
    AccessTarget, DirectoryEntry, PATH_FD_FLAGS, ResolvedEntry, get_file_type, is_directory_or_symlink, list_directory,
};
use crate::broker::protection::credentials::is_redacted_entry;
use crate::broker::protection::exceptions::is_removable;
use crate::broker::protection::git_directory::check_git_directory_rename;
use crate::broker::protection::git_layout::{
    decide_as_config, enters_linked_directories, has_git_layout, is_marker_name,
};
use crate::broker::protection::state::ProtectionState;
use crate::broker::reply::HandlerResult;
use crate::plan::is_case_insensitive;
use crate::policy::{CaseMode, PathCursor, Rights, Rule, Verdict};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::fstatat;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// One path before and after the rename, under one policy of the chain and one case mode.
#[derive(Clone)]
struct CursorPair<'p> {
    case: CaseMode,
    before: PathCursor<'p>,
    after: PathCursor<'p>,
}

/// What prevents the rename.
struct RenameConflict<'p> {
    rule: Option<&'p Rule>,
}

/// How the restrictions on one path differ between its two locations.
enum RestrictionChange<'p> {
    /// The path would come under this rule. None if it would gain or lose a grant.
    Gained(Option<&'p Rule>),
    /// This rule would no longer match the path.
    Lost(&'p Rule),
}

/// The strictest restriction that matches at `cursor` and not at `other`.
fn find_unshared_restriction<'p>(cursor: &PathCursor<'p>, other: &PathCursor<'p>) -> Option<&'p Rule> {
    // git's protections are interchangeable: a file stays a config or a hook in any git directory.
    let is_shared = |index, rule: &Rule| {
        other.list_restrictions().any(|(other_index, other_rule)| {
            other_index == index || rule.is_git_protection() && other_rule.is_git_protection()
        })
    };
    let unshared = cursor.list_restrictions().filter(|(index, rule)| !is_shared(*index, rule));
    unshared.map(|(_, rule)| rule).max_by_key(|rule| (rule.verdict, !rule.is_protection()))
}

impl<'p> CursorPair<'p> {
    fn descend(&self, name: &OsStr, is_dir: bool) -> Self {
        let name = name.as_bytes();
        Self { case: self.case, before: self.before.descend(name, is_dir), after: self.after.descend(name, is_dir) }
    }

    /// With `is_named_by_rule`, a protected path counts as lost even if its verdict stays the same.
    fn find_change(&self, file_type: u32, is_named_by_rule: bool) -> Option<RestrictionChange<'p>> {
        let Self { before, after, .. } = self;
        if file_type == libc::S_IFLNK {
            let old_rule = before.find_descendant_restriction();
            let new_rule = after.find_descendant_restriction();
            if old_rule.map(std::ptr::from_ref) != new_rule.map(std::ptr::from_ref) {
                return Some(RestrictionChange::Gained(new_rule.or(old_rule)));
            }
        }
        let is_denied = |cursor: &PathCursor, right| cursor.decide(right, true).verdict == Verdict::Deny;
        let is_socket = file_type == libc::S_IFSOCK;
        let mut rights = [Rights::READ, Rights::WRITE].into_iter().chain(is_socket.then_some(Rights::CONNECT));
        let gained_rule = find_unshared_restriction(after, before);
        let lost_rule = find_unshared_restriction(before, after);
        match (gained_rule, lost_rule) {
            (_, Some(rule)) if rule.verdict == Verdict::Deny => Some(RestrictionChange::Lost(rule)),
            // A restriction whose verdict is allow only redacts credentials, so coming under one is harmless.
            (Some(rule), _) if rule.verdict != Verdict::Allow => Some(RestrictionChange::Gained(Some(rule))),
            _ if rights.any(|right| is_denied(before, right) != is_denied(after, right)) => {
                Some(RestrictionChange::Gained(None))
            }
            (_, Some(rule)) => Some(RestrictionChange::Lost(rule)),
            _ => {
                let protection = before.list_restrictions().find(|(_, rule)| is_named_by_rule && rule.is_protection());
                protection.map(|(_, rule)| RestrictionChange::Lost(rule))
            }
        }
    }
}

/// Whether renaming a directory or a symlink from `old_path` to `new_path` needs more checks than renaming a file.
pub(super) fn depends_on_file_type(evaluator: PathEvaluator, old_path: &Path, new_path: &Path) -> bool {
    let policy = evaluator.policy();
    let find_differing_policy = |case| {
        policy.iter_chain().find(|policy| {
            let old_cursor = policy.create_cursor(old_path, true, case);
            !old_cursor.has_same_subtree_rules(&policy.create_cursor(new_path, true, case))
        })
    };
    find_in_either_case(&[old_path, new_path], find_differing_policy).is_some()
        || evaluator.find_descendant_restriction(old_path).is_some()
        || evaluator.find_descendant_restriction(new_path).is_some()
        || enters_linked_directories(policy, old_path, new_path)
        || enters_linked_directories(policy, new_path, old_path)
}

/// The caller holds `LockLevel::Exclusive` if [`depends_on_file_type`] is true.
pub(super) fn check_directory_rename(
    context: &SyscallContext,
    protection: &ProtectionState,
    source: &ResolvedEntry,
    destination: &ResolvedEntry,
) -> HandlerResult<()> {
    check_git_directory_rename(context, protection, source, destination)?;
    let evaluator = context.evaluator();
    if !depends_on_file_type(evaluator, source.path(), destination.path()) {
        return Ok(());
    }
    let is_named_by_rule = evaluator.find_descendant_restriction(source.path()).is_some();
    let (new_root, released_paths) = (destination.path(), &BTreeSet::new());
    let scan = SubtreeScan { evaluator, protection, source, new_root, is_named_by_rule, released_paths };
    if let Ok(None) = scan.find_conflict() {
        return Ok(());
    }
    let released_paths = &check_copying_move(context, protection, source, destination)?;
    let Some(conflict) = SubtreeScan { released_paths, ..scan }.find_conflict().or(Err(Errno::EXDEV))? else {
        return Ok(());
    };
    if let Some(rule) = conflict.rule {
        context.reporter().report_rename_conflict(source.path(), destination.path(), rule);
    }
    Err(Errno::EXDEV.into())
}

/// A scan of the tree at `source`, as deep as its rules differ from those at `new_root`.
struct SubtreeScan<'a> {
    evaluator: PathEvaluator<'a>,
    protection: &'a ProtectionState,
    source: &'a ResolvedEntry,
    new_root: &'a Path,
    /// A pattern passes through `source` by name, so the rename removes files from that rule wherever they go.
    is_named_by_rule: bool,
    /// The files whose removal the user has approved.
    released_paths: &'a BTreeSet<PathBuf>,
}

struct PendingDirectory<'p> {
    /// Relative to the renamed directory.
    relative_path: PathBuf,
    cursors: Vec<CursorPair<'p>>,
}

enum EntryScanResult<'p> {
    Unaffected,
    NeedsScan(PendingDirectory<'p>),
    Conflict(RenameConflict<'p>),
}

impl<'a> SubtreeScan<'a> {
    fn find_conflict(&self) -> nix::Result<Option<RenameConflict<'a>>> {
        let cursors = [CaseMode::Exact, CaseMode::Folded].into_iter().flat_map(|case| {
            self.evaluator.policy().iter_chain().map(move |policy| CursorPair {
                case,
                before: policy.create_cursor(self.source.path(), true, case),
                after: policy.create_cursor(self.new_root, true, case),
            })
        });
        let how = OpenHow::new().flags(PATH_FD_FLAGS | OFlag::O_DIRECTORY).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        let mut stack = vec![PendingDirectory { relative_path: PathBuf::new(), cursors: cursors.collect() }];
        while let Some(pending) = stack.pop() {
            let path = Path::new(&self.source.name).join(&pending.relative_path);
            let directory = match openat2(&self.source.directory, &path, how) {
                // Removals do not take the lock.
                Err(Errno::ENOENT) => continue,
                directory => directory?,
            };
            let entries = list_directory(directory.as_fd(), ".".as_ref())?;
            if entries.iter().any(|entry| is_marker_name(&entry.name))
                && let Some(conflict) = self.find_git_conflict(&directory, &pending.relative_path)?
            {
                return Ok(Some(conflict));
            }
            for entry in entries {
                match self.scan_entry(&directory, &pending, entry)? {
                    EntryScanResult::Unaffected => {}
                    EntryScanResult::NeedsScan(child) => stack.push(child),
                    EntryScanResult::Conflict(conflict) => return Ok(Some(conflict)),
                }
            }
        }
        Ok(None)
    }

    /// A conflict if `directory` is an unprotected git directory whose config would come under a protection.
    fn find_git_conflict(&self, directory: &OwnedFd, relative_path: &Path) -> nix::Result<Option<RenameConflict<'a>>> {
        let policy = self.evaluator.policy();
        let old_config = self.source.path().join(relative_path).join("config");
        let new_config = self.new_root.join(relative_path).join("config");
        if decide_as_config(policy, &old_config).is_none()
            && let Some(decision) = decide_as_config(policy, &new_config)
            && has_git_layout(directory.as_fd(), ".".as_ref(), None)?
            && let Some(rule) = decision.rule()
        {
            return Ok(Some(RenameConflict { rule: Some(rule) }));
        }
        Ok(None)
    }

    fn scan_entry(
        &self,
        directory: &OwnedFd,
        parent: &PendingDirectory<'a>,
        entry: DirectoryEntry,
    ) -> nix::Result<EntryScanResult<'a>> {
        let DirectoryEntry { name, may_be_dir } = entry;
        let file_type = match fstatat(directory, &*name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) => return Ok(EntryScanResult::Unaffected),
            stat => get_file_type(&stat?),
        };
        let relative_path = parent.relative_path.join(&name);
        let old_path = self.source.path().join(&relative_path);
        let is_entering_linked_directories =
            enters_linked_directories(self.evaluator.policy(), &old_path, &self.new_root.join(&relative_path));
        if file_type == libc::S_IFLNK && is_entering_linked_directories {
            return Ok(EntryScanResult::Conflict(RenameConflict { rule: None }));
        }
        let is_dir = is_directory_or_symlink(file_type);
        let cursors: Vec<_> = parent.cursors.iter().map(|pair| pair.descend(&name, may_be_dir)).collect();
        for (parent_pair, pair) in parent.cursors.iter().zip(&cursors) {
            let retyped_pair = (is_dir != may_be_dir).then(|| parent_pair.descend(&name, is_dir));
            let pair = retyped_pair.as_ref().unwrap_or(pair);
            let Some(change) = pair.find_change(file_type, self.is_named_by_rule) else { continue };
            if pair.case == CaseMode::Folded && !is_case_insensitive(&old_path) && !is_case_insensitive(self.new_root) {
                continue;
            }
            let directory = directory.try_clone().or(Err(Errno::EMFILE))?;
            let entry = ResolvedEntry::new(directory, name.clone(), old_path.clone());
            let rule = match change {
                RestrictionChange::Gained(rule) => rule,
                RestrictionChange::Lost(rule) if self.release_entry(&entry, file_type, rule) => continue,
                RestrictionChange::Lost(rule) => Some(rule),
            };
            return Ok(EntryScanResult::Conflict(RenameConflict { rule }));
        }
        let has_other_rules = || cursors.iter().any(|pair| !pair.before.has_same_subtree_rules(&pair.after));
        if file_type == libc::S_IFDIR && (self.is_named_by_rule || is_entering_linked_directories || has_other_rules())
        {
            return Ok(EntryScanResult::NeedsScan(PendingDirectory { relative_path, cursors }));
        }
        Ok(EntryScanResult::Unaffected)
    }

    /// Returns whether `entry` may move out of the reach of `rule`, and records it as removed if `rule` protects it.
    fn release_entry(&self, entry: &ResolvedEntry, file_type: u32, rule: &Rule) -> bool {
        if is_redacted_entry(self.evaluator.policy(), self.protection, entry) {
            return false;
        }
        // Copying and removing the entry would have the same result.
        let target = AccessTarget::from_existing_entry(entry, is_directory_or_symlink(file_type));
        if rule.is_protection()
            && is_removable(self.evaluator, self.protection, entry)
            && self.evaluator.authorize_write(target, Some(Override::HarmlessRemoval)).is_some()
        {
            self.protection.provenance().record_removal(entry, file_type == libc::S_IFDIR);
            return true;
        }
        let is_readable = || self.evaluator.evaluate_path(Rights::READ, target).is_allowed();
        rule.verdict == Verdict::Allow
            || rule.verdict == Verdict::Ask && self.released_paths.contains(entry.path()) && is_readable()
    }
}
