//! The directory that has the journals of one workspace.
//!
//! ```text
//! STATE/undo/WORKSPACE_KEY/
//!     RUN_ID/journal, RUN_ID/files/, RUN_ID/regenerable/
//!     checkpoints/NAME.json
//!     undos.json    the restores that `--redo` can reverse
//!     restores.json where each restore starts in its journals
//!     usage.json    the totals that tell when to evict
//!     trash/        evicted, and being removed
//!     lock
//! ```

use crate::config::run_paths::{RunPaths, compute_workspace_key};
use crate::output::replace_file;
use crate::policy::UndoSettings;
use crate::sys;
use crate::undo::error::UndoError;
use crate::undo::log::{Header, JournalLog, convert_time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

const JSON_VERSION: u32 = 1;

pub struct StoredJournal {
    pub run_id: String,
    pub header: Header,
}

#[derive(Serialize, Deserialize)]
struct VersionedFile<T> {
    version: u32,
    contents: T,
}

#[derive(Clone)]
pub struct WorkspaceStore {
    directory: PathBuf,
}

impl WorkspaceStore {
    pub fn new(run_paths: &RunPaths) -> Self {
        Self { directory: run_paths.state.join("undo").join(compute_workspace_key(&run_paths.workspace)) }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn create_directory(&self) -> io::Result<()> {
        sys::create_private_directory(&self.directory)
    }

    /// The stores of this user's other workspaces.
    pub fn list_siblings(&self) -> Vec<Self> {
        let entries = self.directory.parent().into_iter().flat_map(Path::read_dir).flatten().flatten();
        entries
            .map(|entry| Self { directory: entry.path() })
            .filter(|store| store.directory != self.directory)
            .collect()
    }

    pub fn get_run_directory(&self, run_id: &str) -> PathBuf {
        self.directory.join(run_id)
    }

    pub fn open_log(&self, run_id: &str) -> io::Result<Option<JournalLog>> {
        JournalLog::open(&self.get_run_directory(run_id))
    }

    /// Opens the file whose flock excludes other restores, checkpoints and evictions.
    pub fn open_lock_file(&self) -> io::Result<File> {
        self.create_directory()?;
        File::options().append(true).create(true).mode(0o600).open(self.directory.join("lock"))
    }

    pub fn acquire_lock(&self) -> io::Result<File> {
        self.open_lock_file().and_then(|file| file.lock().map(|()| file))
    }

    /// Newest first. An unreadable journal is listed too, so that `undo` reports it and does not select an older one.
    pub fn list_journals(&self) -> Vec<StoredJournal> {
        let mut journals = Vec::new();
        for entry in self.directory.read_dir().into_iter().flatten().flatten() {
            let run_id = entry.file_name().to_string_lossy().into_owned();
            if !run_id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                continue;
            }
            let header = self.open_log(&run_id).ok().flatten().map(|log| log.header).unwrap_or_else(|| {
                let time = entry.metadata().and_then(|metadata| metadata.modified()).unwrap_or(UNIX_EPOCH);
                Header::new(convert_time(time), UndoSettings::default())
            });
            journals.push(StoredJournal { run_id, header });
        }
        journals.sort_by_key(|journal| Reverse(journal.header.creation_time));
        journals
    }

    pub fn find_run(&self, id_prefix: &str) -> Result<String, UndoError> {
        if id_prefix.is_empty() || !id_prefix.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(UndoError::InvalidRunId(id_prefix.into()));
        }
        let mut journals = self.list_journals();
        journals.retain(|journal| journal.run_id.starts_with(id_prefix));
        match journals.len() {
            0 => Err(UndoError::UnknownRun(id_prefix.into())),
            1 => Ok(journals.remove(0).run_id),
            count => Err(UndoError::AmbiguousRun { id_prefix: id_prefix.into(), count }),
        }
    }

    /// `None` if the file `name` does not exist.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        let path = self.directory.join(name);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let create_error =
            |reason: String| io::Error::new(ErrorKind::InvalidData, format!("{}: {reason}", path.display()));
        let file: VersionedFile<serde_json::Value> =
            serde_json::from_slice(&bytes).map_err(|error| create_error(error.to_string()))?;
        if file.version != JSON_VERSION {
            return Err(create_error(format!(
                "format {} is not the supported {JSON_VERSION}; upgrade sandrun",
                file.version
            )));
        }
        serde_json::from_value(file.contents).map_err(|error| create_error(error.to_string()))
    }

    pub fn write_json(&self, name: &str, contents: &impl Serialize) -> io::Result<()> {
        replace_file(&self.directory.join(name), &encode_json(contents)?)
    }

    /// As [`Self::write_json`], without a sync. It is for a file that can be rebuilt.
    pub fn write_cache_json(&self, name: &str, contents: &impl Serialize) -> io::Result<()> {
        let mut bytes = encode_json(contents)?;
        // Padded and not truncated, because ext4 flushes a file that is truncated and written again.
        bytes.resize(bytes.len().next_multiple_of(256), b' ');
        let file = File::options().write(true).create(true).truncate(false).open(self.directory.join(name))?;
        std::os::unix::fs::FileExt::write_all_at(&file, &bytes, 0)
    }
}

fn encode_json(contents: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&VersionedFile { version: JSON_VERSION, contents })
}
