//! The error type of the analysis subcommands.

use crate::config::error::ConfigError;
use crate::git::client::GitError;
use crate::text::Escaped;
use std::io;
use std::path::PathBuf;

/// Its `Display` output is escaped.
#[derive(Debug, thiserror::Error)]
pub enum AnalysisError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Git(#[from] GitError),
    #[error("cannot read {}: {error}", Escaped(.path))]
    ReadFile { path: PathBuf, error: io::Error },
    #[error("cannot write {}: {error}", Escaped(.path))]
    WriteFile { path: PathBuf, error: io::Error },
    #[error("{} is not a project directory; start in a project, or pass --workspace", Escaped(.0))]
    NotAProject(PathBuf),
    #[error("sandrun.toml already exists and was not changed; `sandrun init --print` shows the generated policy")]
    PolicyFileExists,
    #[error("cannot add rules to `{key}` in sandrun.toml; add these manually: {}", Escaped(.rules.join(", ")))]
    UneditableRuleList { key: String, rules: Vec<String> },
    #[error("no run log matches the run id {}; see `sandrun log --list`", Escaped(.0))]
    UnknownRunId(String),
    #[error("no run in this workspace has a run log; see `sandrun log --list`")]
    NoRunLog,
    #[error("cannot parse the run log: {0}")]
    InvalidRunLog(io::Error),
}
