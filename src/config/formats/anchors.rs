//! The additional directories against which an imported deny or ask resolves its relative patterns.

use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::PolicyDocument;
use crate::config::rule_parser::RuleParser;
use crate::config::run_paths::RunPaths;
use crate::policy::path::pattern::Segment;
use crate::policy::{Layer, RuleSubject, Verdict};
use std::path::PathBuf;

/// Sets the extra anchors of each imported document. Claude Code resolves most relative rules against the working
/// directory, and the paths of a `sandbox` block against the directory of a file that is not a project's.
pub fn resolve_anchors(documents: &mut [(PolicyDocument, bool)], run_paths: &RunPaths) {
    let is_enabled = documents.iter().any(|(document, _)| document.imported.sandbox_enabled == Some(true));
    for (document, _) in documents.iter_mut().filter(|(document, _)| document.dialect != Dialect::Native) {
        document.imported.binds_commands = is_enabled && document.dialect == Dialect::Claude;
        let anchor = document.anchor.as_ref().unwrap_or(&run_paths.workspace);
        if document.source.layer != Layer::Project && *anchor != run_paths.cwd {
            document.imported.extra_anchors.push(run_paths.cwd.clone());
        }
    }
}

/// Extends a deny or ask with its patterns under each of `anchors`. Returns whether that added any.
pub fn add_anchors(subject: &mut RuleSubject, text: &str, parser: &RuleParser, anchors: &[PathBuf]) -> bool {
    let RuleSubject::Path { patterns, .. } = subject else { return false };
    if parser.verdict == Verdict::Allow {
        return false;
    }
    let original_count = patterns.len();
    let create_parser = |anchor| {
        // In the user's file, `/p` starts at the directory of that file wherever the agent starts.
        let slash = if parser.slash_anchor == parser.anchor { anchor } else { parser.slash_anchor };
        RuleParser { anchor, slash_anchor: slash, ..*parser }
    };
    let settings_directory = Some(parser.slash_anchor)
        .filter(|slash| *slash != parser.anchor && parser.list_kind != ListKind::Permissions && !text.contains('*'));
    for anchor in anchors.iter().map(PathBuf::as_path).chain(settings_directory) {
        let Ok(RuleSubject::Path { patterns: anchored, .. }) = create_parser(anchor).parse(text) else { continue };
        for mut pattern in anchored {
            if Some(anchor) == settings_directory {
                // A bare name is unanchored only in the project. In the agent's state it would match unrelated files.
                pattern.segments.retain(|segment| matches!(segment, Segment::Component(_)));
                if pattern.segments.is_empty() && pattern.root == anchor {
                    continue;
                }
            }
            if !patterns.contains(&pattern) {
                patterns.push(pattern);
            }
        }
    }
    patterns.len() > original_count
}
