//! Decides on the staged changes of one step, with at most one approval request, and installs them.

use crate::broker::authorize::authorizer::AuthorizationState;
use crate::broker::authorize::overrides::{Override, Restriction};
use crate::broker::authorize::permit::Permit;
use crate::broker::context::SyscallContext;
use crate::broker::fs::locks::LockLevel;
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry, ResolvedPath};
use crate::broker::protection::credentials::is_redacted_entry;
use crate::broker::protection::exceptions::{find_checkout_root, is_inert_replica, is_removable};
use crate::broker::protection::git_layout::depends_on_layout;
use crate::broker::protection::policy_files::{check_policy_change, is_only_policy_file};
use crate::broker::protection::validation::is_inert_git_file;
use crate::broker::transaction::entry_state::{EntryState, Fingerprint, SnapshotStore, Version, open_parent};
use crate::broker::transaction::installer::{Assignment, Authority, Installer, create_target};
use crate::broker::transaction::known_contents::{
    KnownContents, compute_change_digest, compute_contents_digest, store_digests,
};
use crate::broker::transaction::rollback_log::{ChangeKind, RollbackLog};
use crate::config::revision::find_policy_directory;
use crate::git::subcommand::Subcommand;
use crate::policy::{Decision, PathRequest, Request, Rights, Verdict};
use crate::protocol::access_event::AccessEvent;
use crate::protocol::ask_details::{AskDetails, FileChange};
use crate::protocol::messages::ContentsDigest;
use crate::sync::lock;
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// Both versions of a file are loaded to compare them.
const MAX_STAGED_FILE_BYTES: u64 = 256 << 20;
const MAX_DIFFED_FILE_BYTES: usize = 16 << 20;
const MAX_REPORTED_DENIAL_COUNT: usize = 10;

/// The contents of a policy file before git's first change, and after its last.
struct PolicyVersions {
    first_bytes: Vec<u8>,
    last_bytes: Vec<u8>,
}

/// The state that the reviews of a run share.
#[derive(Default)]
pub struct ReviewState {
    known_contents: KnownContents,
    /// One entry for each policy file that git has changed.
    policy_versions: Mutex<FxHashMap<PathBuf, PolicyVersions>>,
}

impl ReviewState {
    pub fn known_contents(&self) -> &KnownContents {
        &self.known_contents
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reviewer<'a> {
    pub context: &'a SyscallContext<'a>,
    pub filesystem: &'a FilesystemState,
    pub authorization: &'a AuthorizationState,
    pub state: &'a ReviewState,
}

pub(super) enum ReviewError {
    /// The denial or rejection has been reported.
    Denied,
    Failed(PathBuf, Errno),
    ConcurrentChange(PathBuf),
}

/// What a change needs before it is installed.
enum Requirement {
    Nothing,
    Override(Override),
    Approval(Box<AccessEvent>),
    Denied(Box<AccessEvent>),
}

struct Change<'a> {
    path: &'a Path,
    old: EntryState,
    old_fingerprint: Fingerprint,
    new: &'a EntryState,
    requirement: Requirement,
    is_policy_file: bool,
    old_digest: Option<ContentsDigest>,
    /// The digests of this change and of its reverse.
    digests: [ContentsDigest; 2],
}

impl<'a> Reviewer<'a> {
    pub fn to_installer(self) -> Installer<'a> {
        Installer { filesystem: self.filesystem, evaluator: self.context.evaluator(), context: Some(self.context) }
    }

    /// Whether the command can read `entry` without an approval, a mask or a redaction.
    pub fn is_readable(self, entry: &ResolvedEntry, is_dir: bool) -> bool {
        let (policy, protection) = (self.context.policy(), self.filesystem.protection());
        self.context.evaluator().evaluate_path(Rights::READ, create_target(entry, is_dir)).is_allowed()
            && protection.masks().find_mask(policy, &entry.resolved).is_none()
            && !is_redacted_entry(policy, protection, entry)
    }

    /// Installs all of `states` or returns an error. `log` gets the pre-image of each change.
    pub fn commit_changes(
        self,
        subcommand: &Subcommand,
        states: &'a BTreeMap<PathBuf, EntryState>,
        store: &mut SnapshotStore,
        log: &mut RollbackLog,
    ) -> Result<(), ReviewError> {
        let mut changes = Vec::new();
        for (path, new) in states {
            let result = self.prepare_change(path, new, store);
            changes.extend(result.map_err(|errno| ReviewError::Failed(path.clone(), errno))?);
        }
        self.report_denials(&changes)?;
        self.exempt_known_contents(&mut changes);
        exempt_parent_directories(&mut changes);
        let mut permits = self.request_approval(subcommand, &changes)?.into_iter();
        let assignments = Vec::from_iter(changes.iter().map(|change| {
            let authority = match change.requirement {
                Requirement::Approval(_) => permits.next().map_or(Authority::PolicyOnly, Authority::Approval),
                Requirement::Override(_) if change.is_policy_file => {
                    Authority::Override(Override::NonWideningPolicyFile)
                }
                Requirement::Override(reason) => Authority::Override(reason),
                Requirement::Nothing | Requirement::Denied(_) => Authority::PolicyOnly,
            };
            Assignment { path: change.path, state: change.new, authority }
        }));
        self.install_changes(&changes, &assignments, log)?;
        let restricted_changes = changes.iter().filter(|change| !matches!(change.requirement, Requirement::Nothing));
        store_digests(self.context.reporter(), restricted_changes.flat_map(|change| change.digests).collect());
        Ok(())
    }

    /// None if `path` already has the state `new`.
    fn prepare_change(
        self,
        path: &'a Path,
        new: &'a EntryState,
        store: &mut SnapshotStore,
    ) -> nix::Result<Option<Change<'a>>> {
        let old_fingerprint = Fingerprint::from_physical_path(path);
        let old = store.capture_path(path)?;
        let entry = open_parent(path).ok();
        // The file can have appeared since `path` was staged, and a comparison would reveal its contents.
        if matches!(old, EntryState::File(_)) && !entry.as_ref().is_some_and(|entry| self.is_readable(entry, false)) {
            return Err(Errno::EACCES);
        }
        if [&old, new]
            .iter()
            .any(|state| matches!(state, EntryState::File(file) if file.length > MAX_STAGED_FILE_BYTES))
        {
            return Err(Errno::EFBIG);
        }
        let (old_version, new_version) = (old.load_version()?, new.load_version()?);
        if old_version == new_version {
            return Ok(None);
        }
        let resolved = &ResolvedPath::new(path.into());
        let is_dir = [&old, new].iter().any(|state| state.is_directory() || state.is_symlink());
        let target =
            entry.as_ref().map_or(AccessTarget::NewEntry { resolved, is_dir }, |entry| create_target(entry, is_dir));
        let subject = ChangeSubject { target, entry: entry.as_ref(), old: &old_version, new: &new_version };
        let is_policy_file = is_only_policy_file(self.context.evaluator(), target);
        Ok(Some(Change {
            path,
            requirement: self.find_requirement(subject, is_policy_file),
            is_policy_file,
            old_digest: compute_contents_digest(path, &old_version),
            digests: [
                compute_change_digest(path, &old_version, &new_version),
                compute_change_digest(path, &new_version, &old_version),
            ],
            old,
            old_fingerprint,
            new,
        }))
    }

    fn find_requirement(self, subject: ChangeSubject, is_policy_file: bool) -> Requirement {
        let ChangeSubject { target, old, new, .. } = subject;
        let evaluator = self.context.evaluator();
        // A rule for directories only must not hide one for the file on the other side of a type change.
        let resolved = &ResolvedPath::new(target.path().into());
        let mut decision = evaluator.evaluate_path(Rights::WRITE, target).decision;
        if [old, new].iter().any(|version| matches!(version, Version::File { .. })) && target.is_dir() {
            let file_target = AccessTarget::NewEntry { resolved, is_dir: false };
            decision = decision.select_stricter(evaluator.evaluate_path(Rights::WRITE, file_target).decision);
        }
        let has_symlink = [old, new].iter().any(|version| matches!(version, Version::Symlink(_)));
        if has_symlink && let Some(rule) = evaluator.find_descendant_restriction(target.path()) {
            let restriction = if rule.is_protection() {
                Restriction::ProtectedAncestor(rule)
            } else {
                Restriction::RestrictedAncestor(rule)
            };
            decision = decision.select_stricter(restriction.to_decision());
        }
        let request = Request::Path(PathRequest::new(Rights::WRITE, target.path(), false));
        let create_event = |decision| Box::new(self.context.reporter().create_event(request, decision));
        match decision.verdict {
            Verdict::Allow => Requirement::Nothing,
            Verdict::Deny if !is_policy_file || subject.get_file_bytes().is_none() => {
                Requirement::Denied(create_event(decision))
            }
            Verdict::Ask if !has_symlink && self.is_inert(subject) => {
                Requirement::Override(Override::ValidatedContents)
            }
            _ if self.widens_policy(subject, is_policy_file) => Requirement::Denied(create_event(
                decision.rule().map_or(decision, |rule| Restriction::WideningPolicyFile(rule).to_decision()),
            )),
            _ => Requirement::Approval(create_event(Decision { verdict: Verdict::Ask, ..decision })),
        }
    }

    /// Whether the exceptions to the built-in protections cover both the removal and the creation.
    fn is_inert(self, ChangeSubject { target, entry, old, new }: ChangeSubject) -> bool {
        let (evaluator, protection) = (self.context.evaluator(), self.filesystem.protection());
        let is_old_removable =
            *old == Version::Absent || entry.is_some_and(|entry| is_removable(evaluator, protection, entry));
        evaluator.is_only_protected(target)
            && is_old_removable
            && match new {
                Version::Absent => true,
                Version::File { bytes, is_executable } => {
                    is_inert_replica(evaluator.policy(), protection, target.path(), bytes, *is_executable)
                        || entry.is_some_and(|entry| is_inert_git_file(evaluator, protection, entry, bytes))
                }
                Version::Directory | Version::Symlink(_) => false,
            }
    }

    /// Reports the reason if it returns true.
    fn widens_policy(self, subject: ChangeSubject, is_policy_file: bool) -> bool {
        let ChangeSubject { target, old, .. } = subject;
        let protection = self.filesystem.protection();
        let Some((old_bytes, new_bytes)) = subject.get_file_bytes() else { return false };
        // A new checkout has no earlier policy.
        if !is_policy_file
            && *old == Version::Absent
            && find_checkout_root(protection.workspace(), target.path()).is_some()
        {
            return false;
        }
        let is_return = lock(&self.state.policy_versions)
            .get(target.path())
            .is_some_and(|versions| versions.last_bytes == old_bytes && versions.first_bytes == new_bytes);
        !is_return
            && check_policy_change(self.context.evaluator(), protection, target, old_bytes, new_bytes)
                .inspect_err(|widening| self.context.reporter().report_validation_failure(target.path(), widening))
                .is_err()
    }

    fn report_denials(self, changes: &[Change]) -> Result<(), ReviewError> {
        let denials = changes.iter().filter_map(|change| match &change.requirement {
            Requirement::Denied(event) => Some(event),
            _ => None,
        });
        let mut result = Ok(());
        for event in denials.take(MAX_REPORTED_DENIAL_COUNT) {
            self.context.reporter().send_denial(event.clone().with_process(self.context.tracee().read_process_info()));
            result = Err(ReviewError::Denied);
        }
        result
    }

    fn exempt_known_contents(self, changes: &mut [Change]) {
        let reporter = self.context.reporter();
        let asks = changes.iter_mut().filter(|change| change.needs_approval());
        let mut asks = Vec::from_iter(asks.filter(|change| !depends_on_layout(self.context.policy(), change.path)));
        let digests = asks.iter().map(|change| change.digests[0]).collect();
        store_digests(reporter, asks.iter().filter_map(|change| change.old_digest).collect());
        let known_digests = self.state.known_contents.find_known(reporter, self.context.tracee(), digests);
        for change in asks.iter_mut().filter(|change| known_digests.contains(&change.digests[0])) {
            change.requirement = Requirement::Override(Override::KnownContents);
        }
    }

    /// Returns a permit for each change that needs an approval.
    fn request_approval(self, subcommand: &Subcommand, changes: &[Change<'a>]) -> Result<Vec<Permit<'a>>, ReviewError> {
        let asks = Vec::from_iter(changes.iter().filter(|change| change.needs_approval()));
        // No answer can turn the deny on a policy file into a rule, so the request cites another file if possible.
        let cited_change = asks.iter().min_by_key(|change| change.is_policy_file);
        let Some(Requirement::Approval(event)) = cited_change.map(|change| &change.requirement) else {
            return Ok(Vec::new());
        };
        let files =
            asks.iter().map(|change| change.describe().map_err(|errno| ReviewError::Failed(change.path.into(), errno)));
        let details = AskDetails::from_files(files.collect::<Result<Vec<_>, _>>()?)
            .with_operation("update")
            .with_reason(format_args!("without an approval, git {} is rolled back", subcommand.as_str()));
        let event = event.clone().with_process(self.context.tracee().read_process_info()).with_details(details);
        let paths = Vec::from_iter(asks.iter().map(|change| change.path));
        self.context.authorizer().request_batch_approval(event, &paths).ok_or(ReviewError::Denied)
    }

    fn install_changes(
        self,
        changes: &[Change],
        assignments: &[Assignment],
        log: &mut RollbackLog,
    ) -> Result<(), ReviewError> {
        let Some(first_path) = changes.first().map(|change| change.path) else { return Ok(()) };
        // The policy may have changed during the wait.
        let snapshot = self.authorization.get_policy_snapshot();
        let evaluator = self.authorization.create_evaluator(&snapshot);
        let lock_result = self.filesystem.locks().acquire(LockLevel::Exclusive);
        let _guard = lock_result.map_err(|errno| ReviewError::Failed(first_path.into(), errno))?;
        for change in changes {
            if Fingerprint::from_physical_path(change.path) != change.old_fingerprint {
                return Err(ReviewError::ConcurrentChange(change.path.into()));
            }
        }
        for change in changes {
            log.prepare_change(change.path);
        }
        let installer = Installer { filesystem: self.filesystem, evaluator, context: Some(self.context) };
        let failures = installer.apply_assignments(assignments);
        for change in changes {
            log.record_change(change.path, Some(change.old.clone()), ChangeKind::Complete);
        }
        if let Some((path, errno)) = failures.first() {
            return Err(ReviewError::Failed(path.into(), *errno));
        }
        for change in changes {
            self.record_installation(change);
        }
        Ok(())
    }

    fn record_installation(self, change: &Change) {
        let protection = self.filesystem.protection();
        // `rm -rf` of a new checkout then needs no approval.
        if change.old.is_absent()
            && find_checkout_root(protection.workspace(), change.path).is_some()
            && let Ok(entry) = open_parent(change.path)
        {
            protection.provenance().record_creation(&entry);
        }
        if find_policy_directory(change.path).is_some()
            && let (Ok(old), Ok(new)) = (change.old.load_version(), change.new.load_version())
            && let Some((old_bytes, new_bytes)) = get_file_bytes(&old).zip(get_file_bytes(&new))
        {
            let mut policy_versions = lock(&self.state.policy_versions);
            let earlier = policy_versions.remove(change.path).filter(|versions| versions.last_bytes == old_bytes);
            let first_bytes = earlier.map_or_else(|| old_bytes.into(), |versions| versions.first_bytes);
            policy_versions.insert(change.path.into(), PolicyVersions { first_bytes, last_bytes: new_bytes.into() });
        }
    }
}

#[derive(Clone, Copy)]
struct ChangeSubject<'a> {
    target: AccessTarget<'a>,
    /// None if the directory of the entry is staged too.
    entry: Option<&'a ResolvedEntry>,
    old: &'a Version,
    new: &'a Version,
}

/// An absent file is empty. None for a directory or a symlink.
fn get_file_bytes(version: &Version) -> Option<&[u8]> {
    match version {
        Version::Absent => Some(&[]),
        Version::File { bytes, .. } => Some(bytes),
        Version::Directory | Version::Symlink(_) => None,
    }
}

impl<'a> ChangeSubject<'a> {
    fn get_file_bytes(self) -> Option<(&'a [u8], &'a [u8])> {
        get_file_bytes(self.old).zip(get_file_bytes(self.new))
    }
}

impl Change<'_> {
    fn needs_approval(&self) -> bool {
        matches!(self.requirement, Requirement::Approval(_))
    }

    fn describe(&self) -> nix::Result<FileChange> {
        let (old, new) = (format_version(self.old.load_version()?), format_version(self.new.load_version()?));
        Ok(FileChange::new(self.path, old.as_deref(), new.as_deref()))
    }
}

/// The text to diff. Its first line names any type other than a non-executable file.
fn format_version(version: Version) -> Option<Vec<u8>> {
    Some(match version {
        Version::Absent => return None,
        Version::Directory => b"(directory)\n".into(),
        Version::Symlink(target) => [b"(symlink)\n", &*target, b"\n"].concat(),
        Version::File { bytes, .. } if bytes.len() > MAX_DIFFED_FILE_BYTES => {
            format!("({} bytes, which are not shown)\n", bytes.len()).into()
        }
        Version::File { bytes, is_executable: true } => [b"(executable)\n", &*bytes].concat(),
        Version::File { bytes, .. } => bytes,
    })
}

/// Creating or removing a directory needs no approval of its own if a restricted file in it changes too.
fn exempt_parent_directories(changes: &mut [Change]) {
    let is_directory_change =
        |change: &Change| [&change.old, change.new].iter().all(|state| state.is_absent() || state.is_directory());
    for index in 0..changes.len() {
        let change = &changes[index];
        let mut descendants = changes[index + 1..].iter().take_while(|other| other.path.starts_with(change.path));
        if change.needs_approval()
            && is_directory_change(change)
            && descendants
                .any(|other| !is_directory_change(other) && !matches!(other.requirement, Requirement::Nothing))
        {
            changes[index].requirement = Requirement::Override(Override::ParentDirectory);
        }
    }
}
