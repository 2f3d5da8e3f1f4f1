//! The events of a run log. The serde names of the fields and variants are the stored format.

use crate::config::run_config::RunConfig;
use crate::plan::EnforcementPlan;
use crate::policy::{Citation, Layer, Limits, Verdict};
use crate::protocol::access_event::{AccessEvent, Action};
use crate::protocol::host_usage::HostUsage;
use crate::text::escape;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::SystemTime;

pub(super) const FORMAT_VERSION: u32 = 1;
/// The maximum number of paths in [`EndEvent::changed`].
pub const MAX_CHANGED_PATHS: usize = 10_000;
/// The maximum total length of the paths in [`EndEvent::changed`].
pub const MAX_CHANGED_PATH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunOutcome {
    Exited,
    Signaled,
    Timeout,
    Limit,
    Cancelled,
    /// The launcher or the broker was killed.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartEvent {
    /// The version of the log format.
    pub version: u32,
    /// The version of the program.
    pub sandrun: String,
    /// The launcher's pid.
    pub pid: u32,
    pub command: String,
    pub workspace: String,
    /// The run's TMPDIR.
    pub tmp: String,
    pub agent: Option<String>,
    pub profiles: Vec<String>,
    /// Omits the built-in rules, which `sandrun` and `profiles` determine.
    pub rules: BTreeMap<Verdict, Vec<Citation>>,
    pub limits: Limits,
    /// The `[undo]` keys that are set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undo: Vec<String>,
    /// The Landlock ABI version.
    pub abi: u32,
    pub brokered: bool,
    /// Whether read opens were intercepted. If not, the log has no denied reads.
    #[serde(rename = "reads_routed")]
    pub intercepts_reads: bool,
}

impl StartEvent {
    pub fn new(run_config: &RunConfig, plan: &EnforcementPlan, command: String, agent: Option<String>) -> Self {
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for rule in run_config.policy().list_distinct_rules().filter(|rule| rule.source.layer != Layer::BuiltIn) {
            rules.entry(rule.verdict).or_default().push(rule.to_citation());
        }
        let settings = run_config.policy().settings();
        Self {
            version: FORMAT_VERSION,
            sandrun: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            command,
            workspace: escape(&run_config.run_paths().workspace),
            tmp: escape(&run_config.run_paths().tmp),
            agent,
            profiles: settings.profiles.clone(),
            rules,
            limits: settings.limits,
            undo: settings.undo.list_entries(),
            abi: plan.kernel().abi,
            brokered: plan.is_brokered(),
            intercepts_reads: plan.intercepts_reads(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndEvent {
    pub outcome: RunOutcome,
    /// sandrun's exit status.
    pub code: Option<i32>,
    /// Names the exceeded limit or the failure.
    pub detail: Option<String>,
    #[serde(rename = "refusals")]
    pub denial_count: u64,
    /// The modified workspace paths.
    pub changed: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostUsage>,
    /// Whether the log omits some decisions, changed paths or hosts.
    pub truncated: bool,
}

impl EndEvent {
    /// Creates the event of a run whose launcher did not report its end.
    pub fn new_lost(detail: &str, changed_paths: Vec<String>) -> Self {
        Self {
            outcome: RunOutcome::Lost,
            code: None,
            detail: Some(detail.into()),
            denial_count: 0,
            changed: changed_paths,
            hosts: Vec::new(),
            truncated: false,
        }
    }

    /// Creates the event of a run whose launcher and broker were both killed.
    pub fn new_abandoned() -> Self {
        Self::new_lost("no process of the run survived", Vec::new())
    }

    /// Replaces exit status 0 with 1, because output was lost. Any other status is more specific, and is kept.
    pub fn mark_write_failure(&mut self, message: &str) {
        if self.code == Some(0) {
            self.code = Some(1);
            self.detail = Some(message.into());
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum LogEvent {
    Start(StartEvent),
    Decision {
        /// `ask` when an approval is requested, `allow` or `deny` when it is answered, and `deny` for other denials.
        verdict: Verdict,
        action: Action,
        target: String,
        rule: Option<String>,
        source: Option<String>,
        pid: i32,
        program: String,
        advice: Option<String>,
        /// The id of the approval request.
        ask: Option<String>,
        /// Who or what answered the approval request.
        by: Option<String>,
        /// The specific operation of an approval request, such as `delete`, or `grant` for `sandrun request`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        operation: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// A change of the runtime rules.
    #[serde(rename = "amend")]
    RuleChange {
        /// `grant`, `forbid`, `revoke`, or `save` for a rule that was written to the local policy file.
        change: String,
        rule: String,
    },
    End(EndEvent),
}

impl LogEvent {
    pub fn from_decision(
        verdict: Verdict,
        event: &AccessEvent,
        approval_id: Option<&str>,
        answered_by: Option<&str>,
    ) -> Self {
        let (rule, source) = event.rule.clone().map(|citation| (citation.rule, citation.source)).unzip();
        Self::Decision {
            verdict,
            action: event.action,
            target: event.target.clone(),
            rule,
            source,
            pid: event.pid,
            program: event.program.clone(),
            advice: event.advice.clone(),
            ask: approval_id.map(Into::into),
            by: answered_by.map(Into::into),
            operation: event.details.operation.clone(),
            reason: event.details.reason.clone(),
        }
    }

    /// Serializes the event with `run_id` and the current time, and appends a newline. Redacts nothing.
    pub fn format_line(&self, run_id: &str) -> String {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        serde_json::to_string(&LogLine { event: self, run: run_id.into(), time }).unwrap_or_default() + "\n"
    }
}

/// One line of a run log.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogLine<E = LogEvent> {
    #[serde(flatten)]
    pub event: E,
    /// The run id.
    pub run: String,
    /// An RFC 3339 timestamp.
    pub time: String,
}
