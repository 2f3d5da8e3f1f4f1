//! Copies this workspace's sessions to its store, from a directory that holds the sessions of every project.

use super::files::{self, FileCopy};
use crate::config::preset::state::{SessionImport, StateLayout};
use crate::config::run_config::RunConfig;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A file whose modification time is that of the last import. Older sessions are not imported again,
/// because a run may have deleted them.
const TIMESTAMP_NAME: &str = ".sandrun-imported";
/// File timestamps are coarser than the clock.
const TIMESTAMP_MARGIN: Duration = Duration::from_secs(2);
/// The length of the prefix that is searched for the working directory.
const HEADER_BYTES: u64 = 8192;

pub(super) fn import_sessions(import: &SessionImport, layout: &StateLayout, run_config: &RunConfig) -> io::Result<()> {
    let timestamp_path = layout.store.join(TIMESTAMP_NAME);
    let start_time = SystemTime::now();
    let last_import = get_modification_time(&timestamp_path).unwrap_or(SystemTime::UNIX_EPOCH);
    for session in list_sessions(&layout.real_directory.join(&import.directory), import.depth)? {
        let is_unchanged =
            import.file.is_none() && get_modification_time(&session).is_ok_and(|time| time < last_import);
        if is_unchanged || !read_working_directory(import, &session).is_some_and(|path| layout.is_own_project(&path)) {
            continue;
        }
        let should_copy = |file: &FileCopy| {
            let is_omitted = import.omitted.iter().any(|name| file.source.starts_with(session.join(name)));
            Ok(file.modified >= last_import
                && !is_omitted
                && !layout.is_restricted_by_user(run_config.policy(), file.source)
                && extends_destination(file)?)
        };
        let relative_path = session.strip_prefix(&layout.real_directory).map_err(io::Error::other)?;
        files::copy_tree(&session, &layout.store.join(relative_path), &should_copy)?;
    }
    files::replace_file(&timestamp_path, io::empty(), start_time - TIMESTAMP_MARGIN)
}

fn get_modification_time(path: &Path) -> io::Result<SystemTime> {
    path.symlink_metadata()?.modified()
}

fn list_sessions(directory: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    let mut paths = vec![directory.to_owned()];
    for _ in 0..depth {
        for parent in std::mem::take(&mut paths) {
            if let Some(file) = files::open_entry(&parent)?
                && file.metadata()?.is_dir()
            {
                paths.extend(files::list_entries(&file, &parent)?);
            }
        }
    }
    Ok(paths)
}

fn read_working_directory(import: &SessionImport, session: &Path) -> Option<PathBuf> {
    let path = import.file.as_ref().map_or(session.into(), |name| session.join(name));
    let header = files::read_file(&path, HEADER_BYTES).ok()??;
    let text = String::from_utf8_lossy(&header);
    text.split_once(&import.prefix)?.1.split(import.terminator).next().map(PathBuf::from)
}

/// Whether the copy would lose nothing: the destination is absent, or is a shorter prefix of the source.
fn extends_destination(file: &FileCopy) -> io::Result<bool> {
    let Ok(existing) = file.destination.symlink_metadata() else { return Ok(true) };
    let length = existing.len();
    Ok(existing.is_file()
        && length < file.source.symlink_metadata()?.len()
        && files::read_file(file.source, length)? == files::read_file(file.destination, length)?)
}
