//! Explains why the grants of a policy file outside the workspace's top level have no effect.

use super::builtin::BuiltInFile;
use super::diagnostics::{Diagnostic, DiagnosticKind};
use super::dialect::Dialect;
use super::document::PolicyDocument;
use super::document_set::DocumentSet;
use super::run_paths::RunPaths;
use super::sections::DEFAULT_PROFILE;
use super::trust_entries::{collect_trust_entries, needs_trust};
use crate::policy::{Layer, RuleSubject, Verdict};
use crate::text::escape;

const MAX_LISTED_COUNT: usize = 5;

/// Returns one diagnostic for each such file. That of a native file is printed at every launch.
pub(super) fn list_ineffective_grants(
    document_set: &DocumentSet,
    run_paths: &RunPaths,
    profiles: &[&BuiltInFile],
) -> Vec<Diagnostic> {
    let iter_documents = || document_set.documents.iter().map(|(document, _)| document);
    let is_passed_as_option = |document: &PolicyDocument| {
        iter_documents()
            .any(|other| other.source.layer == Layer::CommandLine && other.source.file == document.source.file)
    };
    let mut diagnostics = Vec::new();
    for document in iter_documents().filter(|document| needs_trust(document)) {
        let Some(directory) = document.anchor.as_ref().filter(|_| !is_passed_as_option(document)) else { continue };
        let mut trust_entries = collect_trust_entries(document, run_paths);
        trust_entries.retain(|entry| entry.is_required(document_set.tools_need_trust));
        let mut texts = Vec::from_iter(trust_entries.into_iter().map(|entry| entry.text));
        if profiles.iter().any(|profile| profile.name != DEFAULT_PROFILE) {
            let path_allows =
                Vec::from_iter(list_path_allows(document, run_paths).filter(|text| !texts.contains(text)));
            texts.extend(path_allows);
        }
        if texts.is_empty() {
            continue;
        }
        let mut listing =
            Vec::from_iter(texts.iter().take(MAX_LISTED_COUNT).map(|text| format!("`{text}`"))).join(", ");
        if texts.len() > MAX_LISTED_COUNT {
            listing += &format!(" and {} more", texts.len() - MAX_LISTED_COUNT);
        }
        let directory = if *directory == run_paths.cwd { ".".into() } else { escape(directory) };
        let message = format!(
            "nothing is granted by {listing}, because a file outside the workspace's top level can only restrict; move \
             such entries to the top-level file, or pass --workspace {directory}"
        );
        let kind = if document.dialect == Dialect::Native { DiagnosticKind::Warning } else { DiagnosticKind::Ignored };
        diagnostics.push(Diagnostic::new(kind, &document.source, message));
    }
    diagnostics
}

/// Yields the top-level path allows in the form of trust entries. In the workspace, the default profile grants as much.
fn list_path_allows<'a>(document: &'a PolicyDocument, run_paths: &'a RunPaths) -> impl Iterator<Item = String> + 'a {
    document.main.lists.iter().filter(|list| list.verdict == Verdict::Allow).flat_map(move |list| {
        let parser = document.create_parser(list, run_paths);
        let is_path_grant =
            move |text: &&str| matches!(parser.parse(text), Ok(RuleSubject::Path { negated: false, .. }));
        list.entries.iter().map(|entry| entry.text.trim()).filter(is_path_grant).map(|text| format!("allow {text}"))
    })
}
