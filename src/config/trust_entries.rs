//! Determines which entries of a project file reach beyond the workspace, and therefore need `sandrun trust`.

use super::dialect::ListKind;
use super::document::{PolicyDocument, RuleList};
use super::rule_parser::RuleParser;
use super::run_paths::RunPaths;
use super::secrets::SecretBinding;
use crate::policy::host::HostSet;
use crate::policy::{HostPattern, Layer, Rights, RuleSubject, Unmatched, Verdict};

/// Whether `document` is a repository's own file.
pub fn needs_trust(document: &PolicyDocument) -> bool {
    matches!(document.source.layer, Layer::Project | Layer::Local)
}

/// Whether granting `subject` would reach beyond the workspace. An MCP tool does only if `tools_need_trust`, because
/// tools are otherwise allowed by default.
pub fn is_external_grant(subject: &RuleSubject, run_paths: &RunPaths, tools_need_trust: bool) -> bool {
    match subject {
        RuleSubject::Path { negated: true, .. } | RuleSubject::Command(_) | RuleSubject::AgentTool(_) => false,
        RuleSubject::Path { rights, patterns, .. } => {
            let is_in_workspace = run_paths.workspace_granted
                && patterns.iter().all(|pattern| pattern.root.starts_with(&run_paths.workspace));
            !is_in_workspace || rights.intersects(Rights::CONNECT)
        }
        RuleSubject::Mcp(_) => tools_need_trust,
        RuleSubject::Net(HostPattern { hosts: HostSet::Glob(_), .. }) => false,
        RuleSubject::Net(_)
        | RuleSubject::Http(_)
        | RuleSubject::GitPush(_)
        | RuleSubject::Listen(_)
        | RuleSubject::Env(_) => true,
    }
}

/// Whether `subject` is imported and covers all of home or every host. Such a rule was written for the agent's own
/// tools, and grants nothing here.
pub(super) fn is_overbroad_import(subject: &RuleSubject, parser: &RuleParser) -> bool {
    parser.is_imported()
        && match subject {
            RuleSubject::Path { patterns, negated: false, .. } => {
                patterns.iter().any(|pattern| pattern.covers_subtree(&parser.run_paths.home))
            }
            _ => subject.as_host_pattern().is_some_and(|pattern| pattern.hosts == HostSet::Any),
        }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrustEntryKind {
    /// An allow or ask for an MCP tool, or a negation that only such rules precede.
    ToolRule,
    /// Any other allow or ask, or an included rule set.
    Rule,
    /// A variable, a secret binding, `kernel_reads`, `unprotect`, `ignore` or `import`.
    Setting,
    /// A key of `[undo]`. Whether it widens depends on its value.
    UndoSetting,
}

/// One entry of a project file that takes effect only after `sandrun trust`.
#[derive(Clone, Debug)]
pub struct TrustEntry {
    pub kind: TrustEntryKind,
    /// The stored form in version 1 of the trust file.
    pub text: String,
}

impl TrustEntry {
    /// Whether the file is untrusted unless this entry is stored. `tools_need_trust` is set if the user's profile
    /// denies MCP tools by default.
    pub fn is_required(&self, tools_need_trust: bool) -> bool {
        tools_need_trust || self.kind != TrustEntryKind::ToolRule
    }
}

/// Returns the entries that `sandrun trust` stores for `document`. They do not depend on `--agent` or `--var`.
pub fn collect_trust_entries(document: &PolicyDocument, run_paths: &RunPaths) -> Vec<TrustEntry> {
    let mut entries = Vec::new();
    let mut add_entry = |kind, text| entries.push(TrustEntry { kind, text });
    for (agent, section) in document.iter_sections() {
        let prefix = agent.map(|name| format!("agents.{name} ")).unwrap_or_default();
        for list in &section.lists {
            for (kind, rule_text) in classify_rules(list, &document.create_parser(list, run_paths)) {
                add_entry(kind, format!("{prefix}{} {rule_text}", list.verdict.name()));
            }
        }
        for name in &section.include {
            add_entry(TrustEntryKind::Rule, format!("{prefix}include {}", name.text));
        }
        if section.kernel_reads {
            add_entry(TrustEntryKind::Setting, format!("{prefix}kernel_reads"));
        }
        if section.unmatched == Some(Unmatched::Ask) {
            add_entry(TrustEntryKind::Setting, format!("{prefix}unmatched ask"));
        }
        for entry in section.undo.list_trusted_entries() {
            add_entry(TrustEntryKind::UndoSetting, format!("{prefix}{entry}"));
        }
        for (name, value) in &section.env {
            add_entry(TrustEntryKind::Setting, format!("{prefix}env {name}={}", value.text));
        }
        for SecretBinding { name, url, via, .. } in &section.secrets {
            add_entry(TrustEntryKind::Setting, format!("{prefix}secret {name} to {url} via {via}"));
        }
        for binding in &section.host_bindings {
            let command =
                if binding.command.is_empty() { String::new() } else { format!(" from {:?}", binding.command) };
            add_entry(
                TrustEntryKind::Setting,
                format!("{prefix}secret {} to {}{command}", binding.name, binding.format_hosts()),
            );
        }
    }
    for (key, values) in [("unprotect", &document.unprotect), ("ignore", &document.ignore)] {
        for value in values {
            add_entry(TrustEntryKind::Setting, format!("{key} {}", value.text));
        }
    }
    if let Some(names) = &document.import {
        let names = Vec::from_iter(names.iter().map(|name| name.text.as_str())).join(", ");
        add_entry(TrustEntryKind::Setting, format!("import [{names}]"));
    }
    entries
}

/// Returns the kind and trimmed text of each rule of `list` that needs trust.
fn classify_rules<'a>(list: &'a RuleList, parser: &RuleParser) -> Vec<(TrustEntryKind, &'a str)> {
    let mut rules = Vec::new();
    // A project's sandbox asks grant nothing.
    if list.verdict == Verdict::Deny || list.verdict == Verdict::Ask && parser.list_kind == ListKind::Sandbox {
        return rules;
    }
    // Removing a negation widens the grants before it, so it needs trust whenever they do.
    let mut negation_kind = None;
    for entry in &list.entries {
        let kind = match parser.parse(&entry.text) {
            Ok(RuleSubject::Path { negated: true, .. }) => negation_kind,
            Ok(RuleSubject::Mcp(_)) => Some(TrustEntryKind::ToolRule),
            Ok(subject) if is_external_grant(&subject, parser.run_paths, false) => {
                (!is_overbroad_import(&subject, parser)).then_some(TrustEntryKind::Rule)
            }
            _ => None,
        };
        if let Some(kind) = kind {
            if negation_kind != Some(TrustEntryKind::Rule) {
                negation_kind = Some(kind);
            }
            rules.push((kind, entry.text.trim()));
        }
    }
    rules
}

/// Whether the `stored` entries of a file equal its `current` ones, apart from those that are not required.
pub(super) fn matches_stored_entries(current: &[TrustEntry], stored: &[String], tools_need_trust: bool) -> bool {
    let (required, optional): (Vec<_>, Vec<_>) = current.iter().partition(|entry| entry.is_required(tools_need_trust));
    let is_optional = |text: &str| {
        !tools_need_trust && (is_stored_tool_rule(text) || optional.iter().any(|entry| entry.text == text))
    };
    required.is_empty() || stored.iter().filter(|text| !is_optional(text)).eq(required.iter().map(|entry| &entry.text))
}

/// Parses the stored form `[agents.NAME ]VERDICT RULE`, because the file may no longer contain the rule.
fn is_stored_tool_rule(text: &str) -> bool {
    let mut words = text.split(' ').skip(usize::from(text.starts_with("agents.")));
    matches!(words.next(), Some("allow" | "ask")) && words.next().is_some_and(|rule| rule.starts_with("mcp__"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::dialect::Dialect;
    use crate::config::policy_file::parse_document;
    use crate::config::test_support::create_run_paths;
    use crate::policy::RuleSource;
    use std::path::Path;

    fn collect_entries(dialect: Dialect, text: &str) -> Vec<TrustEntry> {
        let document = parse_document(RuleSource::new(Layer::Project, "file"), dialect, text.as_bytes()).unwrap();
        collect_trust_entries(&document, &create_run_paths(Path::new("/test")))
    }

    fn collect_texts(dialect: Dialect, text: &str) -> Vec<String> {
        collect_entries(dialect, text).into_iter().map(|entry| entry.text).collect()
    }

    #[test]
    fn denies_and_workspace_grants_need_no_trust() {
        let policy = "permissions = { allow = ['Write(./a)', 'Write(!./a/b)', 'Bash(ls)'], deny = ['Read(~/a)'] }";
        assert!(collect_entries(Dialect::Native, policy).is_empty());
    }

    #[test]
    fn each_entry_has_its_stored_form() {
        let policy = "
            include = ['gpu']
            kernel_reads = true
            unprotect = ['.vscode']
            ignore = ['WebSearch']
            import = ['claude']
            env.NAME = 'value'
            secrets.KEY = { url = 'https://example.com/v1/', via = 'URL' }
            permissions = { ask = ['Socket(./s)'], allow = [' Read(~/a) ', 'Read(!~/a/b)'] }
            agents.qa.permissions.allow = ['Net(example.com)']";
        let expected = [
            "ask Socket(./s)",
            "allow Read(~/a)",
            "allow Read(!~/a/b)",
            "include gpu",
            "kernel_reads",
            "env NAME=value",
            "secret KEY to https://example.com/v1 via URL",
            "agents.qa allow Net(example.com)",
            "unprotect .vscode",
            "ignore WebSearch",
            "import [claude]",
        ];
        assert_eq!(collect_texts(Dialect::Native, policy), expected);
    }

    #[test]
    fn overbroad_imported_allow_is_not_an_entry() {
        let settings = r#"{"permissions": {"allow": ["Read(~/**)", "WebFetch(domain:*)", "Read(~/a)"]}}"#;
        assert_eq!(collect_texts(Dialect::Claude, settings), ["allow Read(~/a)"]);
    }

    #[test]
    fn changed_tool_rule_invalidates_trust_only_if_tools_need_trust() {
        let stored = collect_texts(Dialect::Native, "permissions.allow = ['Net(example.com)', 'mcp__a']");
        let current = collect_entries(Dialect::Native, "permissions.allow = ['Net(example.com)', 'mcp__b']");
        assert!(matches_stored_entries(&current, &stored, false));
        assert!(!matches_stored_entries(&current, &stored, true));
    }

    #[test]
    fn ignored_tool_rule_is_a_required_entry() {
        let policy = "ignore = ['mcp__github']\npermissions.allow = ['Net(example.com)']";
        let current = collect_entries(Dialect::Native, policy);
        assert!(matches_stored_entries(&current, &collect_texts(Dialect::Native, policy), false));
        assert!(!matches_stored_entries(&current, &["allow Net(example.com)".into()], false));
    }

    #[test]
    fn removing_a_negation_invalidates_trust() {
        let stored = collect_texts(Dialect::Native, "permissions.allow = ['Read(~/a)', 'mcp__a', 'Read(!~/a/b)']");
        let current = collect_entries(Dialect::Native, "permissions.allow = ['Read(~/a)', 'mcp__a']");
        assert!(!matches_stored_entries(&current, &stored, false));
    }
}
