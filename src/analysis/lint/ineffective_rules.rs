//! Rules that have no effect: duplicates, shadowed rules, and rules that cannot match. Each `check_` function returns
//! the message of a `RuleWarning`.

use super::rule_warning::RuleWarning;
use crate::analysis::diff::widening::{self, ExampleRequest, Widening};
use crate::analysis::rule_listing::list_configured_rules;
use crate::config::lockfile::Lockfile;
use crate::policy::path::pattern::split_components;
use crate::policy::{
    PathPattern, Policy, PolicySettings, Request, Rights, Role, Rule, RuleKind, RuleSubject, Verdict, wildcard,
};
use crate::sys::symlinks::SymlinkCache;
use rustc_hash::FxHashMap;
use std::mem::discriminant;
use std::path::Path;

const TOP_LEVEL_DIRECTORIES: [&str; 10] =
    ["home", "Users", "root", "etc", "tmp", "usr", "var", "opt", "mnt", "private"];
const SHELL_BUILTINS: [&str; 10] = ["cd", "export", "source", ".", "eval", "exec", "alias", "unset", "set", "history"];

/// A policy with only `rules`, under the profile `empty`.
pub(super) fn build_policy<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Policy {
    let settings = PolicySettings { profiles: vec!["empty".into()], ..PolicySettings::default() };
    Policy::new(rules.into_iter().cloned().collect(), settings)
}

fn to_allow_rule(rule: &Rule) -> Rule {
    Rule { verdict: Verdict::Allow, role: Role::Plain, ..rule.clone() }
}

pub(super) fn find_duplicate_rules(policy: &Policy) -> Vec<RuleWarning<'_>> {
    let mut first_occurrences = FxHashMap::<_, &Rule>::default();
    let mut warnings = Vec::new();
    let mut follows_negation = false;
    for rule in list_configured_rules(policy) {
        // Repeating a rule after a negation overrides that negation, so it is not a duplicate.
        if rule.is_negation() != follows_negation {
            follows_negation = !follows_negation;
            first_occurrences.clear();
        }
        // In an imported settings file, `Edit(p)` and `Write(p)` are different rules to the agent that owns the file.
        let tool_name = rule.text.split('(').next().filter(|_| !rule.source.file.ends_with(".toml"));
        let key = (rule.source.file.clone(), tool_name, widening::compute_semantic_key(rule));
        let first_occurrence = *first_occurrences.entry(key).or_insert(rule);
        if !std::ptr::eq(first_occurrence, rule) {
            warnings
                .push(RuleWarning { rule, message: format!("is a duplicate of {}", first_occurrence.to_citation()) });
        }
    }
    warnings
}

/// Checks whether the rules of `deny_policy` match every request that the allow or ask `rule` matches.
pub(super) fn check_shadowing(rule: &Rule, deny_policy: &Policy) -> Option<String> {
    if rule.verdict == Verdict::Deny || rule.is_negation() {
        return None;
    }
    let same_kind_denies = Vec::from_iter(
        deny_policy.rules().iter().filter(|deny| discriminant(&deny.subject) == discriminant(&rule.subject)),
    );
    if same_kind_denies.is_empty() {
        return None;
    }
    // One sample request that no deny matches disproves shadowing. That is the usual case, and avoids the automata.
    if let RuleSubject::Command(pattern) = &rule.subject
        && let Some(invocation) = widening::build_example_invocation(pattern)
    {
        deny_policy.decide(Request::Run(&invocation)).rule()?;
    }
    // From `baseline` to `add_rule(denies)`, exactly the requests that `rule` matches and `denies` do not are widened.
    let is_allowed_by_default = matches!(rule.subject, RuleSubject::Command(_) | RuleSubject::AgentTool(_));
    let deny_rule = is_allowed_by_default.then(|| Rule { verdict: Verdict::Deny, ..rule.clone() });
    let allow_rule = (!is_allowed_by_default).then(|| to_allow_rule(rule));
    let baseline = build_policy(&deny_rule);
    let add_rule = |denies: &[&Rule]| build_policy(denies.iter().copied().chain(&allow_rule));

    let sample = match rule.as_path_rule() {
        Some((rights, patterns)) => {
            let right = if rights == Rights::FILE { Rights::READ } else { rights };
            ExampleRequest::Path {
                right,
                path: widening::build_example_path(patterns.first()?)?,
                is_dir: true,
                is_created_by_run: false,
            }
        }
        None => widening::compare_policies(&baseline, &add_rule(&[])).widenings.pop()?.example,
    };
    let shadowing_rule = deny_policy.decide(sample.as_request()).rule()?;
    let restricted_policy = add_rule(&same_kind_denies);
    let comparison = widening::compare_policies(&baseline, &restricted_policy);
    // A `Write` rule also grants reads, which does not make it effective.
    let has_sample_right = |widening: &Widening| match (&widening.example, &sample) {
        (ExampleRequest::Path { right, .. }, ExampleRequest::Path { right: sample_right, .. }) => right == sample_right,
        _ => true,
    };
    let is_shadowed = comparison.undecided.is_empty() && !comparison.widenings.iter().any(has_sample_right);
    is_shadowed
        .then(|| format!("never applies: it is shadowed by {}, and a deny always wins", shadowing_rule.to_citation()))
}

pub(super) fn check_matchable(rule: &Rule, policy: &Policy, lockfile: Option<&Lockfile>) -> Option<String> {
    let reason = match &rule.subject {
        RuleSubject::Path { negated: true, patterns, .. } => {
            let is_useless = !matches!(rule.kind, RuleKind::Unprotect | RuleKind::Mask)
                && !patterns.is_empty()
                && is_unused_negation(rule, policy);
            is_useless
                .then(|| "a negation applies only to earlier rules of its own list, and none overlaps it".into())?
        }
        RuleSubject::Path { rights, patterns, .. } => {
            // Further patterns are copies for other roots, except that `/p` has two meanings in Claude Code's files.
            let pattern = patterns.first().filter(|_| patterns.len() == 1 || !rule.text.contains("(/"))?;
            explain_unmatchable_path(rule.verdict, *rights, pattern, policy)?
        }
        RuleSubject::Command(pattern) if rule.verdict != Verdict::Allow && !pattern.has_shell_syntax => {
            let [command] = &pattern.variants.first()?[..] else { return None };
            let builtin = command.split(' ').next().filter(|word| SHELL_BUILTINS.contains(word))?;
            format!("`{builtin}` is a shell builtin and executes no program, so only `sandrun hook` can check it")
        }
        RuleSubject::Mcp(pattern) => {
            let tools = &lockfile?.servers.get(&pattern.server)?.tools;
            let matches_tool = |name: &String| {
                wildcard::matches(&pattern.tool, name) || wildcard::matches(&pattern.tool, name.replace('.', "_"))
            };
            (!tools.keys().any(matches_tool)).then(|| "sandrun.lock has no such tool for that server".into())?
        }
        _ => return None,
    };
    Some(format!("can never match: {reason}"))
}

/// An `Http` or `GitPush` allow reads like a limit, but another allow of its whole host makes it none.
pub(super) fn check_open_host(rule: &Rule, policy: &Policy) -> Option<String> {
    let endpoint = rule.subject.as_http_host().filter(|_| rule.verdict == Verdict::Allow)?.build_example()?;
    let host_rule = policy.rules().iter().find(|other| {
        other.verdict == Verdict::Allow
            && matches!(&other.subject, RuleSubject::Net(host) if host.matches_grant(&endpoint))
    })?;
    Some(format!("limits nothing, because {} allows every request to that host", host_rule.to_citation()))
}

/// Treats the earlier path rules of the same list as allows, and tests whether `negation` removes any path from them.
fn is_unused_negation(negation: &Rule, policy: &Policy) -> bool {
    let to_file_grant = |rule: &Rule| {
        let mut grant = to_allow_rule(rule);
        if let RuleSubject::Path { rights, .. } = &mut grant.subject
            && rights.intersects(Rights::FILE)
        {
            *rights = Rights::FILE;
        }
        grant
    };
    let earlier_rules = policy.rules().iter().take_while(|rule| !std::ptr::eq(*rule, negation));
    let same_list_rules = earlier_rules
        .filter(|rule| rule.list_id == negation.list_id && matches!(rule.subject, RuleSubject::Path { .. }));
    let mut grants = Vec::from_iter(same_list_rules.map(to_file_grant));
    let without_negation = build_policy(&grants);
    grants.push(to_file_grant(negation));
    widening::compare_policies(&build_policy(&grants), &without_negation).is_empty()
}

fn explain_unmatchable_path(
    verdict: Verdict,
    rights: Rights,
    pattern: &PathPattern,
    policy: &Policy,
) -> Option<String> {
    if verdict == Verdict::Allow {
        if let Some(last_step) = SymlinkCache::default().trace_symlinks(&pattern.root).pop() {
            let target = last_step.rewritten_path;
            return Some(format!("an allow matches resolved paths, and this path resolves to {}", target.display()));
        }
        if rights == Rights::WRITE && policy.settings().read_only {
            return Some("under the read-only profile no allow grants a write".into());
        }
    }
    if pattern.is_directory_only && pattern.segments.is_empty() && pattern.root.is_file() {
        return Some("a trailing slash matches only a directory, and the path is a file".into());
    }
    pattern.root.ancestors().skip(1).any(Path::is_file).then(|| "an ancestor of the path is a file".into())
}

/// `/p` is relative to the project in Claude Code's files, and absolute in all others.
pub(super) fn check_leading_slash(rule: &Rule, workspace: &Path) -> Option<String> {
    let (_, patterns) = rule.as_path_rule()?;
    let (tool, path) = rule.text.strip_suffix(')')?.split_once('(')?;
    let path = path.trim().strip_prefix('/')?;
    let first_component = path.split('/').next().filter(|name| !name.is_empty() && !name.contains('*'))?;
    let looks_absolute =
        TOP_LEVEL_DIRECTORIES.contains(&first_component) || Path::new("/").join(first_component).exists();
    let looks_relative = workspace.join(first_component).exists();
    let literal_components =
        path.split('/').take_while(|name| !name.contains(['*', '?', '['])).filter(|name| !name.is_empty());
    let is_parsed_as_relative = split_components(&patterns.first()?.root).count() > literal_components.count();
    if is_parsed_as_relative && looks_absolute && !looks_relative {
        Some(format!("looks absolute, but Claude Code reads one slash as relative; write {tool}(//{path})"))
    } else if !is_parsed_as_relative && !looks_absolute && looks_relative {
        Some(format!("starts at the root, which has no {first_component}; write {tool}(./{path})"))
    } else {
        None
    }
}
