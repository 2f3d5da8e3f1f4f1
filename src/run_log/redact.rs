//! Removes secret values from log events, including their escaped, quoted and truncated forms.

use crate::config::secrets::MIN_SECRET_LENGTH;
use crate::policy::Citation;
use crate::policy::credentials::find_embedded_credentials;
use crate::policy::path::pattern::escape_pattern;
use crate::run_log::format::{EndEvent, LogEvent, StartEvent};
use crate::text::{TRUNCATION_MARKER_SUFFIX, escape, escape_single_quotes};

/// A shorter prefix or suffix of a secret is too likely to match unrelated text.
const MIN_FRAGMENT_LENGTH: usize = 4;
const PLACEHOLDER: &str = "[secret]";

#[derive(Default)]
pub(super) struct LogRedactor {
    /// Each secret in each of its encodings, longest first, because one may contain another.
    encoded_secrets: Vec<String>,
}

impl LogRedactor {
    pub fn new(secret_values: &[String]) -> Self {
        let escaped_values = secret_values.iter().filter(|value| value.len() >= MIN_SECRET_LENGTH).map(escape);
        let mut encoded_secrets: Vec<_> =
            escaped_values.flat_map(|value| [escape_single_quotes(&value), escape_pattern(&value), value]).collect();
        encoded_secrets.sort_unstable_by(|left, right| (right.len(), right).cmp(&(left.len(), left)));
        encoded_secrets.dedup();
        Self { encoded_secrets }
    }

    /// Whether the event that was serialized as `json_line` needs [`Self::redact_event`].
    pub fn may_contain_secret(&self, json_line: &str) -> bool {
        let contains_secret = |secret: &String| {
            let json_string = serde_json::to_string(secret).unwrap_or_default();
            json_line.contains(json_string.trim_matches('"')) || json_line.contains(TRUNCATION_MARKER_SUFFIX)
        };
        !find_embedded_credentials(json_line.as_bytes()).is_empty() || self.encoded_secrets.iter().any(contains_secret)
    }

    /// The patterns list every field, so that a new field does not compile until it is classified here.
    pub fn redact_event(&self, event: &mut LogEvent) {
        let texts: Vec<&mut String> = match event {
            LogEvent::Start(StartEvent {
                command,
                rules,
                version: _,
                sandrun: _,
                pid: _,
                workspace: _,
                tmp: _,
                agent: _,
                profiles: _,
                limits: _,
                undo: _,
                abi: _,
                brokered: _,
                intercepts_reads: _,
            }) => rules
                .values_mut()
                .flatten()
                .flat_map(|Citation { rule, source }| [rule, source])
                .chain([command])
                .collect(),
            LogEvent::Decision {
                target,
                rule,
                program,
                advice,
                verdict: _,
                action: _,
                source: _,
                pid: _,
                ask: _,
                by: _,
                operation: _,
                reason,
            } => [target, program].into_iter().chain(rule).chain(advice).chain(reason).collect(),
            LogEvent::RuleChange { rule, change: _ } => vec![rule],
            LogEvent::End(EndEvent {
                changed,
                hosts,
                outcome: _,
                code: _,
                detail: _,
                denial_count: _,
                truncated: _,
            }) => changed.iter_mut().chain(hosts.iter_mut().map(|usage| &mut usage.host)).collect(),
        };
        for text in texts {
            self.redact_text(text);
        }
    }

    fn redact_text(&self, text: &mut String) {
        for secret in &self.encoded_secrets {
            *text = redact_fragments(&text.replace(secret, PLACEHOLDER), secret);
        }
        // Each range starts and ends at an ASCII byte or at an end of `text`, so `replace_range` cannot panic.
        for range in find_embedded_credentials(text.as_bytes()).into_iter().rev() {
            text.replace_range(range, PLACEHOLDER);
        }
    }
}

/// Redacts a prefix of `secret` before each truncation marker in `text`, and a suffix of `secret` after it.
fn redact_fragments(text: &str, secret: &str) -> String {
    let mut parts: Vec<_> = text.split(TRUNCATION_MARKER_SUFFIX).map(String::from).collect();
    let fragment_lengths = (MIN_FRAGMENT_LENGTH..secret.len().min(text.len())).rev();
    for index in 1..parts.len() {
        let head = &mut parts[index - 1];
        let marker_start = head.rfind('[').unwrap_or(0);
        let mut prefixes = fragment_lengths.clone().filter_map(|length| secret.get(..length));
        if let Some(prefix) = prefixes.find(|prefix| head[..marker_start].ends_with(prefix)) {
            head.replace_range(marker_start - prefix.len()..marker_start, PLACEHOLDER);
        }
        let tail = &mut parts[index];
        let mut suffixes = fragment_lengths.clone().filter_map(|length| secret.get(secret.len() - length..));
        if let Some(suffix) = suffixes.find(|suffix| tail.starts_with(suffix)) {
            tail.replace_range(..suffix.len(), PLACEHOLDER);
        }
    }
    parts.join(TRUNCATION_MARKER_SUFFIX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::truncate_middle;

    const SECRET: &str = "0123456789abcdef";

    #[test]
    fn every_event_kind_is_redacted_in_its_free_text_fields() {
        let lines = [
            r#"{"event":"start","version":1,"sandrun":"0","pid":1,"command":"@","workspace":"/w","tmp":"/t",
                "agent":null,"profiles":[],"rules":{"deny":[{"rule":"@","source":"@"}]},
                "limits":{"timeout":null,"cpu":null},"abi":1,"brokered":true,"reads_routed":true}"#,
            r#"{"event":"decision","verdict":"deny","action":"read","target":"@","rule":"@","pid":1,"program":"@",
                "advice":"@"}"#,
            r#"{"event":"amend","change":"grant","rule":"@"}"#,
            r#"{"event":"end","outcome":"exited","refusals":0,"changed":["@","a/@"],"truncated":false}"#,
        ];
        let redactor = LogRedactor::new(&[SECRET.into()]);
        for line in lines {
            let mut event: LogEvent = serde_json::from_str(&line.replace('@', SECRET)).unwrap();
            assert!(redactor.may_contain_secret(&event.format_line("id")));
            redactor.redact_event(&mut event);
            assert_eq!(event.format_line("id").matches(PLACEHOLDER).count(), line.matches('@').count(), "{line}");
        }
    }

    #[test]
    fn fragments_on_both_sides_of_a_truncation_marker_are_redacted() {
        let mut text = truncate_middle(format!("a{SECRET}{}{SECRET}z", "-".repeat(100)), 20);
        LogRedactor::new(&[SECRET.into()]).redact_text(&mut text);
        assert_eq!(text, format!("a[secret][114{TRUNCATION_MARKER_SUFFIX}[secret]z"));
    }
}
