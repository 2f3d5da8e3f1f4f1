//! Writes the events of one run to its log file, the `--log` file and the end hook.

use crate::config::run_paths::RunPaths;
use crate::run_log::format::{EndEvent, LogEvent};
use crate::run_log::line_writer::{LineWriter, LineWriterState};
use crate::run_log::paths::{format_file_name, get_archive_directory, get_live_directory};
use crate::run_log::redact::LogRedactor;
use crate::sys;
use crate::text::{escape, raw_path};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// After this many bytes of events, further decisions are only counted.
const MAX_EVENT_BYTES: usize = 2 << 20;

/// An open run log. The launcher and the broker share its `flock`, so the run is live exactly while it is locked.
pub struct RunLog {
    run_id: String,
    path: PathBuf,
    /// The file at `path`.
    state_file: LineWriter,
    /// The `--log` file.
    user_file: Option<LineWriter>,
    /// Receives only the end event.
    end_hook_pipe: Option<File>,
    redactor: LogRedactor,
    /// The bytes written so far, excluding the start event.
    event_byte_count: usize,
}

/// A [`RunLog`] without its descriptors and secret values, for passing across an `execve`.
#[derive(Serialize, Deserialize)]
pub struct ExportedRunLog {
    run_id: String,
    #[serde(with = "raw_path")]
    path: PathBuf,
    state_file: LineWriterState,
    user_file: Option<LineWriterState>,
}

impl RunLog {
    /// Creates and locks the log file of the run `run_paths.run_id`.
    pub fn create(
        run_paths: &RunPaths,
        secret_values: &[String],
        user_file: Option<LineWriter>,
        end_hook_pipe: Option<File>,
    ) -> io::Result<Self> {
        let directory = get_live_directory(run_paths);
        let path = directory.join(format_file_name(SystemTime::now(), &run_paths.run_id));
        sys::create_private_directory(&run_paths.state)?;
        let create_file = || File::options().append(true).create_new(true).mode(0o600).open(&path);
        let file = create_file().or_else(|_| sys::create_private_directory(&directory).and_then(|()| create_file()))?;
        file.lock()?;
        let run_log = Self::from_locked_file(run_paths.run_id.clone(), path, file);
        Ok(Self { user_file, end_hook_pipe, redactor: LogRedactor::new(secret_values), ..run_log })
    }

    pub(super) fn from_locked_file(run_id: String, path: PathBuf, file: File) -> Self {
        Self {
            state_file: LineWriter::new(file, format!("the log of run {run_id}")),
            run_id,
            path,
            user_file: None,
            end_hook_pipe: None,
            redactor: LogRedactor::default(),
            event_byte_count: 0,
        }
    }

    /// Splits a log that has only its start event into the arguments of [`Self::import`].
    pub fn export(self) -> (ExportedRunLog, Vec<OwnedFd>) {
        let (state_fd, state_file) = self.state_file.into_parts();
        let (user_fd, user_file) = self.user_file.map(LineWriter::into_parts).unzip();
        let fds = [state_fd].into_iter().chain(user_fd).chain(self.end_hook_pipe).map(OwnedFd::from).collect();
        (ExportedRunLog { run_id: self.run_id, path: self.path, state_file, user_file }, fds)
    }

    /// Reverses [`Self::export`]. Returns `None` if `fds` has too few descriptors.
    pub fn import(exported: ExportedRunLog, fds: Vec<OwnedFd>, secret_values: &[String]) -> Option<Self> {
        let mut files = fds.into_iter().map(File::from);
        let state_file = LineWriter::from_parts(files.next()?, exported.state_file);
        let user_file = match exported.user_file {
            Some(state) => Some(LineWriter::from_parts(files.next()?, state)),
            None => None,
        };
        Some(Self {
            run_id: exported.run_id,
            path: exported.path,
            state_file,
            user_file,
            end_hook_pipe: files.next(),
            redactor: LogRedactor::new(secret_values),
            event_byte_count: 0,
        })
    }

    /// Whether all further events but the end event are dropped.
    pub fn is_full(&self) -> bool {
        self.event_byte_count > MAX_EVENT_BYTES
    }

    /// Appends `event`. A failed write does not stop the run; [`Self::write_end_event`] reports it.
    pub fn write_event(&mut self, event: &LogEvent) {
        if let LogEvent::End(end_event) = event {
            self.write_end_event(&mut end_event.clone());
        } else if !self.is_full() {
            let line = self.format_redacted_line(event);
            if !matches!(event, LogEvent::Start(_)) {
                self.event_byte_count += line.len();
            }
            self.state_file.append_line(&line);
            if let Some(user_file) = &mut self.user_file {
                user_file.append_line(&line);
            }
        }
    }

    /// Appends the last line. Returns an error message for each file that has lost a line, and updates `event` to match.
    pub fn write_end_event(&mut self, event: &mut EndEvent) -> Vec<String> {
        let mut line = self.format_end_line(event);
        let is_in_state_file = self.state_file.append_line(&line);
        if !is_in_state_file {
            line = self.format_end_line(event);
        }
        let is_in_user_file = self.user_file.as_mut().is_none_or(|file| file.append_line(&line));
        if !is_in_state_file || !is_in_user_file {
            // The failure has changed the exit status. A line without the changed paths may still fit on a full disk.
            let previous_length = line.len();
            line = self.format_end_line(event);
            let short_line = self.format_redacted_line(&LogEvent::End(EndEvent {
                changed: Vec::new(),
                hosts: Vec::new(),
                ..event.clone()
            }));
            let needs_line = !is_in_state_file || self.state_file.remove_last_bytes(previous_length);
            if needs_line && !self.state_file.append_line(&line) {
                self.state_file.append_line(&short_line);
            }
            if !is_in_user_file && let Some(user_file) = &mut self.user_file {
                user_file.append_line(&short_line);
            }
        }
        if let Some(pipe) = &mut self.end_hook_pipe
            && let Err(error) = pipe.write_all(line.as_bytes())
        {
            log::debug!("cannot pass the end event to the end hook: {error}");
        }
        self.describe_errors()
    }

    /// Returns the error message for a failed write to the `--log` file.
    pub fn describe_user_file_error(&self) -> Option<String> {
        self.user_file.as_ref()?.describe_error()
    }

    /// Returns the lines written so far, or an error message.
    pub fn read_contents(&self) -> String {
        std::fs::read_to_string(&self.path).unwrap_or_else(|error| escape(error.to_string()))
    }

    /// Moves a log that has its end event out of the live directory, and closes its files.
    pub fn archive(self, run_paths: &RunPaths) {
        let destination = get_archive_directory(run_paths).join(self.path.file_name().unwrap_or_default());
        if let Err(error) = std::fs::rename(&self.path, destination) {
            log::debug!("cannot archive the log of run {}: {error}", self.run_id);
        }
    }

    fn describe_errors(&self) -> Vec<String> {
        self.describe_user_file_error().into_iter().chain(self.state_file.describe_error()).collect()
    }

    /// Formats `event`, after updating it for the writes that have failed so far.
    fn format_end_line(&self, event: &mut EndEvent) -> String {
        if let Some(message) = self.describe_errors().first() {
            event.truncated = true;
            event.mark_write_failure(message);
        }
        self.format_redacted_line(&LogEvent::End(event.clone()))
    }

    fn format_redacted_line(&self, event: &LogEvent) -> String {
        let line = event.format_line(&self.run_id);
        if !self.redactor.may_contain_secret(&line) {
            return line;
        }
        let mut redacted_event = event.clone();
        self.redactor.redact_event(&mut redacted_event);
        redacted_event.format_line(&self.run_id)
    }
}
