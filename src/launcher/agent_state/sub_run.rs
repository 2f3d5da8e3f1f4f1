//! Derives the `$RUN_STATE` of a sub-run from that of the outer run.

use super::files;
use crate::config::preset::state::RUN_STATE_NAME;
use crate::config::run_config::RunConfig;
use nix::errno::Errno;
use nix::unistd::{UnlinkatFlags, unlinkat};
use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

/// The directory levels that a sub-run inherits: `$RUN_STATE` and the preset's `subdirectory`.
const MAX_DEPTH: usize = 2;

/// Copies the symlinks and JSON files of `$RUN_STATE` from `outer_tmp` to `tmp`. Runs inside the outer sandbox.
pub fn inherit_run_directory(outer_tmp: &Path, tmp: &Path) -> io::Result<()> {
    fn copy_entries(source: &Path, destination: &Path, depth: usize) -> io::Result<()> {
        let entries = source.read_dir()?;
        DirBuilder::new().mode(0o700).create(destination)?;
        for entry in entries {
            let entry = entry?;
            let (path, copy) = (entry.path(), destination.join(entry.file_name()));
            let file_type = entry.file_type()?;
            let result = if file_type.is_symlink() {
                path.read_link().and_then(|target| symlink(target, &copy))
            } else if file_type.is_dir() && depth < MAX_DEPTH {
                copy_entries(&path, &copy, depth + 1)
            } else if file_type.is_file() && path.extension().is_some_and(|extension| extension == "json") {
                std::fs::read(&path).and_then(|bytes| std::fs::write(&copy, bytes))
            } else {
                Ok(())
            };
            // The outer agent concurrently removes its temporary files, and its commands can create unreadable ones.
            files::ignore_error(files::ignore_error(result, ErrorKind::NotFound), ErrorKind::PermissionDenied)?;
        }
        Ok(())
    }
    files::ignore_error(
        copy_entries(&outer_tmp.join(RUN_STATE_NAME), &tmp.join(RUN_STATE_NAME), 1),
        ErrorKind::NotFound,
    )
}

/// Removes each inherited file that the sub-run's own preset would not copy, such as the credentials of the outer
/// agent. Runs in the sub-run's broker, after the policy is loaded. Symlinks stay, because the policy applies to their
/// targets.
pub fn narrow_run_directory(run_config: &RunConfig) -> io::Result<()> {
    let is_kept = |path: &Path| {
        let Some(layout) = &run_config.preparation().state else { return false };
        let Ok(name) = path.strip_prefix(layout.get_run_directory()) else { return false };
        let is_restricted = |parent: &&PathBuf| layout.is_restricted_by_user(run_config.policy(), &parent.join(name));
        layout.table.copied.iter().chain(&layout.table.saved).any(|copy| name.starts_with(copy))
            && ![&layout.real_directory, &layout.store].iter().any(is_restricted)
    };
    let mut directories = vec![run_config.run_paths().tmp.join(RUN_STATE_NAME)];
    for _ in 0..MAX_DEPTH {
        for parent in std::mem::take(&mut directories) {
            let Some(directory) = files::open_entry(&parent)? else { continue };
            for path in files::list_entries(&directory, &parent)?.into_iter().filter(|path| !is_kept(path)) {
                match unlinkat(&directory, path.file_name().unwrap_or_default(), UnlinkatFlags::NoRemoveDir) {
                    Err(Errno::EISDIR) => directories.push(path),
                    result => result?,
                }
            }
        }
    }
    Ok(())
}
