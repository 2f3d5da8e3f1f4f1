//! The launcher's end of the control socket.

use crate::config::environment::Environment;
use crate::launcher::approval::queue::ApprovalQueue;
use crate::launcher::control::grants::{GrantError, GrantValidator};
use crate::launcher::control::local_policy::{SaveError, save_allow_rule};
use crate::launcher::control::runtime_rules::{RuleChange, RuleChangeError, create_runtime_rules};
use crate::launcher::control::socket::{ControlRejection, ControlResponse, RunDescription};
use crate::launcher::event::{Event, EventSender};
use crate::launcher::recorder::RunRecorder;
use crate::launcher::run_table::{RunEntry, RunTable};
use crate::plan::EnforcementPlan;
use crate::policy::{Layer, RuntimeRule};
use crate::protocol::channel::Channel;
use crate::proxy::async_channel::AsyncReceiver;
use crate::run_log::format::{LogEvent, StartEvent};
use crate::text::escape;
use nix::unistd::geteuid;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use tokio::net::{UnixListener, UnixStream};

/// Avoids a busy loop while `accept` keeps failing, as with EMFILE.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("no ask {0} is waiting")]
    UnknownApproval(String),
    #[error(transparent)]
    RuleChange(#[from] RuleChangeError),
    #[error("ask {0} comes from an ask rule, which would outrank a saved allow; use --path or --rule")]
    UnsavableApproval(String),
    #[error("the rule is saved for later runs, but {0}")]
    OnlySaved(GrantError),
    #[error(transparent)]
    Save(#[from] SaveError),
}

pub struct ControlServer<'a> {
    plan: &'a EnforcementPlan,
    env: &'a Environment,
    executed_paths: OnceLock<Vec<PathBuf>>,
    start_event: StartEvent,
    start_time: SystemTime,
    /// The clients whose rule change some broker has not yet acknowledged.
    waiting_clients: Vec<Arc<Channel>>,
}

impl<'a> ControlServer<'a> {
    pub fn new(plan: &'a EnforcementPlan, env: &'a Environment, start_event: StartEvent) -> Self {
        Self {
            plan,
            env,
            executed_paths: OnceLock::new(),
            start_event,
            start_time: SystemTime::now(),
            waiting_clients: Vec::new(),
        }
    }

    pub fn create_validator<'r>(&'r self, run: &'r RunEntry) -> GrantValidator<'r> {
        let config = run.config();
        GrantValidator {
            policy: &config.policy,
            run_paths: &config.run_paths,
            plan: self.plan,
            env: self.env,
            executed_paths: &self.executed_paths,
        }
    }

    /// Validates, logs and applies a rule change. On success, [`Self::confirm_rule_changes`] responds to `client`.
    pub fn change_rules(
        &mut self,
        change: RuleChange,
        rule_text: &str,
        saves_rule: bool,
        client: &Arc<Channel>,
        runs: &mut RunTable,
        recorder: &mut RunRecorder,
    ) -> Result<(), ControlError> {
        let result = create_runtime_rules(change, rule_text, &self.create_validator(runs.main_run()));
        let rules = match result {
            Ok(rules) if !saves_rule => rules,
            Ok(rules) if !matches!(rules.first(), Some(RuntimeRule::Scoped { .. })) => {
                return Err(RuleChangeError::UnsavableApproval(rule_text.into()).into());
            }
            Ok(rules) => save_rule(rule_text, runs, recorder).map(|()| rules)?,
            Err(RuleChangeError::Grant(
                error @ (GrantError::FixedDomain
                | GrantError::OutsideDomain(_)
                | GrantError::ExecutedDirectory(_)
                | GrantError::ReadsNotIntercepted),
            )) if saves_rule => {
                save_rule(rule_text, runs, recorder)?;
                return Err(ControlError::OnlySaved(error));
            }
            Err(error) => return Err(error.into()),
        };
        recorder.record_event(&LogEvent::RuleChange { change: change.as_str().into(), rule: escape(rule_text) });
        self.waiting_clients.push(client.clone());
        for rule in rules {
            runs.apply_runtime_rule(rule);
        }
        Ok(())
    }

    /// Responds to the waiting clients if every broker has applied every runtime rule.
    pub fn confirm_rule_changes(&mut self, runs: &RunTable, approvals: &ApprovalQueue) {
        if !runs.has_unacknowledged_rules() {
            for client in std::mem::take(&mut self.waiting_clients) {
                self.send_response(&client, Ok(()), runs, approvals);
            }
        }
    }

    /// Sends synchronously, because the run may end before a task would be polled.
    pub fn send_response(
        &self,
        client: &Channel,
        result: Result<(), ControlError>,
        runs: &RunTable,
        approvals: &ApprovalQueue,
    ) {
        let response: ControlResponse = match result {
            Ok(()) => Ok(self.describe_run(runs, approvals)),
            Err(error) => Err(ControlRejection { message: error.to_string() }),
        };
        if let Err(error) = client.send_with_timeout(&response, SEND_TIMEOUT, &[]) {
            log::debug!("cannot respond on the control socket: {error}");
        }
    }

    fn describe_run(&self, runs: &RunTable, approvals: &ApprovalQueue) -> RunDescription {
        let config = runs.main_run().config();
        let runtime_rules = config.policy.rules().iter().filter(|rule| rule.source.layer == Layer::Run);
        let mut runtime_rules =
            Vec::from_iter(runtime_rules.map(|rule| format!("{} {}", rule.verdict.name(), escape(&rule.text))));
        runtime_rules.dedup();
        RunDescription {
            id: config.run_paths.run_id.clone(),
            pid: self.start_event.pid,
            started: humantime::format_rfc3339_seconds(self.start_time).to_string(),
            workspace: self.start_event.workspace.clone(),
            command: self.start_event.command.clone(),
            denial_count: runs.main_run().denial_count(),
            runtime_rules,
            pending: approvals.list_pending(),
        }
    }
}

/// Adds the allow `rule_text` to the local policy file, in the section of the outermost run's `--agent`, and logs that.
pub fn save_rule(rule_text: &str, runs: &RunTable, recorder: &mut RunRecorder) -> Result<(), SaveError> {
    let config = runs.main_run().config();
    save_allow_rule(rule_text.trim(), config.load_options.agent.as_deref(), &config.run_paths)?;
    recorder.record_event(&LogEvent::RuleChange { change: "save".into(), rule: escape(rule_text) });
    Ok(())
}

/// Sends one [`Event::ControlCommand`] for each connection. Never returns.
pub async fn accept_connections(listener: UnixListener, events: EventSender) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let events = events.clone();
        tokio::spawn(async move {
            match receive_command(stream).await {
                Ok(event) => _ = events.send(event).await,
                Err(error) => log::debug!("dropped a control connection: {}", error.kind()),
            }
        });
    }
}

/// Accepts only a peer with the launcher's effective uid.
async fn receive_command(stream: UnixStream) -> io::Result<Event> {
    if stream.peer_cred()?.uid() != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    let channel = Arc::new(Channel::from(OwnedFd::from(stream)));
    let (command, _) = AsyncReceiver::new(channel.clone())?.receive().await?;
    Ok(Event::ControlCommand { command, channel })
}
