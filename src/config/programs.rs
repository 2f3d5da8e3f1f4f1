//! Looks up programs and their directories on `PATH`.

use super::environment::Environment;
use super::run_paths::RunPaths;
use crate::policy::path::pattern::normalize_path;
use nix::unistd::{AccessFlags, access};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// `base.toml` grants these in full.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/usr", "/bin", "/sbin", "/opt"];
/// The siblings of a `bin` directory that its programs load.
pub(super) const LIBRARY_NAMES: [&str; 4] = ["lib", "libexec", "include", "pyvenv.cfg"];
const DEFAULT_SEARCH_PATH: &str = "/usr/bin:/bin";

/// The directories on `PATH` that are outside [`SYSTEM_DIRECTORIES`].
#[derive(Default)]
pub(super) struct ProgramDirectories {
    pub programs: Vec<PathBuf>,
    /// The [`LIBRARY_NAMES`] of each `bin` directory in `programs`.
    pub libraries: Vec<PathBuf>,
}

/// Returns both lists of [`ProgramDirectories`] as one.
pub fn list_program_directories(run_paths: &RunPaths, env: &Environment) -> Vec<PathBuf> {
    let ProgramDirectories { programs, libraries } = find_program_directories(run_paths, env);
    [programs, libraries].concat()
}

pub(super) fn find_program_directories(run_paths: &RunPaths, env: &Environment) -> ProgramDirectories {
    let mut directories = ProgramDirectories::default();
    for directory in std::env::split_paths(env.get("PATH").unwrap_or_default()).filter(|path| path.is_absolute()) {
        let directory = normalize_path(&directory);
        let is_system_directory = SYSTEM_DIRECTORIES.iter().any(|system| directory.starts_with(system));
        if is_system_directory || directories.programs.contains(&directory) {
            continue;
        }
        if directory.ends_with("bin")
            && let Some(prefix) = directory.parent()
            && prefix != run_paths.home
        {
            directories.libraries.extend(LIBRARY_NAMES.map(|name| prefix.join(name)));
        }
        directories.programs.push(directory);
    }
    directories
}

/// Returns the executable files in `directory`, and its symlinks to such files.
pub(super) fn list_programs(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_executable_file(path)).collect()
}

pub fn is_executable_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
}

/// Resolves `program` as a shell does: to the first executable match on `PATH`, or else the first regular file.
pub fn find_program(program: &Path, cwd: &Path, env: &Environment) -> Option<PathBuf> {
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Some(cwd.join(program));
    }
    let directories = std::env::split_paths(env.get("PATH").unwrap_or(DEFAULT_SEARCH_PATH.as_ref()));
    let mut first_match = None;
    for file in directories.map(|directory| cwd.join(directory).join(program)).filter(|path| path.is_file()) {
        if access(&file, AccessFlags::X_OK).is_ok() {
            return Some(file);
        }
        first_match.get_or_insert(file);
    }
    first_match
}
