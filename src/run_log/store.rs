//! Lists, parses, recovers and prunes the run logs in the state directory.

use crate::config::run_paths::RunPaths;
use crate::output::block_file_size_signal;
use crate::run_log::format::{EndEvent, FORMAT_VERSION, LogEvent, LogLine};
use crate::run_log::paths::{get_archive_directory, get_live_directory, parse_file_name};
use crate::run_log::writer::RunLog;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const MAX_LOG_COUNT: usize = 1000;
pub const MAX_LOG_AGE: Duration = Duration::from_secs(30 * 86_400);
const MAX_TOTAL_BYTES: u64 = 100 << 20;
/// A log is locked just after its creation. For this long an empty, unlocked log is assumed to be new.
const CREATION_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// A run log on disk. Orders by start time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoredLog {
    pub start_time: SystemTime,
    pub run_id: String,
    pub path: PathBuf,
}

impl StoredLog {
    /// Whether a launcher or a broker still holds the file's lock.
    pub fn is_running(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

/// Reads a log file, which a full disk may have truncated inside a UTF-8 sequence.
pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path)?).into())
}

fn scan_directory(directory: &Path) -> impl Iterator<Item = StoredLog> + use<> {
    directory.read_dir().into_iter().flatten().flatten().filter_map(|entry| {
        let file_name = entry.file_name();
        let (start_time, run_id) = parse_file_name(file_name.to_str()?)?;
        Some(StoredLog { start_time, run_id: run_id.into(), path: entry.path() })
    })
}

fn sort_newest_first(logs: impl Iterator<Item = StoredLog>) -> Vec<StoredLog> {
    let mut logs: Vec<_> = logs.collect();
    logs.sort_by(|left, right| right.cmp(left));
    logs
}

/// Returns the live and the archived logs, newest first.
pub fn list_logs(run_paths: &RunPaths) -> Vec<StoredLog> {
    sort_newest_first(
        scan_directory(&get_live_directory(run_paths)).chain(scan_directory(&get_archive_directory(run_paths))),
    )
}

pub fn list_live_run_ids(run_paths: &RunPaths) -> Vec<String> {
    scan_directory(&get_live_directory(run_paths)).filter(StoredLog::is_running).map(|log| log.run_id).collect()
}

/// The fields of a `StartEvent` that are cheap to parse. `rules` is left as raw JSON.
#[derive(Deserialize)]
pub struct LogHeader<'a> {
    pub version: u32,
    pub workspace: String,
    #[serde(borrow)]
    pub rules: &'a RawValue,
    pub brokered: bool,
    #[serde(rename = "reads_routed")]
    pub intercepts_reads: bool,
}

/// Returns the header and the remaining lines, or `None` if the first line is invalid or has a newer format version.
pub fn split_header(text: &str) -> Option<(LogHeader<'_>, impl Iterator<Item = LogLine>)> {
    let (first_line, remainder) = text.split_once('\n')?;
    let header: LogHeader = serde_json::from_str(first_line).ok()?;
    (header.version <= FORMAT_VERSION).then(|| (header, parse_lines(remainder)))
}

/// Skips invalid lines, such as one that a full disk has truncated.
fn parse_lines(text: &str) -> impl Iterator<Item = LogLine> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok())
}

/// Parses a whole log. Fails only if its format version is newer than this release supports.
pub fn parse_log(text: &str) -> io::Result<Vec<LogLine>> {
    #[derive(Deserialize)]
    struct VersionField {
        version: u64,
    }
    match serde_json::from_str(text.lines().next().unwrap_or_default()) {
        Ok(VersionField { version }) if version > FORMAT_VERSION.into() => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("log format {version} is newer than the supported format {FORMAT_VERSION}; upgrade sandrun"),
        )),
        _ => Ok(parse_lines(text).collect()),
    }
}

/// Ends and archives each live log that no process has locked. Calls `clean_up_run` with its run id and TMPDIR.
pub fn recover_lost_logs(run_paths: &RunPaths, clean_up_run: impl Fn(&str, Option<&Path>)) {
    let live_logs = scan_directory(&get_live_directory(run_paths));
    for StoredLog { start_time, run_id, path } in live_logs.filter(|log| log.run_id != run_paths.run_id) {
        let Ok(file) = File::options().append(true).open(&path) else { continue };
        let is_new = file.metadata().is_ok_and(|metadata| metadata.len() == 0)
            && start_time.elapsed().is_ok_and(|age| age < CREATION_GRACE_PERIOD);
        if is_new || file.try_lock().is_err() {
            continue;
        }
        let Ok(text) = read_text(&path) else { continue };
        let Ok(lines) = parse_log(&text) else { continue };
        log::debug!("recovering the log of lost run {run_id}");
        block_file_size_signal();
        if !text.is_empty() && !text.ends_with('\n') {
            // The end event must not be joined to a partial line.
            _ = (&file).write_all(b"\n");
        }
        let temp_directory = lines.iter().find_map(|line| match &line.event {
            LogEvent::Start(start_event) => Some(Path::new(&start_event.tmp)),
            _ => None,
        });
        clean_up_run(&run_id, temp_directory);
        let mut run_log = RunLog::from_locked_file(run_id, path, file);
        if !matches!(lines.last(), Some(LogLine { event: LogEvent::End(_), .. })) {
            run_log.write_end_event(&mut EndEvent::new_abandoned());
        }
        run_log.archive(run_paths);
    }
}

/// Removes the oldest archived logs that exceed the limits on count, age and total size.
pub fn prune_logs(run_paths: &RunPaths) {
    let mut total_bytes = 0;
    for (index, log) in sort_newest_first(scan_directory(&get_archive_directory(run_paths))).iter().enumerate() {
        total_bytes += log.path.metadata().map_or(0, |metadata| metadata.len());
        let is_expired = log.start_time.elapsed().is_ok_and(|age| age > MAX_LOG_AGE);
        if index >= MAX_LOG_COUNT || total_bytes > MAX_TOTAL_BYTES || is_expired {
            _ = std::fs::remove_file(&log.path);
        }
    }
}
