//! Deny rules that conflict with the workspace's files: those that git tracks, and those that builds need.

use super::rule_warning::RuleWarning;
use crate::analysis::rule_listing::list_configured_rules;
use crate::config::environment::Environment;
use crate::config::revision::create_git_client;
use crate::config::run_paths::RunPaths;
use crate::policy::{Layer, PathRequest, Policy, Request, Rights, Rule, Verdict};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// An access that a common tool needs.
struct BuildRequirement {
    /// The tool is in use if this entry exists in the workspace.
    marker: &'static str,
    right: Rights,
    sample_path: &'static str,
    consequence: &'static str,
}

const BUILD_REQUIREMENTS: [BuildRequirement; 7] = [
    BuildRequirement {
        marker: "package.json",
        right: Rights::READ,
        sample_path: "node_modules/x/index.js",
        consequence: "Node cannot load dependencies",
    },
    BuildRequirement {
        marker: "package.json",
        right: Rights::WRITE,
        sample_path: "node_modules/x/index.js",
        consequence: "installs fail",
    },
    BuildRequirement {
        marker: ".git",
        right: Rights::READ,
        sample_path: ".git/HEAD",
        consequence: "git cannot run at all",
    },
    BuildRequirement {
        marker: ".git",
        right: Rights::WRITE,
        sample_path: ".git/objects/00/x",
        consequence: "git cannot stage or commit",
    },
    BuildRequirement {
        marker: "Cargo.toml",
        right: Rights::WRITE,
        sample_path: "target/debug/deps/x.rlib",
        consequence: "cargo cannot build",
    },
    BuildRequirement {
        marker: ".venv",
        right: Rights::READ,
        sample_path: ".venv/lib/python3/site-packages/x/__init__.py",
        consequence: "Python cannot import dependencies",
    },
    BuildRequirement {
        marker: ".venv",
        right: Rights::READ,
        sample_path: ".venv/lib/python3/site-packages/certifi/cacert.pem",
        consequence: "Python cannot verify certificates",
    },
];

/// The tracked files that one rule denies.
struct DeniedFiles<'a> {
    rule: &'a Rule,
    first_path: PathBuf,
    count: usize,
}

fn find_configured_deny<'a>(policy: &'a Policy, right: Rights, path: &Path) -> Option<&'a Rule> {
    let decision = policy.decide(Request::Path(PathRequest::new(right, path, false)));
    decision.rule().filter(|rule| rule.verdict == Verdict::Deny && rule.source.layer != Layer::BuiltIn)
}

/// A read deny does not hide a tracked file, because its contents are also in git's object store.
pub(super) fn find_denied_tracked_files<'a>(
    policy: &'a Policy,
    run_paths: &RunPaths,
    env: &Environment,
) -> Vec<RuleWarning<'a>> {
    let denies_reads = |rule: &Rule| {
        rule.verdict == Verdict::Deny && rule.as_path_rule().is_some_and(|(rights, _)| rights.intersects(Rights::READ))
    };
    if !list_configured_rules(policy).any(denies_reads) {
        return Vec::new();
    }
    let tracked_files = create_git_client(run_paths, env).ok().and_then(|git| git.list_tracked_files().ok());
    // The rules are elements of one slice, so their addresses sort in policy order.
    let mut files_by_rule: BTreeMap<*const Rule, DeniedFiles> = BTreeMap::new();
    for path in tracked_files.unwrap_or_default() {
        if let Some(rule) = find_configured_deny(policy, Rights::READ, &path) {
            files_by_rule.entry(rule).or_insert(DeniedFiles { rule, first_path: path, count: 0 }).count += 1;
        }
    }
    let build_warning = |DeniedFiles { rule, first_path, count }| {
        let path = run_paths.format_path(&first_path);
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        RuleWarning {
            rule,
            message: format!("covers {path}{others}, which git tracks, so `git show` can still read it"),
        }
    };
    files_by_rule.into_values().map(build_warning).collect()
}

pub(super) fn find_build_breaking_rules<'a>(policy: &'a Policy, workspace: &Path) -> Vec<RuleWarning<'a>> {
    let mut warnings: Vec<RuleWarning> = Vec::new();
    for BuildRequirement { marker, right, sample_path, consequence } in BUILD_REQUIREMENTS {
        let Some(rule) = find_configured_deny(policy, right, &workspace.join(sample_path)) else { continue };
        let directory = sample_path.split('/').next().unwrap_or(sample_path);
        // A deny on the whole workspace is intended to stop builds.
        let denies_workspace = find_configured_deny(policy, right, &workspace.join("x")).is_some();
        let is_relevant = workspace.join(marker).exists() || rule.text.contains(directory);
        let is_reported = warnings.iter().any(|warning| std::ptr::eq(warning.rule, rule));
        if is_relevant && !denies_workspace && !is_reported {
            let message = format!(
                "will break builds: it applies to every program and matches inside {directory}, so {consequence}"
            );
            warnings.push(RuleWarning { rule, message });
        }
    }
    warnings
}
