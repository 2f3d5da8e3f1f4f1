//! Imported restrictions that sandrun cannot express.

use super::error::ImportError;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::dialect::Dialect;
use crate::config::document::PolicyDocument;
use crate::config::error::ConfigError;
use crate::config::source_text::RuleEntry;
use crate::policy::Layer;

/// Whether a trusted native file lists `entry` under `ignore`.
pub(super) fn is_ignored(documents: &[(PolicyDocument, bool)], entry: &RuleEntry) -> bool {
    let trusted = documents.iter().filter(|(document, is_trusted)| *is_trusted && document.anchor.is_none());
    let mut ignored = trusted.flat_map(|(document, _)| &document.ignore);
    entry.source.layer != Layer::Managed && ignored.any(|ignored| ignored.text.trim() == entry.text)
}

/// Fails on the first restriction that sandrun cannot express and that the tool would enforce.
pub fn reject_unsupported_keys(
    documents: &mut [(PolicyDocument, bool)],
    preset: Option<&str>,
) -> Result<(), ConfigError> {
    let is_enabled = documents.iter().any(|(document, _)| document.imported.sandbox_enabled == Some(true));
    for index in 0..documents.len() {
        for entry in std::mem::take(&mut documents[index].0.imported.unsupported) {
            let (document, key) = (&documents[index].0, &entry.text);
            let is_managed = entry.source.layer == Layer::Managed;
            let is_disabled =
                !is_enabled && document.imported.sandbox_enabled == Some(false) && key.starts_with("sandbox.");
            // A user cannot ignore a managed setting, so one of Claude Code's must not stop unrelated commands.
            let is_unrelated = is_managed && document.dialect == Dialect::Claude && preset != Some("claude");
            let diagnostic = if is_ignored(documents, &entry) {
                Diagnostic::new(DiagnosticKind::Ignored, &entry.source, format!("{key}: a native file ignores it"))
            } else if is_disabled || is_unrelated {
                Diagnostic::new(DiagnosticKind::Skipped, &entry.source, format!("{key}: sandrun cannot enforce it"))
            } else {
                let error = if is_managed {
                    ImportError::UnsupportedManagedRestriction(entry.text)
                } else {
                    ImportError::UnsupportedRestriction(entry.text)
                };
                return Err(error.into_config_error(&entry.source));
            };
            documents[index].0.diagnostics.push(diagnostic);
        }
    }
    Ok(())
}
