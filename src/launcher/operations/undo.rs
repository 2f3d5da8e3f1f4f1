//! `changes`, `undo` and `checkpoint`, as far as they depend on whether this process is inside a run.

use super::context::{ProcessContext, require_outside_run};
use super::error::OperationError;
use super::live_runs::LiveRuns;
use crate::config::run_paths::RunPaths;
use crate::launcher::sub_run::client::LauncherClient;
use crate::launcher::sub_run::messages::ClientRequest;
use crate::policy::normalize_path;
use crate::sys::symlinks::canonicalize_existing_prefix;
use crate::undo::changes::RunChanges;
use crate::undo::checkpoint::{LiveRun, write_checkpoint};
use std::path::{Path, PathBuf};

/// The journals have the contents of read-denied files, so a process inside a run has no access to them.
pub fn discover_journal_paths(
    operation: &'static str,
    workspace: Option<&Path>,
    context: &ProcessContext,
) -> Result<RunPaths, OperationError> {
    require_outside_run(operation)?;
    let run_paths = context.discover_run_paths(workspace)?;
    if workspace.is_some() {
        return Ok(run_paths);
    }
    // Discovery depends on `.git`, so it misses the workspace of a run that has removed that.
    let directories = run_paths.cwd.ancestors().take_while(|directory| !directory.join(".git").exists());
    for directory in directories.filter(|directory| *directory != run_paths.workspace) {
        let candidate = RunPaths { workspace: directory.into(), ..run_paths.clone() };
        if let Ok(Some(changes)) = RunChanges::select_run(&candidate, None)
            && changes.has_removed(&directory.join(".git"))
        {
            return Ok(context.discover_run_paths(Some(directory))?);
        }
    }
    Ok(run_paths)
}

/// Converts a path argument to the form that a journal has. A symlink in the workspace is not followed, because the
/// run can have put it in the place of a directory.
pub fn resolve_undo_path(run_paths: &RunPaths, path: &Path) -> PathBuf {
    let path = normalize_path(&run_paths.cwd.join(path));
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !path.starts_with(&run_paths.workspace) => {
            canonicalize_existing_prefix(parent).join(name)
        }
        _ => path,
    }
}

/// Creates the checkpoint `name`, or moves it to now. Inside a run, that run's launcher does it.
pub fn create_checkpoint(name: &str, workspace: Option<&Path>, context: &ProcessContext) -> Result<(), OperationError> {
    if let Some(client) = LauncherClient::connect() {
        let reply: Result<(), String> = client.send_request(&ClientRequest::CreateCheckpoint(name.into()))?;
        return reply.map_err(OperationError::CheckpointRejected);
    }
    let runs = LiveRuns::open("`checkpoint`", context)?.describe_runs().into_iter();
    let live_runs = Vec::from_iter(runs.map(|run| LiveRun { run_id: run.id, launcher_pid: run.pid as i32 }));
    Ok(write_checkpoint(&context.discover_run_paths(workspace)?, name, &live_runs, false)?)
}
