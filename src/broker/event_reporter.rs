//! The broker's reports to the launcher: denials immediately, and changed paths in batches.

use crate::broker::tracee::Tracee;
use crate::config::ecosystems::served_files::is_tolerated_denial;
use crate::config::run_paths::RunPaths;
use crate::policy::{Decision, DecisionReason, Request, Rule, is_beneath};
use crate::protocol::access_event::AccessEvent;
use crate::protocol::channel::Channel;
use crate::protocol::host_usage::{HostUsage, HostUsageTable};
use crate::protocol::messages::{BrokerMessage, ExitStatus, ProcessInfo};
use crate::run_log::format::{MAX_CHANGED_PATH_BYTES, MAX_CHANGED_PATHS};
use crate::sync::lock;
use crate::text::{escape, truncate_middle};
use nix::errno::Errno;
use nix::unistd::{Pid, getsid};
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::fmt::Display;
use std::hash::{BuildHasher, Hash, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

/// The limit on distinct denials, and on changed paths. One more than the run log stores, so that it sees an overflow.
const MAX_DISTINCT_COUNT: usize = MAX_CHANGED_PATHS + 1;
const MAX_CHANGED_PATH_CHARS: usize = 1000;
const MAX_DIAGNOSTIC_CHARS: usize = 300;
/// How long a denied syscall waits for the launcher to print its line.
const DISPLAY_TIMEOUT: Duration = Duration::from_millis(20);
/// As `DISPLAY_TIMEOUT`, for a tool run. A line that follows the command's exit does not reach the model.
const TOOL_DISPLAY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct EventReporter {
    /// Each session is one tool call, whose output needs its own denial lines.
    is_tool_run: bool,
    channel: Arc<Channel>,
    run_paths: RunPaths,
    hasher: RandomState,
    state: Mutex<ReporterState>,
    /// Denials that the launcher has been sent and has not printed yet.
    unacknowledged_count: Mutex<usize>,
    acknowledgement: Condvar,
}

#[derive(Default)]
struct ReporterState {
    /// Hashes of the denials and diagnostics that were sent.
    reported_hashes: FxHashSet<u64>,
    /// Duplicate denials since the last batch.
    repeated_denial_count: u64,
    changed_path_hashes: FxHashSet<u64>,
    /// Escaped, and relative to the workspace.
    changed_paths: Vec<String>,
    changed_path_bytes: usize,
    /// The length of the prefix of `changed_paths` that was sent.
    sent_path_count: usize,
    /// The direct connections since the last batch.
    reached_hosts: HostUsageTable,
    /// A write succeeded for the command, but its staged file was not installed.
    has_dropped_write: bool,
}

impl EventReporter {
    pub fn new(channel: Arc<Channel>, run_paths: RunPaths, is_tool_run: bool) -> Self {
        Self {
            is_tool_run,
            channel,
            run_paths,
            hasher: RandomState::new(),
            state: Mutex::default(),
            unacknowledged_count: Mutex::new(0),
            acknowledgement: Condvar::new(),
        }
    }

    pub fn run_paths(&self) -> &RunPaths {
        &self.run_paths
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// A send fails only if the launcher has exited, and the broker's main thread then ends the run.
    pub fn send_message(&self, message: &BrokerMessage) {
        if let Err(error) = self.channel.send(message, &[]) {
            log::debug!("cannot send a message to the launcher: {error}");
        }
    }

    /// The event for `request`, without process information.
    pub fn create_event(&self, request: Request, decision: Decision) -> AccessEvent {
        AccessEvent::new(request, decision, &self.run_paths)
    }

    /// Adds `path` to the run's changed paths, if it is in the workspace.
    pub fn record_change(&self, path: &Path) {
        if !is_beneath(path, &self.run_paths.workspace) {
            return;
        }
        let hash = self.hasher.hash_one(path.as_os_str());
        let mut state = lock(&self.state);
        let has_capacity =
            state.changed_paths.len() < MAX_DISTINCT_COUNT && state.changed_path_bytes <= MAX_CHANGED_PATH_BYTES;
        if has_capacity && state.changed_path_hashes.insert(hash) {
            let workspace_length = self.run_paths.workspace.as_os_str().len();
            let prefix_length = workspace_length + usize::from(workspace_length > 1);
            let relative = OsStr::from_bytes(path.as_os_str().as_bytes().get(prefix_length..).unwrap_or_default());
            let text = if relative.is_empty() {
                ".".into()
            } else {
                truncate_middle(escape(relative), MAX_CHANGED_PATH_CHARS)
            };
            state.changed_path_bytes += text.len();
            state.changed_paths.push(text);
        }
    }

    /// Reports a denial of the tracee's `request`. A duplicate is only counted.
    pub fn record_denial(&self, tracee: &Tracee, request: Request, decision: Decision) {
        self.record_process_denial(request, decision, || tracee.read_process_info());
    }

    /// As [`Self::record_denial`], for a request that is not an intercepted syscall.
    pub fn record_process_denial(&self, request: Request, decision: Decision, get_process: impl Fn() -> ProcessInfo) {
        if decision.suppress_report || is_tolerated_denial(&self.run_paths, request, decision) {
            return;
        }
        let event = self.create_event(request, decision);
        let is_datagram = matches!(decision.reason, DecisionReason::ExternalDatagram);
        let tool_process = self.is_tool_run.then(&get_process);
        let session = tool_process.as_ref().and_then(|process| getsid(Some(Pid::from_raw(process.pid))).ok());
        if self.mark_reported((&event.target, &event.rule, is_datagram, session)) {
            self.send_denial(event.with_process(tool_process.unwrap_or_else(get_process)));
        } else {
            lock(&self.state).repeated_denial_count += 1;
        }
    }

    /// Waits briefly for the launcher to print the denial, which would otherwise interleave with the command's own
    /// error message.
    pub fn send_denial(&self, event: AccessEvent) {
        *lock(&self.unacknowledged_count) += 1;
        self.send_message(&BrokerMessage::Denied(event));
        let count = lock(&self.unacknowledged_count);
        let timeout = if self.is_tool_run { TOOL_DISPLAY_TIMEOUT } else { DISPLAY_TIMEOUT };
        drop(self.acknowledgement.wait_timeout_while(count, timeout, |count| *count > 0));
    }

    /// Records that the launcher has printed one denial.
    pub fn acknowledge_denial(&self) {
        let mut count = lock(&self.unacknowledged_count);
        *count = count.saturating_sub(1);
        self.acknowledgement.notify_all();
    }

    /// Reports `text` once.
    pub fn report_diagnostic(&self, text: &'static str) {
        if self.mark_reported(text) {
            self.send_message(&BrokerMessage::Diagnostic(text.into()));
        }
    }

    /// Reports, once, why a change to the protected `path` needs an approval.
    pub fn report_validation_failure(&self, path: &Path, error: &impl Display) {
        let reason = error.to_string();
        if self.mark_reported((path, &reason)) {
            let reason = truncate_middle(escape(&reason), MAX_DIAGNOSTIC_CHARS);
            self.send_message(&BrokerMessage::Diagnostic(format!(
                "{} failed validation: {reason}",
                self.format_path(path)
            )));
        }
    }

    /// Explains an EXDEV for a directory rename within the workspace. `mv` then copies, but `git mv` and most
    /// libraries fail. Across the workspace boundary every tool expects EXDEV.
    pub fn report_rename_conflict(&self, source: &Path, destination: &Path, rule: &Rule) {
        let workspace = &self.run_paths.workspace;
        if is_beneath(source, workspace)
            && is_beneath(destination, workspace)
            && self.mark_reported((source, destination))
        {
            self.send_message(&BrokerMessage::Diagnostic(format!(
                "{} can be copied to {}, but not renamed, because of {}",
                self.format_path(source),
                self.format_path(destination),
                rule.to_citation()
            )));
        }
    }

    /// Reports that the rejected contents for `path` were saved at `saved_path`.
    pub fn report_saved_write(&self, path: &Path, saved_path: &Path) {
        self.report_dropped_write(format!(
            "the contents written to {} were rejected, and saved as {}",
            self.format_path(path),
            self.format_path(saved_path)
        ));
    }

    /// Reports a write that succeeded for the command, but that the broker failed to install.
    pub fn report_lost_write(&self, path: &Path, errno: Errno) {
        let path = self.format_path(path);
        self.report_dropped_write(format!("cannot install the contents written to {path}: {}", errno.desc()));
    }

    fn report_dropped_write(&self, notice: String) {
        lock(&self.state).has_dropped_write = true;
        self.send_message(&BrokerMessage::Notice(notice));
    }

    /// Replaces exit status 0 in `message` with 1 if a write was dropped. Call it after `Broker::finish_run`.
    pub fn fail_on_dropped_write(&self, message: BrokerMessage) -> BrokerMessage {
        if !matches!(message, BrokerMessage::Ended(ExitStatus::Exited(0))) || !lock(&self.state).has_dropped_write {
            return message;
        }
        self.send_message(&BrokerMessage::Notice(
            "the run failed, because a file that the command wrote was not installed".into(),
        ));
        BrokerMessage::Ended(ExitStatus::Exited(1))
    }

    pub fn list_changed_paths(&self) -> Vec<String> {
        lock(&self.state).changed_paths.clone()
    }

    /// The messages for the changed paths and duplicate denials since the previous call.
    pub fn drain_pending_reports(&self) -> Vec<BrokerMessage> {
        let mut state = lock(&self.state);
        let mut messages = Vec::new();
        if state.sent_path_count < state.changed_paths.len() {
            messages.push(BrokerMessage::PathsChanged(state.changed_paths[state.sent_path_count..].to_vec()));
            state.sent_path_count = state.changed_paths.len();
        }
        let reached_hosts = state.reached_hosts.take_usage();
        if !reached_hosts.is_empty() {
            messages.push(BrokerMessage::HostsReached(reached_hosts));
        }
        if state.repeated_denial_count > 0 {
            messages.push(BrokerMessage::RepeatedDenials(std::mem::take(&mut state.repeated_denial_count)));
        }
        messages
    }

    /// Counts a connect that does not go through the proxy, for the run log.
    pub fn count_direct_connection(&self, usage: HostUsage) {
        lock(&self.state).reached_hosts.add_usage(usage);
    }

    /// Returns false if `key` was reported before, or if [`MAX_DISTINCT_COUNT`] is reached.
    fn mark_reported(&self, key: impl Hash) -> bool {
        let mut state = lock(&self.state);
        state.reported_hashes.len() < MAX_DISTINCT_COUNT && state.reported_hashes.insert(self.hasher.hash_one(key))
    }

    pub fn format_path(&self, path: &Path) -> String {
        truncate_middle(self.run_paths.format_path(path), MAX_DIAGNOSTIC_CHARS)
    }
}
