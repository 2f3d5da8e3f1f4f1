//! Adjusts the inner domain's read grants to the component that enforces reads: the broker, or Landlock alone.

use super::brokered::ReadMismatches;
use super::case_folding::is_case_insensitive;
use super::error::PlanError;
use super::grant::{DomainGrants, GrantAccess, LandlockGrant};
use super::kernel_only;
use crate::config::builtin::{EVERY_PROFILE, PUBLIC_ROOT};
use crate::config::masks::matching::find_mask;
use crate::config::redaction;
use crate::config::run_paths::RunPaths;
use crate::policy::{CaseMode, Layer, Policy, Rights, Role, Rule, RuleKind, Verdict, is_beneath};
use crate::sys::paths::read_bounded_file;
use std::path::Path;

/// Lists the pattern roots of the rules whose role satisfies `has_role`.
fn list_roots(policy: &Policy, has_role: impl Fn(Role) -> bool) -> impl Iterator<Item = &Path> {
    let rules = policy.rules().iter().filter(move |rule| has_role(rule.role));
    rules.filter_map(Rule::as_path_rule).flat_map(|(_, patterns)| patterns).map(|pattern| &*pattern.root)
}

fn list_masks(policy: &Policy) -> impl Iterator<Item = &Rule> {
    policy.rules().iter().filter(|rule| rule.kind == RuleKind::Mask && rule.as_path_rule().is_some())
}

/// Fails if `policy` has a configured mask, or if a preset's mask matches a file at the top level of the workspace.
/// That is the only level at which `--kernel-only` applies any built-in protection.
pub(super) fn reject_masks(
    policy: &Policy,
    run_paths: &RunPaths,
    limitations: &mut Vec<String>,
) -> Result<(), PlanError> {
    if list_masks(policy).next().is_none() {
        return Ok(());
    }
    let find_default_mask = || {
        let paths = run_paths.workspace.read_dir().ok()?.flatten().map(|entry| entry.path());
        let is_readable = |path: &Path| {
            policy.create_cursor(path, false, CaseMode::Exact).get_verdict(Rights::READ) == Verdict::Allow
        };
        paths
            .filter(|path| !path.is_dir() && is_readable(path))
            .find_map(|path| find_mask(policy, &path, is_case_insensitive))
    };
    if let Some(mask) = list_masks(policy).find(|mask| mask.source.layer != Layer::BuiltIn).or_else(find_default_mask) {
        return Err(PlanError::MaskNeedsBroker { rule: mask.to_citation().to_string() });
    }
    limitations.push("not enforced: the preset's masks on dotenv files below the top level of the workspace".into());
    Ok(())
}

/// Lists the files that `policy` redacts by literal path, that contain a credential, and that the inner domain can read.
/// `granted_files` are checked too, whichever pattern redacts them.
fn list_exposed_files<'a>(policy: &'a Policy, domains: &DomainGrants, granted_files: Vec<&'a Path>) -> Vec<&'a Path> {
    let has_credential = |path: &&Path| {
        let Some(contents) = read_bounded_file(path).transpose() else { return false };
        redaction::find_format(policy, path, is_case_insensitive).is_some_and(|format| {
            contents.map_or(true, |contents| redaction::redact_contents(format, &contents).is_some())
        })
    };
    redaction::list_patterns(policy)
        .filter(|pattern| pattern.segments.is_empty())
        .map(|pattern| &*pattern.root)
        .filter(|path| domains.has_inner_grant(path, GrantAccess::Read))
        .chain(granted_files)
        .filter(has_credential)
        .collect()
}

/// Completes `domains` for a run whose reads are intercepted. Returns whether the inner domain denies every read that
/// `policy` denies or redacts.
pub(super) fn adjust_for_interception(
    policy: &Policy,
    domains: &mut DomainGrants,
    mismatches: &ReadMismatches,
) -> bool {
    let mut is_exact = mismatches.restriction.is_none()
        && !policy.settings().runs_shared_programs
        && list_masks(policy).next().is_none();
    for path in list_exposed_files(policy, domains, Vec::new()) {
        domains.inner.retain(|grant| grant.path != path);
        is_exact &= !domains.has_inner_grant(path, GrantAccess::Read);
    }
    // Without exact grants the broker performs every read, so a grant on a shared directory only enables `execve`.
    if !is_exact {
        let shared_roots = list_roots(policy, |role| matches!(role, Role::CreatedByRun(mask) if mask != EVERY_PROFILE))
            .filter(|root| domains.outer.iter().any(|grant| grant.path == *root));
        domains.inner.extend(shared_roots.map(|root| LandlockGrant { path: root.into(), access: GrantAccess::Read }));
    }
    is_exact
}

/// Completes `domains` for a run under `kernel_reads`. Fails on the first rule that Landlock cannot enforce.
pub(super) fn adjust_for_kernel_reads(
    policy: &Policy,
    run_paths: &RunPaths,
    domains: &mut DomainGrants,
    mismatches: &ReadMismatches,
) -> Result<(), PlanError> {
    if let Some(rule) = mismatches.restriction.or(mismatches.ungranted).or(list_masks(policy).next()) {
        return Err(PlanError::NeedsReadInterception { rule: rule.to_citation().to_string() });
    }
    for root in list_roots(policy, |role| role == Role::WorldReadable) {
        domains.inner.extend(kernel_only::list_read_grants(policy, run_paths, root)?);
    }
    reject_unredacted_files(policy, run_paths, domains, "kernel_reads")
}

/// Fails if the command could read a credential that only interception redacts. `option` disabled the interception.
pub(super) fn reject_unredacted_files(
    policy: &Policy,
    run_paths: &RunPaths,
    domains: &DomainGrants,
    option: &'static str,
) -> Result<(), PlanError> {
    let granted_paths =
        list_roots(policy, |role| role == Role::Plain).filter(|path| domains.has_inner_grant(path, GrantAccess::Read));
    let is_redacted =
        |path: &&Path| redaction::find_format(policy, path, is_case_insensitive).is_some() && path.is_file();
    let granted_files = granted_paths.filter(is_redacted).collect();
    // Files beneath `PUBLIC_ROOT` are world-readable, and distributions ship some with sample passwords.
    match list_exposed_files(policy, domains, granted_files)
        .into_iter()
        .find(|path| !is_beneath(path, PUBLIC_ROOT.as_ref()))
    {
        Some(path) => Err(PlanError::UnredactedCredential {
            option,
            path: run_paths.format_path(path),
            pattern: run_paths.format_pattern(path),
        }),
        None => Ok(()),
    }
}
