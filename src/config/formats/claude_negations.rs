//! Limits the negations in Claude Code's `permissions` lists to those that Claude Code itself applies.

use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::merge::RuleMerger;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::{Segment, split_components};
use crate::policy::{PathPattern, Rule, RuleKind, RuleSubject};

/// Restricts the negations from `first_index` on to what they exempt in Claude Code. A rule that none of them can
/// negate moves to a list of its own.
pub fn limit_claude_negations(merger: &mut RuleMerger, first_index: usize) {
    let is_written_negation = |rule: &Rule| rule.is_negation() && rule.kind != RuleKind::CertificateExemption;
    let mut negations: Vec<(u32, PathPattern)> = Vec::new();
    for index in (first_index..merger.rules().len()).rev() {
        let rule = &merger.rules()[index];
        let RuleSubject::Path { patterns, .. } = &rule.subject else { continue };
        let text = get_pattern_text(rule);
        if is_written_negation(rule) {
            if ["!./", "!/", "!~/"].iter().any(|prefix| text.starts_with(prefix)) {
                let rule = merger.rules_mut().remove(index);
                let message =
                    format!("{}: Claude Code ignores a negation that starts with `./`, `/` or `~/`", rule.text);
                merger.add_diagnostic(Diagnostic::new(DiagnosticKind::Skipped, &rule.source, message));
            } else {
                negations.extend(patterns.iter().map(|pattern| (rule.list_id, pattern.clone())));
            }
            continue;
        }
        let mut own_negations = negations.iter().filter(|(list, _)| *list == rule.list_id).peekable();
        let is_relative = !text.starts_with('/') && !text.starts_with("~/");
        if own_negations.peek().is_some()
            && !(is_relative
                && own_negations.any(|(_, negation)| patterns.iter().any(|pattern| can_negate(negation, pattern))))
        {
            merger.rules_mut()[index].list_id = merger.allocate_list();
        }
    }
}

/// Whether Claude Code lets `negation` exempt a match of `pattern`. As in git, it must match the same name: nothing
/// is exempt beneath a matched directory.
pub(super) fn can_negate(negation: &PathPattern, pattern: &PathPattern) -> bool {
    let get_last_name = |pattern: &PathPattern| match pattern.segments.last() {
        Some(Segment::Component(name)) => name.clone(),
        _ => ComponentPattern::Literal(split_components(&pattern.root).last().unwrap_or_default().into()),
    };
    let get_depth = |pattern: &PathPattern| split_components(&pattern.root).count() + pattern.segments.len();
    let names_overlap = match (get_last_name(negation), get_last_name(pattern)) {
        (ComponentPattern::Literal(literal), other) => other.matches(&literal),
        // A glob such as `*.md` is meant for the files in a directory, and not for the directory that a rule names.
        (glob, ComponentPattern::Literal(literal)) => glob != ComponentPattern::any() && glob.matches(&literal),
        _ => true,
    };
    names_overlap && (negation.is_unanchored() || pattern.is_unanchored() || get_depth(negation) == get_depth(pattern))
}

/// The pattern in the text of a path rule.
fn get_pattern_text(rule: &Rule) -> &str {
    rule.text.split_once('(').map_or("", |(_, pattern)| pattern.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negation_must_match_the_same_component_as_the_rule() {
        let parse_pattern = |text| PathPattern::parse("/project".as_ref(), text).unwrap();
        for (negation, pattern, expected) in [
            (".env.example", ".env*", true),
            ("keys/public", "keys", false),
            ("docs/*.md", "docs", false),
            ("a/b/c", "a/*", false),
        ] {
            assert_eq!(can_negate(&parse_pattern(negation), &parse_pattern(pattern)), expected, "{negation}");
        }
    }
}
