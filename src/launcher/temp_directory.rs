//! A run's private TMPDIR, with its copies of the user's git configuration.

use crate::config::run_config::RunConfig;
use crate::git::user_config::{UserConfigCopy, format_copy_name};
use crate::launcher::agent_state::{self, SavedEntry};
use crate::launcher::background_removal::remove_without_delay;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::tool_run::install::install_shims;
use crate::plan::open_path_fd;
use crate::sys::get_proc_fd_path;
use crate::sys::remove_tree::remove_tree;
use crate::text::Escaped;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// Dropping it saves the agent's state, then removes the directory.
pub(super) struct TempDirectory {
    path: PathBuf,
    saved_entries: Vec<SavedEntry>,
    /// The launcher exits after it drops the directory of the outermost run.
    is_outermost: bool,
}

impl TempDirectory {
    /// Also creates the cache directory and the agent's state directory.
    pub fn create_for_outermost_run(run_config: &RunConfig) -> Result<Self, LaunchError> {
        let run_paths = run_config.run_paths();
        let git_configs: Vec<_> = run_config.create_git_copies().into_iter().map(|copy| copy.contents).collect();
        let mut directory = Self::create(&run_paths.tmp, &git_configs)?;
        // A cache inside TMPDIR is created by the first tool that uses it.
        if !run_paths.cache.starts_with(&run_paths.tmp) {
            create_directory(&run_paths.cache, true)?;
        }
        directory.is_outermost = true;
        directory.saved_entries = agent_state::create_run_directory(run_config)?;
        install_shims(run_config).context("create the shims of the agent's tools")?;
        Ok(directory)
    }

    /// Creates `path`, which must not exist, with one file for each of `git_configs`.
    pub fn create(path: &Path, git_configs: &[Vec<u8>]) -> Result<Self, LaunchError> {
        create_directory(path, false)?;
        let directory = Self { path: path.into(), saved_entries: Vec::new(), is_outermost: false };
        for (index, contents) in git_configs.iter().enumerate() {
            std::fs::write(path.join(format_copy_name(index)), contents).context("copy the git config")?;
        }
        Ok(directory)
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        for entry in &self.saved_entries {
            entry.copy_to_store();
        }
        // The git config is usually the only entry, and `remove_tree` then needs one `rmdir`.
        // O_NOFOLLOW, because the run may have replaced the directory with a symlink.
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        if let Ok(directory) = open(&self.path, flags, Mode::empty()) {
            _ = unlinkat(directory, &*format_copy_name(0), UnlinkatFlags::NoRemoveDir);
        }
        if self.is_outermost { remove_without_delay(&self.path) } else { remove_tree(&self.path) }
    }
}

fn create_directory(path: &Path, is_recursive: bool) -> Result<(), LaunchError> {
    DirBuilder::new().mode(0o700).recursive(is_recursive).create(path).context(format_args!("create {}", Escaped(path)))
}

/// Replaces each git config that a sub-run has inherited and that its own rules restrict. Follows no symlink.
pub(super) fn restrict_git_copies(temp_directory: &Path, git_copies: &[UserConfigCopy]) -> io::Result<()> {
    for (index, copy) in git_copies.iter().enumerate().filter(|(_, copy)| !copy.is_complete) {
        let directory_fd = open_path_fd(temp_directory)?;
        let path = get_proc_fd_path(directory_fd.as_fd()).join(format_copy_name(index));
        match std::fs::remove_file(&path) {
            Ok(()) => File::create_new(&path)?.write_all(&copy.contents)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
