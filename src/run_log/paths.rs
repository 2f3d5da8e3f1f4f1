//! The directories and file names of run logs.

use crate::config::run_paths::RunPaths;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

/// Holds the logs that have an end event.
pub(super) fn get_archive_directory(run_paths: &RunPaths) -> PathBuf {
    run_paths.state.join("runs")
}

/// Holds the logs of running runs, and of lost runs until they are recovered.
pub(super) fn get_live_directory(run_paths: &RunPaths) -> PathBuf {
    run_paths.state.join("runs/live")
}

/// Formats `MICROSECONDS-RUN_ID.jsonl`, so that names sort by start time.
pub(super) fn format_file_name(start_time: SystemTime, run_id: &str) -> String {
    let microseconds = start_time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
    format!("{microseconds:016}-{run_id}.jsonl")
}

/// Returns the start time and the run id.
pub(super) fn parse_file_name(name: &str) -> Option<(SystemTime, &str)> {
    let (microseconds, run_id) = name.strip_suffix(".jsonl")?.split_once('-')?;
    Some((SystemTime::UNIX_EPOCH + Duration::from_micros(microseconds.parse().ok()?), run_id))
}
