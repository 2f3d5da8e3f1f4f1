//! Collects what a run does, for its run log.

use crate::launcher::termination::RunResult;
use crate::protocol::host_usage::{HostUsage, HostUsageTable, MAX_LOGGED_HOSTS};
use crate::run_log::format::{EndEvent, LogEvent, MAX_CHANGED_PATH_BYTES, MAX_CHANGED_PATHS};
use crate::run_log::writer::RunLog;
use std::collections::BTreeSet;

pub(super) struct RunRecorder {
    run_log: RunLog,
    changed_paths: BTreeSet<String>,
    changed_path_bytes: usize,
    reached_hosts: HostUsageTable,
    is_incomplete: bool,
}

impl RunRecorder {
    pub fn new(run_log: RunLog) -> Self {
        Self {
            run_log,
            changed_paths: BTreeSet::new(),
            changed_path_bytes: 0,
            reached_hosts: HostUsageTable::default(),
            is_incomplete: false,
        }
    }

    pub fn record_event(&mut self, event: &LogEvent) {
        self.run_log.write_event(event);
    }

    pub fn read_log_contents(&self) -> String {
        self.run_log.read_contents()
    }

    pub fn add_changed_paths(&mut self, paths: Vec<String>) {
        for path in paths {
            let path_length = path.len();
            if !self.has_too_many_paths() && self.changed_paths.insert(path) {
                self.changed_path_bytes += path_length;
            }
        }
    }

    pub fn add_reached_hosts(&mut self, hosts: Vec<HostUsage>) {
        for usage in hosts {
            self.reached_hosts.add_usage(usage);
        }
    }

    /// Records that the end event lacks the hosts of a proxy that has failed.
    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    /// Returns the run log, and the end event that the caller must write to it.
    pub fn into_end_event(mut self, result: RunResult, denial_count: u64) -> (RunLog, EndEvent) {
        let end_event = EndEvent {
            outcome: result.outcome,
            code: Some(result.exit_code),
            detail: result.detail,
            denial_count,
            truncated: result.is_incomplete
                || self.run_log.is_full()
                || self.has_too_many_paths()
                || self.is_incomplete
                || self.reached_hosts.is_overflowing(),
            hosts: self.reached_hosts.take_usage().into_iter().take(MAX_LOGGED_HOSTS).collect(),
            changed: self.changed_paths.into_iter().take(MAX_CHANGED_PATHS).collect(),
        };
        (self.run_log, end_event)
    }

    fn has_too_many_paths(&self) -> bool {
        self.changed_paths.len() > MAX_CHANGED_PATHS || self.changed_path_bytes > MAX_CHANGED_PATH_BYTES
    }
}
