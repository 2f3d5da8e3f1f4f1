//! Exempts tracked example files, such as `.env.example`, from an imported rule such as `Read(.env.*)`.
//!
//! That rule was written for the agent's own tools. Applied to git, it would fail every command that hashes the file.

use super::names::EXAMPLE_NAMES;
use crate::config::builtin::{self, PROTECTED};
use crate::config::merge::RuleMerger;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::Segment;
use crate::policy::{Layer, PathPattern, Rights, Rule, RuleKind, RuleSubject, Verdict, wildcard};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) fn has_example_name(path: &Path) -> bool {
    let name = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    memchr::memmem::find(name, b"env").is_some() && EXAMPLE_NAMES.iter().any(|pattern| wildcard::matches(pattern, name))
}

/// Whether `rule` comes from an agent's own settings, and restricts dotenv files by a wildcard. A rule that names the
/// example, its directory or every file is meant for it, and so is an administrator's.
pub(super) fn is_imported_dotenv_wildcard(rule: &Rule, imported_files: &[&str]) -> bool {
    let is_dotenv_wildcard = |pattern: &PathPattern| match pattern.segments.last() {
        Some(Segment::Component(ComponentPattern::Wildcard(pieces))) => {
            pieces.iter().any(|piece| piece.ends_with(b".env") || piece.ends_with(b".env."))
        }
        _ => false,
    };
    rule.verdict != Verdict::Allow
        && matches!(rule.source.layer, Layer::User | Layer::Project | Layer::Local)
        && imported_files.contains(&&*rule.source.file)
        && rule.as_path_rule().is_some_and(|(_, patterns)| patterns.iter().any(is_dotenv_wildcard))
}

/// Exempts `examples` from the rule at `rule_index`. It moves to a list of its own, with copies of its negations.
pub(super) fn exempt_examples(merger: &mut RuleMerger, rule_index: usize, examples: &[PathBuf]) {
    let list_id = merger.allocate_list();
    let rules = merger.rules_mut();
    let rule = rules[rule_index].clone();
    let negations = rules[rule_index..].iter().filter(|other| other.list_id == rule.list_id);
    let mut subjects = Vec::from_iter(
        negations
            .map(|other| other.subject.clone())
            .filter(|subject| matches!(subject, RuleSubject::Path { negated: true, .. })),
    );
    let patterns = examples.iter().map(PathPattern::from_literal).collect();
    subjects.push(RuleSubject::Path { rights: Rights::FILE, patterns, negated: true });
    rules[rule_index].list_id = list_id;
    rules.extend(subjects.into_iter().map(|subject| Rule {
        text: format!("*(!tracked example files and other exceptions to {})", rule.text),
        subject,
        source: builtin::create_source(PROTECTED.name),
        kind: RuleKind::BuiltIn,
        list_id,
        ..rule
    }));
}
