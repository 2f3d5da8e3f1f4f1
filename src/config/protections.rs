//! The protected paths of `git.toml` and `protected.toml`, and the `unprotect` entries that override them.

use super::builtin::{self, GIT, PROTECTED};
use super::builtin_rules::{add_built_in_file, add_credential_denies};
use super::error::{ConfigError, ConfigErrorKind};
use super::merge::RuleMerger;
use super::pattern_aliases::add_alias_patterns;
use super::rule_parser::RuleParser;
use super::run_paths::RunPaths;
use super::source_text::RuleEntry;
use crate::git::repository::{Repository, get_main_worktree};
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::Segment;
use crate::policy::{PathPattern, PatternAnchor, Rights, Role, Rule, RuleKind, RuleSubject, Verdict, is_beneath};
use crate::sys::symlinks::SymlinkCache;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Adds the rules of `git.toml` and `protected.toml` to `list`. Must be called after the configured rules are added.
pub(super) fn add_protections(merger: &mut RuleMerger, repository: &Repository, list: u32) -> Result<(), ConfigError> {
    narrow_home_grants(merger)?;
    // The git rules come first, so that their negations override no other protection.
    add_git_protections(merger, &repository.common_directory, list)?;
    add_named_protections(merger, list)
}

fn add_git_protections(merger: &mut RuleMerger, git_directory: &Path, list: u32) -> Result<(), ConfigError> {
    let workspace = &merger.run_paths().workspace;
    let first_index = merger.rules().len();
    add_built_in_file(merger, GIT, Role::RestrictOnly, git_directory, list)?;
    for rule in merger.rules_mut()[first_index..].iter_mut().filter(|rule| rule.anchor == PatternAnchor::AnyDepth) {
        let RuleSubject::Path { patterns, .. } = &mut rule.subject else { continue };
        // The file was parsed relative to `git_directory`, which is correct only for its `$GIT_DIR` rules.
        patterns.retain(|pattern| pattern.root == git_directory);
        for pattern in patterns.iter_mut() {
            pattern.root.clone_from(workspace);
        }
        if !is_beneath(git_directory, workspace) {
            let copies = patterns.iter().flat_map(|pattern| copy_to_git_directory(pattern, git_directory));
            patterns.extend(Vec::from_iter(copies));
        }
    }
    Ok(())
}

/// Adds `protected.toml`, whose leading `**` does not match inside generated directories.
fn add_named_protections(merger: &mut RuleMerger, list: u32) -> Result<(), ConfigError> {
    let workspace = &merger.run_paths().workspace;
    let first_index = merger.rules().len();
    add_built_in_file(merger, PROTECTED, Role::RestrictOnly, workspace, list)?;
    let mut rules = std::mem::take(merger.rules_mut());
    for rule in rules[first_index..].iter_mut().filter(|rule| rule.anchor == PatternAnchor::AnyDepth) {
        let RuleSubject::Path { patterns, negated, .. } = &mut rule.subject else { continue };
        for pattern in patterns.iter_mut() {
            pattern.segments[0] = Segment::RecursiveExceptGenerated;
        }
        if !*negated {
            add_symlink_targets(merger.symlinks_mut(), workspace, patterns);
        }
    }
    *merger.rules_mut() = rules;
    Ok(())
}

/// Removes the leading `**` of `pattern`, so that it matches only directly in its root.
fn anchor_at_root(pattern: &PathPattern) -> PathPattern {
    let mut root = pattern.root.clone();
    let mut segments = &pattern.segments[1..];
    while let [Segment::Component(ComponentPattern::Literal(name)), remaining @ ..] = segments {
        root.push(OsStr::from_bytes(name));
        segments = remaining;
    }
    PathPattern { root, segments: segments.to_vec(), ..*pattern }
}

/// Copies the unanchored `pattern` to a git directory outside the workspace, and to the top level of its main worktree.
fn copy_to_git_directory(pattern: &PathPattern, git_directory: &Path) -> impl Iterator<Item = PathPattern> + use<> {
    let copy_with_root = |root: &Path| PathPattern { root: root.into(), ..pattern.clone() };
    let worktree_copy = get_main_worktree(git_directory).map(|worktree| anchor_at_root(&copy_with_root(worktree)));
    worktree_copy.into_iter().chain([copy_with_root(git_directory)])
}

/// Extends an unanchored protection to the targets of the symlinks that it matches at the top level of `workspace`.
fn add_symlink_targets(symlinks: &mut SymlinkCache, workspace: &Path, patterns: &mut Vec<PathPattern>) {
    let Some(top_level) = patterns.first().map(anchor_at_root) else { return };
    if top_level.root.as_os_str() == workspace.as_os_str() || symlinks.is_missing(&top_level.root) {
        return;
    }
    let mut anchored = Vec::new();
    if !top_level.segments.is_empty() {
        for entry in top_level.root.read_dir().into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|file_type| file_type.is_symlink()) && entry.file_name() != "worktrees" {
                anchored.push(PathPattern::from_literal(entry.path()));
            }
        }
    }
    anchored.push(top_level);
    let original_count = anchored.len();
    add_alias_patterns(symlinks, &mut anchored);
    patterns.extend(anchored.drain(original_count..));
}

/// Limits each allow of the whole home directory to the entries without a leading dot, and `public_dot_entries`.
///
/// A negation affects every earlier rule of its list, so the allow moves to a new list. Allows that name a dot entry
/// are then unaffected.
fn narrow_home_grants(merger: &mut RuleMerger) -> Result<(), ConfigError> {
    let home = &merger.run_paths().home;
    for index in 0..merger.rules().len() {
        let grant = &merger.rules()[index];
        let Some((rights, patterns)) = grant.as_path_rule() else { continue };
        if grant.verdict != Verdict::Allow
            || !rights.intersects(Rights::FILE)
            || !patterns.iter().any(|pattern| pattern.covers_subtree(home))
        {
            continue;
        }
        let dot_name = Segment::Component(ComponentPattern::Wildcard(vec![b".".into(), Vec::new()]));
        let dot_entries = PathPattern { segments: vec![dot_name], ..PathPattern::from_literal(home) };
        let public_entries = PROTECTED.public_dot_entries.iter().map(|name| PathPattern::from_literal(home.join(name)));
        let mut new_rules = Vec::new();
        for (text, rights, patterns, negated) in [
            ("*(!~/.*)", rights, vec![dot_entries.to_descendants(), dot_entries], true),
            ("Read(dot entries of home that hold no secret)", Rights::READ, public_entries.collect(), false),
            ("*(unprotected entries of home)", rights, list_unprotected_home_entries(merger)?, false),
        ] {
            if !patterns.is_empty() {
                new_rules.push(Rule {
                    text: text.into(),
                    subject: RuleSubject::Path { rights, patterns, negated },
                    source: builtin::create_source(PROTECTED.name),
                    kind: RuleKind::Protection,
                    ..*grant
                });
            }
        }
        let own_negations =
            merger.rules()[index..].iter().filter(|rule| rule.list_id == grant.list_id && rule.is_negation());
        new_rules.extend(own_negations.cloned());
        let list = merger.allocate_list();
        let rules = merger.rules_mut();
        rules[index].list_id = list;
        rules.extend(new_rules.into_iter().map(|rule| Rule { list_id: list, ..rule }));
    }
    Ok(())
}

/// Returns the `unprotect` patterns that are inside home and outside the workspace.
fn list_unprotected_home_entries(merger: &RuleMerger) -> Result<Vec<PathPattern>, ConfigError> {
    let RunPaths { home, workspace, .. } = merger.run_paths();
    let mut patterns = Vec::new();
    for entry in merger.unprotect_entries() {
        patterns.extend(parse_unprotect_entry(entry, merger.run_paths())?.patterns);
    }
    patterns.retain(|PathPattern { root, .. }| is_beneath(root, home) && root != home && !is_beneath(root, workspace));
    Ok(patterns)
}

/// Completes `list` after the rules of `preset` are added: denies the other agents' login files, and appends each
/// `unprotect` entry as a negation.
pub(super) fn finalize_protections(
    merger: &mut RuleMerger,
    preset: Option<&str>,
    list: u32,
) -> Result<(), ConfigError> {
    let run_paths = merger.run_paths();
    for (agent, denies) in PROTECTED.agent_logins {
        if preset != Some(agent) {
            add_credential_denies(merger, denies, &run_paths.workspace, list)?;
        }
    }
    exempt_preset_state(merger, list);
    for entry in merger.unprotect_entries() {
        let UnprotectedPaths { rights, mut patterns } = parse_unprotect_entry(entry, run_paths)?;
        // A protected dotfile that is a symlink is protected at its target too.
        let outside_workspace = patterns.iter().filter(|pattern| !pattern.root.starts_with(&run_paths.workspace));
        let mut aliases = Vec::from_iter(outside_workspace.cloned());
        add_alias_patterns(merger.symlinks_mut(), &mut aliases);
        patterns.extend(aliases);
        patterns.extend(Vec::from_iter(patterns.iter().map(PathPattern::to_descendants)));
        let entry = RuleEntry { text: format!("unprotect {}", entry.text.trim()), source: entry.source.clone() };
        let subject = RuleSubject::Path { rights, patterns, negated: true };
        merger.add_rule(entry, Verdict::Ask, subject, Role::RestrictOnly, list).kind = RuleKind::Unprotect;
    }
    Ok(())
}

/// Exempts a preset's own state, such as `~/.claude/projects`, from the unanchored protections, which match it when
/// home is writable. The preset's own asks and denies come later in `list`, and still apply.
fn exempt_preset_state(merger: &mut RuleMerger, list: u32) {
    let RunPaths { home, workspace, .. } = merger.run_paths();
    let rules = merger.rules_mut();
    let list_write_patterns = |is_selected: fn(&Rule) -> bool| {
        let path_rules = rules.iter().filter(move |rule| is_selected(rule)).filter_map(Rule::as_path_rule);
        path_rules.filter(|(rights, _)| rights.intersects(Rights::WRITE)).flat_map(|(_, patterns)| patterns)
    };
    let is_home_writable = is_beneath(home, workspace)
        || list_write_patterns(Rule::is_grant).any(|pattern| is_beneath(home, &pattern.root));
    if !is_home_writable {
        return;
    }
    let patterns: Vec<_> = list_write_patterns(|rule| matches!(rule.role, Role::Profile(_)))
        .filter(|pattern| !is_beneath(workspace, &pattern.root))
        .flat_map(|pattern| [pattern.clone(), pattern.to_descendants()])
        .collect();
    // The agents' directories are the first asks of `protected.toml`, up to its first negation.
    let first_negation =
        rules.iter().position(|rule| rule.is_protection() && rule.kind == RuleKind::Protection && rule.is_negation());
    if let Some(index) = first_negation
        && !patterns.is_empty()
    {
        let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: true };
        let exemption =
            Rule { text: "Write(!the agent's state)".into(), subject, list_id: list, ..rules[index].clone() };
        rules.insert(index, exemption);
    }
}

pub(super) struct UnprotectedPaths {
    pub rights: Rights,
    pub patterns: Vec<PathPattern>,
}

/// Parses an `unprotect` entry, which is a path rule or a bare pattern.
pub(super) fn parse_unprotect_entry(entry: &RuleEntry, run_paths: &RunPaths) -> Result<UnprotectedPaths, ConfigError> {
    let text = entry.text.trim();
    let create_error = |message| ConfigError::with_location(ConfigErrorKind::InvalidRule, &entry.source, message);
    let no_variables = BTreeMap::new();
    let parser = RuleParser::new_native(Verdict::Ask, run_paths, Some(&no_variables));
    let subject = if text.ends_with(')') {
        parser.parse(text).map_err(|error| error.into_config_error(&entry.source))?
    } else {
        parser
            .parse_path_rule(Rights::FILE, text)
            .map_err(|error| create_error(format!("unprotect `{text}`: {error}")))?
    };
    match subject {
        RuleSubject::Path { rights, patterns, negated: false } => Ok(UnprotectedPaths { rights, patterns }),
        _ => Err(create_error(format!(
            "`{text}` cannot be unprotected; write a path, such as \".vscode\" or \"~/.ssh/known_hosts\""
        ))),
    }
}
