//! The process state that every operation starts from.

use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::run_paths::RunPaths;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::sub_run::client::LauncherClient;
use crate::text::Escaped;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct ProcessContext {
    pub cwd: PathBuf,
    pub env: Environment,
}

impl ProcessContext {
    pub fn from_current_process() -> Result<Self, LaunchError> {
        let cwd = std::env::current_dir().context("get the working directory")?;
        log::debug!("working directory: {}", Escaped(&cwd));
        Ok(Self { cwd, env: std::env::vars_os().collect() })
    }

    /// `workspace` is the value of `--workspace`.
    pub fn discover_run_paths(&self, workspace: Option<&Path>) -> Result<RunPaths, ConfigError> {
        RunPaths::discover(&self.cwd, workspace, &self.env)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{operation} does not work inside a run; use another terminal")]
pub struct InsideRunError {
    operation: &'static str,
}

/// Rejects an `operation` that acts with the user's authority if this process is inside a run.
pub fn require_outside_run(operation: &'static str) -> Result<(), InsideRunError> {
    match LauncherClient::connect() {
        Some(_) => Err(InsideRunError { operation }),
        None => Ok(()),
    }
}
