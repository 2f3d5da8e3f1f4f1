//! Enforces decisions for one syscall: an allow proceeds, an ask needs an approval, and a deny is reported.

use crate::broker::authorize::approval::{ApprovalKey, ApprovalRequest, ApprovalTable};
use crate::broker::authorize::atomic_save::{RecentApprovals, is_new_temporary_file};
use crate::broker::authorize::evaluator::PathEvaluator;
use crate::broker::authorize::live_policy::{LivePolicy, PolicySnapshot};
use crate::broker::authorize::operation::describe_write;
use crate::broker::authorize::overrides::{Override, Restriction, apply_override};
use crate::broker::authorize::permit::Permit;
use crate::broker::event_reporter::EventReporter;
use crate::broker::path::ownership::OwnershipTracker;
use crate::broker::path::resolved::{AccessTarget, ResolvedPath};
use crate::broker::reply::{HandlerError, HandlerResult};
use crate::broker::tracee::Tracee;
use crate::broker::worker_pool::WorkerPool;
use crate::config::builtin::PROTECTED;
use crate::policy::{Decision, PathDecision, PathRequest, Request, Rights, Verdict};
use crate::protocol::access_event::AccessEvent;
use crate::protocol::ask_details::AskDetails;
use crate::sys::procfs::ProcessStat;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The state that the authorizers of all syscalls share.
pub struct AuthorizationState {
    live_policy: Arc<LivePolicy>,
    ownership: Arc<OwnershipTracker>,
    reporter: Arc<EventReporter>,
    approval_table: ApprovalTable,
    recent_approvals: RecentApprovals,
}

impl AuthorizationState {
    pub fn new(
        live_policy: Arc<LivePolicy>,
        ownership: Arc<OwnershipTracker>,
        reporter: Arc<EventReporter>,
        worker_pool: Arc<WorkerPool>,
    ) -> Self {
        let approval_table = ApprovalTable::new(live_policy.clone(), reporter.clone(), worker_pool);
        Self { live_policy, ownership, reporter, approval_table, recent_approvals: RecentApprovals::default() }
    }

    pub fn get_policy_snapshot(&self) -> PolicySnapshot<'_> {
        self.live_policy.get_snapshot()
    }

    pub fn create_evaluator<'a>(&'a self, snapshot: &'a PolicySnapshot) -> PathEvaluator<'a> {
        PathEvaluator::new(snapshot, &self.ownership)
    }

    pub fn approval_table(&self) -> &ApprovalTable {
        &self.approval_table
    }
}

pub struct Authorizer<'a> {
    state: &'a AuthorizationState,
    snapshot: &'a PolicySnapshot<'a>,
    tracee: &'a Tracee<'a>,
    /// The requests of this syscall that were approved in earlier attempts.
    approved_keys: &'a [ApprovalKey],
    describe_ask: Option<&'a dyn Fn() -> AskDetails>,
}

impl<'a> Authorizer<'a> {
    pub fn new(
        state: &'a AuthorizationState,
        snapshot: &'a PolicySnapshot<'a>,
        tracee: &'a Tracee<'a>,
        approved_keys: &'a [ApprovalKey],
    ) -> Self {
        Self { state, snapshot, tracee, approved_keys, describe_ask: None }
    }

    /// Returns an authorizer whose approval requests carry the result of `describe_ask`. An approval of one covers only
    /// the file contents that it showed.
    pub fn with_details<'d>(&self, describe_ask: &'d dyn Fn() -> AskDetails) -> Authorizer<'d>
    where
        'a: 'd,
    {
        let Self { state, snapshot, tracee, approved_keys, .. } = *self;
        Authorizer { state, snapshot, tracee, approved_keys, describe_ask: Some(describe_ask) }
    }

    pub fn tracee(&self) -> &'a Tracee<'a> {
        self.tracee
    }

    pub fn evaluator(&self) -> PathEvaluator<'a> {
        self.state.create_evaluator(self.snapshot)
    }

    pub fn reporter(&self) -> &'a EventReporter {
        &self.state.reporter
    }

    /// Succeeds if `rights` on `target` are allowed, or were approved for this syscall.
    pub fn authorize_path<'t>(&self, rights: Rights, target: AccessTarget<'t>) -> HandlerResult<Permit<'t>> {
        self.authorize_path_with_override(rights, target, || None)
    }

    /// As [`Self::authorize_path`]. Before an approval is requested, `find_override` may name a reason to skip it.
    pub fn authorize_path_with_override<'t>(
        &self,
        rights: Rights,
        target: AccessTarget<'t>,
        find_override: impl FnOnce() -> Option<Override>,
    ) -> HandlerResult<Permit<'t>> {
        let mut strongest_first = [Rights::CONNECT, Rights::WRITE].into_iter();
        let strongest_right = strongest_first.find(|right| rights.intersects(*right)).unwrap_or(Rights::READ);
        let path_decision = self.evaluator().evaluate_path(strongest_right, target);
        let decision = path_decision.decision;
        if path_decision.is_allowed() && decision.rule().is_none_or(|rule| rule.is_grant()) {
            return Ok(Permit::new(rights, target.path()));
        }
        if decision.is_implicit_deny() {
            check_file_permissions(strongest_right, target)?;
        }
        if let Err(error) = self.enforce_path_decision(path_decision, target) {
            let is_overridden = matches!(error, HandlerError::NeedsApproval(_))
                && find_override().and_then(|reason| apply_override(reason, &decision)).is_some();
            if !is_overridden {
                return Err(error);
            }
        }
        // An approved write does not lift a rule that restricts reading.
        if rights == Rights::FILE {
            let read_decision = self.evaluator().evaluate_path(Rights::READ, target);
            let path_rule = read_decision.decision.rule().and_then(|rule| rule.as_path_rule());
            if path_rule.is_none_or(|(rule_rights, _)| rule_rights.intersects(Rights::READ)) {
                self.enforce_path_decision(read_decision, target)?;
            }
        }
        Ok(Permit::new(rights, target.path()))
    }

    /// As [`Self::enforce_decision`], but one approval covers all steps of an atomic save.
    fn enforce_path_decision(&self, path_decision: PathDecision, target: AccessTarget) -> HandlerResult<()> {
        let PathDecision { request, decision } = path_decision;
        // An ask that matched an alias is not part of a save.
        if decision.verdict != Verdict::Ask || request.right != Rights::WRITE || request.path != target.path() {
            return self.enforce_decision(Request::Path(request), decision);
        }
        let pid = self.tracee.get_pid().ok();
        let is_covered = self.state.recent_approvals.extend_save(pid, target, self.snapshot)
            && apply_override(Override::AtomicSave, &decision).is_some()
            || self.state.recent_approvals.is_in_hook_directory(pid, target.path())
                && self.evaluator().is_only_protected(target)
                && apply_override(Override::HookInstallation, &decision).is_some();
        if !is_covered {
            self.require_approval(Request::Path(request), decision, is_new_temporary_file(target))?;
            self.state.recent_approvals.record_save(pid, target);
            if matches!(target, AccessTarget::NewEntry { is_dir: true, .. })
                && PROTECTED.generated_hook_directories.iter().any(|name| target.path().ends_with(name))
            {
                self.state.recent_approvals.record_hook_directory(pid, target.path().into());
            }
        }
        Ok(())
    }

    pub fn enforce_decision(&self, request: Request, decision: Decision) -> HandlerResult<()> {
        match decision.verdict {
            Verdict::Allow => Ok(()),
            Verdict::Ask => self.require_approval(request, decision, false),
            Verdict::Deny => {
                self.reporter().record_denial(self.tracee, request, decision);
                Err(Errno::EACCES.into())
            }
        }
    }

    pub fn enforce_restriction(&self, request: Request, restriction: Restriction) -> HandlerResult<()> {
        self.enforce_decision(request, restriction.to_decision())
    }

    /// Enforces `restriction` on a write to the non-directory `path`.
    pub fn restrict_write(&self, path: &Path, restriction: Restriction) -> HandlerResult<()> {
        self.enforce_restriction(Request::Path(PathRequest::new(Rights::WRITE, path, false)), restriction)
    }

    /// Succeeds if `request` was approved for this syscall.
    fn require_approval(&self, request: Request, decision: Decision, starts_save: bool) -> HandlerResult<()> {
        let event = self.reporter().create_event(request, decision);
        if event.exact_subject.is_none() {
            return self.enforce_restriction(request, Restriction::UndisplayableTarget(decision));
        }
        let mut details = self.describe_ask.map(|describe_ask| describe_ask()).unwrap_or_default();
        if let (None, Request::Path(PathRequest { right: Rights::WRITE, path, .. })) = (&details.operation, request) {
            details.operation = describe_write(self.tracee, path).map(String::from);
        }
        let event = event.with_details(details);
        if self.approved_keys.contains(&ApprovalKey::from_event(&event)) {
            return Ok(());
        }
        Err(HandlerError::NeedsApproval(Box::new(ApprovalRequest::new(event, starts_save))))
    }

    /// Enforces the ask `decision` on a command. The approval of a wrapper also covers the program that it executes.
    pub fn require_command_approval(&self, request: Request, decision: Decision, arguments: &str) -> HandlerResult<()> {
        let pid = self.tracee.get_pid().ok();
        let rule = decision.rule().map(|rule| rule.to_citation());
        let is_covered = self.state.recent_approvals.contains_command(pid, rule.as_ref(), arguments)
            && apply_override(Override::WrapperCommand, &decision).is_some();
        if !is_covered {
            self.require_approval(request, decision, false)?;
            self.state.recent_approvals.record_command(pid, rule, arguments);
        }
        Ok(())
    }

    /// Asks about `event`, a write to the staged file at `path`, and blocks until the answer. Hold no lock.
    pub fn request_staged_approval<'t>(&self, event: AccessEvent, path: &'t Path) -> Option<Permit<'t>> {
        self.request_batch_approval(event, &[path])?.pop()
    }

    /// As [`Self::request_staged_approval`], with one request for all of `paths`. Returns a permit for each.
    pub fn request_batch_approval<'t>(&self, event: AccessEvent, paths: &[&'t Path]) -> Option<Vec<Permit<'t>>> {
        let is_approved = self.state.approval_table.request_blocking_approval(self.tracee, self.snapshot, event, paths);
        is_approved.then(|| paths.iter().map(|path| Permit::new(Rights::WRITE, path)).collect())
    }

    /// [`Override::AtomicSave`], if renaming `source` to `destination` is a step of an approved save.
    pub fn find_rename_override(&self, source: &Path, destination: AccessTarget) -> Option<Override> {
        let pid = self.tracee.get_pid().ok();
        let is_covered = self.state.recent_approvals.extend_save_by_rename(pid, source, destination, self.snapshot);
        is_covered.then_some(Override::AtomicSave)
    }

    /// Returns whether `source` is the approved temporary file of a save. If so, its target now needs its own approval.
    pub fn start_save_review(&self, source: &Path) -> bool {
        self.state.recent_approvals.start_review(self.tracee.get_pid().ok(), source)
    }

    /// Lets the parent of the tracee, a `git config` whose change was approved, create and fill `directory`.
    pub fn approve_hook_directory(&self, directory: PathBuf) {
        let parent_pid = ProcessStat::read(self.tracee.tid()).map(|stat| stat.parent_pid);
        self.state.recent_approvals.record_hook_directory(parent_pid, directory);
    }

    /// Call it after `path` was renamed to `destination`, or unlinked.
    pub fn finish_atomic_saves(&self, path: &Path, destination: Option<&Path>) {
        self.state.recent_approvals.finish_saves(path, destination);
    }

    /// Fails if a deny or ask pattern passes through `resolved`. A symlink there would redirect the paths that the
    /// rule restricts. An approval lifts this only for a built-in protection.
    pub fn deny_if_restricted_ancestor(&self, resolved: &ResolvedPath) -> HandlerResult<()> {
        let Some(rule) = self.evaluator().find_descendant_restriction(&resolved.path) else { return Ok(()) };
        let request = Request::Path(PathRequest::new(Rights::WRITE, &resolved.path, true));
        if !rule.is_protection() {
            return self.enforce_restriction(request, Restriction::RestrictedAncestor(rule));
        }
        // No approval is requested for a path that is denied anyway.
        let target = AccessTarget::NewEntry { resolved, is_dir: true };
        let decision = self.evaluator().evaluate_path(Rights::WRITE, target).decision;
        if decision.verdict == Verdict::Deny {
            return self.enforce_decision(request, decision);
        }
        self.enforce_restriction(request, Restriction::ProtectedAncestor(rule))
    }

    /// Fails if the socket `source` would be easier to connect to as `destination`, or if a rule restricts it.
    pub fn check_socket_rename(&self, source: AccessTarget, destination: AccessTarget) -> HandlerResult<()> {
        let before = self.evaluator().evaluate_path(Rights::CONNECT, source);
        let after = self.evaluator().evaluate_path(Rights::CONNECT, destination);
        let is_restricted = !before.is_allowed() && before.decision.is_explicit();
        if is_restricted || after.decision.verdict < before.decision.verdict {
            return self.enforce_restriction(Request::Path(before.request), Restriction::SocketRename(before.decision));
        }
        Ok(())
    }
}

/// Fails with the kernel's errno if the permissions of `target` or its mount deny `right`. That is no policy denial,
/// so it is not reported.
fn check_file_permissions(right: Rights, target: AccessTarget) -> nix::Result<()> {
    let mode = if right == Rights::READ { AccessFlags::R_OK } else { AccessFlags::W_OK };
    let result = match target {
        AccessTarget::File { file, .. } => faccessat(AT_FDCWD, &file.to_proc_path(), mode, AtFlags::AT_EACCESS),
        AccessTarget::ExistingEntry { entry, .. } => faccessat(&entry.directory, ".", mode, AtFlags::AT_EACCESS),
        AccessTarget::NewEntry { resolved, .. } => {
            faccessat(AT_FDCWD, resolved.path.parent().unwrap_or(&resolved.path), mode, AtFlags::AT_EACCESS)
        }
    };
    match result {
        Err(errno @ (Errno::EACCES | Errno::EROFS)) => Err(errno),
        _ => Ok(()),
    }
}
