//! The interface through which the proxy or a launcher task submits requests to a run's live policy.

use crate::config::run_paths::RunPaths;
use crate::policy::{Decision, Policy, Request, Verdict};
use crate::protocol::access_event::{AccessEvent, ProcessInfo};
use crate::protocol::approval::ApprovalState;
use std::pin::Pin;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot, watch};

/// A task that runs in the launcher. At the end of the run the launcher waits briefly for it, so that it can forward
/// the command's last output.
pub type LauncherService = Box<dyn FnOnce(PolicyClient) -> Pin<Box<dyn Future<Output = ()> + Send>>>;

/// A message from a `PolicyClient` to the launcher's event loop.
pub enum ServiceRequest {
    ReportDenial(AccessEvent),
    /// Dropping the `oneshot` receiver cancels the approval request.
    RequestApproval(AccessEvent, oneshot::Sender<bool>),
    /// Shows a line to the user, once for each distinct text.
    ShowNotice(String),
    /// Terminates the run. The text names the exceeded limit.
    ReportLimitExceeded(String),
    /// The launcher drops the sender once it has handled every earlier request.
    Barrier(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct PolicyClient {
    run_id: u64,
    policy: watch::Receiver<Arc<Policy>>,
    run_paths: Arc<RunPaths>,
    requests: mpsc::Sender<(u64, ServiceRequest)>,
}

impl PolicyClient {
    /// Each message on `requests` is tagged with `run_id`, the run or sub-run whose live policy is `policy`.
    pub fn new(
        run_id: u64,
        policy: watch::Receiver<Arc<Policy>>,
        run_paths: Arc<RunPaths>,
        requests: mpsc::Sender<(u64, ServiceRequest)>,
    ) -> Self {
        Self { run_id, policy, run_paths, requests }
    }

    /// Returns the current policy, including its runtime rules.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub(super) fn subscribe_to_policy(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.clone()
    }

    /// Evaluates `request` and waits for an approval if the verdict is ask. A denial is reported, then returned.
    pub async fn authorize_request(&self, request: Request<'_>, process: &ProcessInfo) -> Result<(), Box<AccessEvent>> {
        let policy = self.policy();
        let decision = policy.ask_if_unmatched(request, policy.decide(request));
        if decision.verdict == Verdict::Allow {
            return Ok(());
        }
        let event = self.build_event(request, decision, process);
        match decision.verdict {
            Verdict::Deny if decision.suppress_report => Err(event.into()),
            Verdict::Ask if event.exact_subject.is_some() => self.wait_for_approval(request, event, process).await,
            _ => Err(self.report_denial(event).await),
        }
    }

    async fn wait_for_approval(
        &self,
        request: Request<'_>,
        event: AccessEvent,
        process: &ProcessInfo,
    ) -> Result<(), Box<AccessEvent>> {
        let (answer_sender, mut answer_receiver) = oneshot::channel();
        self.send_request(ServiceRequest::RequestApproval(event.clone(), answer_sender)).await;
        let mut policy_updates = self.subscribe_to_policy();
        loop {
            let answer = tokio::select! {
                biased;
                answer = &mut answer_receiver => Some(answer.unwrap_or(false)),
                Ok(()) = policy_updates.changed() => None,
            };
            // A runtime rule may have changed the verdict in the meantime.
            let policy = self.policy();
            let decision = policy.ask_if_unmatched(request, policy.decide(request));
            match ApprovalState::new(answer, decision.verdict) {
                ApprovalState::Pending => {}
                ApprovalState::Approved => return Ok(()),
                ApprovalState::Rejected => return Err(event.into()),
                ApprovalState::DeniedByPolicy => {
                    return Err(self.report_denial(self.build_event(request, decision, process)).await);
                }
            }
        }
    }

    pub(super) fn build_event(&self, request: Request, decision: Decision, process: &ProcessInfo) -> AccessEvent {
        AccessEvent::new(request, decision, &self.run_paths).with_process(process.clone())
    }

    /// Has the launcher log, count and print the denial `event`, and returns it.
    pub(super) async fn report_denial(&self, event: AccessEvent) -> Box<AccessEvent> {
        self.send_request_and_wait(ServiceRequest::ReportDenial(event.clone())).await;
        event.into()
    }

    pub(super) async fn show_notice(&self, message: String) {
        self.send_request_and_wait(ServiceRequest::ShowNotice(message)).await;
    }

    pub async fn report_limit_exceeded(&self, limit: String) {
        self.send_request(ServiceRequest::ReportLimitExceeded(limit)).await;
    }

    /// The command may exit as soon as it sees a failure, and the run must not end before the cause is recorded.
    async fn send_request_and_wait(&self, request: ServiceRequest) {
        let (sender, receiver) = oneshot::channel();
        self.send_request(request).await;
        self.send_request(ServiceRequest::Barrier(sender)).await;
        _ = receiver.await;
    }

    async fn send_request(&self, request: ServiceRequest) {
        if self.requests.send((self.run_id, request)).await.is_err() {
            log::debug!("dropped a service request of run {}: the event loop has exited", self.run_id);
        }
    }
}
