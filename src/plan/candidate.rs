//! Selects the path patterns of a policy that need a Landlock rule.

use super::grant::{GrantAccess, REQUIRED_ACCESS};
use crate::policy::{CaseMode, Layer, PathPattern, Policy, Rights, Role, Rule};

/// One pattern of an allow or ask rule, with the widest access that it can grant.
pub(super) struct GrantCandidate<'a> {
    pub rule: &'a Rule,
    pub pattern: &'a PathPattern,
    pub access: GrantAccess,
}

impl GrantCandidate<'_> {
    pub(super) fn is_built_in(&self) -> bool {
        self.rule.source.layer == Layer::BuiltIn && self.rule.role != Role::Plain
    }
}

pub(super) fn list_grant_candidates(policy: &Policy) -> impl Iterator<Item = GrantCandidate<'_>> {
    // The broker serves a runtime grant, so that `revoke` can remove it.
    policy.rules().iter().filter(|rule| rule.is_grant() && rule.source.layer != Layer::Run).flat_map(move |rule| {
        let (rights, patterns) = rule.as_path_rule().unwrap_or_default();
        patterns.iter().filter_map(move |pattern| {
            let (_, access) = REQUIRED_ACCESS.into_iter().find(|&(right, _)| {
                rights.get_granted_rights().intersects(right) && is_grant_effective(policy, rule, pattern, right)
            })?;
            Some(GrantCandidate { rule, pattern, access })
        })
    })
}

/// Whether the grant of `right` survives `read_only` and, for a profile's rule, the other profiles of the run.
fn is_grant_effective(policy: &Policy, rule: &Rule, pattern: &PathPattern, right: Rights) -> bool {
    match rule.role {
        Role::Plain => right != Rights::WRITE || !policy.settings().read_only,
        Role::WorldReadable => true,
        _ if policy.settings().profiles.len() == 1 => true,
        role => {
            let root = policy.create_cursor(&pattern.root, true, CaseMode::Exact);
            // An ownership rule matches the children of its root, and not the root itself.
            let cursor = if matches!(role, Role::CreatedByRun(_)) { root.descend(b"any", true) } else { root };
            cursor.decide(right, true).is_explicit()
        }
    }
}
