//! The result of a policy comparison, as text, JSON or Markdown.

use super::change::{AccessChange, ChangeSide};
use serde_json::{Value, json};

const JSON_VERSION: u32 = 1;

#[derive(Debug, Default)]
pub struct PolicyDiff {
    widenings: Vec<AccessChange>,
    /// Describes each part for which the comparison is inconclusive.
    undecided: Vec<String>,
}

impl PolicyDiff {
    /// Skips `change` if an earlier one subsumes it, so that a change for all runs is not repeated for each agent.
    pub(super) fn add_change(&mut self, change: AccessChange) {
        if !self.widenings.iter().any(|earlier| earlier.subsumes_change(&change)) {
            self.widenings.push(change);
        }
    }

    /// Skips the `reasons` that an earlier call added.
    pub(super) fn add_undecided(&mut self, mut reasons: Vec<String>) {
        reasons.retain(|reason| !self.undecided.contains(reason));
        self.undecided.extend(reasons);
    }

    pub fn has_widenings(&self) -> bool {
        !self.widenings.is_empty()
    }

    pub fn is_inconclusive(&self) -> bool {
        !self.undecided.is_empty()
    }

    fn format_summary(&self) -> String {
        match self.widenings.len() {
            0 if self.is_inconclusive() => "Cannot tell whether access widens.".into(),
            0 => "Nothing widens.".into(),
            1 => "Access widens in 1 way.".into(),
            count => format!("Access widens in {count} ways."),
        }
    }

    pub fn to_text(&self) -> String {
        let mut lines = Vec::new();
        for AccessChange { scope, action, target, old, new, .. } in &self.widenings {
            let scope = scope.to_label().map(|label| format!(" [{label}]")).unwrap_or_default();
            lines.push(format!("{action} {target}: {} -> {}{scope}", old.verdict, new.verdict));
            lines.extend(old.rule.iter().map(|citation| format!("  was {citation}")));
            lines.extend(new.rule.iter().map(|citation| format!("  now {citation}")));
        }
        lines.extend(self.undecided.iter().map(|reason| format!("cannot tell: {reason}")));
        lines.push(self.format_summary());
        lines.join("\n")
    }

    pub fn to_json(&self) -> Value {
        json!({
            "version": JSON_VERSION,
            "widens": self.has_widenings(),
            "widenings": self.widenings,
            "undecided": self.undecided,
        })
    }

    pub fn to_markdown(&self) -> String {
        let mut lines = vec![format!("**sandrun policy:** {}", self.format_summary())];
        if self.has_widenings() {
            lines.extend(["", "| Runs | Example | Before | After |", "|---|---|---|---|"].map(String::from));
        }
        for AccessChange { scope, action, target, old, new, .. } in &self.widenings {
            let scope = scope.to_label().map_or("all".into(), |label| format_code_span(&label));
            let target = format_code_span(target);
            lines.push(format!(
                "| {scope} | {action} {target} | {} | {} |",
                format_side_cell(old),
                format_side_cell(new)
            ));
        }
        lines.extend(self.undecided.iter().map(|reason| format!("\nCannot tell: {}", format_code_span(reason))));
        lines.join("\n")
    }
}

fn format_side_cell(ChangeSide { verdict, rule }: &ChangeSide) -> String {
    match rule {
        Some(citation) => {
            format!("**{verdict}** by {} ({})", format_code_span(&citation.rule), format_code_span(&citation.source))
        }
        None => format!("**{verdict}**"),
    }
}

/// Wraps `text` in a Markdown code span that no character of `text` can terminate, even in a table cell.
fn format_code_span(text: &str) -> String {
    let longest_backtick_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_backtick_run + 1);
    let padding = if text.contains('`') { " " } else { "" };
    // An existing backslash before a pipe would cancel the added escape.
    format!("{fence}{padding}{}{padding}{fence}", text.replace(r"\|", r"\ |").replace('|', r"\|"))
}

#[cfg(test)]
mod tests {
    use super::super::change::ChangeScope;
    use super::*;

    #[test]
    fn a_change_for_all_runs_is_not_repeated_for_an_agent() {
        let agent_scope = ChangeScope { agent: Some("codex".into()), directory: None };
        let create_change = |target: &str| AccessChange::from_values("env", target.into(), "bound", "allow");
        let mut diff = PolicyDiff::default();
        diff.add_change(create_change("A"));
        diff.add_change(create_change("A").with_scope(&agent_scope));
        diff.add_change(create_change("B").with_scope(&agent_scope));
        assert_eq!(
            diff.to_text(),
            "env A: bound -> allow\nenv B: bound -> allow [agent codex]\nAccess widens in 2 ways."
        );
        let expected = r#"{"agent":"codex","directory":null,"action":"env","target":"B","old":{"verdict":"bound"},"new":{"verdict":"allow"}}"#;
        assert_eq!(diff.to_json()["widenings"][1].to_string(), expected);
    }

    #[test]
    fn code_spans_escape_backticks_and_pipes() {
        assert_eq!(format_code_span(r"a``b|c\|"), r"``` a``b\|c\ \| ```");
    }
}
