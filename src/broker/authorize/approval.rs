//! Sends approval requests to the launcher, and waits for the answers.

use crate::broker::authorize::live_policy::{LivePolicy, PolicySnapshot};
use crate::broker::event_reporter::EventReporter;
use crate::broker::tracee::Tracee;
use crate::broker::worker_pool::WorkerPool;
use crate::policy::{PathRequest, Policy, Request, Rights, RuleSubject, RuntimeRule, Verdict};
use crate::protocol::access_event::{AccessEvent, Action};
use crate::protocol::approval::ApprovalState;
use crate::protocol::messages::BrokerMessage;
use crate::sync::lock;
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// Each pending request occupies a worker, so further ones are denied.
const MAX_PENDING_COUNT: usize = 256;
/// The interval at which a waiting worker checks that its tracee is alive.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(200);
/// A request id is the notification id, offset by a sequence number that is shifted left by this many bits.
const SEQUENCE_SHIFT: u32 = 48;
const STAGED_SEQUENCE_PERIOD: u64 = 0x4000;

/// Identifies what an approval covers within one syscall.
#[derive(Clone, Debug, PartialEq)]
pub struct ApprovalKey {
    action: Action,
    target: String,
    /// An approval of a diff covers only the contents that it was computed from.
    contents_digests: Vec<[u8; 32]>,
}

impl ApprovalKey {
    pub(super) fn from_event(event: &AccessEvent) -> Self {
        Self { action: event.action, target: event.target.clone(), contents_digests: event.details.list_digests() }
    }
}

#[derive(Debug)]
pub struct ApprovalRequest {
    event: AccessEvent,
    /// The target is the temporary file of an atomic save, so an approval also covers its rename.
    starts_save: bool,
}

impl ApprovalRequest {
    pub(super) fn new(event: AccessEvent, starts_save: bool) -> Self {
        Self { event, starts_save }
    }

    pub fn get_written_path(&self) -> Option<&std::path::Path> {
        match &self.event.exact_subject {
            Some(RuleSubject::Path { patterns, .. }) if self.event.action == Action::Write => {
                Some(&patterns.first()?.root)
            }
            _ => None,
        }
    }

    #[cfg(test)]
    pub fn to_key(&self) -> ApprovalKey {
        ApprovalKey::from_event(&self.event)
    }
}

/// The requests that the launcher has been sent.
pub struct ApprovalTable {
    /// By request id. None until the launcher answers.
    answers: Mutex<FxHashMap<u64, Option<bool>>>,
    /// Notified at each answer and each policy change.
    state_change: Condvar,
    waiting_syscall_count: AtomicUsize,
    staged_request_count: AtomicU64,
    live_policy: Arc<LivePolicy>,
    reporter: Arc<EventReporter>,
    worker_pool: Arc<WorkerPool>,
}

/// An entry of the [`ApprovalTable`]. Dropping it before the answer withdraws the request.
struct PendingRequest<'a> {
    table: &'a ApprovalTable,
    id: u64,
    key: ApprovalKey,
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        if lock(&self.table.answers).remove(&self.id) == Some(None) {
            self.table.reporter.send_message(&BrokerMessage::Withdrawn(self.id));
        }
    }
}

enum WaitOutcome {
    Approved,
    /// The request is still pending, and the new policy may decide it.
    PolicyChanged,
}

impl ApprovalTable {
    pub fn new(live_policy: Arc<LivePolicy>, reporter: Arc<EventReporter>, worker_pool: Arc<WorkerPool>) -> Self {
        Self {
            answers: Mutex::default(),
            state_change: Condvar::new(),
            waiting_syscall_count: AtomicUsize::new(0),
            staged_request_count: AtomicU64::new(0),
            live_policy,
            reporter,
            worker_pool,
        }
    }

    pub fn record_answer(&self, id: u64, is_approved: bool) {
        lock(&self.answers).entry(id).and_modify(|answer| *answer = Some(is_approved));
        self.state_change.notify_all();
    }

    /// Updates the live policy, and wakes the waiting syscalls to be evaluated under it.
    pub fn add_runtime_rule(&self, rule: &RuntimeRule) {
        self.live_policy.add_runtime_rule(rule);
        // Without the lock, a waiter could miss this between its policy check and its wait.
        let _answers = lock(&self.answers);
        self.state_change.notify_all();
    }

    pub fn has_waiting_syscall(&self) -> bool {
        self.waiting_syscall_count.load(Relaxed) > 0
    }

    /// Asks about `event`, which covers writes to `paths`, while the syscall of `tracee` waits. Returns whether it was
    /// approved, by an answer or by runtime rules that are newer than `snapshot`.
    pub(super) fn request_blocking_approval(
        &self,
        tracee: &Tracee,
        snapshot: &PolicySnapshot,
        event: AccessEvent,
        paths: &[&Path],
    ) -> bool {
        // These ids count down from the notification id, and those of the syscall's own requests count up.
        let sequence = self.staged_request_count.fetch_add(1, Relaxed) % STAGED_SEQUENCE_PERIOD + 1;
        let id = tracee.notification_id().wrapping_sub(sequence << SEQUENCE_SHIFT);
        let Ok(pending) = self.send_request(id, ApprovalRequest::new(event, false)) else { return false };
        let list_verdicts = |policy: &Policy| {
            let decide_write =
                |path: &&Path| policy.decide(Request::Path(PathRequest::new(Rights::WRITE, path, false)));
            Vec::from_iter(paths.iter().map(|path| decide_write(path).verdict))
        };
        let initial_verdicts = list_verdicts(snapshot);
        let mut outcome = self.wait_for_answer(pending.id, tracee, snapshot);
        loop {
            let current_snapshot = self.live_policy.get_snapshot();
            let changes = Vec::from_iter(initial_verdicts.iter().zip(list_verdicts(&current_snapshot)));
            let has_changed_to = |verdict, (old, new): &(&Verdict, Verdict)| **old != verdict && *new == verdict;
            match outcome {
                Err(_) => return false,
                Ok(_) if changes.iter().any(|change| has_changed_to(Verdict::Deny, change)) => return false,
                Ok(WaitOutcome::Approved) => return true,
                Ok(_) if changes.iter().all(|change| has_changed_to(Verdict::Allow, change)) => return true,
                Ok(WaitOutcome::PolicyChanged) => outcome = self.wait_for_answer(pending.id, tracee, &current_snapshot),
            }
        }
    }

    /// Fails with EACCES if [`MAX_PENDING_COUNT`] is reached.
    fn send_request(&self, id: u64, request: ApprovalRequest) -> nix::Result<PendingRequest<'_>> {
        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_PENDING_COUNT {
            drop(answers);
            self.reporter.send_denial(request.event);
            return Err(Errno::EACCES);
        }
        answers.insert(id, None);
        drop(answers);
        let pending = PendingRequest { table: self, id, key: ApprovalKey::from_event(&request.event) };
        self.reporter.send_message(&BrokerMessage::Ask {
            id,
            event: request.event,
            is_atomic_save: request.starts_save,
        });
        Ok(pending)
    }

    /// Fails with EACCES if request `id` is rejected, and with ESRCH if `tracee` dies.
    fn wait_for_answer(&self, id: u64, tracee: &Tracee, snapshot: &PolicySnapshot) -> nix::Result<WaitOutcome> {
        self.worker_pool.ensure_receiver();
        let mut answers = lock(&self.answers);
        loop {
            // The verdict under `snapshot` is an ask. The caller evaluates a newer policy itself.
            match ApprovalState::new(answers.get(&id).copied().flatten(), Verdict::Ask) {
                ApprovalState::Approved => return Ok(WaitOutcome::Approved),
                ApprovalState::Rejected | ApprovalState::DeniedByPolicy => return Err(Errno::EACCES),
                ApprovalState::Pending if self.live_policy.is_current(snapshot) => tracee.validate_notification()?,
                ApprovalState::Pending => return Ok(WaitOutcome::PolicyChanged),
            }
            let wait_result = self.state_change.wait_timeout(answers, LIVENESS_INTERVAL);
            answers = wait_result.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// The approval state of one syscall, across the attempts of its handler.
pub struct SyscallApprovals<'a> {
    table: &'a ApprovalTable,
    approved_keys: Vec<ApprovalKey>,
    /// Kept across a policy change, so that the user is not prompted twice.
    pending: Option<PendingRequest<'a>>,
}

impl<'a> SyscallApprovals<'a> {
    pub fn new(table: &'a ApprovalTable) -> Self {
        Self { table, approved_keys: Vec::new(), pending: None }
    }

    pub fn approved_keys(&self) -> &[ApprovalKey] {
        &self.approved_keys
    }

    /// Returns when the handler must run again: after an approval, or once `snapshot` is stale. Fails with EACCES if
    /// `request` is rejected.
    pub fn wait_for_approval(
        &mut self,
        tracee: &Tracee,
        snapshot: &PolicySnapshot,
        request: ApprovalRequest,
    ) -> nix::Result<()> {
        self.table.waiting_syscall_count.fetch_add(1, Relaxed);
        let result = self.send_and_wait(tracee, snapshot, request);
        self.table.waiting_syscall_count.fetch_sub(1, Relaxed);
        result
    }

    fn send_and_wait(
        &mut self,
        tracee: &Tracee,
        snapshot: &PolicySnapshot,
        request: ApprovalRequest,
    ) -> nix::Result<()> {
        let key = ApprovalKey::from_event(&request.event);
        let reusable = self.pending.take().filter(|pending| pending.key == key);
        let pending = match reusable {
            Some(pending) => pending,
            None => {
                let sequence = self.approved_keys.len() as u64 + 1;
                let id = tracee.notification_id().wrapping_add(sequence << SEQUENCE_SHIFT);
                let event = request.event.with_process(tracee.read_process_info());
                self.table.send_request(id, ApprovalRequest::new(event, request.starts_save))?
            }
        };
        match self.table.wait_for_answer(pending.id, tracee, snapshot)? {
            WaitOutcome::Approved => self.approved_keys.push(key),
            WaitOutcome::PolicyChanged => self.pending = Some(pending),
        }
        Ok(())
    }
}
