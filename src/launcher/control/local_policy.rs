//! Saves an allow rule in the workspace's local policy file. The launcher is unconfined, and the run can modify the
//! directories that it writes in, so it follows no symlink and uses no temporary file.

use crate::analysis::learn::add_allow_rule;
use crate::config::error::ConfigError;
use crate::config::run_paths::RunPaths;
use crate::config::saved_rules::{LOCAL_POLICY_FILE, format_saved_entry};
use crate::config::trust::add_saved_entry;
use crate::git::repository::{Repository, find_top_level};
use crate::output::block_file_size_signal;
use crate::plan::open_path_fd;
use crate::text::escape;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{Mode, mkdirat};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("cannot update {path}: {error}")]
    Io { path: String, error: io::Error },
    #[error("{LOCAL_POLICY_FILE} is not valid TOML, or its allow list is not an array")]
    Uneditable,
    #[error("{}", .0.message())]
    Trust(ConfigError),
}

/// Adds `rule_text` to the allow list of `agent`, or to the top-level one, and trusts that entry alone.
pub fn save_allow_rule(rule_text: &str, agent: Option<&str>, run_paths: &RunPaths) -> Result<(), SaveError> {
    let add_path = |path: &Path| {
        let path = escape(path);
        move |error| SaveError::Io { path, error }
    };
    // Serializes the launchers of this user. No run can open the state directory.
    let state_directory = File::open(&run_paths.state).map_err(add_path(&run_paths.state))?;
    state_directory.lock().map_err(add_path(&run_paths.state))?;

    let path = run_paths.workspace.join(LOCAL_POLICY_FILE);
    let (file, old_bytes) = open_for_update(&path).map_err(add_path(&path))?;
    let new_text = str::from_utf8(&old_bytes).ok().and_then(|text| add_allow_rule(text, agent, rule_text));
    let new_text = new_text.ok_or(SaveError::Uneditable)?;
    add_saved_entry(run_paths, format_saved_entry(agent, rule_text)).map_err(SaveError::Trust)?;
    grow_contents(&file, old_bytes.len(), new_text.as_bytes()).map_err(add_path(&path))?;

    let Some(top_level) = find_top_level(&run_paths.workspace) else { return Ok(()) };
    let git_directory = Repository::discover(top_level).common_directory;
    exclude_from_git(&git_directory).map_err(add_path(&git_directory.join("info/exclude")))
}

fn exclude_from_git(git_directory: &Path) -> io::Result<()> {
    // If this fails, the directory exists or the open below reports the cause.
    _ = mkdirat(open_path_fd(git_directory)?, "info", Mode::from_bits_truncate(0o777));
    let (file, mut bytes) = open_for_update(&git_directory.join("info/exclude"))?;
    let old_length = bytes.len();
    if bytes.split(|byte| *byte == b'\n').all(|line| line.trim_ascii() != LOCAL_POLICY_FILE.as_bytes()) {
        let separator = if bytes.is_empty() || bytes.ends_with(b"\n") { "" } else { "\n" };
        bytes.extend(format!("{separator}{LOCAL_POLICY_FILE}\n").as_bytes());
    }
    grow_contents(&file, old_length, &bytes)
}

/// Opens or creates the regular file `path`, and reads it.
fn open_for_update(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let how =
        OpenHow::new().flags(flags).mode(Mode::from_bits_truncate(0o666)).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    let file = File::from(openat2(AT_FDCWD, path, how).map_err(|errno| match errno {
        nix::errno::Errno::ELOOP => io::Error::other("the path contains a symlink"),
        errno => errno.into(),
    })?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.nlink() > 1 || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!(
            "expected a regular file with one link and at most {MAX_FILE_BYTES} bytes"
        )));
    }
    let mut bytes = Vec::new();
    (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok((file, bytes))
}

/// Replaces the contents of `file` with the longer `new_bytes`. The end is written first, so that a full disk leaves
/// the old contents.
fn grow_contents(file: &File, old_length: usize, new_bytes: &[u8]) -> io::Result<()> {
    if new_bytes.len() <= old_length {
        return Ok(());
    }
    block_file_size_signal();
    let (head, tail) = new_bytes.split_at(old_length);
    let extension = file.write_all_at(tail, old_length as u64).and_then(|()| file.sync_data());
    extension.inspect_err(|_| _ = file.set_len(old_length as u64))?;
    file.write_all_at(head, 0)?;
    file.sync_data()
}
