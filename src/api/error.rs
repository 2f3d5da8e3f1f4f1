//! The library's error type.

use crate::analysis::why::QueryError;
use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::text::Escaped;
use std::io;
use std::path::PathBuf;

/// Why a policy did not load, an action could not be evaluated, or a command could not be built.
///
/// A launch happens in the command's own process, so its failure is exit status 125 and not an `Error`.
///
/// ```
/// use sandrun::{ConfigErrorKind, Error, Sandbox};
///
/// match Sandbox::builder(".").deny("./.env").load() {
///     Err(Error::Policy { kind: ConfigErrorKind::InvalidRule, message, .. }) => eprintln!("{message}"),
///     result => panic!("expected an invalid rule, got {result:?}"),
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The directory passed to [`Sandbox::builder`](crate::Sandbox::builder) cannot be resolved.
    #[error("{}: {error}", Escaped(.path))]
    #[non_exhaustive]
    Directory {
        /// The directory, as it was passed.
        path: PathBuf,
        /// The error from canonicalizing `path`.
        error: io::Error,
    },
    /// A policy file, rule or option is invalid.
    #[error("{message}")]
    #[non_exhaustive]
    Policy {
        /// The category of the failure.
        kind: ConfigErrorKind,
        /// The display path of the policy file, or the flag of a [`Builder`](crate::Builder) method, such as `--deny`.
        file: Option<String>,
        /// The line in `file`, counted from 1.
        line: Option<u32>,
        /// The complete message, including the file and line.
        message: String,
    },
    /// The text of [`Action::Run`](crate::Action::Run) is empty, or has an unclosed quote.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidCommandLine {
        /// Describes the syntax error.
        message: String,
    },
    /// The text of [`Action::Net`](crate::Action::Net) is not `HOST` or `HOST:PORT`, or that of an HTTP request
    /// or a push is invalid.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidEndpoint {
        /// Describes the syntax error.
        message: String,
    },
    /// An undo changed nothing, because paths have changed since the run.
    #[error("{} paths were also changed outside the run", .paths.len())]
    #[non_exhaustive]
    UndoConflict {
        /// The absolute paths.
        paths: Vec<PathBuf>,
    },
    /// The run, checkpoint or path is unknown, or the undo journal cannot be used.
    #[error("{message}")]
    #[non_exhaustive]
    Undo {
        /// Describes the cause.
        message: String,
    },
    /// [`init`](crate::init) has not been called.
    #[error("call sandrun::init() first in main")]
    NotInitialized,
    /// The socket pair or the thread for the approval callback cannot be created.
    #[error("cannot set up the approval callback: {0}")]
    ApprovalChannel(io::Error),
}

// These are not `From` implementations, which would put the private error types in the public interface.
impl Error {
    pub(super) fn from_config_error(error: ConfigError) -> Self {
        let location = error.location();
        Self::Policy {
            kind: error.kind(),
            file: location.map(|source| source.file.to_string()),
            line: location.map(|source| source.line).filter(|line| *line > 0),
            message: error.to_string(),
        }
    }

    pub(super) fn from_query_error(error: QueryError) -> Self {
        let message = error.to_string();
        match error {
            QueryError::EndpointIsUrl
            | QueryError::InvalidEndpoint(_)
            | QueryError::InvalidRequest
            | QueryError::InvalidPush
            | QueryError::RejectedRequest(_) => Self::InvalidEndpoint { message },
            QueryError::UnclosedQuote | QueryError::EmptyCommandLine | QueryError::InvalidToolArgument(_) => {
                Self::InvalidCommandLine { message }
            }
        }
    }
}
