//! Rule constructors for unit tests.

use crate::policy::path::pattern::PathPattern;
use crate::policy::rights::Rights;
use crate::policy::rule::{Layer, Role, Rule, RuleSource, RuleSubject, Verdict};
use crate::policy::rule_set::{PolicySettings, RuleSet};

/// Rules with the same verdict are in the same list.
pub fn create_rule(verdict: Verdict, text: &str, subject: RuleSubject) -> Rule {
    Rule::new(text.into(), verdict, subject, RuleSource::new(Layer::Project, "test"), Role::Plain, verdict as u32)
}

/// `text` is an absolute pattern, with a leading `!` for a negation.
pub fn create_path_rule(verdict: Verdict, rights: Rights, text: &str) -> Rule {
    let patterns = vec![PathPattern::parse("/".as_ref(), text.trim_start_matches('!')).unwrap()];
    create_rule(verdict, text, RuleSubject::Path { rights, patterns, negated: text.starts_with('!') })
}

pub(super) fn create_rule_set(rules: impl IntoIterator<Item = Rule>) -> RuleSet {
    RuleSet::new(rules.into_iter().collect(), PolicySettings::default())
}
