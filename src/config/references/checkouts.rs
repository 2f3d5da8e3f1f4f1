//! Every worktree of a repository runs the same hooks, and resolves their relative paths in its own checkout.

use super::tables::SCRIPTS;
use crate::config::worktrees::{join_pattern, list_future_worktrees};
use crate::policy::Policy;
use crate::policy::RuleKind;
use crate::policy::path::pattern::{PathPattern, Segment};
use crate::policy::rule::Rule;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The root of `pattern` relative to `workspace`, if it is part of the checkout.
fn get_relative_root<'a>(pattern: &'a PathPattern, workspace: &Path) -> Option<&'a Path> {
    let relative = pattern.root.strip_prefix(workspace).ok()?;
    let is_tool_directory =
        |name: &OsStr| name == ".git" || SCRIPTS.toolchain_directories.iter().any(|tool| name == *tool);
    (!relative.as_os_str().is_empty() && !relative.iter().any(is_tool_directory)).then_some(relative)
}

/// `patterns`, with copies for the checkouts that a run can create.
///
/// A copy matches at any depth, unless it is a bare name such as `index.js`, which would then match ordinary sources.
/// That is copied to the directories where agents create worktrees. Elsewhere, the new gitfile needs an approval.
pub(super) fn extend_to_checkouts(mut patterns: Vec<PathPattern>, workspace: &Path) -> Vec<PathPattern> {
    let mut copies = Vec::new();
    for pattern in &patterns {
        let Some(relative) = get_relative_root(pattern, workspace) else { continue };
        let name = relative.as_os_str().as_bytes();
        if name.contains(&b'/') || name.starts_with(b".") || name.ends_with(b".sh") || !pattern.segments.is_empty() {
            let any_checkout = vec![Segment::RecursiveExceptGenerated];
            copies.push(join_pattern(
                &PathPattern { segments: any_checkout, ..PathPattern::from_literal(workspace) },
                relative,
                pattern,
            ));
        } else {
            copies.extend(list_future_worktrees(workspace).map(|worktree| join_pattern(&worktree, relative, pattern)));
        }
    }
    patterns.extend(copies);
    patterns
}

/// The literal paths of the `GitPrograms` rules, relative to `workspace`.
pub fn list_git_programs<'a>(policy: &'a Policy, workspace: &'a Path) -> impl Iterator<Item = &'a Path> {
    let rules = policy.iter_chain().flat_map(Policy::rules).filter(|rule| rule.kind == RuleKind::GitPrograms);
    let patterns = rules.filter_map(Rule::as_path_rule).flat_map(|(_, patterns)| patterns);
    patterns.filter(|pattern| pattern.segments.is_empty()).filter_map(|pattern| get_relative_root(pattern, workspace))
}
