//! Formats the events of a run log as text.

use crate::policy::Verdict;
use crate::run_log::format::{EndEvent, LogEvent, LogLine, RunOutcome};
use crate::text::format_count;

const MAX_LISTED_PATHS: usize = 50;

/// Returns the lines that `sandrun log` prints. The text in a run log is already escaped.
pub fn summarize_run_log(log_lines: &[LogLine]) -> Vec<String> {
    let mut summary = Vec::new();
    let mut workspace_prefix = String::new();
    for LogLine { event, run, time } in log_lines {
        // The HH:MM:SS part of an RFC 3339 timestamp.
        let time_of_day = time.get(11..19).unwrap_or_default();
        match event {
            LogEvent::Start(start) => {
                workspace_prefix = format!("{}/", start.workspace);
                summary.push(format!("run {run}, started {time}"));
                summary.push(format!("  {}", start.command));
                summary.push(format!("  in {}, profile {}", start.workspace, start.profiles.join(" and ")));
            }
            LogEvent::Decision { verdict, action, target, rule, source, program, advice, by, reason, .. } => {
                let verb = match verdict {
                    Verdict::Allow => "approved",
                    Verdict::Ask => "asked",
                    Verdict::Deny => "denied",
                };
                let mut reasons = Vec::new();
                if let (Some(rule), Some(source)) = (rule, source) {
                    reasons.push(format!("{rule} ({source}){}", action.get_strength_suffix()));
                }
                reasons.extend(by.iter().map(|approver| format!("answered by {approver}")));
                let is_unmatched_ask = *verdict == Verdict::Ask && rule.is_none();
                reasons.extend(advice.clone().filter(|_| *verdict == Verdict::Deny || is_unmatched_ask));
                reasons
                    .extend(reason.iter().filter(|_| *verdict == Verdict::Ask).map(|text| format!("reason: {text}")));
                let target = target.strip_prefix(&workspace_prefix).unwrap_or(target);
                let action = action.as_str();
                summary.push(format!("{time_of_day} {verb} {action} {target} ({program}): {}", reasons.join("; ")));
            }
            LogEvent::RuleChange { change, rule } => summary.push(format!("{time_of_day} {change} {rule}")),
            LogEvent::End(end) => summary.extend(summarize_end_event(time_of_day, end)),
        }
    }
    summary
}

fn summarize_end_event(time_of_day: &str, end: &EndEvent) -> Vec<String> {
    let outcome = match (end.outcome, &end.detail, end.code) {
        (RunOutcome::Lost, Some(detail), _) => format!("lost: {detail}"),
        (_, Some(detail), _) => detail.clone(),
        (RunOutcome::Signaled, _, Some(code)) => format!("ended by signal {}", code - 128),
        (_, _, code) => format!("exited with {}", code.unwrap_or_default()),
    };
    let changed_count = end.changed.len();
    let mut summary =
        vec![format!("{time_of_day} {outcome}; {} denied, {changed_count} paths changed", end.denial_count)];
    summary.extend(end.changed.iter().take(MAX_LISTED_PATHS).map(|path| format!("  {path}")));
    if changed_count > MAX_LISTED_PATHS {
        summary.push(format!("  and {} more; see --json", changed_count - MAX_LISTED_PATHS));
    }
    summary.extend(end.hosts.iter().map(|usage| {
        let mut line = format!("reached {}: {}", usage.host, format_count(usage.connections as usize, "connection"));
        if usage.requests > 0 {
            line += &format!(", {}", format_count(usage.requests as usize, "request"));
        }
        line
    }));
    if end.truncated {
        summary.push("The run log is incomplete: it reached its size limit, or a write failed.".into());
    }
    summary
}
