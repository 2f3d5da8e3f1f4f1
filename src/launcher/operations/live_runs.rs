//! The client side of the control sockets: lists live runs, and sends a command to one.

use super::context::{ProcessContext, require_outside_run};
use super::error::OperationError;
use crate::config::run_paths::RunPaths;
use crate::launcher::approval::answer::{Answer, Pending};
use crate::launcher::cleanup::clean_up_lost_runs;
use crate::launcher::control::socket::{self, Command, RunDescription};
use crate::output::print_diagnostic;
use crate::text::{Escaped, escape};
use std::io;

/// A control command was not delivered, or was rejected.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("no live run has an id that starts with {}; see `sandrun ps`", Escaped(.id_prefix))]
    UnknownRun { id_prefix: String },
    #[error("the ids of {count} live runs start with {}; give a longer prefix", Escaped(.id_prefix))]
    AmbiguousRun { id_prefix: String, count: usize },
    #[error("this workspace has {count} live runs; name one by its id in `sandrun ps`")]
    NoSingleRun { count: usize },
    #[error("run {} does not respond: {error}", Escaped(.run_id))]
    NoResponse { run_id: String, error: io::Error },
    /// The launcher's own error message.
    #[error("{}", Escaped(.message))]
    Rejected { message: String },
}

/// The current user's live runs.
pub struct LiveRuns {
    run_paths: RunPaths,
}

impl LiveRuns {
    /// Removes the sockets of killed runs first. `operation` names the subcommand in an error.
    pub fn open(operation: &'static str, context: &ProcessContext) -> Result<Self, OperationError> {
        require_outside_run(operation)?;
        let run_paths = context.discover_run_paths(None)?;
        clean_up_lost_runs(&run_paths);
        Ok(Self { run_paths })
    }

    /// Returns the runs that respond, oldest first.
    pub fn describe_runs(&self) -> Vec<RunDescription> {
        let mut runs = Vec::new();
        for run_id in socket::list_run_ids(&self.run_paths) {
            match socket::send_command(&self.run_paths, &run_id, &Command::Describe) {
                Ok(response) => runs.extend(response.ok()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    print_diagnostic(format_args!("run {} does not respond; it may be stopped", Escaped(run_id)));
                }
                Err(error) => log::debug!("skipping run {}: {error}", Escaped(run_id)),
            }
        }
        runs.sort_by(|left, right| (&left.started, left.pid).cmp(&(&right.started, right.pid)));
        runs
    }

    /// Returns the id of the only live run of the current workspace.
    pub fn find_workspace_run(&self) -> Result<String, ControlError> {
        let workspace = escape(&self.run_paths.workspace);
        match &Vec::from_iter(self.describe_runs().into_iter().filter(|run| run.workspace == workspace))[..] {
            [run] => Ok(run.id.clone()),
            runs => Err(ControlError::NoSingleRun { count: runs.len() }),
        }
    }

    pub fn list_pending_requests(&self) -> Vec<Pending> {
        self.describe_runs().into_iter().flat_map(|run| run.pending).collect()
    }

    /// `request_id` has the form `RUN-NUMBER`.
    pub fn answer_request(&self, request_id: &str, answer: Answer) -> Result<(), ControlError> {
        let run_id = request_id.split('-').next().unwrap_or_default();
        self.send_command(run_id, &Command::Answer { id: request_id.into(), answer })
    }

    /// Sends `command` to the only live run whose id starts with `id_prefix`.
    pub fn send_command(&self, id_prefix: &str, command: &Command) -> Result<(), ControlError> {
        let mut run_ids = socket::list_run_ids(&self.run_paths);
        run_ids.retain(|run_id| !id_prefix.is_empty() && run_id.starts_with(id_prefix));
        let run_id = match &run_ids[..] {
            [run_id] => run_id,
            [] => return Err(ControlError::UnknownRun { id_prefix: id_prefix.into() }),
            _ => return Err(ControlError::AmbiguousRun { id_prefix: id_prefix.into(), count: run_ids.len() }),
        };
        let response = socket::send_command(&self.run_paths, run_id, command)
            .map_err(|error| ControlError::NoResponse { run_id: run_id.clone(), error })?;
        response.map(drop).map_err(|error| ControlError::Rejected { message: error.to_string() })
    }
}
