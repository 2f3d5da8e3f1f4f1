//! The library's counterparts of `sandrun changes` and `sandrun undo`.

use super::error::Error;
use crate::config::run_paths::RunPaths;
use crate::launcher::operations::{require_outside_run, resolve_undo_path};
use crate::undo::changes::{Change, RunChanges};
use crate::undo::session::{UndoEvent, UndoRequest, undo_changes};
use std::io;
use std::path::PathBuf;

/// What [`Sandbox::undo`](crate::Sandbox::undo) restores. Each method corresponds to an argument of `sandrun undo`.
/// The default is the workspace's newest run that changed something.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UndoOptions(UndoRequest);

impl UndoOptions {
    /// Reverses the last undo.
    pub fn redo() -> Self {
        Self(UndoRequest { is_redo: true, ..UndoRequest::default() })
    }

    /// Selects the run whose id starts with `id_prefix`.
    pub fn run(mut self, id_prefix: impl Into<String>) -> Self {
        self.0.run = Some(id_prefix.into());
        self
    }

    /// Restores the state at the checkpoint `name`.
    pub fn to(mut self, name: impl Into<String>) -> Self {
        self.0.checkpoint = Some(name.into());
        self
    }

    /// Restores only the given paths and their descendants. A relative one is relative to the sandbox's directory.
    pub fn path(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.paths.push(path.into());
        self
    }

    /// Checks for conflicts, and changes nothing.
    pub fn dry_run(mut self) -> Self {
        self.0.is_dry_run = true;
        self
    }

    /// Also restores the paths that have changed since the run.
    pub fn force(mut self) -> Self {
        self.0.is_forced = true;
        self
    }
}

/// The result of an undo that was carried out.
#[derive(Debug)]
#[non_exhaustive]
pub struct UndoReport {
    /// The number of paths that were restored, or that a dry run would restore.
    pub restored_count: usize,
    /// The paths that were not restored, with the reason for each.
    pub failures: Vec<(PathBuf, io::Error)>,
}

fn convert_error(error: impl ToString) -> Error {
    Error::Undo { message: error.to_string() }
}

pub(super) fn list_changes(run_paths: &RunPaths, id_prefix: Option<&str>) -> Result<Vec<Change>, Error> {
    require_outside_run("`changes`").map_err(convert_error)?;
    let mut changes = Vec::new();
    if let Some(run_changes) = RunChanges::select_run(run_paths, id_prefix).map_err(convert_error)? {
        let add_change = |change| {
            changes.push(change);
            Ok(())
        };
        run_changes.visit_changes(add_change).map_err(convert_error)?;
    }
    Ok(changes)
}

pub(super) fn run_undo(run_paths: &RunPaths, UndoOptions(mut request): UndoOptions) -> Result<UndoReport, Error> {
    require_outside_run("`undo`").map_err(convert_error)?;
    if request.is_redo && (request.run.is_some() || request.checkpoint.is_some() || !request.paths.is_empty()) {
        return Err(convert_error("a redo takes no run, checkpoint or path"));
    }
    for path in &mut request.paths {
        *path = resolve_undo_path(run_paths, path);
    }
    let (mut conflicts, mut failures) = (Vec::new(), Vec::new());
    let outcome = undo_changes(run_paths, &request, &mut |event| match event {
        UndoEvent::Conflict(path) => conflicts.push(path.into()),
        UndoEvent::Failed(path, error) => failures.push((path.into(), error)),
        UndoEvent::Planned(..) | UndoEvent::Progress { .. } => {}
    });
    match outcome.map_err(convert_error)? {
        outcome if outcome.is_refused => Err(Error::UndoConflict { paths: conflicts }),
        outcome => Ok(UndoReport { restored_count: outcome.path_count.saturating_sub(failures.len()), failures }),
    }
}
