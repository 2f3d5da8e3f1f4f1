//! Failures of the selftest itself, as opposed to attempts that succeed while confined.

use crate::config::error::ConfigError;
use crate::launcher::operations::InsideRunError;
use crate::plan::PlanError;
use crate::text::Escaped;
use std::ffi::OsString;
use std::io;
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
pub enum SelftestError {
    #[error("selftest takes no arguments")]
    UnexpectedArguments,
    #[error("selftest has no attempt named `{}`", Escaped(.0))]
    UnknownAttempt(OsString),
    #[error("cannot create the selftest fixture: {0}")]
    CreateFixture(io::Error),
    #[error("invalid selftest targets: {0}")]
    InvalidTargets(#[from] serde_json::Error),
    #[error("a confined command cannot {control}: {error}; see `sandrun doctor`")]
    ControlFailed { control: &'static str, error: String },
    #[error("the probe for `{attempt}` did not complete ({status}): {}", Escaped(.stderr))]
    ProbeFailed { attempt: &'static str, status: ExitStatus, stderr: String },
    #[error(transparent)]
    InsideRun(#[from] InsideRunError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
