//! Imported settings that disable the grants of other files.

use super::unsupported::is_ignored;
use crate::config::builtin::find_rule_set;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::{Lock, LockKind, PolicyDocument};
use crate::config::host_bindings::BindingOrigin;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::policy::tool::list_agent_tool_patterns;
use crate::policy::{Layer, Rights, RuleSubject, Verdict};

/// The properties of a grant that determine whether a lock disables it.
#[derive(Clone, Copy)]
struct GrantProperties {
    dialect: Dialect,
    layer: Layer,
    list_kind: ListKind,
    is_host: bool,
    is_read_only: bool,
}

/// A lock of any document, and its scope in this run.
struct ActiveLock {
    lock: Lock,
    /// The preset disables the sandbox that would enforce `lock`, so a lock on hosts applies to native rules too.
    runs_agent: bool,
}

impl ActiveLock {
    fn disables_grant(&self, grant: GrantProperties) -> bool {
        let is_claude = grant.dialect == Dialect::Claude;
        let is_project = is_claude && matches!(grant.layer, Layer::Project | Layer::Local);
        let is_sandbox = grant.list_kind == ListKind::Sandbox;
        match self.lock.kind {
            LockKind::NoHosts => grant.is_host,
            _ if grant.layer == Layer::Managed => false,
            LockKind::ManagedPermissionRules => is_claude && grant.list_kind == ListKind::Permissions,
            LockKind::ManagedReadPaths => is_claude && is_sandbox && grant.is_read_only,
            LockKind::ManagedHosts => grant.is_host && (is_claude || self.runs_agent),
            LockKind::NoProjectSandboxGrants => is_project && is_sandbox,
            LockKind::StrictAllowlist => is_project && grant.is_host,
            LockKind::NoImportedHosts => {
                grant.is_host && grant.dialect != Dialect::Native && grant.layer != Layer::CommandLine
            }
        }
    }
}

/// Converts each deny of every host into a lock, because as a rule it would also deny the agent's API host.
fn take_global_host_denies(documents: &mut [(PolicyDocument, bool)]) -> Vec<Lock> {
    let mut locks = Vec::new();
    for (document, _) in documents.iter().filter(|(document, _)| document.dialect != Dialect::Native) {
        for list in document.main.lists.iter().filter(|list| list.verdict == Verdict::Deny) {
            let denies_all = |entry: &&RuleEntry| match document.get_list_kind(list) {
                ListKind::Sandbox => entry.text == "Net(*)",
                // Claude Code's sandbox takes its denied domains from this form too, but not from a bare `WebFetch`.
                _ => {
                    document.imported.binds_commands
                        && entry.text.contains("domain")
                        && list_agent_tool_patterns(&entry.text)[0] == "WebFetch"
                }
            };
            let entries = list.entries.iter().filter(denies_all).filter(|entry| !is_ignored(documents, entry));
            locks.extend(entries.map(|entry| Lock { kind: LockKind::NoHosts, setting: entry.clone() }));
        }
    }
    let is_converted =
        |entry: &RuleEntry| entry.text == "Net(*)" && locks.iter().any(|lock| lock.setting.source == entry.source);
    for list in documents.iter_mut().flat_map(|(document, _)| &mut document.main.lists) {
        list.entries.retain(|entry| list.verdict != Verdict::Deny || !is_converted(entry));
    }
    locks
}

/// Removes every grant that a lock disables, with a diagnostic that names the lock.
pub fn apply_locks(documents: &mut [(PolicyDocument, bool)], preset: Option<&str>, run_paths: &RunPaths) {
    let mut locks = Vec::new();
    if preset.is_some() {
        locks.extend(take_global_host_denies(documents).into_iter().map(|lock| ActiveLock { lock, runs_agent: true }));
    }
    for (document, _) in documents.iter() {
        let runs_agent = document.dialect == Dialect::Codex || preset == Some("claude");
        locks.extend(document.imported.locks.iter().map(|lock| ActiveLock { lock: lock.clone(), runs_agent }));
    }
    if !locks.is_empty() {
        let find_lock = |grant| locks.iter().find(|active| active.disables_grant(grant)).map(|active| &active.lock);
        for (document, _) in documents {
            remove_locked_grants(document, run_paths, find_lock);
        }
    }
}

fn remove_locked_grants<'a>(
    document: &mut PolicyDocument,
    run_paths: &RunPaths,
    find_lock: impl Fn(GrantProperties) -> Option<&'a Lock>,
) {
    let (dialect, layer) = (document.dialect, document.source.layer);
    let host_grant =
        GrantProperties { dialect, layer, list_kind: ListKind::Permissions, is_host: true, is_read_only: false };
    let mut removed: Vec<(RuleEntry, &Lock)> = Vec::new();
    for list in
        document.iter_sections().flat_map(|(_, section)| &section.lists).filter(|list| list.verdict == Verdict::Allow)
    {
        let parser = document.create_parser(list, run_paths);
        for entry in &list.entries {
            let Ok(subject) = parser.parse(&entry.text) else { continue };
            let grant = GrantProperties {
                layer: entry.source.layer,
                list_kind: parser.list_kind,
                is_host: subject.as_host_pattern().is_some(),
                is_read_only: matches!(subject, RuleSubject::Path { rights: Rights::READ, .. }),
                ..host_grant
            };
            removed.extend(find_lock(grant).map(|lock| (entry.clone(), lock)));
        }
    }
    let host_lock = find_lock(host_grant);
    document.hosts_locked = host_lock.is_some();
    for section in [&mut document.main].into_iter().chain(document.agents.values_mut()) {
        for list in section.lists.iter_mut().filter(|list| list.verdict == Verdict::Allow) {
            list.entries.retain(|entry| {
                !removed.iter().any(|(other, _)| other.source == entry.source && other.text == entry.text)
            });
        }
        // A secret binding grants its host.
        if let Some(lock) = host_lock {
            removed.extend(section.secrets.drain(..).map(|binding| (binding.to_allow_entry(), lock)));
            let granting_bindings =
                section.host_bindings.extract_if(.., |binding| binding.origin == BindingOrigin::Configured);
            removed.extend(granting_bindings.map(|binding| {
                (RuleEntry { text: format!("secrets.{}", binding.name), source: binding.source }, lock)
            }));
            let binds_secret =
                |name: &mut RuleEntry| find_rule_set(name).is_ok_and(|rule_set| !rule_set.secret_hosts.is_empty());
            removed.extend(section.include.extract_if(.., binds_secret).map(|name| (name, lock)));
        }
    }
    if find_lock(GrantProperties { list_kind: ListKind::Sandbox, is_host: false, is_read_only: true, ..host_grant })
        .is_some_and(|lock| lock.kind == LockKind::ManagedReadPaths)
    {
        document.imported.allow_read.clear();
    }
    // The agent ignores its own locked settings too, but the author of a native rule expects it to apply.
    let kind = if dialect == Dialect::Native { DiagnosticKind::Warning } else { DiagnosticKind::Skipped };
    for (entry, Lock { setting, .. }) in removed {
        let message = format!("{} grants nothing, because of {} at {}", entry.text, setting.text, setting.source);
        document.diagnostics.push(Diagnostic::new(kind, &entry.source, message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::RuleSource;

    fn is_host_disabled(kind: LockKind, runs_agent: bool, dialect: Dialect, layer: Layer) -> bool {
        let setting = RuleEntry { text: "lock".into(), source: RuleSource::new(Layer::Managed, "managed.json") };
        let grant =
            GrantProperties { dialect, layer, list_kind: ListKind::Permissions, is_host: true, is_read_only: false };
        ActiveLock { lock: Lock { kind, setting }, runs_agent }.disables_grant(grant)
    }

    #[test]
    fn managed_host_lock_applies_to_native_rules_only_under_the_preset() {
        assert!(is_host_disabled(LockKind::ManagedHosts, true, Dialect::Native, Layer::User));
        assert!(!is_host_disabled(LockKind::ManagedHosts, false, Dialect::Native, Layer::User));
        assert!(is_host_disabled(LockKind::ManagedHosts, false, Dialect::Claude, Layer::User));
    }

    #[test]
    fn only_a_deny_of_every_host_disables_a_managed_grant() {
        assert!(is_host_disabled(LockKind::NoHosts, true, Dialect::Claude, Layer::Managed));
        assert!(!is_host_disabled(LockKind::ManagedHosts, true, Dialect::Claude, Layer::Managed));
    }
}
