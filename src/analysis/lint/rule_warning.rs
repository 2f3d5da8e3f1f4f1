//! The result type of the lints that concern one rule.

use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::policy::Rule;

pub(super) struct RuleWarning<'a> {
    pub(super) rule: &'a Rule,
    /// Continues a sentence whose subject is the rule's text.
    pub(super) message: String,
}

impl RuleWarning<'_> {
    pub(super) fn to_diagnostic(&self) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Warning, &self.rule.source, format!("{} {}", self.rule.text, self.message))
    }
}
