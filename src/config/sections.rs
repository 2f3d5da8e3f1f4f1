//! Selects the sections of the documents that apply to a run, and combines their settings other than rules.

use super::builtin::{self, BuiltInFile};
use super::configured_rules::SectionTrust;
use super::diagnostics::suggest_spelling;
use super::document::{LockKind, PolicyDocument, PolicySection};
use super::error::{ConfigError, ConfigErrorKind};
use super::host_bindings::HostBinding;
use super::secrets::SecretBinding;
use super::source_text::RuleEntry;
use crate::policy::{Limits, UndoSettings, Unmatched};

pub(super) const DEFAULT_PROFILE: &str = "workspace";

pub(super) struct ActiveSection<'a> {
    pub document: &'a PolicyDocument,
    pub section: &'a PolicySection,
    pub trust: SectionTrust,
}

/// Returns the top-level section of each document, each followed by the document's section for `agent`.
pub(super) fn select_sections<'a>(
    documents: &'a [(PolicyDocument, bool)],
    agent: Option<&str>,
) -> Result<Vec<ActiveSection<'a>>, ConfigError> {
    if let Some(agent) = agent {
        validate_agent_name(agent, documents)?;
    }
    let get_agent_section = |document: &'a PolicyDocument| document.agents.get(agent?);
    // An agent that names a profile starts from that profile, and inherits no top-level grant.
    let agent_has_profile = documents
        .iter()
        .filter_map(|(document, _)| get_agent_section(document))
        .any(|section| section.profile.is_some());
    let mut sections = Vec::new();
    for (document, is_trusted) in documents {
        let trust = SectionTrust { is_trusted: *is_trusted, may_grant: document.anchor.is_none() };
        let may_grant = trust.may_grant && (!agent_has_profile || document.is_from_own_options);
        sections.push(ActiveSection { document, section: &document.main, trust: SectionTrust { may_grant, ..trust } });
        if let Some(section) = get_agent_section(document) {
            sections.push(ActiveSection { document, section, trust });
        }
    }
    Ok(sections)
}

fn validate_agent_name(agent: &str, documents: &[(PolicyDocument, bool)]) -> Result<(), ConfigError> {
    let mut known_names =
        Vec::from_iter(documents.iter().flat_map(|(document, _)| document.agents.keys()).map(String::as_str));
    for preset in builtin::list_preset_names() {
        known_names.push(preset);
    }
    if known_names.contains(&agent) {
        return Ok(());
    }
    let hint = match suggest_spelling(agent, known_names) {
        Some(suggestion) => format!("did you mean `{suggestion}`?"),
        None => format!("add [agents.{agent}] to sandrun.toml"),
    };
    let message = format!("--agent {agent}: no preset or policy file defines this agent; {hint}");
    Err(ConfigError::from_kind(ConfigErrorKind::UnknownName, message))
}

/// Returns the distinct profiles that `sections` name, or the default profile. A profile only restricts, so it needs no
/// trust.
pub(super) fn select_profiles(sections: &[ActiveSection]) -> Result<Vec<&'static BuiltInFile>, ConfigError> {
    let mut profiles: Vec<&BuiltInFile> = Vec::new();
    for name in sections.iter().filter_map(|active| active.section.profile.as_ref()) {
        let profile = builtin::find_profile(name)?;
        if profiles.iter().all(|selected| selected.name != profile.name) {
            profiles.push(profile);
        }
    }
    if profiles.is_empty() {
        profiles.extend(builtin::PROFILES.iter().find(|profile| profile.name == DEFAULT_PROFILE));
    }
    Ok(profiles)
}

/// The combined settings of the active sections.
#[derive(Default)]
pub(super) struct SectionSettings<'a> {
    pub limits: Limits,
    pub undo: UndoSettings,
    pub kernel_reads: bool,
    pub unmatched: Option<Unmatched>,
    pub hosts_locked: bool,
    pub rule_sets: Vec<&'static BuiltInFile>,
    pub variables: Vec<&'a (String, RuleEntry)>,
    pub bindings: Vec<SecretBinding>,
    pub host_bindings: Vec<HostBinding>,
}

impl<'a> SectionSettings<'a> {
    /// Limits and `unmatched = "deny"` always apply. The other settings widen the sandbox, so they apply only if the section is trusted.
    pub fn add_section(
        &mut self,
        ActiveSection { document, section, trust }: &ActiveSection<'a>,
    ) -> Result<(), ConfigError> {
        self.limits = self.limits.intersect(section.limits);
        self.hosts_locked |= document.is_from_own_options && document.hosts_locked;
        // These settings tell the agent's own sandbox to deny an unlisted host instead of prompting.
        let mut lock_kinds = document.imported.locks.iter().map(|lock| lock.kind);
        let forbids_prompts = lock_kinds.any(|kind| matches!(kind, LockKind::StrictAllowlist | LockKind::ManagedHosts));
        if section.unmatched == Some(Unmatched::Deny) || self.hosts_locked || forbids_prompts {
            self.unmatched = Some(Unmatched::Deny);
        }
        self.undo = self.undo.merge(if trust.is_trusted { section.undo } else { section.undo.to_untrusted() });
        if trust.is_trusted && trust.may_grant {
            self.unmatched = self.unmatched.or(section.unmatched);
            for name in &section.include {
                let rule_set = builtin::find_rule_set(name)?;
                self.rule_sets.push(rule_set);
                self.host_bindings.extend(HostBinding::from_rule_set(rule_set)?);
            }
            self.kernel_reads |= section.kernel_reads;
            self.variables.extend(&section.env);
            self.bindings.extend(section.secrets.iter().cloned());
            self.host_bindings.extend(section.host_bindings.iter().cloned());
        }
        Ok(())
    }
}
