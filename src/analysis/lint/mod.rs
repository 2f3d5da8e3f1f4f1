//! Warnings about rules that are valid, but probably do not do what their author intended.

mod ineffective_rules;
mod nested_policies;
mod rule_warning;
mod settings_keys;
mod usage;
mod workspace_conflicts;

use super::rule_listing::list_configured_rules;
use crate::config::diagnostics::Diagnostic;
use crate::config::environment::Environment;
use crate::config::lockfile::Lockfile;
use crate::config::run_config::RunConfig;
use crate::plan::EnforcementPlan;
use crate::policy::Verdict;
use ineffective_rules::{
    build_policy, check_leading_slash, check_matchable, check_open_host, check_shadowing, find_duplicate_rules,
};
use rule_warning::RuleWarning;

/// Returns the warnings sorted by layer, file and line.
pub(super) fn find_warnings(run_config: &RunConfig, plan: &EnforcementPlan, env: &Environment) -> Vec<Diagnostic> {
    let policy = run_config.policy();
    let run_paths = run_config.run_paths();
    let deny_policy = build_policy(policy.rules().iter().filter(|rule| rule.verdict == Verdict::Deny));
    let lockfile = Lockfile::read_from(&run_paths.workspace).ok().flatten();

    let mut warnings = find_duplicate_rules(policy);
    for rule in list_configured_rules(policy) {
        let messages = [
            check_shadowing(rule, &deny_policy),
            check_matchable(rule, policy, lockfile.as_ref()),
            check_open_host(rule, policy),
            check_leading_slash(rule, &run_paths.workspace),
        ];
        warnings.extend(messages.into_iter().flatten().map(|message| RuleWarning { rule, message }));
    }
    warnings.extend(workspace_conflicts::find_denied_tracked_files(policy, run_paths, env));
    warnings.extend(workspace_conflicts::find_build_breaking_rules(policy, &run_paths.workspace));
    warnings.extend(usage::find_usage_warnings(policy, run_paths, plan));

    let mut diagnostics = Vec::from_iter(warnings.iter().map(RuleWarning::to_diagnostic));
    diagnostics.extend(nested_policies::find_unread_policy_files(run_config));
    for file in run_config.policy_files() {
        diagnostics.extend(settings_keys::find_unknown_keys(&file.bytes, &run_paths.format_path(&file.path)));
    }
    diagnostics
        .sort_by_key(|diagnostic| diagnostic.location().map(|source| (source.layer, source.file.clone(), source.line)));
    diagnostics
}
