//! The allow rules that `grant --save` and the answer "always" have added to the local policy file. Each is trusted by
//! itself, whatever else the file contains.

use super::dialect::Dialect;
use super::document::{PolicyDocument, PolicySection, RuleList};
use super::rule_parser::is_negation;
use crate::policy::{Layer, Verdict};

pub const LOCAL_POLICY_FILE: &str = "sandrun.local.toml";

/// Returns the trust entry of an allow rule in the section of `agent`.
pub fn format_saved_entry(agent: Option<&str>, rule_text: &str) -> String {
    format!("{}allow {}", agent.map(|name| format!("agents.{name} ")).unwrap_or_default(), rule_text.trim())
}

/// Moves the rules in `saved_entries` from `document` to a new document, if `document` is the local policy file.
pub(super) fn extract_saved_rules(document: &mut PolicyDocument, saved_entries: &[String]) -> Option<PolicyDocument> {
    if saved_entries.is_empty() || document.source.layer != Layer::Local || document.dialect != Dialect::Native {
        return None;
    }
    let mut extracted = PolicyDocument::new(document.source.clone(), Dialect::Native);
    extracted.path.clone_from(&document.path);
    extracted.main = extract_from_section(&mut document.main, None, saved_entries);
    for (name, section) in &mut document.agents {
        extracted.agents.insert(name.clone(), extract_from_section(section, Some(name), saved_entries));
    }
    Some(extracted)
}

/// The negations are copied, because each also narrows the saved rules before it.
fn extract_from_section(section: &mut PolicySection, agent: Option<&str>, saved_entries: &[String]) -> PolicySection {
    let is_saved = |text: &str| saved_entries.contains(&format_saved_entry(agent, text));
    let mut lists = Vec::new();
    for list in section.lists.iter_mut().filter(|list| list.verdict == Verdict::Allow) {
        let entries = list.entries.iter().filter(|entry| is_saved(&entry.text) || is_negation(&entry.text));
        lists.push(RuleList { verdict: Verdict::Allow, entries: entries.cloned().collect() });
        list.entries.retain(|entry| !is_saved(&entry.text));
    }
    PolicySection { lists, ..PolicySection::default() }
}
