//! Why a run is terminated, and the outcome and exit code that follow from that.

use crate::protocol::messages::ExitStatus;
use crate::run_log::format::RunOutcome;
use bytesize::ByteSize;
use humantime::format_duration;
use std::time::Duration;

/// The exit code of a run that a limit has ended, as with timeout(1).
const EXIT_LIMIT_EXCEEDED: i32 = 124;

/// One key of the policy's `[limits]` table, with its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LimitSetting {
    Timeout(Duration),
    Cpu(Duration),
    Memory(u64),
    Processes(u64),
    FileSize(u64),
    Denials(u64),
}

impl std::fmt::Display for LimitSetting {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Timeout(duration) => write!(formatter, "limits.timeout = {}", format_duration(duration)),
            Self::Cpu(duration) => write!(formatter, "limits.cpu = {}", format_duration(duration)),
            Self::Memory(bytes) => write!(formatter, "limits.memory = {}", ByteSize(bytes)),
            Self::Processes(count) => write!(formatter, "limits.processes = {count}"),
            Self::FileSize(bytes) => write!(formatter, "limits.file_size = {}", ByteSize(bytes)),
            Self::Denials(count) => write!(formatter, "limits.refusals = {count}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum TerminationReason {
    /// `sandrun cancel`.
    Cancelled,
    Timeout(Duration),
    /// Holds the exceeded limit as `limits.KEY = VALUE`.
    Limit(String),
}

impl From<LimitSetting> for TerminationReason {
    fn from(limit: LimitSetting) -> Self {
        Self::Limit(limit.to_string())
    }
}

/// How a run or a sub-run has ended.
#[derive(Debug, PartialEq)]
pub(super) struct RunResult {
    pub outcome: RunOutcome,
    pub exit_code: i32,
    /// The message for the run log and for stderr.
    pub detail: Option<String>,
    /// The broker died before it had reported its last denials and changed paths.
    pub is_incomplete: bool,
}

impl RunResult {
    fn new(outcome: RunOutcome, exit_code: i32, detail: Option<String>) -> Self {
        Self { outcome, exit_code, detail, is_incomplete: false }
    }

    /// `fatal_denial_count` is the number of denials under `--fail-on-deny`, and 0 without that flag.
    pub fn from_exit_status(status: ExitStatus, fatal_denial_count: u64) -> Self {
        match status {
            ExitStatus::Exited(0) if fatal_denial_count > 0 => Self::from_failure(
                1,
                format!("--fail-on-deny: {fatal_denial_count} of the command's requests were denied"),
            ),
            ExitStatus::Exited(exit_code) => Self::new(RunOutcome::Exited, exit_code, None),
            ExitStatus::Signaled(_) => Self::new(RunOutcome::Signaled, status.to_exit_code(), None),
        }
    }

    pub fn from_termination(reason: &TerminationReason) -> Self {
        match reason {
            TerminationReason::Cancelled => {
                let exit_code = ExitStatus::Signaled(libc::SIGTERM).to_exit_code();
                Self::new(RunOutcome::Cancelled, exit_code, Some("the run was cancelled".into()))
            }
            TerminationReason::Timeout(timeout) => {
                let detail = format!("the run was ended by the timeout of {}", format_duration(*timeout));
                Self::new(RunOutcome::Timeout, EXIT_LIMIT_EXCEEDED, Some(detail))
            }
            TerminationReason::Limit(limit) => {
                Self::new(RunOutcome::Limit, EXIT_LIMIT_EXCEEDED, Some(format!("the run was ended by {limit}")))
            }
        }
    }

    pub fn from_failure(exit_code: i32, message: String) -> Self {
        Self::new(RunOutcome::Exited, exit_code, Some(message))
    }

    /// For a run whose processes were killed because its broker or the event loop failed.
    pub fn from_loss(message: String) -> Self {
        Self::new(RunOutcome::Lost, ExitStatus::Signaled(libc::SIGKILL).to_exit_code(), Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn denials_replace_only_a_successful_exit_code() {
        let get_exit_code = |status, denial_count| RunResult::from_exit_status(status, denial_count).exit_code;
        assert_eq!(get_exit_code(ExitStatus::Exited(0), 0), 0);
        assert_eq!(get_exit_code(ExitStatus::Exited(0), 2), 1);
        assert_eq!(get_exit_code(ExitStatus::Exited(3), 2), 3);
        assert_eq!(get_exit_code(ExitStatus::Signaled(libc::SIGINT), 2), 130);
    }

    #[test]
    fn each_termination_reason_has_its_outcome_and_exit_code() {
        for (reason, outcome, exit_code, detail_suffix) in [
            (TerminationReason::Cancelled, RunOutcome::Cancelled, 143, "cancelled"),
            (TerminationReason::Timeout(Duration::from_secs(90)), RunOutcome::Timeout, 124, "timeout of 1m 30s"),
            (LimitSetting::Denials(3).into(), RunOutcome::Limit, 124, "limits.refusals = 3"),
        ] {
            let result = RunResult::from_termination(&reason);
            assert_eq!((result.outcome, result.exit_code), (outcome, exit_code));
            assert!(result.detail.unwrap().ends_with(detail_suffix));
        }
    }
}
