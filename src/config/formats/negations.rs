//! Adds negations that exempt paths from one imported rule.

use crate::config::builtin;
use crate::config::merge::RuleMerger;
use crate::config::source_text::RuleEntry;
use crate::policy::{PathPattern, Rights, Rule, RuleSubject};

/// Appends a negation to the list of the rule at `rule_index`.
pub(super) fn add_negation(
    merger: &mut RuleMerger,
    rule_index: usize,
    entry: RuleEntry,
    rights: Rights,
    patterns: Vec<PathPattern>,
) {
    let Rule { verdict, role, list_id: list, .. } = merger.rules()[rule_index];
    merger.add_rule(entry, verdict, RuleSubject::Path { rights, patterns, negated: true }, role, list);
}

/// Exempts from the rule at `rule_index` each of `candidates` that is strictly beneath one of its patterns.
pub(super) fn exempt_paths(
    merger: &mut RuleMerger,
    rule_index: usize,
    reason: &str,
    rights: Rights,
    candidates: &[PathPattern],
) {
    let Some((denied, patterns)) = merger.rules()[rule_index].as_path_rule() else { return };
    let is_inside = |candidate: &&PathPattern| {
        patterns.iter().any(|pattern| {
            pattern.covers_subtree(&candidate.root)
                && (candidate.root != pattern.root || !candidate.segments.is_empty())
        })
    };
    let mut exempt: Vec<_> = candidates.iter().filter(is_inside).cloned().collect();
    if !denied.intersects(rights) || exempt.is_empty() {
        return;
    }
    // A pattern such as `dir/**/*` matches again at each depth.
    if patterns.iter().any(PathPattern::is_unanchored) {
        exempt.extend(Vec::from_iter(exempt.iter().map(PathPattern::to_descendants)));
    }
    isolate_rule(merger, rule_index);
    let tool = if rights == Rights::READ { "Read" } else { "*" };
    let entry = RuleEntry { text: format!("{tool}(!{reason})"), source: builtin::create_source("base") };
    add_negation(merger, rule_index, entry, rights, exempt);
}

/// Gives the rule at `rule_index` a list of its own, so that a new negation lifts no other rule.
fn isolate_rule(merger: &mut RuleMerger, rule_index: usize) {
    let shared_list = merger.rules()[rule_index].list_id;
    if merger.rules().iter().filter(|rule| rule.list_id == shared_list && rule.as_path_rule().is_some()).count() == 1 {
        return;
    }
    let is_own_negation = |rule: &&Rule| rule.list_id == shared_list && rule.is_negation();
    let negations = Vec::from_iter(merger.rules()[rule_index..].iter().filter(is_own_negation).cloned());
    let list = merger.allocate_list();
    merger.rules_mut()[rule_index].list_id = list;
    merger.rules_mut().extend(negations.into_iter().map(|rule| Rule { list_id: list, ..rule }));
}
