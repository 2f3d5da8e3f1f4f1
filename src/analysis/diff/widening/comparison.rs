//! The state and the result of comparing two policies.

use super::budget::Budget;
use crate::policy::host::{HostSet, is_internal};
use crate::policy::http::{HttpRequest, RefUpdate};
use crate::policy::tool::ToolCall;
use crate::policy::{
    Decision, Endpoint, Host, Invocation, PathRequest, Policy, Request, Rights, Rule, RuleKey, RuleSubject, Verdict,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::mem::{Discriminant, discriminant};
use std::path::PathBuf;

/// An owned [`Request`].
#[derive(Clone, Debug)]
pub enum ExampleRequest {
    Path { right: Rights, path: PathBuf, is_dir: bool, is_created_by_run: bool },
    Run(Invocation),
    Net(Endpoint),
    Http(HttpRequest),
    GitPush(RefUpdate),
    Listen(u16),
    Env { name: Vec<u8>, is_credential: bool },
    Tool(ToolCall),
    AgentTool(String),
}

impl ExampleRequest {
    pub fn as_request(&self) -> Request<'_> {
        match self {
            Self::Path { right, path, is_dir, is_created_by_run: is_created } => {
                Request::Path(PathRequest { is_created_by_run: *is_created, ..PathRequest::new(*right, path, *is_dir) })
            }
            Self::Run(invocation) => Request::Run(invocation),
            Self::Net(endpoint) => Request::Net(endpoint),
            Self::Http(request) => Request::Http(request),
            Self::GitPush(update) => Request::GitPush(update),
            Self::Listen(port) => Request::Listen(*port),
            Self::Env { name, is_credential: is_secret } => Request::Env { name, is_credential: *is_secret },
            Self::Tool(call) => Request::Tool(call),
            Self::AgentTool(call) => Request::AgentTool(call),
        }
    }
}

/// A request whose verdict is more permissive under the new policy.
pub struct Widening<'a> {
    pub example: ExampleRequest,
    pub old: Decision<'a>,
    pub new: Decision<'a>,
    /// The runtime condition under which `new` applies, if the request alone does not determine it.
    pub condition: Option<&'static str>,
}

/// The deduplication key of widenings.
#[derive(PartialEq, Eq, Hash)]
struct WideningCause {
    request_kind: Discriminant<ExampleRequest>,
    right: Rights,
    was_explicit: bool,
    is_conditional: bool,
    /// The rule that decided under the old policy, or else the one that decides under the new policy.
    rule: Option<RuleKey>,
}

pub struct PolicyComparison<'a> {
    pub(super) old: &'a Policy,
    pub(super) new: &'a Policy,
    pub(super) budget: Budget,
    widening_indexes: FxHashMap<WideningCause, usize>,
    /// The most permissive widening of each cause.
    pub widenings: Vec<Widening<'a>>,
    /// A message for each change that could be neither proved nor disproved to be a widening.
    pub undecided: Vec<String>,
}

impl<'a> PolicyComparison<'a> {
    pub(super) fn new(old: &'a Policy, new: &'a Policy) -> Self {
        Self {
            old,
            new,
            budget: Budget::default(),
            widening_indexes: FxHashMap::default(),
            widenings: Vec::new(),
            undecided: Vec::new(),
        }
    }

    /// Whether the new policy is proved to be at least as strict as the old one.
    pub fn is_empty(&self) -> bool {
        self.widenings.is_empty() && self.undecided.is_empty()
    }

    /// Records `example` and returns true if its verdict is more permissive under the new policy.
    pub(super) fn check_example(&mut self, example: ExampleRequest) -> bool {
        let old = self.old.decide(example.as_request());
        let mut new = self.new.decide(example.as_request());
        let condition =
            if old.is_explicit() && new.is_implicit_deny() { self.find_allow_condition(&example) } else { None };
        if condition.is_some() {
            new.verdict = Verdict::Allow;
        }
        if new.verdict >= old.verdict {
            return false;
        }
        let cause = WideningCause {
            request_kind: discriminant(&example),
            right: if let ExampleRequest::Path { right, .. } = example { right } else { Rights::empty() },
            was_explicit: old.is_explicit(),
            is_conditional: condition.is_some(),
            rule: old.rule().or(new.rule()).map(Rule::to_key),
        };
        let index = *self.widening_indexes.entry(cause).or_insert(self.widenings.len());
        let widening = Widening { example, old, new, condition };
        match self.widenings.get_mut(index) {
            None => self.widenings.push(widening),
            Some(existing) if new.verdict < existing.new.verdict => *existing = widening,
            Some(_) => {}
        }
        true
    }

    /// The runtime condition under which the new policy allows `example`, although no rule matches it.
    fn find_allow_condition(&self, example: &ExampleRequest) -> Option<&'static str> {
        let own_socket_request = match example {
            ExampleRequest::Net(endpoint) => Request::OwnEndpoint(endpoint),
            ExampleRequest::Path { right, path, is_dir, .. } => {
                Request::Path(PathRequest { is_own_socket: true, ..PathRequest::new(*right, path, *is_dir) })
            }
            _ => return None,
        };
        if self.new.decide(own_socket_request).verdict == Verdict::Allow {
            return Some("where the run listens");
        }
        let is_public_address = matches!(example, ExampleRequest::Net(Endpoint { host: Host::Address(address), .. }) if !is_internal(*address));
        let grants_host_name = |rule: &Rule| {
            rule.is_grant()
                && rule.subject.as_host_pattern().is_some_and(|pattern| !matches!(pattern.hosts, HostSet::Network(_)))
        };
        (is_public_address && self.new.rules().iter().any(grants_host_name))
            .then_some("where an allowed name leads there")
    }

    /// The rules of both policies.
    pub(super) fn list_rules(&self) -> impl Iterator<Item = &'a Rule> + use<'a> {
        self.old.rules().iter().chain(self.new.rules())
    }

    /// The selected rules that only the old policy has.
    pub(super) fn list_removed_rules(&self, is_selected: impl Fn(&RuleSubject) -> bool) -> Vec<&'a Rule> {
        subtract_rules(self.old, self.new, &is_selected)
    }

    /// The selected rules that only one policy has. A verdict can differ only where one of them matches.
    pub(super) fn list_changed_rules(&self, is_selected: impl Fn(&RuleSubject) -> bool) -> Vec<&'a Rule> {
        [subtract_rules(self.old, self.new, &is_selected), subtract_rules(self.new, self.old, &is_selected)].concat()
    }
}

/// The selected rules of `policy` that have no equivalent in `other`.
fn subtract_rules<'a>(policy: &'a Policy, other: &Policy, is_selected: impl Fn(&RuleSubject) -> bool) -> Vec<&'a Rule> {
    let other_keys =
        FxHashSet::from_iter(other.rules().iter().filter(|rule| is_selected(&rule.subject)).map(compute_semantic_key));
    policy
        .rules()
        .iter()
        .filter(|rule| is_selected(&rule.subject) && !other_keys.contains(&compute_semantic_key(rule)))
        .collect()
}

/// A key that is equal for two rules with the same effect, regardless of their source and notation.
pub fn compute_semantic_key(rule: &Rule) -> (Verdict, String) {
    let agent_tool_pattern = if matches!(rule.subject, RuleSubject::AgentTool(_)) { &*rule.text } else { "" };
    (rule.verdict, serde_json::to_string(&(&rule.subject, rule.role, agent_tool_pattern)).unwrap_or_default())
}
