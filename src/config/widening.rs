//! Decides whether a new version of one policy file can widen the policy of a later run.
//!
//! The broker calls this, so it compares the entries of the two versions and loads no policy. It is conservative: a
//! change that is not known to be harmless counts as a widening. `sandrun diff` compares whole policies exactly.

use super::dialect::{Dialect, ListKind};
use super::document::{PolicyDocument, PolicySection};
use super::error::ConfigError;
use super::policy_file::{CODEX_PROJECT_FILE, PROJECT_FILES, parse_document};
use super::rule_parser::{RuleParser, is_negation};
use super::run_paths::RunPaths;
use super::settings_tree::{ChangedSetting, SettingsSyntax, SettingsSyntaxError, SettingsTree};
use super::source_text::RuleEntry;
use super::trust_entries::is_external_grant;
use crate::policy::{Layer, RuleSource, RuleSubject, Verdict};
use crate::sys::paths::read_bounded_file;
use crate::sys::symlinks::canonicalize_existing_prefix;
use serde_json::Value;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

/// The top-level keys of Codex's configuration from which sandrun imports restrictions, or the host for an API key.
const CODEX_POLICY_KEYS: [&str; 6] =
    ["sandbox_mode", "sandbox_workspace_write", "default_permissions", "permissions", "profile", "openai_base_url"];
const CODEX_SYSTEM_FILE: &str = "/etc/codex/config.toml";

/// Why a change may widen the policy.
#[derive(Debug, thiserror::Error)]
pub enum Widening {
    #[error("it adds {rule} to the {} list", .verdict.name())]
    AddedRule { verdict: Verdict, rule: String },
    #[error("it removes or reorders {rule} in the {} list", .verdict.name())]
    RemovedRule { verdict: Verdict, rule: String },
    #[error("it changes `{0}`")]
    ChangedKey(String),
    #[error("it is not a valid policy: {}", .0.message())]
    InvalidPolicy(#[from] ConfigError),
    #[error("{0}")]
    InvalidSyntax(#[from] SettingsSyntaxError),
    #[error("no change to this file can be verified")]
    UnverifiableFile,
}

/// What determines the meaning of a policy file's entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PolicyFileKind {
    pub layer: Layer,
    pub dialect: Dialect,
}

impl PolicyFileKind {
    /// The kind of `path`, if it has the name of a project's policy file.
    pub fn detect(path: &Path, home: &Path) -> Option<Self> {
        let (name, layer, dialect) = PROJECT_FILES.into_iter().find(|(name, ..)| path.ends_with(name))?;
        // The user's file can be a symlink into a dotfiles repository, where it has the name of a project's.
        let is_user_file = path == home.join(name) || path == canonicalize_existing_prefix(&home.join(name));
        Some(Self { layer: if is_user_file { Layer::User } else { layer }, dialect })
    }
}

pub struct WideningCheck<'a> {
    pub path: &'a Path,
    pub kind: PolicyFileKind,
    pub run_paths: &'a RunPaths,
    /// The current run has no profile other than `workspace`.
    pub has_default_profile: bool,
}

impl WideningCheck<'_> {
    /// Fails if replacing `old_bytes` with `new_bytes` may widen the policy. An absent file is empty.
    pub fn check_change(&self, old_bytes: &[u8], new_bytes: &[u8]) -> Result<(), Widening> {
        if old_bytes == new_bytes {
            return Ok(());
        }
        if self.kind.dialect == Dialect::Codex {
            return self.check_codex_config(old_bytes, new_bytes);
        }
        let parse = |bytes| parse_document(RuleSource::new(self.kind.layer, "the file"), self.kind.dialect, bytes);
        let (old, new) = (parse(old_bytes)?, parse(new_bytes)?);
        if self.kind.dialect == Dialect::Native {
            check_native_keys(&old, &new, old_bytes, new_bytes)?;
        } else {
            check_imported_settings(&old, &new)?;
        }
        let agents = BTreeSet::from_iter(old.iter_sections().chain(new.iter_sections()).map(|(agent, _)| agent));
        for agent in agents {
            for kind in [ListKind::Permissions, ListKind::Directories, ListKind::Sandbox, ListKind::Credentials] {
                self.check_lists(&old, &new, agent, kind)?;
            }
        }
        Ok(())
    }

    fn check_codex_config(&self, old_bytes: &[u8], new_bytes: &[u8]) -> Result<(), Widening> {
        let (old, new) = parse_toml_pair(old_bytes, new_bytes)?;
        let widening_change = old.list_changes(&new).find(|change| match change.key_path {
            [table, project, key] if table == "projects" && key == "trust_level" => {
                change.new_value.is_some_and(|level| level != "untrusted")
                    && self.can_override_codex_policy(&old, project.as_ref())
            }
            key_path => is_codex_policy_key(key_path),
        });
        widening_change.map_or(Ok(()), |change| Err(Widening::ChangedKey(change.format_key())))
    }

    /// The settings of a trusted `project` replace those of the system, of this file and of the profiles beside it.
    fn can_override_codex_policy(&self, settings: &SettingsTree, project: &Path) -> bool {
        let default_directory = self.run_paths.home.join(".codex");
        let user_directories = [self.path.parent().unwrap_or(self.path), &default_directory];
        let entries =
            user_directories.into_iter().filter_map(|directory| directory.read_dir().ok()).flatten().flatten();
        let mut user_files = entries.filter(|entry| entry.file_name().as_encoded_bytes().ends_with(b"config.toml"));
        let has_policy = settings.iter_key_paths().any(is_codex_policy_key)
            || Path::new(CODEX_SYSTEM_FILE).exists()
            || user_files.any(|entry| may_have_codex_policy(&entry.path()));
        let subdirectories = self.run_paths.cwd.ancestors().filter(|directory| directory.starts_with(project));
        let mut project_files = subdirectories.chain([project]).map(|directory| directory.join(CODEX_PROJECT_FILE));
        has_policy && project_files.any(|path| may_have_codex_policy(&path))
    }

    /// Compares the lists of `kind` in the section for `agent`.
    fn check_lists(
        &self,
        old: &PolicyDocument,
        new: &PolicyDocument,
        agent: Option<&str>,
        kind: ListKind,
    ) -> Result<(), Widening> {
        let new_denies = list_rule_texts(new, agent, kind, Verdict::Deny);
        let has_deny_negation = new_denies.iter().any(|text| is_negation(text));
        let new_denies = HashSet::<&str>::from_iter(new_denies);
        for verdict in [Verdict::Deny, Verdict::Ask, Verdict::Allow] {
            let parser = RuleParser {
                dialect: self.kind.dialect,
                list_kind: kind,
                ..RuleParser::new_native(verdict, self.run_paths, None)
            };
            let [old_texts, new_texts] = [old, new].map(|document| list_rule_texts(document, agent, kind, verdict));
            let is_restriction = verdict != Verdict::Allow;
            let (removed_texts, added_texts) = compare_lists(&old_texts, &new_texts);
            let is_now_denied = |text| verdict == Verdict::Ask && !has_deny_negation && new_denies.contains(text);
            let mut removed_texts = removed_texts.into_iter();
            if let Some(text) = removed_texts.find(|text| is_negation(text) != is_restriction && !is_now_denied(*text))
            {
                return Err(Widening::RemovedRule { verdict, rule: text.into() });
            }
            if let Some(text) = added_texts.into_iter().find(|text| self.is_widening_addition(&parser, text)) {
                return Err(Widening::AddedRule { verdict, rule: text.into() });
            }
        }
        Ok(())
    }

    /// An ask also grants what it matches, subject to an approval.
    fn is_widening_addition(&self, parser: &RuleParser, text: &str) -> bool {
        // The default profile grants these already. Under another, the user's files would need no trust for them.
        let is_redundant = self.has_default_profile && matches!(self.kind.layer, Layer::Project | Layer::Local);
        match parser.parse(text) {
            // The loader skips an imported allow that it cannot parse. Any other invalid rule stops the launch.
            Err(_) => !parser.is_imported() || parser.verdict != Verdict::Allow,
            Ok(RuleSubject::Path { negated: true, .. }) => parser.verdict != Verdict::Allow,
            Ok(_) if parser.verdict == Verdict::Deny => false,
            Ok(RuleSubject::Command(_) | RuleSubject::AgentTool(_)) => false,
            Ok(RuleSubject::Mcp(_)) => !is_redundant,
            Ok(subject @ RuleSubject::Path { .. }) if parser.verdict == Verdict::Ask => {
                !is_redundant || is_external_grant(&subject, self.run_paths, false)
            }
            Ok(_) => true,
        }
    }
}

fn get_section<'a>(document: &'a PolicyDocument, agent: Option<&str>) -> Option<&'a PolicySection> {
    agent.map_or(Some(&document.main), |name| document.agents.get(name))
}

fn list_rule_texts<'a>(
    document: &'a PolicyDocument,
    agent: Option<&str>,
    kind: ListKind,
    verdict: Verdict,
) -> Vec<&'a str> {
    let lists = get_section(document, agent).into_iter().flat_map(|section| &section.lists);
    let selected_lists = lists.filter(|list| list.verdict == verdict && document.get_list_kind(list) == kind);
    selected_lists.flat_map(|list| &list.entries).map(|entry| entry.text.trim()).collect()
}

/// Returns the removed and the added entries. Order matters only in a list with a negation, where an entry that has
/// moved is in both results.
fn compare_lists<'a>(old: &[&'a str], new: &[&'a str]) -> (Vec<&'a str>, Vec<&'a str>) {
    let subtract = |left: &[&'a str], right: &[&'a str]| {
        let excluded = HashSet::<&&str>::from_iter(right);
        Vec::from_iter(left.iter().copied().filter(|text| !excluded.contains(text)))
    };
    let (mut removed, mut added) = (subtract(old, new), subtract(new, old));
    if old.iter().chain(new).any(|text| is_negation(text)) {
        let (old_common, new_common) = (subtract(old, &removed), subtract(new, &added));
        let prefix_length = old_common.iter().zip(&new_common).take_while(|(left, right)| left == right).count();
        removed.extend(&old_common[prefix_length..]);
        added.extend(&new_common[prefix_length..]);
    }
    (removed, added)
}

/// Whether each element of the array `left` is in the array `right`. An absent array is empty.
pub(super) fn is_subset(left: Option<&Value>, right: Option<&Value>) -> bool {
    let [left, right] = [left, right].map(|value| value.and_then(Value::as_array).map_or(&[][..], Vec::as_slice));
    let elements = HashSet::<&Value>::from_iter(right);
    left.iter().all(|element| elements.contains(element))
}

fn parse_toml_pair(old_bytes: &[u8], new_bytes: &[u8]) -> Result<(SettingsTree, SettingsTree), SettingsSyntaxError> {
    Ok((SettingsTree::parse(SettingsSyntax::Toml, old_bytes)?, SettingsTree::parse(SettingsSyntax::Toml, new_bytes)?))
}

/// Checks every key other than the rule lists. It compares the TOML values, so that it also covers a key that it does
/// not know.
fn check_native_keys(
    old: &PolicyDocument,
    new: &PolicyDocument,
    old_bytes: &[u8],
    new_bytes: &[u8],
) -> Result<(), Widening> {
    let (old_tree, new_tree) = parse_toml_pair(old_bytes, new_bytes)?;
    let is_harmless = |change: &ChangedSetting| {
        let key_path = Vec::from_iter(change.key_path.iter().map(String::as_str));
        let (agent, keys) = match &key_path[..] {
            ["agents", name, keys @ ..] => (Some(*name), keys),
            keys => (None, keys),
        };
        match keys {
            _ if change.is_empty_table() => true,
            ["version"] | ["permissions", "allow" | "ask" | "deny"] => true,
            ["permissions", "mask"] => {
                let [old_masks, new_masks] = [old, new].map(|document| {
                    let entries = get_section(document, agent).into_iter().flat_map(|section| &section.masks);
                    Vec::from_iter(entries.map(|entry| entry.text.trim()))
                });
                let (removed, added) = compare_lists(&old_masks, &new_masks);
                removed.iter().all(|text| text.starts_with('!')) && !added.iter().any(|text| is_negation(text))
            }
            ["profile"] => change.old_value.is_none(),
            ["kernel_reads"] => change.new_value != Some(&Value::Bool(true)),
            ["include" | "unprotect" | "ignore"] => is_subset(change.new_value, change.old_value),
            ["limits", _] => {
                let [old_limits, new_limits] = [old, new]
                    .map(|document| get_section(document, agent).map(|section| section.limits).unwrap_or_default());
                old_limits.intersect(new_limits) == new_limits
            }
            _ => false,
        }
    };
    let mut changes = old_tree.list_changes(&new_tree);
    changes.find(|change| !is_harmless(change)).map_or(Ok(()), |change| Err(Widening::ChangedKey(change.format_key())))
}

/// Checks what a JSON settings file contributes in addition to its rule lists.
fn check_imported_settings(old: &PolicyDocument, new: &PolicyDocument) -> Result<(), Widening> {
    let (old, new) = (&old.imported, &new.imported);
    let find_missing = |entries: &[RuleEntry], others: &[RuleEntry]| {
        let other_texts = HashSet::<&String>::from_iter(others.iter().map(|entry| &entry.text));
        entries.iter().find(|entry| !other_texts.contains(&entry.text)).map(|entry| entry.text.clone())
    };
    let removed_lock = old.locks.iter().find(|lock| new.locks.iter().all(|other| other.kind != lock.kind));
    let changed_key = (old.sandbox_enabled != new.sandbox_enabled)
        .then(|| "sandbox.enabled".into())
        .or_else(|| find_missing(&new.allow_read, &old.allow_read).map(|_| "sandbox.filesystem.allowRead".into()))
        .or_else(|| find_missing(&old.unsupported, &new.unsupported))
        .or_else(|| removed_lock.map(|lock| lock.setting.text.clone()));
    changed_key.map_or(Ok(()), |key| Err(Widening::ChangedKey(key)))
}

fn is_codex_policy_key(key_path: &[String]) -> bool {
    match key_path {
        [table, _, keys @ ..] if table == "profiles" => is_codex_policy_key(keys),
        [table, feature, ..] if table == "features" => feature == "network_proxy",
        [key, ..] => CODEX_POLICY_KEYS.contains(&key.as_str()),
        [] => false,
    }
}

/// True for a file that exists and cannot be read or parsed.
fn may_have_codex_policy(path: &Path) -> bool {
    let Ok(bytes) = read_bounded_file(path) else { return true };
    let tree = SettingsTree::parse(SettingsSyntax::Toml, &bytes.unwrap_or_default());
    !tree.is_ok_and(|tree| !tree.iter_key_paths().any(is_codex_policy_key))
}
