//! The contents of one policy file, independent of its format.

use super::diagnostics::Diagnostic;
use super::dialect::{Dialect, ListKind};
use super::host_bindings::HostBinding;
use super::rule_parser::RuleParser;
use super::run_paths::RunPaths;
use super::secrets::SecretBinding;
use super::source_text::RuleEntry;
use crate::policy::limits::Limits;
use crate::policy::path::pattern::PathPattern;
use crate::policy::rule::{Layer, RuleSource, Verdict};
use crate::policy::{UndoSettings, Unmatched};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The limit on the rule count of one file, and of all files of a run together.
pub(super) const MAX_RULES: usize = 20_000;

/// One `allow`, `ask` or `deny` array.
#[derive(Clone, Debug)]
pub struct RuleList {
    pub verdict: Verdict,
    pub entries: Vec<RuleEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockKind {
    /// `allowManagedPermissionRulesOnly`.
    ManagedPermissionRules,
    /// `allowManagedReadPathsOnly`.
    ManagedReadPaths,
    /// `allowManagedDomainsOnly`, or Codex's `managed_allowed_domains_only`.
    ManagedHosts,
    /// Managed settings require the sandbox, so a project's `sandbox` block grants nothing.
    NoProjectSandboxGrants,
    /// `strictAllowlist`: a project's settings grant no host.
    StrictAllowlist,
    /// The user disabled Codex's network access, so no other tool's settings grant a host.
    NoImportedHosts,
    /// A deny of every host for the agent's commands. Only the preset's hosts remain.
    NoHosts,
}

/// An imported setting that disables grants of other files.
#[derive(Clone, Debug)]
pub struct Lock {
    pub kind: LockKind,
    /// The name and location of the setting.
    pub setting: RuleEntry,
}

/// An `allowRead` or `allowWrite` entry, which exempts paths from a sandbox read deny.
#[derive(Clone, Debug)]
pub struct Exemption {
    /// The entry, rewritten as a negation.
    pub entry: RuleEntry,
    pub patterns: Vec<PathPattern>,
    /// From `allowWrite`, which exempts only from a `denyRead` of an ancestor directory.
    pub is_write_grant: bool,
}

/// What an imported settings file specifies in addition to its rules.
#[derive(Debug, Default)]
pub struct ImportedSettings {
    /// The kind of each list in `Document::main`.
    list_kinds: Vec<ListKind>,
    /// `sandbox.enabled` in this file.
    pub sandbox_enabled: Option<bool>,
    /// Some imported file enables the sandbox, so the `permissions` rules apply to commands too.
    pub binds_commands: bool,
    pub locks: Vec<Lock>,
    /// The keys of restrictions that sandrun cannot express.
    pub unsupported: Vec<RuleEntry>,
    /// `allowRead` entries, as rules. They exempt paths from denies even where they grant nothing.
    pub allow_read: Vec<RuleEntry>,
    /// The exemptions from this document's sandbox denies, collected from all documents.
    pub exemptions: Vec<Exemption>,
    /// Additional directories against which the tool resolves relative denies and asks.
    pub extra_anchors: Vec<PathBuf>,
    /// Trust entries that earlier releases stored for settings that no longer grant anything.
    pub retired_trust_entries: Vec<String>,
}

/// The top level of a policy file, or one `[agents.NAME]` table.
#[derive(Clone, Debug, Default)]
pub struct PolicySection {
    pub profile: Option<RuleEntry>,
    pub lists: Vec<RuleList>,
    /// The patterns of the files to mask.
    pub masks: Vec<RuleEntry>,
    pub limits: Limits,
    pub undo: UndoSettings,
    pub kernel_reads: bool,
    pub unmatched: Option<Unmatched>,
    /// The names of the built-in rule sets to add.
    pub include: Vec<RuleEntry>,
    /// The environment variables to set, as name and value.
    pub env: Vec<(String, RuleEntry)>,
    pub secrets: Vec<SecretBinding>,
    pub host_bindings: Vec<HostBinding>,
}

/// A parsed policy file, or the rules of the command-line options.
#[derive(Debug)]
pub struct PolicyDocument {
    pub source: RuleSource,
    pub dialect: Dialect,
    /// `None` for a document that is generated from options.
    pub path: Option<PathBuf>,
    /// The base directory of relative patterns, if it is not the workspace. Such a document grants nothing.
    pub anchor: Option<PathBuf>,
    /// Generated from this run's own options, so its grants apply even if the agent's section names a profile.
    pub is_from_own_options: bool,
    pub main: PolicySection,
    pub agents: BTreeMap<String, PolicySection>,
    pub unprotect: Vec<RuleEntry>,
    pub ignore: Vec<RuleEntry>,
    /// The names of the formats to import. `None` means all.
    pub import: Option<Vec<RuleEntry>>,
    pub diagnostics: Vec<Diagnostic>,
    pub imported: ImportedSettings,
    /// A [`Lock`] prevents this document's host asks from granting a host.
    pub hosts_locked: bool,
}

impl PolicyDocument {
    pub fn new(source: RuleSource, dialect: Dialect) -> Self {
        Self {
            source,
            dialect,
            path: None,
            anchor: None,
            is_from_own_options: false,
            main: PolicySection::default(),
            agents: BTreeMap::new(),
            unprotect: Vec::new(),
            ignore: Vec::new(),
            import: None,
            diagnostics: Vec::new(),
            imported: ImportedSettings::default(),
            hosts_locked: false,
        }
    }

    /// Appends a list to an imported document, unless `entries` is empty.
    pub fn add_list(&mut self, kind: ListKind, verdict: Verdict, entries: Vec<RuleEntry>) {
        if !entries.is_empty() {
            self.imported.list_kinds.push(kind);
            self.main.lists.push(RuleList { verdict, entries });
        }
    }

    /// `list` must be borrowed from this document.
    pub fn get_list_kind(&self, list: &RuleList) -> ListKind {
        let kind = self.main.lists.element_offset(list).and_then(|index| self.imported.list_kinds.get(index));
        kind.copied().unwrap_or_default()
    }

    /// Returns the parser for the entries of `list`. It has no `--var` values, so it only checks their syntax.
    pub fn create_parser<'a>(&'a self, list: &RuleList, run_paths: &'a RunPaths) -> RuleParser<'a> {
        let anchor = self.anchor.as_deref().unwrap_or(&run_paths.workspace);
        let user_directory = self.path.as_deref().and_then(Path::parent).filter(|_| self.source.layer == Layer::User);
        RuleParser {
            dialect: self.dialect,
            list_kind: self.get_list_kind(list),
            binds_commands: self.imported.binds_commands,
            anchor,
            slash_anchor: user_directory.unwrap_or(anchor),
            ..RuleParser::new_native(list.verdict, run_paths, None)
        }
    }

    /// Yields the top-level section with `None`, then each agent's section with its name.
    pub fn iter_sections(&self) -> impl Iterator<Item = (Option<&str>, &PolicySection)> {
        let agent_sections = self.agents.iter().map(|(name, section)| (Some(name.as_str()), section));
        std::iter::once((None, &self.main)).chain(agent_sections)
    }
}
