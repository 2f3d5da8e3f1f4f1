//! Converts the rule lists of policy files and options into rules, omitting the grants that are not trusted.

use super::builtin;
use super::diagnostics::{Diagnostic, DiagnosticKind};
use super::dialect::ListKind;
use super::document::{PolicyDocument, RuleList};
use super::error::ConfigError;
use super::formats::anchors::add_anchors;
use super::formats::claude_negations::limit_claude_negations;
use super::formats::exemptions::add_sandbox_exemptions;
use super::host_bindings::is_narrowed_by_rules;
use super::masks::parse_mask;
use super::merge::RuleMerger;
use super::pattern_warnings::find_rule_warning;
use super::rule_parser::RuleParser;
use super::run_paths::RunPaths;
use super::secrets::SecretBinding;
use super::source_text::RuleEntry;
use super::trust_entries::{is_external_grant, is_overbroad_import, needs_trust};
use crate::policy::path::pattern::Segment;
use crate::policy::{
    HostPattern, Layer, PathPattern, PatternAnchor, Rights, Role, Rule, RuleKind, RuleSubject, Verdict,
};
use crate::text::truncate_middle;
use std::collections::BTreeMap;
use std::path::Path;

const CERTIFICATE_STORES: [&str; 5] =
    ["/etc/ssl", "/etc/pki", "/etc/ca-certificates", "/usr/lib/ssl", "/usr/share/ca-certificates"];
/// The length to which the parse error of a skipped rule is truncated.
const MAX_DIAGNOSTIC_LENGTH: usize = 300;

/// Which grants of a section take effect. Its denies and asks always restrict.
#[derive(Clone, Copy)]
pub(super) struct SectionTrust {
    /// Its grants may reach beyond the workspace.
    pub is_trusted: bool,
    /// False for a file outside the workspace's top level, and for a top-level section if the agent names a profile.
    pub may_grant: bool,
}

/// The settings that apply to the rule lists of all documents.
pub(super) struct ListSettings<'a> {
    /// The `--var` values.
    pub variables: &'a BTreeMap<String, String>,
    /// The `ignore` entries of the trusted documents.
    pub ignore_entries: &'a [RuleEntry],
    pub tools_need_trust: bool,
}

/// Adds the entries of `list`, which is part of `document`.
pub(super) fn add_configured_list(
    merger: &mut RuleMerger,
    settings: &ListSettings,
    document: &PolicyDocument,
    list: &RuleList,
    trust: SectionTrust,
) -> Result<(), ConfigError> {
    // An allow that cannot grant is discarded, so its variables need not be set.
    let variables = (trust.may_grant || list.verdict != Verdict::Allow).then_some(settings.variables);
    let parser = RuleParser { variables, ..document.create_parser(list, merger.run_paths()) };
    let converter = ListConverter { settings, document, parser, trust };
    let first_index = merger.rules().len();
    let mut list_id = merger.allocate_list();
    for entry in &list.entries {
        let is_negation = entry.text.split_once('(').is_some_and(|(_, pattern)| pattern.starts_with('!'));
        if converter.is_sandbox_restriction() && !is_negation {
            list_id = merger.allocate_list();
        }
        converter.add_entry(merger, entry, list_id)?;
    }
    if parser.is_claude_restriction() {
        limit_claude_negations(merger, first_index);
    }
    if list.verdict == Verdict::Deny && merger.run_paths().workspace_granted {
        let new_rules = &merger.rules()[first_index..];
        for warning in find_workspace_denies(new_rules, &merger.run_paths().workspace, parser.is_imported()) {
            merger.add_diagnostic(warning);
        }
    }
    Ok(())
}

/// Converts the entries of one rule list.
struct ListConverter<'a> {
    settings: &'a ListSettings<'a>,
    document: &'a PolicyDocument,
    parser: RuleParser<'a>,
    trust: SectionTrust,
}

impl ListConverter<'_> {
    fn is_sandbox_restriction(&self) -> bool {
        self.parser.list_kind == ListKind::Sandbox && self.parser.verdict != Verdict::Allow
    }

    fn add_entry(&self, merger: &mut RuleMerger, entry: &RuleEntry, list_id: u32) -> Result<(), ConfigError> {
        let RuleEntry { text, source } = entry;
        let text = text.trim();
        let verdict = self.parser.verdict;
        let is_imported_allow = self.parser.is_imported() && verdict == Verdict::Allow;
        let mut report = |kind, message: String| merger.add_diagnostic(Diagnostic::new(kind, source, message));
        if self.parser.is_imported()
            && source.layer != Layer::Managed
            && self.settings.ignore_entries.iter().any(|ignored| ignored.text.trim() == text)
        {
            report(DiagnosticKind::Ignored, format!("{text}: a native file ignores it"));
            return Ok(());
        }
        let mut subject = match self.parser.parse(text) {
            Ok(subject) => subject,
            // Omitting an allow fails closed, whereas omitting a deny or ask would fail open.
            Err(error) if is_imported_allow => {
                report(DiagnosticKind::Skipped, truncate_middle(error.to_string(), MAX_DIAGNOSTIC_LENGTH));
                return Ok(());
            }
            Err(error) => return Err(error.into_config_error(source)),
        };
        let has_extra_anchors = add_anchors(&mut subject, text, &self.parser, &self.document.imported.extra_anchors);
        let is_overbroad = is_overbroad_import(&subject, &self.parser);
        let is_granting = !has_extra_anchors && !is_overbroad && self.may_grant(&subject);
        if verdict == Verdict::Allow && !is_granting {
            if is_overbroad {
                report(DiagnosticKind::Skipped, format!("{text}: it covers all of home or every host"));
            }
            return Ok(());
        }
        if let Some(warning) = find_rule_warning(text, &subject, is_imported_allow) {
            report(DiagnosticKind::Warning, format!("{text} {warning}"));
        }

        // A separate list keeps the certificate exemption from overriding other rules.
        let may_match_certificates = self.may_match_certificates(&subject);
        let list_id = if may_match_certificates { merger.allocate_list() } else { list_id };
        let role = if verdict == Verdict::Ask && !is_granting { Role::RestrictOnly } else { Role::Plain };
        let rule_index = merger.rules().len();
        let rule =
            merger.add_rule(RuleEntry { text: text.into(), source: source.clone() }, verdict, subject, role, list_id);
        if may_match_certificates && let Some(exemption) = create_certificate_exemption(rule) {
            merger.rules_mut().push(exemption);
        }
        if self.is_sandbox_restriction() {
            add_sandbox_exemptions(merger, rule_index, self.document);
        }
        Ok(())
    }

    /// Whether an allow or ask of this list may grant `subject`.
    fn may_grant(&self, subject: &RuleSubject) -> bool {
        let is_project_sandbox_rule = self.is_sandbox_restriction() && needs_trust(self.document);
        let is_locked_host =
            self.document.hosts_locked && self.parser.verdict == Verdict::Ask && subject.as_host_pattern().is_some();
        let has_required_trust =
            self.trust.is_trusted || !is_external_grant(subject, self.parser.run_paths, self.settings.tools_need_trust);
        self.trust.may_grant && !is_project_sandbox_rule && !is_locked_host && has_required_trust
    }

    /// Whether `subject` has an imported unanchored pattern that starts outside the project, such as `//**/*.pem`.
    fn may_match_certificates(&self, subject: &RuleSubject) -> bool {
        let RuleSubject::Path { patterns, .. } = subject else { return false };
        let anchor = self.parser.anchor;
        anchor == "/" && self.parser.is_imported()
            || patterns.iter().any(|pattern| {
                pattern.segments.first() == Some(&Segment::RecursiveExceptDependencies)
                    && !pattern.root.starts_with(anchor)
            })
    }
}

/// Returns a negation for the system certificate stores that an unanchored pattern of the deny or ask `rule` reaches.
fn create_certificate_exemption(rule: &Rule) -> Option<Rule> {
    let (rights, patterns) = rule.as_path_rule().filter(|_| rule.verdict != Verdict::Allow)?;
    let is_reached = |store: &&Path| {
        patterns
            .iter()
            .any(|pattern| pattern.is_unanchored() && store.starts_with(&pattern.root) && pattern.root != *store)
    };
    let stores = CERTIFICATE_STORES.iter().map(Path::new).filter(is_reached);
    let patterns = Vec::from_iter(stores.map(|store| PathPattern::from_literal(store).to_descendants()));
    (!patterns.is_empty()).then(|| Rule {
        text: "*(!certificate stores)".into(),
        subject: RuleSubject::Path { rights, patterns, negated: true },
        source: rule.source.clone(),
        kind: RuleKind::CertificateExemption,
        anchor: PatternAnchor::Implicit,
        ..*rule
    })
}

/// Returns a warning for each of `denies` that covers the whole workspace and has no negation in it. A native deny that
/// names the workspace itself is deliberate.
fn find_workspace_denies(denies: &[Rule], workspace: &Path, is_imported: bool) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for rule in denies {
        let Some((mut rights, patterns)) = rule.as_path_rule() else { continue };
        if !patterns
            .iter()
            .any(|pattern| pattern.covers_subtree(workspace) && (is_imported || pattern.root != workspace))
        {
            continue;
        }
        for other in denies.iter().filter(|other| other.list_id == rule.list_id) {
            if let RuleSubject::Path { rights: exempted_rights, patterns, negated: true } = &other.subject
                && patterns
                    .iter()
                    .any(|pattern| pattern.root.starts_with(workspace) || pattern.covers_subtree(workspace))
            {
                rights.remove(*exempted_rights);
            }
        }
        if rights.intersects(Rights::FILE) {
            let action = if rights.intersects(Rights::READ) { "read or change" } else { "change" };
            let message = format!(
                "{} covers the whole workspace, so no program can {action} the project; no allow overrides a deny",
                rule.text
            );
            warnings.push(Diagnostic::new(DiagnosticKind::Warning, &rule.source, message));
        }
    }
    warnings
}

/// Adds one allow for each distinct endpoint in `bindings` that no `Http` or `GitPush` allow names.
pub(super) fn allow_secret_endpoints(merger: &mut RuleMerger, bindings: &[SecretBinding]) {
    for (index, binding) in bindings.iter().enumerate() {
        let endpoint = &binding.url.endpoint;
        let host = HostPattern::from_exact(endpoint);
        if bindings[..index].iter().all(|earlier| earlier.url.endpoint != *endpoint)
            && !is_narrowed_by_rules(merger.rules(), &host)
        {
            let list = merger.allocate_list();
            let subject = RuleSubject::Net(host);
            merger.add_rule(binding.to_allow_entry(), Verdict::Allow, subject, Role::Plain, list);
        }
    }
}

/// Validates the parts of `document` that this run may not use: every agent's section, and every `include`.
pub(super) fn validate_all_sections(document: &PolicyDocument, run_paths: &RunPaths) -> Result<(), ConfigError> {
    for section in document.agents.values() {
        if let Some(profile) = &section.profile {
            builtin::find_profile(profile)?;
        }
        for entry in &section.masks {
            parse_mask(&RuleParser::new_native(Verdict::Ask, run_paths, None), entry)?;
        }
        for list in &section.lists {
            let parser = RuleParser::new_native(list.verdict, run_paths, None);
            for entry in &list.entries {
                parser.parse(&entry.text).map_err(|error| error.into_config_error(&entry.source))?;
            }
        }
    }
    for name in document.iter_sections().flat_map(|(_, section)| &section.include) {
        builtin::find_rule_set(name)?;
    }
    Ok(())
}
