//! Converts `mask` lists into rules.

use super::examples::{exempt_examples, has_example_name, is_imported_dotenv_wildcard};
use super::matching::{MaskedNames, find_mask};
use super::names::{DOTENV_MASKS, UNMASKED_NAMES, WRITTEN_FILES_DIRECTORY};
use super::tracked_files::list_tracked_files;
use crate::config::builtin::{self, PROTECTED};
use crate::config::dialect::Dialect;
use crate::config::document::PolicyDocument;
use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::config::merge::RuleMerger;
use crate::config::protections::parse_unprotect_entry;
use crate::config::rule_parser::RuleParser;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::Segment;
use crate::policy::{
    PathPattern, PatternAnchor, Policy, PolicySettings, Rights, Role, Rule, RuleKind, RuleSource, RuleSubject, Verdict,
};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The temporary file through which the broker installs a file. It has the restored values of a masked one.
const INSTALLATION_PATTERN: &str = "**/sandrun-*.git/config";

/// Parses one entry of a `mask` list: an optional `!` and a path pattern.
pub fn parse_mask(parser: &RuleParser, entry: &RuleEntry) -> Result<RuleSubject, ConfigError> {
    let text = entry.text.trim();
    let create_error = |reason: &dyn std::fmt::Display| {
        ConfigError::with_location(ConfigErrorKind::InvalidRule, &entry.source, format!("mask `{text}`: {reason}"))
    };
    if text.ends_with(')') && ["Read(", "Write(", "Edit(", "Mask(", "*("].iter().any(|tool| text.starts_with(tool)) {
        return Err(create_error(&"write only the path pattern, such as \".env\""));
    }
    let mut subject = parser.parse_path_rule(Rights::WRITE, text).map_err(|error| create_error(&error))?;
    if let RuleSubject::Path { patterns, negated, .. } = &mut subject {
        let names_directory = text.ends_with('/') || text.ends_with("**") || text.trim_start_matches('!') == ".";
        if !*negated {
            for pattern in patterns.iter_mut() {
                pattern.exclude_dependencies();
            }
        }
        if names_directory || patterns.iter().any(|pattern| is_existing_directory(pattern, parser.anchor)) {
            patterns.extend(Vec::from_iter(patterns.iter().map(PathPattern::to_descendants)));
        }
    }
    Ok(subject)
}

/// Whether `pattern` names an existing directory, if only in `anchor`. A Python environment is often named `.env`, so
/// such a name never counts.
fn is_existing_directory(pattern: &PathPattern, anchor: &Path) -> bool {
    let path = match &pattern.segments[..] {
        [] => pattern.root.clone(),
        [Segment::RecursiveExceptDependencies, Segment::Component(ComponentPattern::Literal(name))] => {
            anchor.join(OsStr::from_bytes(name))
        }
        _ => return false,
    };
    !path.as_os_str().as_bytes().ends_with(b".env") && path.is_dir()
}

fn add_mask_rule(merger: &mut RuleMerger, text: String, source: &RuleSource, subject: RuleSubject, list_id: u32) {
    let entry = RuleEntry { text, source: source.clone() };
    merger.add_rule(entry, Verdict::Ask, subject, Role::RestrictOnly, list_id).kind = RuleKind::Mask;
}

fn add_exemption(merger: &mut RuleMerger, description: &str, patterns: Vec<PathPattern>, list_id: u32) {
    if !patterns.is_empty() {
        let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: true };
        add_mask_rule(
            merger,
            format!("Mask(!{description})"),
            &builtin::create_source(PROTECTED.name),
            subject,
            list_id,
        );
    }
}

/// Adds the `mask` list of one section. A mask only restricts, so it needs no trust.
pub fn add_configured_masks(
    merger: &mut RuleMerger,
    document: &PolicyDocument,
    entries: &[RuleEntry],
    variables: &BTreeMap<String, String>,
) -> Result<(), ConfigError> {
    if entries.is_empty() {
        return Ok(());
    }
    let anchor = document.anchor.as_deref().unwrap_or(&merger.run_paths().workspace);
    let parser = &RuleParser { anchor, ..RuleParser::new_native(Verdict::Ask, merger.run_paths(), Some(variables)) };
    let list_id = merger.allocate_list();
    for entry in entries {
        add_mask_rule(
            merger,
            format!("Mask({})", entry.text.trim()),
            &entry.source,
            parse_mask(parser, entry)?,
            list_id,
        );
    }
    Ok(())
}

/// Adds the masks of the preset whose rules have `source`. Only these can be lifted by `unprotect`. The agent keeps its
/// own keys in dotenv files in `state_directories`.
pub fn add_default_masks<'a>(
    merger: &mut RuleMerger,
    source: &RuleSource,
    state_directories: impl Iterator<Item = &'a PathBuf>,
) -> Result<(), ConfigError> {
    let list_id = merger.allocate_list();
    let parser = RuleParser::new_native(Verdict::Ask, merger.run_paths(), None);
    let parse_patterns = |texts: &[&str]| -> Result<Vec<PathPattern>, ConfigError> {
        let mut all_patterns = Vec::new();
        for text in texts {
            let entry = RuleEntry { text: (*text).into(), source: source.clone() };
            if let RuleSubject::Path { patterns, .. } = parse_mask(&parser, &entry)? {
                all_patterns.extend(patterns);
            }
        }
        Ok(all_patterns)
    };
    let subject = RuleSubject::Path { rights: Rights::WRITE, patterns: parse_patterns(DOTENV_MASKS)?, negated: false };
    add_mask_rule(merger, "Mask(dotenv files)".into(), source, subject, list_id);
    add_exemption(merger, "examples and toolchain files", parse_patterns(UNMASKED_NAMES)?, list_id);
    let RunPaths { tmp, cache, workspace, .. } = merger.run_paths();
    let directories = state_directories.cloned().chain([tmp.clone(), cache.clone()]);
    let directories = directories.filter(|directory| !workspace.starts_with(directory));
    let patterns = directories.map(|directory| PathPattern::from_literal(directory).to_descendants()).collect();
    add_exemption(merger, "the agent's state and the run's private directories", patterns, list_id);
    let mut unprotected = Vec::new();
    for entry in merger.unprotect_entries() {
        for pattern in parse_unprotect_entry(entry, merger.run_paths())?.patterns {
            unprotected.extend([pattern.to_descendants(), pattern]);
        }
    }
    add_exemption(merger, "unprotected paths", unprotected, list_id);
    Ok(())
}

/// Completes the masks, and the imported rules on dotenv files, with what depends on the workspace's files. Must be
/// called after every other rule is added.
pub fn finish_masks(merger: &mut RuleMerger, documents: &[(PolicyDocument, bool)], is_outermost_run: bool) {
    let imported_documents =
        documents.iter().filter(|(document, _)| matches!(document.dialect, Dialect::Claude | Dialect::OwlCoda));
    let imported_files = &Vec::from_iter(imported_documents.map(|(document, _)| &*document.source.file));
    let mask_lists = BTreeSet::from_iter(list_masks(merger).map(|rule| rule.list_id));
    let is_wildcard = |index: &usize| is_imported_dotenv_wildcard(&merger.rules()[*index], imported_files);
    let wildcard_indexes = Vec::from_iter((0..merger.rules().len()).filter(is_wildcard));
    if mask_lists.is_empty() && wildcard_indexes.is_empty() {
        return;
    }
    // A rule also matches everything beneath a directory that it matches. This limits a mask to the file's own name.
    let directories = PathPattern::parse(Path::new("/"), "**/*/").into_iter();
    for list_id in &mask_lists {
        add_exemption(merger, "directories", directories.clone().collect(), *list_id);
    }
    let masks = Policy::new(list_masks(merger).cloned().collect(), PolicySettings::default());
    let names = MaskedNames::new(masks.rules().iter());
    let is_masked = |path: &Path| names.may_match(path) && find_mask(&masks, path, |_| false).is_some();
    let is_example = |path: &Path| !wildcard_indexes.is_empty() && has_example_name(path);
    let tracked_paths =
        list_tracked_files(merger.run_paths(), is_outermost_run, &names, |path| is_masked(path) || is_example(path));
    let examples = Vec::from_iter(tracked_paths.iter().filter(|path| is_example(path)).cloned());
    for rule_index in wildcard_indexes.iter().filter(|_| !examples.is_empty()) {
        exempt_examples(merger, *rule_index, &examples);
    }
    if mask_lists.is_empty() {
        return;
    }
    let mut targets = Vec::new();
    for symlink in list_top_level_symlinks(merger).into_iter().filter(|path| is_masked(path)) {
        let target = symlink.canonicalize().ok().filter(|target| !target.is_dir() && target != "/dev/null");
        targets.extend(target.filter(|target| !tracked_paths.contains(target)).map(PathPattern::from_literal));
    }
    for list_id in mask_lists {
        add_exemption(merger, "tracked files", tracked_paths.iter().map(PathPattern::from_literal).collect(), list_id);
    }
    let temporary_files = Vec::from_iter(PathPattern::parse(Path::new("/"), INSTALLATION_PATTERN));
    // The `TMPDIR` of a sub-run is inside that of its outer run.
    let records = Vec::from_iter(PathPattern::parse(&merger.run_paths().tmp, &format!("**/{WRITTEN_FILES_DIRECTORY}")));
    for (text, verdict, patterns) in [
        ("Mask(targets of masked symlinks)", Verdict::Ask, targets),
        ("Mask(the broker's temporary files)", Verdict::Ask, temporary_files),
        ("Write(the broker's record of masked files)", Verdict::Deny, records),
    ] {
        if !patterns.is_empty() {
            let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: false };
            let (source, list_id) = (builtin::create_source(PROTECTED.name), merger.allocate_list());
            let rule = Rule::new(text.into(), verdict, subject, source, Role::RestrictOnly, list_id);
            merger.rules_mut().push(Rule { kind: RuleKind::Mask, anchor: PatternAnchor::Explicit, ..rule });
        }
    }
}

fn list_masks<'a>(merger: &'a RuleMerger) -> impl Iterator<Item = &'a Rule> {
    merger.rules().iter().filter(|rule| rule.kind == RuleKind::Mask)
}

/// The symlinks directly in the workspace and in the start directory.
fn list_top_level_symlinks(merger: &RuleMerger) -> Vec<PathBuf> {
    let directories = BTreeSet::from([&merger.run_paths().workspace, &merger.run_paths().cwd]);
    let entries = directories.into_iter().filter_map(|directory| directory.read_dir().ok()).flatten().flatten();
    let symlinks = entries.filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_symlink()));
    symlinks.map(|entry| entry.path()).collect()
}
