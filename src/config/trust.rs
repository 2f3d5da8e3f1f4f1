//! The trust file of a workspace, which stores the entries that the user accepted with `sandrun trust`.

use super::error::{ConfigError, ConfigErrorKind};
use super::run_paths::{RunPaths, compute_workspace_key};
use crate::output::replace_file;
use crate::sys::create_private_directory;
use crate::sys::paths::read_bounded_file;
use crate::text::{Escaped, escape};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const FORMAT_VERSION: u32 = 1;
/// The subdirectory of `RunPaths::state` that has one trust file for each workspace.
const TRUST_DIRECTORY: &str = "trust";

/// The texts of the trust entries of each project or local file, in source order.
pub type TrustEntriesByFile = BTreeMap<String, Vec<String>>;

#[derive(Serialize, Deserialize)]
struct TrustFile {
    version: u32,
    /// Informational. The file name is what identifies the workspace.
    workspace: String,
    files: TrustEntriesByFile,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    saved: Vec<String>,
}

/// The contents of a trust file.
#[derive(Default)]
pub struct StoredTrust {
    /// A file is trusted if all of its entries equal these.
    pub files: TrustEntriesByFile,
    /// The entries of the local policy file that are trusted individually.
    pub saved_entries: Vec<String>,
}

fn get_trust_file_path(run_paths: &RunPaths) -> PathBuf {
    run_paths.state.join(TRUST_DIRECTORY).join(compute_workspace_key(&run_paths.workspace) + ".json")
}

fn create_error(path: &Path, reason: impl Display) -> ConfigError {
    ConfigError::from_kind(ConfigErrorKind::TrustStore, format!("trust file {}: {reason}", path.display()))
}

/// Returns no entries if the trust file does not exist or belongs to another user.
pub fn read_trust_file(run_paths: &RunPaths) -> Result<StoredTrust, ConfigError> {
    let path = get_trust_file_path(run_paths);
    let Some(bytes) = read_bounded_file(&path).map_err(|error| create_error(&path, error))? else {
        return Ok(StoredTrust::default());
    };
    // The state directory can be in /var/tmp, where another user could have created it first.
    let user_id = nix::unistd::geteuid().as_raw();
    let has_other_owner = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.uid() != user_id);
    if has_other_owner(&run_paths.state) || has_other_owner(&path) {
        log::debug!("ignoring trust file {}: the file or the state directory has another owner", Escaped(&path));
        return Ok(StoredTrust::default());
    }
    match serde_json::from_slice::<TrustFile>(&bytes) {
        Ok(TrustFile { version: FORMAT_VERSION, files, saved, .. }) => Ok(StoredTrust { files, saved_entries: saved }),
        Ok(TrustFile { version, .. }) => Err(create_error(
            &path,
            format!("unsupported version {version}, expected {FORMAT_VERSION}; upgrade sandrun"),
        )),
        Err(error) => Err(create_error(&path, format!("{error}; remove the file and run `sandrun trust` again"))),
    }
}

/// Atomically replaces the workspace's trust file with one that has no individually trusted entry.
pub fn write_trust_file(run_paths: &RunPaths, files: TrustEntriesByFile) -> Result<(), ConfigError> {
    store_trust(run_paths, StoredTrust { files, saved_entries: Vec::new() })
}

/// Trusts `entry` of the local policy file, and no other.
pub fn add_saved_entry(run_paths: &RunPaths, entry: String) -> Result<(), ConfigError> {
    let mut trust = read_trust_file(run_paths)?;
    if !trust.saved_entries.contains(&entry) {
        trust.saved_entries.push(entry);
    }
    store_trust(run_paths, trust)
}

fn store_trust(run_paths: &RunPaths, StoredTrust { files, saved_entries }: StoredTrust) -> Result<(), ConfigError> {
    let path = get_trust_file_path(run_paths);
    let contents =
        TrustFile { version: FORMAT_VERSION, workspace: escape(&run_paths.workspace), files, saved: saved_entries };
    let write_file = || -> io::Result<()> {
        create_private_directory(&run_paths.state)?;
        create_private_directory(&run_paths.state.join(TRUST_DIRECTORY))?;
        replace_file(&path, (serde_json::to_string_pretty(&contents)? + "\n").as_bytes())
    };
    write_file().map_err(|error| create_error(&path, error))
}
