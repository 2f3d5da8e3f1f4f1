//! Validates `grant`, `forbid` and `revoke` against a live run, and converts them to runtime rules.

use crate::config::error::ConfigError;
use crate::config::rule_parser::parse_runtime_rule;
use crate::launcher::control::grants::{GrantError, GrantValidator, create_runtime_grant, get_strongest_right};
use crate::policy::{
    CaseMode, Citation, Layer, PathPattern, Policy, Rights, Role, Rule, RuleSubject, RuntimeRule, Verdict,
};
use serde::{Deserialize, Serialize};
use std::mem::discriminant;

/// The variant names are part of the control socket's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RuleChange {
    Grant,
    Forbid,
    Revoke,
}

impl RuleChange {
    /// Returns the name of the subcommand.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Grant => "grant",
            Self::Forbid => "forbid",
            Self::Revoke => "revoke",
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RuleChangeError {
    #[error("{}", .0.message())]
    InvalidRule(ConfigError),
    #[error("{0} applies to the whole run; only a runtime rule can be revoked")]
    NotRuntimeRule(Citation),
    #[error("the run has no runtime rule {0}; spell it as `sandrun ps --json` does")]
    UnknownRule(String),
    #[error("the run is --kernel-only, so its rules were fixed when it started")]
    KernelOnly,
    #[error("{0} matches no syscall of a running command")]
    NotEnforceable(String),
    #[error(
        "this run's reads are not intercepted, because it started with kernel_reads; forbid Write(...), or start it again"
    )]
    ReadsNotIntercepted,
    #[error("this run's commands are not checked, because it started with no Bash deny or ask")]
    ExecNotIntercepted,
    #[error("no ask rule covers {0}, and only a path, a host or a socket can be granted without one")]
    NoMatchingAsk(String),
    #[error("an ask rule covers {0}, and would outrank a saved allow; grant it without --save, or edit that rule")]
    UnsavableApproval(String),
    #[error(transparent)]
    Grant(#[from] GrantError),
}

/// Returns the runtime rules for `change` of `rule_text`, if it would take effect in the outermost run.
pub(super) fn create_runtime_rules(
    change: RuleChange,
    rule_text: &str,
    validator: &GrantValidator,
) -> Result<Vec<RuntimeRule>, RuleChangeError> {
    let GrantValidator { policy, plan, run_paths, .. } = *validator;
    let rule_text = rule_text.trim();
    let verdict = match change {
        RuleChange::Revoke => return Ok(vec![create_removal(rule_text, policy)?]),
        RuleChange::Grant => Verdict::Allow,
        RuleChange::Forbid => Verdict::Deny,
    };
    if !plan.is_brokered() {
        return Err(RuleChangeError::KernelOnly);
    }
    let rule = parse_runtime_rule(rule_text, verdict, &format!("sandrun {}", change.as_str()), run_paths)
        .map_err(RuleChangeError::InvalidRule)?;
    match &rule.subject {
        RuleSubject::Env(_) | RuleSubject::AgentTool(_) => return Err(RuleChangeError::NotEnforceable(rule.text)),
        _ if change == RuleChange::Grant => return create_grant(rule, validator),
        RuleSubject::Path { rights, .. } if rights.intersects(Rights::READ) && !plan.intercepts_reads() => {
            return Err(RuleChangeError::ReadsNotIntercepted);
        }
        RuleSubject::Command(_) if !plan.intercepts_exec() => return Err(RuleChangeError::ExecNotIntercepted),
        _ => {}
    }
    Ok(vec![RuntimeRule::Add(rule)])
}

/// A grant approves the asks that it matches. If it matches none, it is an allow, inside which asks still apply.
fn create_grant(approval: Rule, validator: &GrantValidator) -> Result<Vec<RuntimeRule>, RuleChangeError> {
    let matches_ask = match check_approval(&approval, validator.policy) {
        Ok(()) => true,
        Err(RuleChangeError::NoMatchingAsk(_))
            if matches!(approval.subject, RuleSubject::Path { .. }) || approval.subject.as_host_pattern().is_some() =>
        {
            false
        }
        Err(error) => return Err(error),
    };
    let has_many_endpoints =
        matches!(&approval.subject, RuleSubject::Net(pattern) if pattern.build_example().is_none());
    let mut runtime_rules = Vec::new();
    if !matches_ask || has_many_endpoints || approval.subject.as_http_host().is_some() {
        let allow = Rule { role: Role::Plain, ..approval.clone() };
        match validator.check_grant(&allow) {
            Ok(()) => {
                let rule = Box::new(create_runtime_grant(allow, validator.run_paths, validator.env));
                runtime_rules.push(RuntimeRule::Scoped { depth: 1, rule });
            }
            Err(_) if matches_ask => {}
            Err(error) => return Err(error.into()),
        }
    }
    runtime_rules.extend(matches_ask.then_some(RuntimeRule::Add(approval)));
    Ok(runtime_rules)
}

fn create_removal(rule_text: &str, policy: &Policy) -> Result<RuntimeRule, RuleChangeError> {
    let matching_rules = policy.rules().iter().filter(|rule| rule.text == rule_text);
    match matching_rules.max_by_key(|rule| rule.source.layer == Layer::Run) {
        Some(rule) if rule.source.layer == Layer::Run => Ok(RuntimeRule::Remove(rule_text.into())),
        Some(rule) => Err(RuleChangeError::NotRuntimeRule(rule.to_citation())),
        None => Err(RuleChangeError::UnknownRule(rule_text.into())),
    }
}

/// Succeeds if some ask rule matches a request that `grant` matches.
fn check_approval(grant: &Rule, policy: &Policy) -> Result<(), RuleChangeError> {
    if let Some((rights, [pattern, ..])) = grant.as_path_rule() {
        return check_path_approval(grant, rights, pattern, policy);
    }
    let has_ask_of_same_kind =
        iter_ask_rules(policy).any(|rule| discriminant(&rule.subject) == discriminant(&grant.subject));
    match policy.decide_literal_subject(&grant.subject).map(|decision| (decision.verdict, decision.rule())) {
        Some((Verdict::Deny, Some(rule))) => Err(GrantError::DeniedByRule(rule.to_citation()).into()),
        Some((Verdict::Ask, _)) => Ok(()),
        None if has_ask_of_same_kind => Ok(()),
        _ => Err(RuleChangeError::NoMatchingAsk(grant.text.clone())),
    }
}

fn check_path_approval(
    grant: &Rule,
    rights: Rights,
    pattern: &PathPattern,
    policy: &Policy,
) -> Result<(), RuleChangeError> {
    let right = get_strongest_right(rights);
    let cursor = policy.create_cursor(&pattern.root, true, CaseMode::Exact);
    let decision = cursor.decide(right, false);
    let overlaps_grant = |ask_pattern: &PathPattern| {
        ask_pattern.root.starts_with(&pattern.root)
            || !ask_pattern.segments.is_empty() && pattern.root.starts_with(&ask_pattern.root)
    };
    // In a tree that no rule grants, an ask has an effect only if it grants what it matches.
    let is_effective = |rule: &&Rule| decision.verdict == Verdict::Allow || rule.is_grant();
    let has_descendant_ask =
        iter_ask_rules(policy).filter(is_effective).filter_map(Rule::as_path_rule).any(|(ask_rights, ask_patterns)| {
            ask_rights.get_restricted_rights().intersects(right) && ask_patterns.iter().any(overlaps_grant)
        });
    let may_match_descendants = !pattern.segments.is_empty() || pattern.root.is_dir() || grant.text.ends_with("**)");
    match (decision.verdict, decision.rule()) {
        (Verdict::Ask, _) => Ok(()),
        (Verdict::Deny, Some(rule)) if cursor.is_subtree_denied(right) => {
            Err(GrantError::DeniedByRule(rule.to_citation()).into())
        }
        _ if has_descendant_ask && may_match_descendants && !cursor.is_subtree_denied(right) => Ok(()),
        _ => Err(RuleChangeError::NoMatchingAsk(grant.text.clone())),
    }
}

fn iter_ask_rules(policy: &Policy) -> impl Iterator<Item = &Rule> {
    policy.rules().iter().filter(|rule| rule.verdict == Verdict::Ask)
}
