//! Finds the files that only the old policy masks.

use super::change::AccessChange;
use super::widening::{ExampleRequest, compare_policies};
use crate::config::builtin::{self, PROTECTED};
use crate::config::run_paths::RunPaths;
use crate::policy::{
    Layer, PathPattern, Policy, PolicySettings, Rights, Role, Rule, RuleKind, RuleSource, RuleSubject, Verdict,
};

/// A policy that denies reading exactly what `policy` masks, or what one of its configured rules makes unreadable.
fn convert_masks_to_denies(policy: &Policy) -> Policy {
    let subject =
        RuleSubject::Path { rights: Rights::READ, patterns: vec![PathPattern::from_literal("/")], negated: false };
    let source = RuleSource::new(Layer::BuiltIn, "");
    let mut rules = vec![Rule::new("Read(/)".into(), Verdict::Allow, subject, source, Role::Plain, 0)];
    for rule in policy.rules() {
        let RuleSubject::Path { rights, patterns, negated } = &rule.subject else { continue };
        let is_read_deny =
            rule.verdict == Verdict::Deny && rule.kind == RuleKind::Configured && rights.intersects(Rights::READ);
        if rule.kind == RuleKind::Mask || is_read_deny {
            let subject = RuleSubject::Path { rights: Rights::READ, patterns: patterns.clone(), negated: *negated };
            rules.push(Rule {
                verdict: Verdict::Deny,
                role: Role::Plain,
                kind: RuleKind::Configured,
                subject,
                ..rule.clone()
            });
        }
    }
    Policy::new(rules, PolicySettings::default())
}

/// Returns a change for each mask of `old` that no longer covers some file, and the reasons for an undecided result.
pub(super) fn find_unmasked_files(
    old: &Policy,
    new: &Policy,
    run_paths: &RunPaths,
) -> (Vec<AccessChange>, Vec<String>) {
    // The rules that sandrun derives from a mask would repeat its change.
    let derived_source = builtin::create_source(PROTECTED.name);
    let masks = old.rules().iter().filter(|rule| rule.kind == RuleKind::Mask && rule.source != derived_source);
    let masks = Vec::from_iter(masks.map(Rule::to_key));
    if masks.is_empty() {
        return Default::default();
    }
    let [old, new] = [old, new].map(convert_masks_to_denies);
    let comparison = compare_policies(&old, &new);
    let mut changes = Vec::new();
    for widening in &comparison.widenings {
        if matches!(widening.example, ExampleRequest::Path { right: Rights::READ, .. })
            && widening.old.rule().is_some_and(|rule| masks.iter().any(|mask| rule.has_key(mask)))
        {
            let mut change = AccessChange::from_widening(widening, run_paths);
            change.old.verdict = "mask".into();
            change.new.rule = None;
            changes.push(change);
        }
    }
    (changes, comparison.undecided)
}
