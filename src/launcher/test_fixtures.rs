//! Fixtures for the launcher's unit tests.

use crate::config::environment::Environment;
use crate::config::options::LoadOptions;
use crate::config::run_paths::RunPaths;
use crate::launcher::broker_handle::BrokerHandle;
use crate::launcher::run_table::{DenialOptions, RunId, RunTable};
use crate::policy::{
    Decision, DecisionReason, Layer, Limits, Policy, PolicySettings, Request, Role, Rule, RuleSource, RuleSubject,
    RuntimeRule, Verdict,
};
use crate::protocol::access_event::AccessEvent;
use crate::protocol::channel::Channel;
use crate::protocol::messages::{InheritedConfig, LauncherMessage};
use nix::unistd::Pid;
use std::process::{Child, Command, Stdio};

fn create_run_paths() -> RunPaths {
    let home = tempfile::tempdir().unwrap();
    RunPaths::discover(home.path(), None, &Environment::from_iter([("HOME", home.path())])).unwrap()
}

/// Creates a config whose policy has `limits` and no rules.
pub fn create_config(limits: Limits) -> InheritedConfig {
    InheritedConfig {
        load_options: LoadOptions::default(),
        policy_files: Vec::new(),
        policy: Policy::new(Vec::new(), PolicySettings { limits, ..PolicySettings::default() }),
        run_paths: create_run_paths(),
        tool_config: None,
    }
}

pub fn create_deny_rule() -> RuntimeRule {
    let source = RuleSource::new(Layer::Run, "sandrun forbid");
    let subject = RuleSubject::Listen(Some(80));
    RuntimeRule::Add(Rule::new("Listen(80)".into(), Verdict::Deny, subject, source, Role::Approval, u32::MAX))
}

pub fn create_access_event() -> AccessEvent {
    AccessEvent::new(Request::Listen(80), Decision::deny(DecisionReason::DefaultDeny), &create_run_paths())
}

/// An idle child process that receives a broker's signals, with the broker's end of the channel.
struct FakeBroker {
    process: Child,
    channel: Channel,
}

impl FakeBroker {
    fn spawn() -> (Self, BrokerHandle) {
        let process = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (launcher_channel, channel) = Channel::create_pair().unwrap();
        let handle = BrokerHandle::new(Pid::from_raw(process.id() as i32), launcher_channel);
        (Self { process, channel }, handle)
    }
}

impl Drop for FakeBroker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// A run table whose brokers are [`FakeBroker`]s.
pub struct TestRuns {
    pub runs: RunTable,
    /// Indexed by run id.
    brokers: Vec<FakeBroker>,
}

impl TestRuns {
    pub fn new(limits: Limits) -> Self {
        let (broker, handle) = FakeBroker::spawn();
        Self { runs: RunTable::new(handle, create_config(limits), DenialOptions::default()), brokers: vec![broker] }
    }

    pub fn add_sub_run(&mut self, parent_id: RunId) -> RunId {
        let (broker, handle) = FakeBroker::spawn();
        self.brokers.push(broker);
        let parent_config = self.runs.get(parent_id).unwrap().config().clone();
        let (client_channel, _) = Channel::create_pair().unwrap();
        self.runs.add_sub_run(parent_id, parent_config, handle, Some(client_channel.into()), DenialOptions::default())
    }

    /// Returns the messages that were sent to the broker of `run_id` since the last call.
    pub fn receive_messages(&self, run_id: RunId) -> Vec<LauncherMessage> {
        let channel = &self.brokers[run_id as usize].channel;
        std::iter::from_fn(|| channel.try_receive().ok()).map(|(message, _)| message).collect()
    }
}
