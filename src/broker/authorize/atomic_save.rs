//! Extends an approval to the remaining steps of the same save or command.
//!
//! A program saves by writing a temporary file and renaming it over the target, or by renaming the target to a backup
//! and writing a new file. For [`APPROVAL_LIFETIME`], an approval of the first step covers a few temporary names and
//! one target, if all are in one directory and match no further ask rule. If the new contents can be shown at the
//! rename, the target gets an approval request of its own instead.

use crate::broker::path::resolved::AccessTarget;
use crate::policy::{CaseMode, Citation, Policy, Rights, Verdict};
use crate::sync::lock;
use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

const APPROVAL_LIFETIME: Duration = Duration::from_secs(5);
/// The default of `--wait`, for which the user can read a diff.
const REVIEW_LIFETIME: Duration = Duration::from_mins(10);
const MAX_APPROVAL_COUNT: usize = 64;
const MAX_TEMPORARY_FILE_COUNT: usize = 4;

/// In each method, `pid` is the tracee's process, or None if it has exited.
#[derive(Default)]
pub(super) struct RecentApprovals {
    /// Most recent first.
    approvals: Mutex<VecDeque<RecentApproval>>,
}

struct RecentApproval {
    pid: Option<i32>,
    approved_at: Instant,
    subject: ApprovedSubject,
}

enum ApprovedSubject {
    Save(AtomicSave),
    /// The temporary file of a save whose diff is being asked about. It can only be renamed or unlinked.
    ReviewedFile(PathBuf),
    /// A hook manager fills this new directory.
    HookDirectory(PathBuf),
    Command {
        rule: Option<Citation>,
        arguments: String,
    },
}

struct AtomicSave {
    approved_path: PathBuf,
    temporary_paths: Vec<PathBuf>,
    target_path: Option<PathBuf>,
}

/// Whether `path` is named as editors and libraries name a file that they will rename or remove.
fn has_temporary_name(path: &Path) -> bool {
    const SUFFIXES: [&[u8]; 5] = [b"~", b".new", b".part", b".swp", b".bak"];
    let name = path.file_name().unwrap_or_default().as_bytes().to_ascii_lowercase();
    let has_substring = |needle: &[u8]| memchr::memmem::find(&name, needle).is_some();
    let extension = path.extension().unwrap_or_default().as_bytes();
    let has_random_extension = extension.len() >= 6 && extension.iter().any(u8::is_ascii_digit);
    let is_sed_file = name.starts_with(b"sed") && name.len() == "sedXXXXXX".len();
    // vim creates this file to test whether a directory is writable.
    let is_vim_probe = name == b"4913";
    has_substring(b"tmp")
        || has_substring(b".temp")
        || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        || has_random_extension
        || is_sed_file
        || is_vim_probe
}

/// Whether `target` is a new non-directory with a temporary name.
pub(super) fn is_new_temporary_file(target: AccessTarget) -> bool {
    matches!(target, AccessTarget::NewEntry { is_dir: false, .. }) && has_temporary_name(target.path())
}

impl AtomicSave {
    /// Whether `path` is a sibling of `approved_path`, and matches no ask rule that `approved_path` does not.
    fn is_equivalent_sibling(&self, path: &Path, policy: &Policy) -> bool {
        let has_no_further_ask = |policy: &Policy, case| {
            let approved = policy.create_cursor(&self.approved_path, false, case);
            let sibling = policy.create_cursor(path, false, case);
            let is_ask = |(index, _): &&(u32, Rights)| policy.rules()[*index as usize].verdict == Verdict::Ask;
            sibling.matched_rules().iter().filter(is_ask).all(|ask| approved.matched_rules().contains(ask))
        };
        self.approved_path.parent() == path.parent()
            && policy.iter_chain().all(|policy| {
                has_no_further_ask(policy, CaseMode::Exact) && has_no_further_ask(policy, CaseMode::Folded)
            })
    }

    fn has_temporary_path(&self, path: &Path) -> bool {
        self.temporary_paths.iter().any(|temporary_path| temporary_path == path)
    }

    /// Adds `target` as a temporary file or as the save's target. Returns whether the save now includes it.
    fn add_path(&mut self, target: AccessTarget, policy: &Policy) -> bool {
        let path = target.path();
        let is_renamed_by_symlink = target.aliases().iter().any(|alias| alias.file_name() != path.file_name());
        if is_renamed_by_symlink || !self.is_equivalent_sibling(path, policy) {
            return false;
        }
        if is_new_temporary_file(target) && self.temporary_paths.len() < MAX_TEMPORARY_FILE_COUNT {
            self.temporary_paths.push(path.into());
            return true;
        }
        self.target_path.get_or_insert_with(|| path.into()) == path
    }
}

impl RecentApprovals {
    /// Whether an unexpired approval satisfies `predicate`, whose second argument is whether `pid` received it.
    fn has_match(&self, pid: Option<i32>, mut predicate: impl FnMut(&mut ApprovedSubject, bool) -> bool) -> bool {
        let mut approvals = lock(&self.approvals);
        approvals.retain(|approval| {
            let is_reviewed = matches!(approval.subject, ApprovedSubject::ReviewedFile(_));
            approval.approved_at.elapsed() < if is_reviewed { REVIEW_LIFETIME } else { APPROVAL_LIFETIME }
        });
        approvals.iter_mut().any(|approval| predicate(&mut approval.subject, pid.is_some() && pid == approval.pid))
    }

    fn has_matching_save(&self, pid: Option<i32>, mut predicate: impl FnMut(&mut AtomicSave, bool) -> bool) -> bool {
        self.has_match(pid, |subject, is_same_process| match subject {
            ApprovedSubject::Save(save) => predicate(save, is_same_process),
            _ => false,
        })
    }

    fn record_approval(&self, pid: Option<i32>, subject: ApprovedSubject) {
        let mut approvals = lock(&self.approvals);
        approvals.truncate(MAX_APPROVAL_COUNT - 1);
        approvals.push_front(RecentApproval { pid, approved_at: Instant::now(), subject });
    }

    /// Records an approved write to `target` as the first step of a save.
    pub fn record_save(&self, pid: Option<i32>, target: AccessTarget) {
        let path = target.path();
        let mut save = AtomicSave { approved_path: path.into(), temporary_paths: Vec::new(), target_path: None };
        if is_new_temporary_file(target) {
            save.temporary_paths.push(path.into());
        } else {
            save.target_path = Some(path.into());
        }
        self.record_approval(pid, ApprovedSubject::Save(save));
    }

    /// Adds a write to `target` to an approved save. Returns whether one covers it.
    pub fn extend_save(&self, pid: Option<i32>, target: AccessTarget, policy: &Policy) -> bool {
        // An approval also covers the times and mode that the same process then sets through its descriptor.
        let is_by_descriptor = matches!(target, AccessTarget::File { file, .. } if file.is_from_descriptor);
        self.has_matching_save(pid, |save, is_same_process| {
            save.has_temporary_path(target.path())
                || is_same_process && is_by_descriptor && save.approved_path == target.path()
                || is_same_process && !save.temporary_paths.is_empty() && save.add_path(target, policy)
        }) || matches!(target, AccessTarget::ExistingEntry { .. }) && self.is_reviewed_file(pid, target.path())
    }

    fn is_reviewed_file(&self, pid: Option<i32>, path: &Path) -> bool {
        self.has_match(pid, |subject, is_same_process| {
            is_same_process && matches!(subject, ApprovedSubject::ReviewedFile(reviewed_path) if reviewed_path == path)
        })
    }

    /// Returns whether `path` is the temporary file of a save that has not changed its target yet. If so, the save
    /// ends, and only the approval for `pid` to rename or unlink `path` remains.
    pub fn start_review(&self, pid: Option<i32>, path: &Path) -> bool {
        let is_unstarted = |save: &AtomicSave| save.has_temporary_path(path) && save.target_path.is_none();
        if !self.has_matching_save(pid, |save, _| is_unstarted(save)) {
            return self.is_reviewed_file(pid, path);
        }
        lock(&self.approvals)
            .retain(|approval| !matches!(&approval.subject, ApprovedSubject::Save(save) if is_unstarted(save)));
        self.record_approval(pid, ApprovedSubject::ReviewedFile(path.into()));
        true
    }

    /// Adds a rename to an approved save, if it installs a temporary file or backs up the approved path. Returns
    /// whether a save covers `destination`.
    pub fn extend_save_by_rename(
        &self,
        pid: Option<i32>,
        source: &Path,
        destination: AccessTarget,
        policy: &Policy,
    ) -> bool {
        let is_backup = is_new_temporary_file(destination);
        self.has_matching_save(pid, |save, is_same_process| {
            (save.has_temporary_path(source) || is_same_process && is_backup && save.approved_path == source)
                && save.add_path(destination, policy)
        })
    }

    /// Ends each save whose temporary file `path` was renamed to its target, or was unlinked (no `destination`).
    pub fn finish_saves(&self, path: &Path, destination: Option<&Path>) {
        let is_finished = |save: &AtomicSave| {
            let is_final_step = |target_path| destination.is_none_or(|destination| destination == target_path);
            save.has_temporary_path(path) && save.target_path.as_deref().is_some_and(is_final_step)
        };
        lock(&self.approvals).retain(|approval| match &approval.subject {
            ApprovedSubject::Save(save) => !is_finished(save),
            ApprovedSubject::ReviewedFile(reviewed_path) => reviewed_path != path,
            _ => true,
        });
    }

    pub fn record_hook_directory(&self, pid: Option<i32>, directory: PathBuf) {
        self.record_approval(pid, ApprovedSubject::HookDirectory(directory));
    }

    /// Whether `path` is in a hook directory whose installation by `pid` was approved.
    pub fn is_in_hook_directory(&self, pid: Option<i32>, path: &Path) -> bool {
        self.has_match(pid, |subject, is_same_process| {
            is_same_process
                && matches!(subject, ApprovedSubject::HookDirectory(directory) if path.starts_with(&*directory))
        })
    }

    pub fn record_command(&self, pid: Option<i32>, rule: Option<Citation>, arguments: &str) {
        self.record_approval(pid, ApprovedSubject::Command { rule, arguments: arguments.into() });
    }

    /// Whether `pid` has an approval under `rule` for a command line that ends with `arguments`.
    pub fn contains_command(&self, pid: Option<i32>, rule: Option<&Citation>, arguments: &str) -> bool {
        self.has_match(pid, |subject, is_same_process| match subject {
            ApprovedSubject::Command { rule: approved_rule, arguments: approved_arguments } => {
                is_same_process && approved_rule.as_ref() == rule && approved_arguments.ends_with(arguments)
            }
            _ => false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::path::resolved::ResolvedPath;

    fn with_new_file<T>(path: &str, operation: impl FnOnce(AccessTarget) -> T) -> T {
        operation(AccessTarget::NewEntry { resolved: &ResolvedPath::new(path.into()), is_dir: false })
    }

    #[test]
    fn temporary_names_of_common_tools_are_recognized() {
        for name in ["a.txt.tmp", "a.txt~", ".a.swp", "sedAb12Cd", "4913", "a.json.1234567"] {
            assert!(has_temporary_name(name.as_ref()), "{name}");
        }
        for name in ["a.txt", "package.json", "sediment.rs"] {
            assert!(!has_temporary_name(name.as_ref()), "{name}");
        }
    }

    #[test]
    fn save_covers_one_sibling_target_until_its_rename() {
        let policy = Policy::default();
        let approvals = RecentApprovals::default();
        let extend = |pid, path| with_new_file(path, |target| approvals.extend_save(Some(pid), target, &policy));
        with_new_file("/w/a.tmp", |target| approvals.record_save(Some(1), target));
        assert!(!extend(2, "/w/a"));
        assert!(!extend(1, "/w/other/a"));
        assert!(extend(1, "/w/a"));
        assert!(!extend(1, "/w/b"));
        approvals.finish_saves("/w/a.tmp".as_ref(), Some("/w/a".as_ref()));
        assert!(!extend(1, "/w/a"));
    }

    #[test]
    fn command_approval_covers_only_the_same_process_and_an_argument_suffix() {
        let approvals = RecentApprovals::default();
        approvals.record_command(Some(1), None, "git push origin");
        assert!(approvals.contains_command(Some(1), None, "push origin"));
        assert!(!approvals.contains_command(Some(1), None, "push --force"));
        assert!(!approvals.contains_command(Some(2), None, "push origin"));
    }
}
