//! A checkpoint is a time, and the offset that each live run's journal had then.

use crate::config::run_paths::RunPaths;
use crate::policy::UndoSettings;
use crate::sys::procfs::{list_descendants, list_fd_targets, list_shared_mappings};
use crate::undo::directories::{DirectoryCursor, create_store_directory};
use crate::undo::error::UndoError;
use crate::undo::history::{History, ObjectFlags};
use crate::undo::log::{JournalLog, START_OFFSET, get_current_time};
use crate::undo::store::WorkspaceStore;
use crate::undo::writer::{JournalWriter, OpenFile, Operation};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

const DIRECTORY_NAME: &str = "checkpoints";
const MAX_NAME_LENGTH: usize = 64;
const MAX_LISTED_NAME_COUNT: usize = 10;
const MAX_CHECKPOINT_COUNT: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    /// In nanoseconds since the Unix epoch. A journal that was created later is entirely after the checkpoint.
    pub time: u64,
    /// By run id.
    pub offsets: BTreeMap<String, u32>,
    is_from_run: bool,
}

pub struct LiveRun {
    pub run_id: String,
    pub launcher_pid: i32,
}

fn format_file_name(name: &str) -> Result<String, UndoError> {
    let is_valid = (1..=MAX_NAME_LENGTH).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    is_valid
        .then(|| format!("{DIRECTORY_NAME}/{name}.json"))
        .ok_or_else(|| UndoError::InvalidCheckpointName(name.into()))
}

pub fn read_checkpoint(store: &WorkspaceStore, name: &str) -> Result<Checkpoint, UndoError> {
    store
        .read_json(&format_file_name(name)?)?
        .ok_or_else(|| UndoError::UnknownCheckpoint { name: name.into(), other_names: list_newest_names(store) })
}

fn list_newest_names(store: &WorkspaceStore) -> Vec<String> {
    let entries = store.directory().join(DIRECTORY_NAME).read_dir().into_iter().flatten().flatten();
    let names = BTreeSet::from_iter(entries.filter_map(|entry| {
        let name = entry.file_name().to_str()?.strip_suffix(".json")?.to_owned();
        Some((entry.metadata().ok()?.modified().ok()?, name))
    }));
    names.into_iter().rev().take(MAX_LISTED_NAME_COUNT).map(|(_, name)| name).collect()
}

/// Creates the checkpoint `name`, or moves it to now. `is_from_run` means that a sandboxed process requests it.
pub fn write_checkpoint(
    run_paths: &RunPaths,
    name: &str,
    live_runs: &[LiveRun],
    is_from_run: bool,
) -> Result<(), UndoError> {
    let (store, file_name) = (WorkspaceStore::new(run_paths), format_file_name(name)?);
    let _lock = store.acquire_lock()?;
    let directory = store.directory().join(DIRECTORY_NAME);
    create_store_directory(&directory).map_err(io::Error::from)?;
    if is_from_run {
        match store.read_json::<Checkpoint>(&file_name)? {
            Some(existing) if !existing.is_from_run => return Err(UndoError::ForeignCheckpoint(name.into())),
            None if directory.read_dir()?.count() >= MAX_CHECKPOINT_COUNT => {
                return Err(UndoError::TooManyCheckpoints(MAX_CHECKPOINT_COUNT));
            }
            _ => {}
        }
    }
    let mut checkpoint = Checkpoint { time: get_current_time(), offsets: BTreeMap::new(), is_from_run };
    for run in live_runs {
        let Some(mut log) = store.open_log(&run.run_id)? else { continue };
        // Held until `log` is closed, so that no file is renamed while its descriptor is examined.
        log.acquire_lock()?;
        checkpoint.offsets.insert(run.run_id.clone(), log.start_epoch()?);
        save_open_files(log, &run_paths.workspace, run.launcher_pid)?;
    }
    Ok(store.write_json(&file_name, &checkpoint)?)
}

/// Saves the files that the run can still write through a descriptor or a mapping, with no intercepted syscall.
fn save_open_files(mut log: JournalLog, workspace: &Path, launcher_pid: i32) -> io::Result<()> {
    let list_open_paths = |pid| list_fd_targets(pid).into_iter().chain(list_shared_mappings(pid));
    let open_paths = BTreeSet::from_iter(list_descendants(launcher_pid).into_iter().flat_map(list_open_paths));
    let history = History::load(&mut log, START_OFFSET)?;
    let settings = UndoSettings { max_size: Some(log.header.max_size), ..UndoSettings::default() };
    let writer = JournalWriter::new(log, workspace, settings)?;
    for path in open_paths.iter().filter(|path| path.is_absolute()) {
        let object = history.find_objects(path).current;
        if object.is_some_and(|object| history.has_flag(object, ObjectFlags::OPENED_FOR_WRITING))
            && !history.is_directory(object)
            && let Ok(path_fd) = DirectoryCursor::default().open_path_fd(path)
        {
            let file = OpenFile { path_fd: path_fd.as_fd(), path: Some(path) };
            let transaction = writer.begin_change(Operation::Modify { file, changes_contents: true });
            transaction.map_err(io::Error::other)?.commit_change();
        }
    }
    Ok(())
}

/// Removes the checkpoints from before `time`, to which the workspace can no longer be restored.
pub fn remove_checkpoints_before(store: &WorkspaceStore, time: u64) {
    for entry in store.directory().join(DIRECTORY_NAME).read_dir().into_iter().flatten().flatten() {
        let checkpoint = store.read_json::<Checkpoint>(&format!("{DIRECTORY_NAME}/{}", entry.file_name().display()));
        if checkpoint.is_ok_and(|checkpoint| checkpoint.is_some_and(|checkpoint| checkpoint.time < time)) {
            _ = std::fs::remove_file(entry.path());
        }
    }
}
