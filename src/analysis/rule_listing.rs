//! Iterates over a policy's rules as their authors wrote them.

use crate::policy::{Layer, Policy, Rule, RuleKind};

/// The rules from policy files and flags.
pub(super) fn list_configured_rules(policy: &Policy) -> impl Iterator<Item = &Rule> {
    policy
        .list_distinct_rules()
        .filter(|rule| rule.source.layer != Layer::BuiltIn && rule.kind != RuleKind::CertificateExemption)
}
