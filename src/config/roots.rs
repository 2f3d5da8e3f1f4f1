//! Extends denies and asks from the workspace to the other granted directories, and to the repository's worktrees.

use super::builtin::{self, EVERY_PROFILE, PROTECTED};
use super::merge::RuleMerger;
use super::source_text::RuleEntry;
use super::worktrees::{join_pattern, list_existing_worktrees, list_future_worktrees};
use crate::policy::granted_root::{GrantedRoot, append_pattern_copies, extend_to_root, get_patterns, is_unanchored};
use crate::policy::{Layer, PathPattern, Rights, Role, Rule, RuleKind, RuleSubject, Verdict, is_beneath};
use std::path::Path;

/// Must be called after every rule is added. `protection_list` is the list of the built-in protections.
pub(super) fn extend_restrictions(merger: &mut RuleMerger, git_directory: &Path, protection_list: u32) {
    let workspace = &merger.run_paths().workspace;
    extend_to_worktrees(merger.rules_mut(), workspace, git_directory);
    let roots = find_granted_roots(merger.rules(), workspace);
    for root in &roots {
        extend_to_root(merger.rules_mut(), workspace, root);
    }
    exempt_private_directories(merger, &roots, protection_list);
}

/// Exempts the run's temporary and cache directories from the protections of a root that contains them. No unsandboxed
/// program executes their contents, and test suites create files of every name there.
fn exempt_private_directories(merger: &mut RuleMerger, roots: &[GrantedRoot], protection_list: u32) {
    let run_paths = merger.run_paths();
    let patterns: Vec<_> = [&run_paths.tmp, &run_paths.cache]
        .into_iter()
        .filter(|directory| roots.iter().any(|root| root.is_writable && is_beneath(directory, &root.path)))
        .map(|directory| PathPattern::from_literal(directory).to_descendants())
        .collect();
    // Added even without a pattern, so that the listing of `check --show` does not depend on where TMPDIR is.
    let text = "Write(!the run's private directories)".into();
    let entry = RuleEntry { text, source: builtin::create_source(PROTECTED.name) };
    let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: true };
    merger.add_rule(entry, Verdict::Ask, subject, Role::RestrictOnly, protection_list).kind = RuleKind::Protection;
}

fn find_granted_roots(rules: &[Rule], workspace: &Path) -> Vec<GrantedRoot> {
    let mut roots: Vec<GrantedRoot> = Vec::new();
    for rule in rules.iter().filter(|rule| rule.is_grant()) {
        let Some((rights, patterns)) = rule.as_path_rule() else { continue };
        let is_shared = matches!(rule.role, Role::CreatedByRun(mask) if mask != EVERY_PROFILE);
        if !rights.intersects(Rights::FILE) || rule.source.layer == Layer::BuiltIn && !is_shared {
            continue;
        }
        let is_writable = rights.intersects(Rights::WRITE);
        for pattern in patterns.iter().filter(|pattern| !is_beneath(&pattern.root, workspace)) {
            if let Some(root) = roots.iter_mut().find(|root| root.path == pattern.root) {
                root.is_writable |= is_writable;
                root.is_shared &= is_shared;
            } else {
                roots.push(GrantedRoot { path: pattern.root.clone(), is_writable, is_shared });
            }
        }
    }
    roots
}

/// A run can register any directory as a worktree, so only denies and asks are copied, and never a negation.
fn extend_to_worktrees(rules: &mut Vec<Rule>, workspace: &Path, git_directory: &Path) {
    let is_workspace_restriction = |rule: &Rule| {
        rule.verdict != Verdict::Allow
            && rule.source.layer != Layer::BuiltIn
            && get_patterns(rule).iter().any(|pattern| is_beneath(&pattern.root, workspace))
    };
    if !rules.iter().any(is_workspace_restriction) {
        return;
    }
    let existing = list_existing_worktrees(git_directory).into_iter().filter(|path| path != workspace);
    let worktrees = Vec::from_iter(existing.map(PathPattern::from_literal).chain(list_future_worktrees(workspace)));
    append_pattern_copies(rules, workspace, |rule, copies| {
        if !is_workspace_restriction(rule) {
            return;
        }
        // `extend_to_root` handles the unanchored patterns.
        for pattern in get_patterns(rule).iter().filter(|pattern| !is_unanchored(rule, pattern, workspace)) {
            if let Ok(relative_root) = pattern.root.strip_prefix(workspace) {
                copies.extend(worktrees.iter().map(|worktree| join_pattern(worktree, relative_root, pattern)));
            }
        }
    });
}
