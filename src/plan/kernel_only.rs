//! The single Landlock domain of a run without a broker.
//!
//! Landlock rules only grant. To exclude a path, each of its ancestors is listed, and every child whose whole subtree
//! is allowed gets its own grant.

use super::candidate::list_grant_candidates;
use super::case_folding::is_case_insensitive;
use super::error::PlanError;
use super::grant::{DomainGrants, GrantAccess, LandlockGrant};
use super::kernel_features::KernelFeatures;
use super::path_probe::{PathKind, get_path_kind, is_private_system_file};
use crate::config::run_paths::RunPaths;
use crate::policy::path::pattern::Segment;
use crate::policy::{
    CaseMode, Layer, PathCursor, Policy, Rights, Role, Rule, RuleKind, RuleSubject, Verdict, is_beneath,
};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_LISTED_PATHS: usize = 8;

/// Compiles the inner domain, and appends to `limitations` each way in which it differs from `policy`.
pub(super) fn compile_domain(
    policy: &Policy,
    run_paths: &RunPaths,
    kernel: KernelFeatures,
    limitations: &mut Vec<String>,
) -> Result<DomainGrants, PlanError> {
    let policy = &anchor_protections(policy, run_paths);
    let mut collector = GrantCollector::new(policy, run_paths);
    for candidate in list_grant_candidates(policy) {
        if candidate.access == GrantAccess::Connect || matches!(candidate.rule.role, Role::CreatedByRun(_)) {
            continue;
        }
        let root = &candidate.pattern.root;
        let kind = get_path_kind(root, run_paths);
        let cursor = policy.create_cursor(root, kind != PathKind::File, CaseMode::Exact);
        for access in [GrantAccess::Read, GrantAccess::Write].into_iter().filter(|access| *access <= candidate.access) {
            collector.collect_grants(root, kind, &cursor, access)?;
        }
    }
    if let Some(rule) = find_command_restriction(policy) {
        return Err(PlanError::CommandRuleNeedsBroker { rule: rule.to_citation().to_string() });
    }
    if let Some(paths) = format_path_list(collector.partly_writable, run_paths) {
        limitations.push(format!("only subdirectories that no deny or ask rule matches are writable in: {paths}"));
    }
    if let Some(paths) = format_path_list(collector.partly_readable, run_paths) {
        limitations.push(format!("files created after launch are unreadable in: {paths}"));
    }
    let signals = if kernel.scopes_signals() { "" } else { "signals, " };
    let sockets = if kernel.restricts_socket_paths() { "network sockets" } else { "all sockets" };
    limitations.push(format!(
        "also denied: every ask, changes of mode, owner and times, {signals}{sockets}, new ptys, writes in /tmp"
    ));
    limitations.push(
        "not enforced: protected paths other than at the top level of the workspace, of home or of a checkout".into(),
    );
    Ok(DomainGrants { inner: collector.grants, ..DomainGrants::default() })
}

/// Returns read grants for everything beneath `directory` that `policy` allows.
pub(super) fn list_read_grants(
    policy: &Policy,
    run_paths: &RunPaths,
    directory: &Path,
) -> Result<Vec<LandlockGrant>, PlanError> {
    let mut collector = GrantCollector::new(policy, run_paths);
    let cursor = policy.create_cursor(directory, true, CaseMode::Exact);
    collector.collect_grants(directory, PathKind::Directory, &cursor, GrantAccess::Read)?;
    Ok(collector.grants)
}

/// Returns the first deny or ask rule on a command. Only a broker can enforce one.
pub(super) fn find_command_restriction(policy: &Policy) -> Option<&Rule> {
    policy.rules().iter().find(|rule| matches!(rule.subject, RuleSubject::Command(_)) && rule.verdict != Verdict::Allow)
}

/// Formats the first `MAX_LISTED_PATHS` of `paths`. Returns `None` if `paths` is empty.
fn format_path_list(mut paths: Vec<PathBuf>, run_paths: &RunPaths) -> Option<String> {
    paths.sort();
    paths.dedup();
    let listed: Vec<_> = paths.iter().take(MAX_LISTED_PATHS).map(|path| run_paths.format_path(path)).collect();
    let suffix = if paths.len() > MAX_LISTED_PATHS { " and more" } else { "" };
    (!listed.is_empty()).then(|| listed.join(", ") + suffix)
}

/// Returns `policy` with its built-in write protections anchored at their roots. Landlock could enforce an unanchored
/// one only by granting no write at all.
///
/// An anchored one still makes its root read-only. So an unanchored one is dropped in a root that is not the
/// workspace, home, a checkout or a git directory, such as a directory for build output.
fn anchor_protections(policy: &Policy, run_paths: &RunPaths) -> Policy {
    let is_protected_root = |root: &Path| {
        root == run_paths.workspace
            || root == run_paths.home
            || [".git", "HEAD"].iter().any(|name| root.join(name).exists())
    };
    let mut rules = policy.rules().to_vec();
    // `reject_masks` has handled these.
    rules.retain(|rule| rule.kind != RuleKind::Mask);
    for rule in rules.iter_mut().filter(|rule| rule.source.layer == Layer::BuiltIn && rule.verdict != Verdict::Allow) {
        let is_protection = rule.is_protection();
        if let RuleSubject::Path { rights: Rights::WRITE, patterns, negated } = &mut rule.subject {
            patterns.retain(|pattern| {
                let starts_at_any_depth =
                    pattern.segments.first().is_some_and(|segment| !matches!(segment, Segment::Component(_)));
                *negated || !is_protection || !starts_at_any_depth || is_protected_root(&pattern.root)
            });
            for pattern in patterns.iter_mut().filter(|pattern| !*negated || pattern.segments.len() > 2) {
                let prefix_length =
                    pattern.segments.iter().take_while(|segment| !matches!(segment, Segment::Component(_))).count();
                pattern.segments.drain(..prefix_length);
            }
        }
    }
    Policy::new(rules, policy.settings().clone())
}

/// Walks a directory tree and collects grants on its largest fully allowed subtrees.
struct GrantCollector<'a> {
    policy: &'a Policy,
    run_paths: &'a RunPaths,
    grants: Vec<LandlockGrant>,
    /// The paths in which some allowed read gets no grant.
    partly_readable: Vec<PathBuf>,
    /// The paths in which some allowed write gets no grant.
    partly_writable: Vec<PathBuf>,
}

impl<'a> GrantCollector<'a> {
    fn new(policy: &'a Policy, run_paths: &'a RunPaths) -> Self {
        Self { policy, run_paths, grants: Vec::new(), partly_readable: Vec::new(), partly_writable: Vec::new() }
    }

    fn collect_grants(
        &mut self,
        path: &Path,
        kind: PathKind,
        cursor: &PathCursor,
        access: GrantAccess,
    ) -> Result<(), PlanError> {
        let (right, partly_granted) = match access {
            GrantAccess::Read => (Rights::READ, &mut self.partly_readable),
            _ => (Rights::WRITE, &mut self.partly_writable),
        };
        let is_allowed = cursor.get_verdict(right) == Verdict::Allow;
        let is_public_only = cursor.decide(right, false).rule().is_some_and(|rule| rule.role == Role::WorldReadable);
        match kind {
            _ if cursor.is_subtree_denied(right) || is_public_only && is_private_system_file(path) => {}
            PathKind::Missing => partly_granted.push(path.into()),
            PathKind::File | PathKind::Device if !is_allowed => {}
            // A write grant on a file would follow the inode to a denied name, and be lost when the file is replaced.
            PathKind::File if access == GrantAccess::Write => partly_granted.extend(path.parent().map(PathBuf::from)),
            PathKind::File | PathKind::Device => self.grants.push(LandlockGrant { path: path.into(), access }),
            PathKind::Directory if cursor.is_subtree_allowed(right) => {
                self.grants.push(LandlockGrant { path: path.into(), access });
            }
            PathKind::Directory
                if cursor.has_unanchored_pattern(right) && is_allowed && access == GrantAccess::Read =>
            {
                return Err(PlanError::UnanchoredRuleNeedsBroker { rule: self.cite_unanchored_rule(path) });
            }
            PathKind::Directory if is_case_insensitive(path) => {
                return Err(PlanError::CaseInsensitiveDirectory { path: self.run_paths.format_path(path) });
            }
            PathKind::Directory => {
                if !is_public_only {
                    partly_granted.push(path.into());
                }
                if !cursor.has_unanchored_pattern(right) {
                    self.collect_child_grants(path, cursor, access)?;
                }
            }
        }
        Ok(())
    }

    fn collect_child_grants(
        &mut self,
        directory: &Path,
        cursor: &PathCursor,
        access: GrantAccess,
    ) -> Result<(), PlanError> {
        let Ok(entries) = directory.read_dir() else { return Ok(()) };
        for entry in entries.flatten() {
            let path = entry.path();
            let kind = get_path_kind(&path, self.run_paths);
            if kind != PathKind::Missing {
                let child_cursor = cursor.descend(entry.file_name().as_bytes(), kind == PathKind::Directory);
                self.collect_grants(&path, kind, &child_cursor, access)?;
            }
        }
        Ok(())
    }

    /// Returns the citation of the unanchored read restriction that applies in `directory`.
    fn cite_unanchored_rule(&self, directory: &Path) -> String {
        let is_unanchored_restriction = |rule: &&Rule| {
            let (rights, patterns) = rule.as_path_rule().unwrap_or_default();
            rule.verdict != Verdict::Allow
                && rights.intersects(Rights::READ)
                && patterns.iter().any(|pattern| pattern.is_unanchored() && is_beneath(directory, &pattern.root))
        };
        let rule = self.policy.rules().iter().find(is_unanchored_restriction);
        rule.map_or("a negated allow".into(), |rule| rule.to_citation().to_string())
    }
}
