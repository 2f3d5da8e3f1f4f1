//! The two Landlock domains of a run with a broker.
//!
//! A seccomp filter cannot read paths, so every filesystem change is intercepted and the broker performs it. The
//! inner domain therefore has no write right on any directory.

use super::candidate::{GrantCandidate, list_grant_candidates};
use super::grant::{DomainGrants, GrantAccess, LandlockGrant};
use super::path_probe::{PathKind, get_path_kind};
use crate::config::programs::is_executable_file;
use crate::config::run_paths::RunPaths;
use crate::policy::{CaseMode, Layer, PathPattern, Policy, Rights, Role, Rule, RuleKind, Verdict, is_beneath};
use std::path::{Path, PathBuf};

/// The rules on which the inner domain and the policy disagree about a read.
#[derive(Default)]
pub(super) struct ReadMismatches<'a> {
    /// A rule that restricts reads within a granted tree.
    pub restriction: Option<&'a Rule>,
    /// A rule that allows reads that no stable inner grant covers.
    pub ungranted: Option<&'a Rule>,
}

/// A readable root whose own inner grant is absent or replaceable.
struct UnstableRoot<'a> {
    rule: &'a Rule,
    root: &'a Path,
    has_own_grant: bool,
}

pub(super) fn compile_domains<'a>(policy: &'a Policy, run_paths: &RunPaths) -> (DomainGrants, ReadMismatches<'a>) {
    let mut domains = DomainGrants::default();
    let mut mismatches = ReadMismatches::default();
    let mut unstable_roots = Vec::new();
    for candidate in list_grant_candidates(policy) {
        let GrantCandidate { rule, pattern, access } = candidate;
        let root = &pattern.root;
        let kind = get_root_kind(&candidate, policy, run_paths);
        let cursor = policy.create_cursor(root, kind != PathKind::File && kind != PathKind::Device, CaseMode::Exact);
        if cursor.is_subtree_denied(if access == GrantAccess::Connect { Rights::CONNECT } else { Rights::READ }) {
            continue;
        }
        // A built-in directory-only pattern is a preset's lock directory, which is only ever created and removed.
        if let Some(parent) = root.parent().filter(|_| candidate.is_built_in() && pattern.is_directory_only) {
            domains.outer.push(LandlockGrant { path: parent.into(), access: GrantAccess::Directories });
            continue;
        }
        domains.outer.push(LandlockGrant { path: get_outer_grant_path(&candidate, kind, run_paths), access });
        if access == GrantAccess::Connect || matches!(rule.role, Role::CreatedByRun(_) | Role::WorldReadable) {
            continue;
        }
        // A grant follows the inode, so one on a user's file is lost at the next atomic save. `execve` needs it anyway.
        let is_grantable = matches!(kind, PathKind::Directory | PathKind::Device)
            || kind == PathKind::File && (candidate.is_built_in() || is_executable_file(root));
        let is_granted =
            is_grantable && pattern.segments.is_empty() && cursor.get_verdict(Rights::READ) == Verdict::Allow;
        if !is_granted {
            unstable_roots.push(UnstableRoot { rule, root, has_own_grant: false });
            continue;
        }
        let is_writable_device =
            kind == PathKind::Device && access == GrantAccess::Write && cursor.is_subtree_allowed(Rights::WRITE);
        domains.inner.push(LandlockGrant {
            path: root.clone(),
            access: if is_writable_device { access } else { GrantAccess::Read },
        });
        if rule.kind == RuleKind::WorkspaceGrant || rule.source.layer != Layer::BuiltIn {
            domains.user_roots.push(root.into());
        }
        if kind == PathKind::Directory && !cursor.is_subtree_allowed(Rights::READ) && mismatches.restriction.is_none() {
            mismatches.restriction = Some(find_read_restriction(policy, root).unwrap_or(rule));
        }
        if is_replaceable(&candidate, run_paths) {
            domains.replaceable.push(root.clone());
            unstable_roots.push(UnstableRoot { rule, root, has_own_grant: true });
        }
    }
    let is_covered = |&UnstableRoot { root, has_own_grant, .. }: &UnstableRoot| {
        domains
            .inner
            .iter()
            .any(|grant| grant.covers_path(root, GrantAccess::Read) && !(has_own_grant && grant.path == root))
    };
    mismatches.ungranted = unstable_roots.iter().find(|unstable| !is_covered(unstable)).map(|unstable| unstable.rule);
    (domains, mismatches)
}

/// Skips the `stat` of a built-in read-only root: the loader has just found it, and its grant is the same for any kind.
fn get_root_kind(candidate: &GrantCandidate, policy: &Policy, run_paths: &RunPaths) -> PathKind {
    let root = &candidate.pattern.root;
    let is_built_in_read =
        candidate.is_built_in() && candidate.rule.as_path_rule().is_some_and(|(rights, _)| rights == Rights::READ);
    if is_built_in_read && policy.create_cursor(root, true, CaseMode::Exact).is_subtree_allowed(Rights::READ) {
        PathKind::Directory
    } else {
        get_path_kind(root, run_paths)
    }
}

/// Returns the first deny or ask rule on reading that can match beneath `directory`.
fn find_read_restriction<'a>(policy: &'a Policy, directory: &Path) -> Option<&'a Rule> {
    let overlaps_directory = |pattern: &PathPattern| {
        is_beneath(&pattern.root, directory) || !pattern.segments.is_empty() && is_beneath(directory, &pattern.root)
    };
    policy.rules().iter().filter(|rule| rule.verdict != Verdict::Allow).find(|rule| {
        rule.as_path_rule().is_some_and(|(rights, patterns)| {
            rights.intersects(Rights::READ) && patterns.iter().any(overlaps_directory)
        })
    })
}

/// Whether the candidate's root is inside the workspace, where a checkout or a build may give it a new inode.
fn is_replaceable(candidate: &GrantCandidate, run_paths: &RunPaths) -> bool {
    let root = &candidate.pattern.root;
    !candidate.is_built_in()
        && run_paths.workspace_granted
        && is_beneath(root, &run_paths.workspace)
        && *root != run_paths.workspace
}

/// Returns the path on which the broker needs a grant to serve everything that `candidate` can ever match.
fn get_outer_grant_path(candidate: &GrantCandidate, kind: PathKind, run_paths: &RunPaths) -> PathBuf {
    let root = &candidate.pattern.root;
    match kind {
        _ if is_replaceable(candidate, run_paths) => run_paths.workspace.clone(),
        PathKind::Directory | PathKind::Device => root.clone(),
        PathKind::File if candidate.is_built_in() => root.clone(),
        PathKind::File | PathKind::Missing => {
            let is_directory = |ancestor: &&Path| get_path_kind(ancestor, run_paths) == PathKind::Directory;
            root.ancestors().skip(1).find(is_directory).unwrap_or(root).into()
        }
    }
}
