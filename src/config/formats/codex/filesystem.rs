//! Converts the `filesystem` table of a Codex permission profile to denies.
//!
//! In Codex the most specific entry decides, and a path that no entry covers is inaccessible.

use super::config::{CodexConfig, ConfigValue};
use crate::config::error::ConfigError;
use crate::config::formats::error::ImportError;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::git::repository::expand_home;
use crate::policy::path::component::ComponentPattern;
use crate::policy::{Layer, RuleSource};
use crate::sys::paths::normalize_path;
use std::path::{Path, PathBuf};

pub(super) enum FilesystemRestriction {
    /// A deny, followed by its negations.
    Deny(Vec<RuleEntry>),
    /// Selects the `read-only` profile.
    ReadOnly(RuleSource),
    /// The key of a denied special path that sandrun cannot resolve.
    Unsupported(RuleEntry),
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum PathAccess {
    Deny,
    Read,
    Write,
}

struct PathEntry {
    /// In sandrun's pattern syntax.
    pattern: String,
    /// Resolved against the workspace. `None` for a glob.
    path: Option<PathBuf>,
    access: PathAccess,
    source: RuleSource,
}

impl PathEntry {
    fn is_strictly_beneath(&self, ancestor: &Self) -> bool {
        matches!((&self.path, &ancestor.path), (Some(path), Some(root)) if path != root && path.starts_with(root))
    }
}

/// `profile_source` is `None` if the profile does not determine the access to paths that no entry covers.
pub(super) fn convert_filesystem(
    filesystem: &CodexConfig,
    profile_source: Option<&RuleSource>,
    run_paths: &RunPaths,
) -> Result<Vec<FilesystemRestriction>, ConfigError> {
    let mut restrictions = Vec::new();
    let entries = parse_path_entries(filesystem, run_paths, &mut restrictions)?;
    // `add_default_restrictions` handles these. The system directories stay readable, as under `:minimal`.
    let is_default = |entry: &PathEntry| {
        let Some(path) = &entry.path else { return false };
        path == "/" || entry.access == PathAccess::Read && run_paths.workspace.starts_with(path)
    };
    for entry in entries.iter().filter(|entry| entry.access != PathAccess::Write && !is_default(entry)) {
        // On Linux, Codex exempts only a writable path from a denied directory.
        let mut rules = build_deny(entry, &entries, PathAccess::Write);
        // Only a managed file can exempt a path from a managed deny.
        rules.retain(|rule| entry.source.layer != Layer::Managed || rule.source.layer == Layer::Managed);
        restrictions.push(FilesystemRestriction::Deny(rules));
    }
    // No command could start under a profile without grants, so such a profile is treated as a list of denies.
    let has_grant = filesystem
        .iter_values()
        .any(|(_, setting)| matches!(&setting.value, ConfigValue::Text(text) if text == "read" || text == "write"));
    if let Some(source) = profile_source.filter(|_| has_grant) {
        add_default_restrictions(&entries, source, run_paths, &mut restrictions);
    }
    Ok(restrictions)
}

/// Resolves `text` against the workspace, or against the home directory if it starts with `~`.
pub(super) fn resolve_path(text: &str, run_paths: &RunPaths) -> PathBuf {
    normalize_path(&run_paths.workspace.join(expand_home(text.as_ref(), &run_paths.home)))
}

/// Adds the denies of unknown special paths to `restrictions`, and returns the other entries.
fn parse_path_entries(
    filesystem: &CodexConfig,
    run_paths: &RunPaths,
    restrictions: &mut Vec<FilesystemRestriction>,
) -> Result<Vec<PathEntry>, ConfigError> {
    let mut entries = Vec::new();
    for (keys, setting) in filesystem.iter_values().filter(|(keys, _)| keys[0] != "glob_scan_max_depth") {
        let source = setting.source.clone();
        let access = match &setting.value {
            ConfigValue::Text(text) if text == "deny" || text == "none" => PathAccess::Deny,
            ConfigValue::Text(text) if text == "read" => PathAccess::Read,
            ConfigValue::Text(text) if text == "write" => PathAccess::Write,
            _ => return Err(ImportError::InvalidPathAccess(keys.join(".")).into_config_error(&source)),
        };
        let base = match keys[0].as_str() {
            ":workspace_roots" | ":project_roots" | ":cwd" => ".",
            ":root" => "/",
            ":slash_tmp" => "/tmp",
            // `$TMPDIR` is private to the run.
            ":tmpdir" => continue,
            special if special.starts_with(':') => {
                if access == PathAccess::Deny {
                    restrictions.push(FilesystemRestriction::Unsupported(RuleEntry { text: special.into(), source }));
                }
                continue;
            }
            path => path,
        };
        let subpaths = keys[1..].iter().map(String::as_str).filter(|name| *name != ".");
        let mut pattern = Vec::from_iter([base].into_iter().chain(subpaths)).join("/");
        if !pattern.starts_with(['/', '~']) && base != "." {
            pattern.insert_str(0, "./");
        }
        let pattern = pattern.strip_suffix("/**").unwrap_or(&pattern);
        let path = ComponentPattern::is_literal(pattern).then(|| resolve_path(pattern, run_paths));
        entries.push(PathEntry { pattern: pattern.into(), path, access, source });
    }
    Ok(entries)
}

/// The access of the most specific literal entry that covers `path`. A deny wins a tie.
fn get_path_access(entries: &[PathEntry], path: &Path) -> PathAccess {
    let covering_entries = entries
        .iter()
        .filter_map(|entry| Some((entry.path.as_ref().filter(|root| path.starts_with(root))?, entry.access)));
    let most_specific =
        covering_entries.max_by_key(|(root, access)| (root.as_os_str().len(), *access == PathAccess::Deny));
    most_specific.map_or(PathAccess::Deny, |(_, access)| access)
}

/// The deny for `outer`, with a negation for each of `entries` beneath it that grants more, and at least `min_access`.
fn build_deny(outer: &PathEntry, entries: &[PathEntry], min_access: PathAccess) -> Vec<RuleEntry> {
    let tool = if outer.access == PathAccess::Deny { "*" } else { "Write" };
    let mut rules = vec![RuleEntry { text: format!("{tool}({})", outer.pattern), source: outer.source.clone() }];
    for inner in entries {
        if inner.access >= min_access && inner.access > outer.access && inner.is_strictly_beneath(outer) {
            let tool = if inner.access == PathAccess::Read { "Read" } else { tool };
            rules.push(RuleEntry { text: format!("{tool}(!{})", inner.pattern), source: inner.source.clone() });
        }
    }
    rules
}

/// Restricts the home directory and the workspace to the access that `entries` give their top levels.
fn add_default_restrictions(
    entries: &[PathEntry],
    source: &RuleSource,
    run_paths: &RunPaths,
    restrictions: &mut Vec<FilesystemRestriction>,
) {
    for (pattern, path) in [("~", &run_paths.home), (".", &run_paths.workspace)] {
        match get_path_access(entries, path) {
            PathAccess::Write => {}
            PathAccess::Read if *path != run_paths.workspace => {}
            PathAccess::Read if entries.iter().all(|entry| entry.access != PathAccess::Write) => {
                restrictions.push(FilesystemRestriction::ReadOnly(source.clone()));
            }
            access => {
                let root =
                    PathEntry { pattern: pattern.into(), path: Some(path.clone()), access, source: source.clone() };
                let mut rules = build_deny(&root, entries, PathAccess::Read);
                // Codex does not start if it cannot read the project's configuration.
                if access == PathAccess::Deny {
                    rules.push(RuleEntry { text: "Read(!./.codex)".into(), source: source.clone() });
                }
                restrictions.push(FilesystemRestriction::Deny(rules));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PathAccess::{Deny, Read, Write};
    use super::*;

    fn create_entry(path: &str, access: PathAccess) -> PathEntry {
        PathEntry {
            pattern: path.into(),
            path: Some(path.into()),
            access,
            source: RuleSource::new(Layer::User, "config.toml"),
        }
    }

    #[test]
    fn most_specific_entry_decides_and_a_deny_wins_a_tie() {
        let entries = [create_entry("/a", Read), create_entry("/a/b", Deny), create_entry("/a/b", Write)];
        assert_eq!(["/a/c", "/a/b/c", "/ab"].map(|path| get_path_access(&entries, path.as_ref())), [Read, Deny, Deny]);
    }

    #[test]
    fn deny_is_negated_only_for_descendants_with_the_minimum_access() {
        let entries = [("/a", Deny), ("/a", Write), ("/a/r", Read), ("/a/w", Write), ("/b", Write)]
            .map(|(path, access)| create_entry(path, access));
        let list_texts = |min_access| {
            Vec::from_iter(build_deny(&entries[0], &entries, min_access).into_iter().map(|rule| rule.text))
        };
        assert_eq!(list_texts(Write), ["*(/a)", "*(!/a/w)"]);
        assert_eq!(list_texts(Read), ["*(/a)", "Read(!/a/r)", "*(!/a/w)"]);
    }
}
