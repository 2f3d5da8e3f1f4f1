//! The errors that stop a run before its command starts.

use crate::broker::descriptors::DescriptorError;
use crate::config::error::ConfigError;
use crate::launcher::hooks::host_command::HostCommandError;
use crate::launcher::proxy_host::SecretSourceError;
use crate::plan::PlanError;
use crate::policy::Citation;
use crate::text::Escaped;
use std::fmt::Display;
use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("cannot {operation}: {}", Escaped(.source.to_string()))]
    Io { operation: String, source: io::Error },
    #[error(transparent)]
    Descriptor(#[from] DescriptorError),
    #[error("cannot use {flag}: {source}")]
    UnsafeHook { flag: &'static str, source: HostCommandError },
    #[error(transparent)]
    SecretSource(#[from] Box<SecretSourceError>),
    #[error("--approver is empty, and would approve every request")]
    EmptyApprover,
    /// `--strict` found a skipped or untrusted policy entry. Holds the formatted diagnostic.
    #[error("--strict: {0}")]
    StrictDiagnostic(String),
    #[error("{0} needs the broker, which writes the undo journal; remove --kernel-only")]
    UndoWithoutBroker(&'static str),
    #[error("--strict: {0} is not enforced")]
    UnenforcedRule(Citation),
    #[error("cannot write the log {}: the path is a symlink; pass its target to --log", Escaped(.0))]
    LogIsSymlink(PathBuf),
    #[error("cannot write the log {}: the path contains a symlink that a run could have created", Escaped(.0))]
    LogBehindUntrustedSymlink(PathBuf),
    #[error("cannot write the log {}: the path is a socket, or a FIFO without a reader", Escaped(.0))]
    LogWithoutReader(PathBuf),
    /// The start event could not be written to the `--log` file. Holds the formatted message.
    #[error("{0}")]
    LogWriteFailed(String),
    #[error("--workspace must be the outer run's workspace; narrow a sub-run with --profile empty and --allow")]
    SubRunWorkspace,
    #[error("{0} is for the outermost run, which answers the asks and writes the run log of all its sub-runs")]
    OutermostOnlyFlag(&'static str),
    #[error("a run can have {max_count} sub-runs at once, nested {max_depth} deep")]
    TooManySubRuns { max_count: usize, max_depth: usize },
    #[error("a sub-run's TMPDIR must be an entry of its parent's TMPDIR, got {}", Escaped(.0))]
    SubRunTempDirectory(PathBuf),
    #[error("a sub-run's working directory must be absolute, got {}", Escaped(.0))]
    SubRunWorkingDirectory(PathBuf),
    #[error("a sub-run needs stdin, stdout and stderr, but descriptor {0} is missing")]
    SubRunStdio(i32),
    #[error("cannot connect to the launcher of the outer run")]
    OuterRunUnreachable,
    #[error("this run has no sub-run for an agent's tools")]
    NoToolRun,
}

/// Converts an I/O error to [`LaunchError::Io`].
pub trait IoContext<T> {
    /// `operation` completes the message "cannot ...".
    fn context(self, operation: impl Display) -> Result<T, LaunchError>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, operation: impl Display) -> Result<T, LaunchError> {
        self.map_err(|error| LaunchError::Io { operation: operation.to_string(), source: error.into() })
    }
}
