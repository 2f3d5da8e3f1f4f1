//! The `allowRead` and `allowWrite` entries of a sandbox block, which exempt paths from its denies.

use super::claude_negations::can_negate;
use super::negations::{add_negation, exempt_paths};
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::{Exemption, LockKind, PolicyDocument};
use crate::config::merge::RuleMerger;
use crate::config::rule_parser::RuleParser;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::config::trust_entries::needs_trust;
use crate::policy::{Layer, PathPattern, Rights, RuleSubject, Verdict};
use std::path::Path;

fn parse_exemptions(document: &PolicyDocument, run_paths: &RunPaths) -> Vec<Exemption> {
    let anchor = document.anchor.as_deref().unwrap_or(&run_paths.workspace);
    let parser = RuleParser {
        dialect: document.dialect,
        list_kind: ListKind::Sandbox,
        anchor,
        ..RuleParser::new_native(Verdict::Allow, run_paths, None)
    };
    let grants = document.main.lists.iter().filter(|list| list.verdict == Verdict::Allow);
    let grants = grants.filter(|list| document.get_list_kind(list) == ListKind::Sandbox).flat_map(|list| &list.entries);
    let write_grants = grants.filter(|entry| entry.text.starts_with("Write("));
    let parse_entry = |entry: &RuleEntry| {
        let Ok(RuleSubject::Path { rights, patterns, .. }) = parser.parse(&entry.text) else { return None };
        let text = format!("Read(!{}", entry.text.split_once('(')?.1);
        Some(Exemption {
            entry: RuleEntry { text, ..entry.clone() },
            patterns,
            is_write_grant: rights == Rights::WRITE,
        })
    };
    document.imported.allow_read.iter().chain(write_grants).filter_map(parse_entry).collect()
}

/// Gives each document the exemptions that may apply to its denies. The agent merges those of all its files, but here a
/// project lifts another file's deny only with a trusted entry, and only a managed file lifts a managed deny.
pub fn collect_exemptions(documents: &mut [(PolicyDocument, bool)], run_paths: &RunPaths) {
    let mut locks = documents.iter().flat_map(|(document, _)| &document.imported.locks);
    let projects_locked = locks.any(|lock| lock.kind == LockKind::NoProjectSandboxGrants);
    for origin_index in 0..documents.len() {
        let (origin, is_trusted) = &documents[origin_index];
        let (dialect, layer) = (origin.dialect, origin.source.layer);
        let is_project = needs_trust(origin);
        let project_may_exempt = *is_trusted && origin.anchor.is_none() && !projects_locked;
        for exemption in parse_exemptions(origin, run_paths) {
            // Only a grant outside the workspace, in an enabled block, is a trust entry.
            let is_trust_entry = documents[origin_index].0.imported.sandbox_enabled == Some(true)
                && exemption.patterns.iter().all(|pattern| {
                    !pattern.root.starts_with(&run_paths.workspace) && !pattern.covers_subtree(&run_paths.home)
                });
            let is_shared = !is_project || project_may_exempt && is_trust_entry;
            for (index, (target, _)) in documents.iter_mut().enumerate() {
                let may_exempt =
                    target.dialect == dialect && (target.source.layer != Layer::Managed || layer == Layer::Managed);
                if index == origin_index || is_shared && may_exempt {
                    target.imported.exemptions.push(exemption.clone());
                }
            }
        }
    }
}

/// Whether `path` lies strictly inside a directory that `pattern` names or covers entirely.
fn is_strictly_inside(path: &Path, pattern: &PathPattern) -> bool {
    pattern.covers_subtree(path) && path != pattern.root
}

/// Adds the negations for the sandbox rule at `rule_index`, which has a list to itself.
pub fn add_sandbox_exemptions(merger: &mut RuleMerger, rule_index: usize, document: &PolicyDocument) {
    let run_paths = merger.run_paths();
    exempt_paths(
        merger,
        rule_index,
        "the run's private directories",
        Rights::FILE,
        &[&run_paths.tmp, &run_paths.cache].map(PathPattern::from_literal),
    );
    let rule = &merger.rules()[rule_index];
    let Some((rights, patterns)) = rule.as_path_rule().filter(|_| rule.verdict == Verdict::Deny) else { return };
    let patterns = patterns.to_vec();
    let is_above_workspace = patterns
        .iter()
        .any(|pattern| pattern.root != run_paths.workspace && pattern.covers_subtree(&run_paths.workspace));
    // Claude Code's sandbox always leaves the working directory readable.
    if document.dialect == Dialect::Claude && is_above_workspace && run_paths.workspace_granted {
        let exempted = if rights == Rights::READ { Rights::FILE } else { Rights::READ };
        exempt_paths(
            merger,
            rule_index,
            "the working directory",
            exempted,
            &[PathPattern::from_literal(&run_paths.cwd)],
        );
    }
    for exemption in document.imported.exemptions.iter().filter(|_| rights.intersects(Rights::READ)) {
        let is_applicable = |exempt: &PathPattern, denied: &PathPattern| {
            if exemption.is_write_grant {
                rights == Rights::READ && exempt.segments.is_empty() && is_strictly_inside(&exempt.root, denied)
            } else if exempt.segments.is_empty() {
                exempt.root.starts_with(&denied.root) && (denied.segments.is_empty() || exempt.root != denied.root)
            } else {
                exempt.root.starts_with(&denied.root) || denied.root.starts_with(&exempt.root)
            }
        };
        if exemption.patterns.iter().any(|exempt| patterns.iter().any(|denied| is_applicable(exempt, denied))) {
            // Beneath a denied directory, `allowRead` leaves writes denied. On the denied path itself it cancels
            // the `denyRead`.
            let cancels_deny = |exempt: &PathPattern| patterns.iter().any(|denied| can_negate(exempt, denied));
            let is_writable =
                rights == Rights::READ && (exemption.is_write_grant || exemption.patterns.iter().any(cancels_deny));
            if let RuleSubject::Path { rights, .. } = &mut merger.rules_mut()[rule_index].subject {
                *rights = rights.get_restricted_rights();
            }
            let exempted = if is_writable { Rights::FILE } else { Rights::READ };
            add_negation(merger, rule_index, exemption.entry.clone(), exempted, exemption.patterns.clone());
        }
    }
}
