//! Selects and reads the stored run logs for `sandrun log`.

use super::error::AnalysisError;
use crate::config::run_paths::RunPaths;
use crate::output::print_diagnostic;
use crate::run_log::format::{LogEvent, LogLine};
use crate::run_log::store::{self, StoredLog};
use crate::text::{Escaped, escape};
use serde::Serialize;
use std::io::{BufRead, BufReader};

/// A row of `sandrun log --list`.
#[derive(Serialize)]
pub struct RunListing {
    pub id: String,
    pub started: String,
    pub workspace: String,
    pub command: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunLogStatus {
    /// The run is active, and has logged no end event.
    Running,
    Complete,
    /// The run has ended, but its start event, its end event or another line is missing or malformed.
    Truncated,
}

pub struct ParsedRunLog {
    pub lines: Vec<LogLine>,
    pub status: RunLogStatus,
}

impl ParsedRunLog {
    /// `is_running` must be determined before `text` is read. Otherwise a run that ends in between looks truncated.
    pub fn from_text(text: &str, is_running: bool) -> Result<Self, AnalysisError> {
        let lines = store::parse_log(text).map_err(AnalysisError::InvalidRunLog)?;
        let has_start = matches!(lines.first(), Some(LogLine { event: LogEvent::Start(_), .. }));
        let has_end = matches!(lines.last(), Some(LogLine { event: LogEvent::End(_), .. }));
        let status = if is_running && !has_end {
            RunLogStatus::Running
        } else if is_running || has_start && has_end && lines.len() == text.lines().count() {
            RunLogStatus::Complete
        } else {
            RunLogStatus::Truncated
        };
        Ok(Self { lines, status })
    }
}

/// Lists the runs of every workspace, oldest first.
pub fn list_logged_runs(run_paths: &RunPaths) -> Vec<RunListing> {
    store::list_logs(run_paths).iter().rev().filter_map(read_run_listing).collect()
}

/// Reads the newest run log whose id starts with `id_prefix`, or without a prefix the workspace's newest.
pub fn read_run_log(run_paths: &RunPaths, id_prefix: Option<&str>) -> Result<ParsedRunLog, AnalysisError> {
    let entries = store::list_logs(run_paths);
    let entry = match id_prefix {
        Some(prefix) => entries
            .iter()
            .find(|entry| entry.run_id.starts_with(prefix))
            .ok_or_else(|| AnalysisError::UnknownRunId(prefix.into()))?,
        None => find_workspace_entry(&entries, &escape(&run_paths.workspace)).ok_or(AnalysisError::NoRunLog)?,
    };
    let is_running = entry.is_running();
    let text =
        store::read_text(&entry.path).map_err(|error| AnalysisError::ReadFile { path: entry.path.clone(), error })?;
    ParsedRunLog::from_text(&text, is_running)
}

/// Warns about each newer entry without a start event, because it may also belong to `workspace`.
fn find_workspace_entry<'a>(entries: &'a [StoredLog], workspace: &str) -> Option<&'a StoredLog> {
    for entry in entries {
        match read_run_listing(entry) {
            Some(listing) if listing.workspace == workspace => return Some(entry),
            None if !entry.is_running() => print_diagnostic(format_args!(
                "warning: the log of the later run {} has no readable start event",
                Escaped(&entry.run_id)
            )),
            _ => {}
        }
    }
    None
}

/// Reads only the first line. Returns `None` unless it is a start event.
fn read_run_listing(entry: &StoredLog) -> Option<RunListing> {
    let first_line = BufReader::new(std::fs::File::open(&entry.path).ok()?).lines().next()?.ok()?;
    let LogLine { event: LogEvent::Start(start), time, .. } = serde_json::from_str(&first_line).ok()? else {
        return None;
    };
    Some(RunListing { id: entry.run_id.clone(), started: time, workspace: start.workspace, command: start.command })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUN_LOG: &str = include_str!("../../tests/fixtures/record-1.jsonl");

    #[test]
    fn a_missing_end_event_is_truncation_only_after_the_run() {
        let get_status = |text: &str, is_running| ParsedRunLog::from_text(text, is_running).unwrap().status;
        let partial_log = &RUN_LOG[..RUN_LOG.len() - 9];
        assert_eq!(get_status(RUN_LOG, false), RunLogStatus::Complete);
        assert_eq!(get_status(partial_log, true), RunLogStatus::Running);
        assert_eq!(get_status(partial_log, false), RunLogStatus::Truncated);
        assert_eq!(get_status(&RUN_LOG.replacen('\n', "\n{\n", 1), false), RunLogStatus::Truncated);
    }
}
