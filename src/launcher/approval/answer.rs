//! The public description of an approval request, and the answers to one.

use crate::policy::{Layer, Role, Rule, RuleSource, RuntimeRule, Verdict};
use crate::protocol::access_event::AccessEvent;
use crate::protocol::ask_details::FileChange;
use serde::{Deserialize, Serialize};

/// An answer to an approval request. If no rule matches the request, every answer lasts for the rest of the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// Approves this request only.
    Once,
    /// Approves this target for the rest of the run.
    Target,
    /// Approves everything that the ask rule matches, for the rest of the run.
    Rule,
    /// As `Target`. If no rule matches the request, [`Pending::grant`] is also saved in `sandrun.local.toml`.
    Always,
    /// Denies this request only.
    No,
    /// Denies everything that the ask rule matches, for the rest of the run.
    Never,
}

impl Answer {
    pub(crate) fn is_approval(self) -> bool {
        matches!(self, Self::Once | Self::Target | Self::Rule | Self::Always)
    }

    /// The text that replaces the typed letter when the prompt closes.
    pub(crate) fn as_label(self) -> &'static str {
        match self {
            Self::Once => "yes",
            Self::Target => "yes, for this run",
            Self::Rule => "yes, to this rule for the run",
            Self::Always => "always",
            Self::No => "no",
            Self::Never => "no, to this rule for the run",
        }
    }

    /// Returns the runtime rule that applies this answer to later requests, if it has that scope.
    pub(crate) fn to_runtime_rule(self, event: &AccessEvent) -> Option<RuntimeRule> {
        let answer_ask_rule = |verdict| event.ask_rule_key.clone().map(|rule| RuntimeRule::Answer { rule, verdict });
        match self {
            Self::Once | Self::No => None,
            Self::Rule => answer_ask_rule(Verdict::Allow),
            Self::Never => answer_ask_rule(Verdict::Deny),
            Self::Target | Self::Always => Some(RuntimeRule::Add(Rule::new(
                event.exact_rule_text.clone(),
                Verdict::Allow,
                event.exact_subject.clone()?,
                RuleSource::new(Layer::Run, "an answer"),
                Role::Approval,
                u32::MAX,
            ))),
        }
    }
}

/// Who or what answered an approval request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::launcher) enum AnswerSource {
    /// The terminal prompt, `sandrun approve` or `sandrun reject`.
    User,
    Approver,
    FailedApprover,
    Timeout,
    Termination,
    Hangup,
    /// The same unmatched request was answered before.
    EarlierAnswer,
    /// Too many recent prompts for unmatched requests were not approved.
    RateLimit,
    /// There is no terminal, approver or `--wait`, so the request was never queued.
    Unavailable,
}

impl AnswerSource {
    /// Returns the value of the run log's `by` field.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::User => "the user",
            Self::Approver => "the approver",
            Self::FailedApprover => "an approver that failed",
            Self::Timeout => "a timeout",
            Self::Termination => "the end of the run",
            Self::Hangup => "the closing of the terminal",
            Self::EarlierAnswer => "an earlier answer",
            Self::RateLimit => "the limit on prompts per minute",
            Self::Unavailable => AccessEvent::NO_APPROVER,
        }
    }
}

/// An approval request, as an approver and `sandrun pending` receive it. All strings are escaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pending {
    /// The id that `sandrun approve` and `sandrun reject` take.
    pub id: String,
    /// The run's id.
    pub run: String,
    /// `read`, `write`, `socket`, `run`, `net`, `listen` or `tool`.
    pub action: String,
    /// A resolved path, a command line, or an address.
    pub target: String,
    /// The text of the ask rule. Empty if no rule matches.
    pub rule: String,
    /// The file and line, or the flag, that defines `rule`.
    pub source: String,
    /// The command line of the waiting process.
    pub command: String,
    /// The pid of the waiting process.
    pub pid: i32,
    /// The target is the temporary file of an atomic save. An approval also covers renaming it over a file in the
    /// same directory that `rule` matches, unless that rename has a diff, which is then a second request.
    pub save: bool,
    /// What the process does to the target, such as `delete` or `overwrite`, where that is more specific than `action`.
    #[serde(default)]
    pub operation: Option<String>,
    /// Why the approval is needed.
    #[serde(default)]
    pub reason: Option<String>,
    /// If no rule matches: the allow rule that an approval adds for the rest of the run.
    #[serde(default)]
    pub grant: Option<String>,
    /// The changes that an approval applies, if their contents are known.
    #[serde(default)]
    pub files: Vec<FileChange>,
}

impl Pending {
    pub(crate) fn new(run_id: &str, request_number: u64, event: &AccessEvent, is_atomic_save: bool) -> Self {
        let (rule, source) = event.rule.clone().map(|citation| (citation.rule, citation.source)).unwrap_or_default();
        Self {
            id: format!("{run_id}-{request_number}"),
            run: run_id.into(),
            action: event.action.as_str().into(),
            target: event.target.clone(),
            rule,
            source,
            command: event.command.clone(),
            pid: event.pid,
            save: is_atomic_save,
            operation: event.details.operation.clone(),
            reason: event.details.reason.clone(),
            grant: event.missing_rule.clone(),
            files: event.details.files.clone(),
        }
    }
}
