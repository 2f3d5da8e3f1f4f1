//! Non-fatal messages from loading a policy, and spelling suggestions.

use super::error::{ConfigError, write_located_message};
use crate::policy::rule::RuleSource;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DiagnosticKind {
    /// A likely mistake in the policy. Printed at every launch.
    Warning,
    /// A grant that has no effect until `sandrun trust`.
    Untrusted,
    /// An imported grant that was omitted. Printed by `sandrun check`.
    Skipped,
    /// An imported rule that the `ignore` key removes, or an entry or file that does not apply to this run. Printed by `sandrun check`.
    Ignored,
}

/// A message about the policy that does not stop the launch.
#[derive(Debug)]
pub struct Diagnostic {
    pub kind: DiagnosticKind,
    location: Option<RuleSource>,
    message: String,
}

impl Diagnostic {
    pub fn new(kind: DiagnosticKind, location: &RuleSource, message: impl Into<String>) -> Self {
        Self { kind, location: Some(location.clone()), message: message.into() }
    }

    pub fn without_location(kind: DiagnosticKind, message: impl Into<String>) -> Self {
        Self { kind, location: None, message: message.into() }
    }

    /// Downgrades `error` to a diagnostic with the same location and message.
    pub fn from_error(kind: DiagnosticKind, error: ConfigError) -> Self {
        Self { kind, location: error.location().cloned(), message: error.message().into() }
    }

    pub fn location(&self) -> Option<&RuleSource> {
        self.location.as_ref()
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_located_message(formatter, self.location(), &self.message)
    }
}

/// Returns the candidate with the smallest case-insensitive edit distance from `word`, if that distance is at most 1,
/// or 2 for a word of more than five bytes.
pub fn suggest_spelling<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let max_distance = if word.len() > 5 { 2 } else { 1 };
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(word.len()) <= max_distance)
        .map(|candidate| (strsim::damerau_levenshtein(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= max_distance)
        .min()
        .map(|(_, candidate)| candidate)
}
