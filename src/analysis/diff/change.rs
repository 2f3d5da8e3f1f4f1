//! One entry of a policy diff.

use super::widening::{ExampleRequest, Widening};
use crate::config::run_paths::RunPaths;
use crate::policy::{Citation, Decision};
use crate::protocol::access_event::AccessEvent;
use crate::text::escape;
use serde::Serialize;
use std::path::Path;

/// The runs that a change applies to. `None` means every agent, or every directory.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct ChangeScope {
    pub(super) agent: Option<String>,
    /// The working directory at launch.
    pub(super) directory: Option<String>,
}

impl ChangeScope {
    fn includes_scope(&self, other: &Self) -> bool {
        (self.agent.is_none() || self.agent == other.agent)
            && (self.directory.is_none() || self.directory == other.directory)
    }

    /// Returns `None` for the scope of all runs.
    pub(super) fn to_label(&self) -> Option<String> {
        let agent = self.agent.iter().map(|name| format!("agent {name}"));
        let parts: Vec<_> = agent.chain(self.directory.iter().map(|path| format!("started in {path}"))).collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}

/// The result under the old or the new policy.
#[derive(Clone, Debug, Serialize)]
pub(super) struct ChangeSide {
    /// `allow`, `ask` or `deny`. For a limit or a setting, its value.
    pub(super) verdict: String,
    #[serde(flatten)]
    pub(super) rule: Option<Citation>,
}

impl From<Decision<'_>> for ChangeSide {
    fn from(decision: Decision) -> Self {
        Self { verdict: decision.verdict.name().into(), rule: decision.rule().map(|rule| rule.to_citation()) }
    }
}

/// A request, limit or setting for which the new policy is less strict. Its text is escaped.
#[derive(Clone, Debug, Serialize)]
pub(super) struct AccessChange {
    #[serde(flatten)]
    pub(super) scope: ChangeScope,
    /// An action name as in the run log, or `limit`, or `setting`.
    pub(super) action: &'static str,
    pub(super) target: String,
    pub(super) old: ChangeSide,
    pub(super) new: ChangeSide,
    /// Whether the widening also depends on state at run time.
    #[serde(skip)]
    is_conditional: bool,
}

impl AccessChange {
    /// A change that no rule causes.
    pub(super) fn from_values(action: &'static str, target: String, old_value: &str, new_value: &str) -> Self {
        Self {
            scope: ChangeScope::default(),
            action,
            target,
            old: ChangeSide { verdict: old_value.into(), rule: None },
            new: ChangeSide { verdict: new_value.into(), rule: None },
            is_conditional: false,
        }
    }

    pub(super) fn from_widening(widening: &Widening, run_paths: &RunPaths) -> Self {
        let event = AccessEvent::new(widening.example.as_request(), widening.old, run_paths);
        let mut target = event.display_target;
        match &widening.example {
            ExampleRequest::Path { path, is_dir, is_created_by_run, .. } => {
                if let Ok(relative_path) = path.strip_prefix(&run_paths.cache) {
                    target = escape(Path::new("$CACHE").join(relative_path).components().as_path());
                }
                if *is_dir && path != "/" {
                    target += "/";
                }
                if *is_created_by_run {
                    target += " (made by the run)";
                }
            }
            ExampleRequest::Run(invocation) if !invocation.is_agent_initiated => target += " (started by a script)",
            _ => {}
        }
        if let Some(condition) = widening.condition {
            target += &format!(" ({condition})");
        }
        Self {
            scope: ChangeScope::default(),
            action: event.action.as_str(),
            target,
            old: widening.old.into(),
            new: widening.new.into(),
            is_conditional: widening.condition.is_some(),
        }
    }

    pub(super) fn with_scope(self, scope: &ChangeScope) -> Self {
        Self { scope: scope.clone(), ..self }
    }

    /// Whether reporting `self` makes `other` redundant: the same target or old rule, in the same or a wider scope.
    pub(super) fn subsumes_change(&self, other: &Self) -> bool {
        self.action == other.action
            && self.old.verdict == other.old.verdict
            && self.new.verdict == other.new.verdict
            && (other.is_conditional || !self.is_conditional)
            && self.scope.includes_scope(&other.scope)
            && (self.target == other.target || self.old.rule.is_some() && self.old.rule == other.old.rule)
    }
}
