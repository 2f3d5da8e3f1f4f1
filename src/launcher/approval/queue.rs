//! The pending approval requests, each with a task that runs its approver and its timeout.

use crate::config::environment::Environment;
use crate::config::write_scope::WriteScope;
use crate::launcher::approval::answer::{Answer, AnswerSource, Pending};
use crate::launcher::approval::approver::Approver;
use crate::launcher::approval::unmatched::UnmatchedHistory;
use crate::launcher::event::{Event, EventSender};
use crate::launcher::hooks::host_command::{HostCommand, HostCommandError};
use crate::launcher::options::LauncherOptions;
use crate::launcher::run_table::RunId;
use crate::protocol::access_event::AccessEvent;
use std::path::Path;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

/// The timeout for an approver or the terminal prompt, without `--wait`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// `None` if the run has no approver, and an error if its command cannot be run safely.
type OptionalApprover = Option<Result<Approver, HostCommandError>>;

/// Where the answer to a request goes.
pub enum Requester {
    /// An intercepted syscall. `ask_id` is unique only within its broker.
    Broker {
        ask_id: u64,
    },
    Service(oneshot::Sender<bool>),
}

pub struct ApprovalRequest {
    pub run_id: RunId,
    pub requester: Requester,
    pub event: AccessEvent,
    pub is_atomic_save: bool,
}

impl ApprovalRequest {
    pub fn is_broker_ask(&self, run_id: RunId, expected_ask_id: u64) -> bool {
        self.run_id == run_id && matches!(self.requester, Requester::Broker { ask_id } if ask_id == expected_ask_id)
    }

    /// Whether the service that made the request has stopped waiting for the answer.
    pub fn is_abandoned(&self) -> bool {
        matches!(&self.requester, Requester::Service(answer_sender) if answer_sender.is_closed())
    }
}

pub struct QueuedRequest {
    request: ApprovalRequest,
    description: Pending,
    has_approver: bool,
    answer_task: AbortHandle,
}

impl QueuedRequest {
    /// The id that `sandrun approve` takes.
    pub fn id(&self) -> &str {
        &self.description.id
    }

    pub fn request(&self) -> &ApprovalRequest {
        &self.request
    }
}

pub struct ApprovalQueue<'a> {
    /// The prefix of every request id.
    outermost_run_id: &'a str,
    options: &'a LauncherOptions,
    env: &'a Environment,
    events: EventSender,
    /// Oldest first.
    requests: Vec<QueuedRequest>,
    last_request_number: u64,
    unmatched_history: UnmatchedHistory,
    /// The unmatched requests that wait for the answer to a queued request with the same key.
    duplicates: Vec<ApprovalRequest>,
    /// The approved requests of services that wait until every broker has applied the answer's runtime rule.
    delayed_approvals: Vec<oneshot::Sender<bool>>,
}

impl<'a> ApprovalQueue<'a> {
    pub fn new(
        outermost_run_id: &'a str,
        options: &'a LauncherOptions,
        env: &'a Environment,
        events: EventSender,
    ) -> Self {
        Self {
            outermost_run_id,
            options,
            env,
            events,
            requests: Vec::new(),
            last_request_number: 0,
            unmatched_history: UnmatchedHistory::default(),
            duplicates: Vec::new(),
            delayed_approvals: Vec::new(),
        }
    }

    /// The launcher's environment.
    pub fn env(&self) -> &'a Environment {
        self.env
    }

    pub fn unmatched_history(&mut self) -> &mut UnmatchedHistory {
        &mut self.unmatched_history
    }

    pub fn add_duplicate(&mut self, request: ApprovalRequest) {
        self.duplicates.push(request);
    }

    pub fn remove_duplicates(&mut self, predicate: impl Fn(&ApprovalRequest) -> bool) {
        self.duplicates.retain(|request| !predicate(request));
    }

    pub fn take_duplicates(&mut self) -> Vec<ApprovalRequest> {
        std::mem::take(&mut self.duplicates)
    }

    pub fn delay_approval(&mut self, answer_sender: oneshot::Sender<bool>) {
        self.delayed_approvals.push(answer_sender);
    }

    pub fn send_delayed_approvals(&mut self) {
        for answer_sender in self.delayed_approvals.drain(..) {
            _ = answer_sender.send(true);
        }
    }

    fn has_approver(&self) -> bool {
        self.options.has_approver()
    }

    /// Whether `--wait` was given, with which a request waits even without a terminal or an approver.
    pub fn has_explicit_timeout(&self) -> bool {
        self.options.wait.is_some()
    }

    pub fn has_service_request(&self) -> bool {
        self.requests.iter().any(|queued| matches!(queued.request.requester, Requester::Service(_)))
    }

    /// Returns how long a new request may wait, or `None` if nothing could answer it.
    pub fn get_timeout(&self, has_terminal: bool) -> Option<Duration> {
        self.options.wait.or((self.has_approver() || has_terminal).then_some(DEFAULT_TIMEOUT))
    }

    /// The command is built again for each request, because the run may have created a symlink since the last one.
    pub fn create_approver(&self, cwd: &Path, scope: WriteScope) -> OptionalApprover {
        if let Some(channel) = &self.options.asks_to {
            return Some(Ok(Approver::Callback(channel.clone())));
        }
        let result = HostCommand::new(self.options.approver.as_ref()?, self.env, cwd).build_shell_command(scope);
        Some(result.map(|command| Approver::Command(command.into())))
    }

    /// Returns the oldest request that has no approver, and so is shown on the terminal.
    pub fn peek_oldest(&self) -> Option<&QueuedRequest> {
        self.requests.iter().find(|queued| !queued.has_approver)
    }

    /// Returns the id of the oldest request that matches `predicate`.
    pub fn find_request_id(&self, predicate: impl Fn(&ApprovalRequest) -> bool) -> Option<String> {
        self.requests.iter().find(|queued| predicate(&queued.request)).map(|queued| queued.id().into())
    }

    pub fn list_pending(&self) -> Vec<Pending> {
        self.requests.iter().map(|queued| queued.description.clone()).collect()
    }

    /// Queues `request`, and spawns a task that sends [`Event::ApprovalAnswered`] within `timeout`.
    pub fn push_request(
        &mut self,
        request: ApprovalRequest,
        approver: OptionalApprover,
        timeout: Duration,
    ) -> &QueuedRequest {
        self.last_request_number += 1;
        let description =
            Pending::new(self.outermost_run_id, self.last_request_number, &request.event, request.is_atomic_save);
        let has_approver = approver.is_some();
        let answer_task = tokio::spawn(send_answer_event(description.clone(), approver, timeout, self.events.clone()));
        self.requests.push_mut(QueuedRequest {
            request,
            description,
            has_approver,
            answer_task: answer_task.abort_handle(),
        })
    }

    /// Removes a request, cancels its timeout and kills its approver.
    pub fn remove_request(&mut self, approval_id: &str) -> Option<ApprovalRequest> {
        let index = self.requests.iter().position(|queued| queued.id() == approval_id)?;
        let queued = self.requests.remove(index);
        queued.answer_task.abort();
        Some(queued.request)
    }
}

async fn send_answer_event(description: Pending, approver: OptionalApprover, timeout: Duration, events: EventSender) {
    let approver_answer = async {
        match approver {
            Some(Ok(approver)) => {
                let result = approver.request_answer(&description).await;
                result.inspect_err(|error| log::debug!("request {}: the approver failed: {error}", description.id)).ok()
            }
            Some(Err(_)) => None,
            None => std::future::pending().await,
        }
    };
    let (answer, source) = match tokio::time::timeout(timeout, approver_answer).await {
        Ok(Some(answer)) => (answer, AnswerSource::Approver),
        Ok(None) => (Answer::No, AnswerSource::FailedApprover),
        Err(_) => (Answer::No, AnswerSource::Timeout),
    };
    _ = events.send(Event::ApprovalAnswered { approval_id: description.id, answer, source }).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::test_fixtures::create_access_event;
    use std::process::Command;
    use tokio::sync::mpsc;

    fn create_request(run_id: RunId, requester: Requester) -> ApprovalRequest {
        ApprovalRequest { run_id, requester, event: create_access_event(), is_atomic_save: false }
    }

    fn create_command_approver(program: &str) -> OptionalApprover {
        Some(Ok(Approver::Command(Command::new(program).into())))
    }

    #[test]
    fn a_request_waits_only_with_a_terminal_an_approver_or_an_explicit_timeout() {
        let env = Environment::default();
        let get_timeout = |options, has_terminal| {
            ApprovalQueue::new("run", &options, &env, mpsc::channel(1).0).get_timeout(has_terminal)
        };
        let wait = Some(Duration::from_secs(5));
        assert_eq!(get_timeout(LauncherOptions::default(), false), None);
        assert_eq!(get_timeout(LauncherOptions::default(), true), Some(DEFAULT_TIMEOUT));
        assert_eq!(
            get_timeout(LauncherOptions { approver: Some("true".into()), ..Default::default() }, false),
            Some(DEFAULT_TIMEOUT)
        );
        assert_eq!(get_timeout(LauncherOptions { wait, ..Default::default() }, false), wait);
    }

    #[tokio::test]
    async fn only_an_approver_that_exits_with_zero_approves() {
        let options = LauncherOptions::default();
        let env = Environment::default();
        let (event_sender, mut events) = mpsc::channel(1);
        let mut queue = ApprovalQueue::new("run", &options, &env, event_sender);
        for (approver, timeout, expected) in [
            (create_command_approver("true"), DEFAULT_TIMEOUT, (Answer::Once, AnswerSource::Approver)),
            (create_command_approver("false"), DEFAULT_TIMEOUT, (Answer::No, AnswerSource::Approver)),
            (create_command_approver("/nonexistent"), DEFAULT_TIMEOUT, (Answer::No, AnswerSource::FailedApprover)),
            (None, Duration::ZERO, (Answer::No, AnswerSource::Timeout)),
        ] {
            let request = create_request(0, Requester::Broker { ask_id: 1 });
            let expected_id = queue.push_request(request, approver, timeout).id().to_owned();
            let Some(Event::ApprovalAnswered { approval_id, answer, source }) = events.recv().await else {
                panic!("expected an answer for {expected_id}")
            };
            assert_eq!((approval_id, (answer, source)), (expected_id, expected));
        }
    }

    #[tokio::test]
    async fn requests_of_different_brokers_with_the_same_ask_id_are_distinct() {
        let options = LauncherOptions::default();
        let env = Environment::default();
        let (event_sender, mut events) = mpsc::channel(1);
        let mut queue = ApprovalQueue::new("run", &options, &env, event_sender);
        for run_id in [0, 1] {
            queue.push_request(create_request(run_id, Requester::Broker { ask_id: 7 }), None, Duration::ZERO);
        }
        assert_eq!(queue.find_request_id(|request| request.is_broker_ask(1, 7)).as_deref(), Some("run-2"));
        assert!(queue.remove_request("run-1").is_some() && queue.remove_request("run-1").is_none());
        assert_eq!(queue.peek_oldest().map(QueuedRequest::id), Some("run-2"));

        // The timeout of the removed request must not fire.
        drop(queue);
        assert!(
            matches!(events.recv().await, Some(Event::ApprovalAnswered { approval_id, .. }) if approval_id == "run-2")
        );
        assert!(events.recv().await.is_none());
    }

    #[test]
    fn a_service_request_is_abandoned_when_its_receiver_is_dropped() {
        let (answer_sender, answer_receiver) = oneshot::channel();
        let request = create_request(0, Requester::Service(answer_sender));
        assert!(!request.is_abandoned());
        drop(answer_receiver);
        assert!(request.is_abandoned());
    }
}
