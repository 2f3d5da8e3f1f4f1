//! Converts a built-in file, or a list of paths that sandrun computed, into rules.

use super::builtin::{self, BuiltInFile, PROTECTED, StringList};
use super::diagnostics::{Diagnostic, DiagnosticKind};
use super::error::ConfigError;
use super::merge::RuleMerger;
use super::rule_parser::RuleParser;
use super::source_text::RuleEntry;
use crate::policy::path::pattern::split_components;
use crate::policy::{PathPattern, Rights, Role, Rule, RuleKind, RuleSubject, Verdict, is_beneath};
use std::borrow::Cow;
use std::path::{Path, PathBuf};

/// The directory variables whose grants are not resolved: they have no symlinks, and may not exist before the launch.
const RUN_DIRECTORY_VARIABLES: [&str; 3] = ["WORKSPACE", "TMPDIR", "CACHE"];

/// Adds the rules of `file` to `list`, with its relative patterns starting at `anchor`. `role` is that of its allows
/// and asks.
pub(super) fn add_built_in_file(
    merger: &mut RuleMerger,
    file: &BuiltInFile,
    role: Role,
    anchor: &Path,
    list: u32,
) -> Result<(), ConfigError> {
    let own_role = if let Role::Profile(mask) = role { Role::CreatedByRun(mask) } else { role };
    let source = builtin::create_source(file.name);
    let default_kind = builtin::get_rule_kind(file.name);
    for (texts, verdict, role) in [
        (file.deny, Verdict::Deny, Role::Plain),
        (file.ask, Verdict::Ask, role),
        (file.allow, Verdict::Allow, role),
        (file.own, Verdict::Allow, own_role),
        (file.unreported, Verdict::Allow, Role::Unreported),
    ] {
        let parser = RuleParser {
            anchor,
            directory_variables: Some(merger.env()),
            ..RuleParser::new_native(verdict, merger.run_paths(), None)
        };
        for &text in texts {
            let variable = text.split_once('$').map_or("", |(_, suffix)| suffix);
            // For `git.toml`, `anchor` is the git directory.
            let relative_text: Cow<str> =
                if variable.starts_with("GIT_DIR") { text.replacen("$GIT_DIR", ".", 1).into() } else { text.into() };
            let mut subject =
                parser.parse_built_in_rule(&relative_text).map_err(|error| error.into_config_error(&source))?;
            if let RuleSubject::Path { patterns, .. } = &mut subject
                && matches!(role, Role::Profile(_) | Role::CreatedByRun(_))
                && !RUN_DIRECTORY_VARIABLES.iter().any(|name| variable.starts_with(name))
            {
                resolve_grant_roots(merger, patterns);
            }
            let is_workspace_grant = matches!(role, Role::Profile(_)) && variable.starts_with("WORKSPACE");
            let entry = RuleEntry { text: text.into(), source: source.clone() };
            merger.add_rule(entry, verdict, subject, role, list).kind =
                if is_workspace_grant { RuleKind::WorkspaceGrant } else { default_kind };
        }
    }
    Ok(())
}

/// Adds `denies` to `list` as rules of `protected.toml`.
pub(super) fn add_credential_denies(
    merger: &mut RuleMerger,
    denies: StringList,
    anchor: &Path,
    list: u32,
) -> Result<(), ConfigError> {
    let file = BuiltInFile { name: PROTECTED.name, deny: denies, ..BuiltInFile::EMPTY };
    add_built_in_file(merger, &file, Role::RestrictOnly, anchor, list)
}

/// Adds one rule of the built-in file `file_name` that matches `paths`. An allow grants reading them, and a deny or
/// ask restricts writing them.
pub(super) fn add_literal_paths<'m>(
    merger: &'m mut RuleMerger,
    text: &str,
    file_name: &str,
    verdict: Verdict,
    paths: Vec<PathBuf>,
    role: Role,
    list: u32,
) -> &'m mut Rule {
    let mut patterns = Vec::from_iter(paths.into_iter().map(PathPattern::from_literal));
    let rights = if verdict == Verdict::Allow {
        resolve_grant_roots(merger, &mut patterns);
        Rights::READ
    } else {
        Rights::WRITE
    };
    let entry = RuleEntry { text: text.into(), source: builtin::create_source(file_name) };
    let rule = merger.add_rule(entry, verdict, RuleSubject::Path { rights, patterns, negated: false }, role, list);
    rule.kind = builtin::get_rule_kind(file_name);
    rule
}

/// Resolves the symlinks in the root of each pattern of a built-in grant. Removes a pattern whose root is missing,
/// contains home or the workspace, or is behind a symlink that a run could have created.
pub(super) fn resolve_grant_roots(merger: &mut RuleMerger, patterns: &mut Vec<PathPattern>) {
    patterns.retain_mut(|pattern| resolve_grant_root(merger, &mut pattern.root));
}

/// Returns whether the resolved `root` may be granted.
fn resolve_grant_root(merger: &mut RuleMerger, root: &mut PathBuf) -> bool {
    let run_paths = merger.run_paths();
    if merger.symlinks_mut().is_missing(root) {
        return false;
    }
    let is_top_level_directory = split_components(root).nth(1).is_none() && *root != run_paths.home;
    for step in merger.symlinks_mut().trace_symlinks(root) {
        if run_paths.is_untrusted_location(&step.symlink) {
            if step.symlink.starts_with(&run_paths.outermost_repository)
                && !step.symlink.starts_with(&run_paths.workspace)
            {
                let message = format!(
                    "{} is a symlink in an outer repository, and grants nothing; Read({}) would",
                    run_paths.format_path(&step.symlink),
                    run_paths.format_path(&step.rewritten_path)
                );
                merger.add_diagnostic(Diagnostic::without_location(DiagnosticKind::Ignored, message));
            }
            return false;
        }
        *root = step.rewritten_path;
    }
    // A system directory such as /opt is granted even if the workspace is inside it.
    let is_system_directory = is_top_level_directory && !["/", "/home", "/root"].map(Path::new).contains(&&**root);
    let contains_user_files = is_beneath(&run_paths.home, root) || is_beneath(&run_paths.workspace, root);
    // The state directory moves to /var/tmp if home is not writable, and must stay outside the outer domain.
    let contains_state = root.as_path() == Path::new("/var/tmp") && is_beneath(&run_paths.state, root);
    merger.symlinks_mut().exists_without_symlinks(root)
        && (is_system_directory || !contains_user_files && !contains_state)
}
