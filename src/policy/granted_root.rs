//! Extends the unanchored denies and asks to a directory outside the workspace, when a rule grants that directory.

use crate::policy::path::pattern::{PathPattern, Segment, is_beneath};
use crate::policy::rule::{Layer, PatternAnchor, Role, Rule, RuleKind, RuleSubject, Verdict};
use serde::{Deserialize, Serialize};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The root of a granted pattern outside the workspace.
pub struct GrantedRoot {
    pub path: PathBuf,
    pub is_writable: bool,
    /// A directory such as `/tmp`, where the run can access only the entries that it created.
    pub is_shared: bool,
}

/// Further patterns for the built-in protection whose text is `rule_text`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProtectionExtension {
    pub rule_text: String,
    pub patterns: Vec<PathPattern>,
}

pub fn extend_protections(rules: &mut [Rule], extensions: &[ProtectionExtension]) {
    for extension in extensions {
        let rule = rules.iter_mut().find(|rule| rule.is_protection() && rule.text == extension.rule_text);
        if let Some(Rule { subject: RuleSubject::Path { patterns, .. }, .. }) = rule {
            patterns.extend_from_slice(&extension.patterns);
        }
    }
}

/// Copies the unanchored patterns of the denies and asks to `root`.
pub fn extend_to_root(rules: &mut Vec<Rule>, workspace: &Path, root: &GrantedRoot) {
    // A configured negation for the workspace must not override a rule of its list that names `root` explicitly.
    let configured_rules = rules.iter().filter(|rule| rule.source.layer != Layer::BuiltIn);
    let has_configured_negation = configured_rules.into_iter().any(|rule| rule.is_negation());
    let explicit_lists =
        if has_configured_negation { find_explicit_lists(rules, workspace, &root.path) } else { Vec::new() };
    append_pattern_copies(rules, workspace, |rule, copies| {
        let RuleSubject::Path { patterns, negated, .. } = &rule.subject else { return };
        let is_built_in = rule.source.layer == Layer::BuiltIn;
        let applies_to_root = match (is_built_in, negated) {
            (true, _) if rule.kind == RuleKind::Mask => !root.is_shared,
            (true, _) => root.is_writable,
            (false, true) => !explicit_lists.contains(&rule.list_id),
            (false, false) => !root.is_shared,
        };
        if !applies_to_root {
            return;
        }
        for pattern in patterns.iter().filter(|pattern| is_unanchored(rule, pattern, workspace)) {
            copies.push(PathPattern { root: root.path.clone(), segments: pattern.segments.clone(), ..*pattern });
            // `**/name` also matches a granted root that is itself called `name`.
            if !is_built_in
                && let [_, Segment::Component(name)] = &pattern.segments[..]
                && root.path.file_name().is_some_and(|file_name| name.matches(file_name.as_bytes()))
            {
                copies.push(PathPattern {
                    is_directory_only: pattern.is_directory_only,
                    ..PathPattern::from_literal(&root.path)
                });
            }
        }
    });
}

/// Returns the lists that have a deny or ask whose anchored pattern, outside the workspace, overlaps `root`.
fn find_explicit_lists(rules: &[Rule], workspace: &Path, root: &Path) -> Vec<u32> {
    let overlaps_root = |rule: &Rule, pattern: &PathPattern| {
        !is_unanchored(rule, pattern, workspace)
            && !is_beneath(&pattern.root, workspace)
            && (is_beneath(&pattern.root, root) || is_beneath(root, &pattern.root))
    };
    rules
        .iter()
        .filter(|rule| rule.verdict != Verdict::Allow)
        .filter(|rule| get_patterns(rule).iter().any(|pattern| overlaps_root(rule, pattern)))
        .map(|rule| rule.list_id)
        .collect()
}

/// Appends to each deny and ask the patterns that `copy_patterns` pushes for it.
pub fn append_pattern_copies(
    rules: &mut Vec<Rule>,
    workspace: &Path,
    copy_patterns: impl Fn(&Rule, &mut Vec<PathPattern>),
) {
    let mut copies = Vec::new();
    for index in (0..rules.len()).rev() {
        let rule = &mut rules[index];
        if rule.verdict == Verdict::Allow {
            continue;
        }
        copy_patterns(rule, &mut copies);
        // An ask also grants what it matches, so its copies outside the workspace go to a `Role::RestrictOnly` rule.
        let is_grant = rule.is_grant();
        let outside_copies =
            Vec::from_iter(copies.extract_if(.., |copy| is_grant && !is_beneath(&copy.root, workspace)));
        let RuleSubject::Path { rights, patterns, .. } = &mut rule.subject else { continue };
        patterns.append(&mut copies);
        if !outside_copies.is_empty() {
            let subject = RuleSubject::Path { rights: *rights, patterns: outside_copies, negated: false };
            let narrowing_rule = Rule { subject, role: Role::RestrictOnly, ..rule.clone() };
            rules.insert(index + 1, narrowing_rule);
        }
    }
}

/// Returns no patterns for a negation, or for a rule that is not a path rule.
pub fn get_patterns(rule: &Rule) -> &[PathPattern] {
    rule.as_path_rule().map_or(&[], |(_, patterns)| patterns)
}

/// Whether `pattern` matches at any depth of the workspace, and the text of `rule` names no base directory for it.
pub fn is_unanchored(rule: &Rule, pattern: &PathPattern, workspace: &Path) -> bool {
    rule.anchor != PatternAnchor::Explicit
        && pattern.segments.first().is_some_and(|segment| !matches!(segment, Segment::Component(_)))
        && is_beneath(workspace, &pattern.root)
}
