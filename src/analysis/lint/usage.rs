//! Warnings from the workspace's run logs: ask rules that are always approved, and rules that never match.

use super::rule_warning::RuleWarning;
use crate::analysis::rule_listing::list_configured_rules;
use crate::config::run_paths::RunPaths;
use crate::plan::{EnforcementPlan, RuleStrength};
use crate::policy::{Citation, Policy, Rights, Rule, RuleKind, RuleSubject, Verdict};
use crate::run_log::format::LogEvent;
use crate::run_log::store;
use crate::text::escape;
use rustc_hash::FxHashMap;
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

/// Smaller samples produce no warning.
const MIN_APPROVAL_COUNT: usize = 5;
const MIN_RUN_COUNT: usize = 20;

/// Counts brokered runs that have a complete log.
#[derive(Default)]
struct RunCounts {
    total: usize,
    with_intercepted_reads: usize,
}

#[derive(Default)]
struct RuleUsage {
    approval_count: usize,
    rejection_count: usize,
    has_matched: bool,
    /// The runs whose policy had the rule.
    run_counts: RunCounts,
}

/// Run logs contain only denials and approvals, so allow rules and rules that only Landlock enforces are skipped.
pub(super) fn find_usage_warnings<'a>(
    policy: &'a Policy,
    run_paths: &RunPaths,
    plan: &EnforcementPlan,
) -> Vec<RuleWarning<'a>> {
    let usage_by_rule = LazyCell::new(|| collect_rule_usage(run_paths));
    let build_warning = |rule: &'a Rule| {
        let message = describe_usage(rule, usage_by_rule.get(&escape(&rule.text))?, plan.get_rule_strength(rule))?;
        Some(RuleWarning { rule, message })
    };
    // A masked read is not logged either.
    let is_logged = |rule: &&Rule| rule.verdict != Verdict::Allow && rule.kind != RuleKind::Mask;
    list_configured_rules(policy).filter(is_logged).filter_map(build_warning).collect()
}

fn describe_usage(rule: &Rule, usage: &RuleUsage, strength: RuleStrength) -> Option<String> {
    let RuleUsage { approval_count, rejection_count, has_matched, ref run_counts } = *usage;
    if rule.verdict == Verdict::Ask && approval_count >= MIN_APPROVAL_COUNT && rejection_count == 0 {
        return Some(format!("was always approved, {approval_count} times; an allow rule would avoid the prompt"));
    }
    if has_matched || !matches!(strength, RuleStrength::KernelAndBroker | RuleStrength::Guard) {
        return None;
    }
    let run_count = match &rule.subject {
        RuleSubject::Path { negated: false, rights, .. } if rights.intersects(Rights::READ) => {
            run_counts.with_intercepted_reads
        }
        RuleSubject::Path { negated: false, .. } | RuleSubject::Command(_) | RuleSubject::Listen(_) => run_counts.total,
        _ => return None,
    };
    (run_count >= MIN_RUN_COUNT).then(|| format!("never matched in the {run_count} logged runs that had it"))
}

/// Keyed by escaped rule text.
fn collect_rule_usage(run_paths: &RunPaths) -> FxHashMap<String, RuleUsage> {
    let workspace = escape(&run_paths.workspace);
    let mut usage_by_rule = FxHashMap::<String, RuleUsage>::default();
    // Most runs have the same rules, so grouping by the JSON of `StartEvent::rules` parses each variant only once.
    let mut counts_by_rules_json = FxHashMap::<String, RunCounts>::default();
    for entry in store::list_logs(run_paths) {
        let text = std::fs::read_to_string(&entry.path).unwrap_or_default();
        let Some((header, lines)) = store::split_header(&text).filter(|(header, _)| header.workspace == workspace)
        else {
            continue;
        };
        for line in lines {
            match line.event {
                LogEvent::Decision { verdict, rule: Some(rule), ask, .. } => {
                    let usage = usage_by_rule.entry(rule).or_default();
                    usage.has_matched = true;
                    usage.approval_count += usize::from(verdict == Verdict::Allow);
                    usage.rejection_count += usize::from(verdict == Verdict::Deny && ask.is_some());
                }
                LogEvent::End(end) if header.brokered && !end.truncated && end.code.is_some() => {
                    let counts = counts_by_rules_json.entry(header.rules.get().into()).or_default();
                    counts.total += 1;
                    counts.with_intercepted_reads += usize::from(header.intercepts_reads);
                }
                _ => {}
            }
        }
    }
    for (rules_json, counts) in counts_by_rules_json {
        let citations: BTreeMap<Verdict, Vec<Citation>> = serde_json::from_str(&rules_json).unwrap_or_default();
        for rule_text in BTreeSet::from_iter(citations.into_values().flatten().map(|citation| citation.rule)) {
            let run_counts = &mut usage_by_rule.entry(rule_text).or_default().run_counts;
            run_counts.total += counts.total;
            run_counts.with_intercepted_reads += counts.with_intercepted_reads;
        }
    }
    usage_by_rule
}
