//! The data files under `policies/`. `build.rs` compiles all but the presets into constants.

use super::diagnostics::suggest_spelling;
use super::error::{ConfigError, ConfigErrorKind};
use super::source_text::RuleEntry;
use crate::policy::{Layer, RuleKind, RuleSource};

/// The profile mask of a grant that applies under every profile.
pub const EVERY_PROFILE: u8 = u8::MAX;
/// The system configuration directory, in which a run can read only the world-readable files.
pub const PUBLIC_ROOT: &str = "/etc";

macro_rules! include_presets {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../policies/agents/", $name, ".toml")))),*]
    };
}

/// The name and TOML source of each preset. A launch parses at most one.
pub const PRESET_SOURCES: &[(&str, &str)] =
    include_presets!("claude", "codex", "gemini", "opencode", "aider", "copilot");

// Defines `COMMON`, `PROFILES` and `SETS`, each an array of `BuiltInFile`.
include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

/// `base.toml`: the rules and variables of every profile.
pub static BASE: &BuiltInFile = &COMMON[0];
/// `protected.toml`: the credential stores and automatically executed files.
pub static PROTECTED: &BuiltInFile = &COMMON[1];
/// `git.toml`: the files that git executes or follows.
pub(super) static GIT: &BuiltInFile = &COMMON[2];

pub type StringList = &'static [&'static str];

/// A built-in policy file. Each field is the TOML key of the same name.
pub struct BuiltInFile {
    pub name: &'static str,
    pub deny: StringList,
    pub ask: StringList,
    pub allow: StringList,
    pub env: &'static [(&'static str, &'static str)],
    /// Allows that apply only to entries which the run created.
    pub own: StringList,
    /// Denies that are relative to `/`.
    pub system_credentials: StringList,
    pub worktree_patterns: StringList,
    pub redacted: StringList,
    pub redacted_system: StringList,
    pub redacted_git: StringList,
    /// Accesses whose default denial is not printed.
    pub unreported: StringList,
    pub editor_directories: StringList,
    pub generated_hook_directories: StringList,
    pub regenerated_files: StringList,
    pub public_dot_entries: StringList,
    /// Deny rules, by the name of the preset that they do not apply to.
    pub agent_logins: &'static [(&'static str, StringList)],
    pub read_only: bool,
    /// The workspace's cache directory persists between runs.
    pub private_caches: bool,
    /// Tools use the user's own caches instead of the workspace's.
    pub shared_caches: bool,
    pub runs_shared_programs: bool,
    /// The variables that can supply a secret for `secret_hosts`. The first one gets its placeholder.
    pub secret_variables: StringList,
    pub secret_command: StringList,
    pub secret_hosts: StringList,
    /// The values of each git setting that the run gets.
    pub git_config: &'static [(&'static str, StringList)],
}

impl BuiltInFile {
    pub(super) const EMPTY: Self = Self {
        name: "",
        deny: &[],
        ask: &[],
        allow: &[],
        env: &[],
        own: &[],
        system_credentials: &[],
        worktree_patterns: &[],
        redacted: &[],
        redacted_system: &[],
        redacted_git: &[],
        unreported: &[],
        editor_directories: &[],
        generated_hook_directories: &[],
        regenerated_files: &[],
        public_dot_entries: &[],
        agent_logins: &[],
        read_only: false,
        private_caches: false,
        shared_caches: false,
        runs_shared_programs: false,
        secret_variables: &[],
        secret_command: &[],
        secret_hosts: &[],
        git_config: &[],
    };
}

pub(super) fn list_preset_names() -> impl Iterator<Item = &'static str> + Clone {
    PRESET_SOURCES.iter().map(|(name, _)| *name)
}

pub(super) fn find_profile(name: &RuleEntry) -> Result<&'static BuiltInFile, ConfigError> {
    find_file(&PROFILES, "profile", name)
}

pub(super) fn find_rule_set(name: &RuleEntry) -> Result<&'static BuiltInFile, ConfigError> {
    find_file(&SETS, "rule set", name)
}

/// `category` is the term for the elements of `files` in the error message.
fn find_file(
    files: &'static [BuiltInFile],
    category: &str,
    name: &RuleEntry,
) -> Result<&'static BuiltInFile, ConfigError> {
    files.iter().find(|file| file.name == name.text.trim()).ok_or_else(|| {
        let known_names = Vec::from_iter(files.iter().map(|file| file.name));
        let hint = match suggest_spelling(&name.text, known_names.iter().copied()) {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None => format!("expected one of {}", known_names.join(", ")),
        };
        let message = format!("unknown {category} `{}`; {hint}", name.text);
        ConfigError::with_location(ConfigErrorKind::UnknownName, &name.source, message)
    })
}

/// The source has no line number, which would change committed `check --show` listings with every release.
pub fn create_source(file_name: &str) -> RuleSource {
    RuleSource::new(Layer::BuiltIn, &["built-in ", file_name].concat())
}

/// Returns the default kind of the rules of the built-in file `file_name`.
pub fn get_rule_kind(file_name: &str) -> RuleKind {
    match file_name {
        "base" => RuleKind::Base,
        "protected" => RuleKind::Protection,
        "git" => RuleKind::GitProtection,
        _ => RuleKind::BuiltIn,
    }
}
