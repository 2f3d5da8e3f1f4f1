//! Populates `$RUN_STATE`, the agent's private state directory in one run, and saves parts of it at exit.

use super::files::{self, warn_on_error};
use crate::config::preset::state::{StateLayout, find_granted_entries, join_entry};
use crate::config::run_config::RunConfig;
use crate::launcher::error::{IoContext, LaunchError};
use crate::text::Escaped;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// An entry of the run's directory that is copied to the store when the run ends.
pub struct SavedEntry {
    run_path: PathBuf,
    store_path: PathBuf,
    /// The launch time by the coarse clock of file timestamps. Older files are unchanged and are not copied, because a
    /// concurrent run may have saved newer versions.
    launch_time: SystemTime,
}

impl SavedEntry {
    pub fn copy_to_store(&self) {
        let is_changed = |file: &files::FileCopy| Ok(file.modified >= self.launch_time);
        warn_on_error("save", &self.store_path, files::copy_small_tree(&self.run_path, &self.store_path, &is_changed));
    }
}

/// Populates `$RUN_STATE`. The run's TMPDIR must be new, so that the launcher is its only writer.
pub fn create_run_directory(run_config: &RunConfig) -> Result<Vec<SavedEntry>, LaunchError> {
    let Some(layout) = &run_config.preparation().state else { return Ok(Vec::new()) };
    let table = &layout.table;
    let directory = layout.get_run_directory();
    let operation = format!("create {}", Escaped(&directory));
    DirBuilder::new().mode(0o700).recursive(true).create(&directory).context(&operation)?;
    let launch_time = directory.metadata().and_then(|metadata| metadata.modified()).context(&operation)?;
    let is_readable = |file: &files::FileCopy| Ok(!layout.is_restricted_by_user(run_config.policy(), file.source));
    for (names, parent) in [(&table.copied, &layout.real_directory), (&table.saved, &layout.store)] {
        for name in names {
            let source = join_entry(parent, name);
            warn_on_error(
                "copy",
                &source,
                files::copy_small_tree(&source, &join_entry(&directory, name), &is_readable),
            );
        }
    }
    for name in &table.private {
        DirBuilder::new().mode(0o700).create(join_entry(&directory, name)).context(&operation)?;
    }
    create_symlinks(layout, run_config).context(&operation)?;
    let create_entry = |name: &String| SavedEntry {
        run_path: join_entry(&directory, name),
        store_path: join_entry(&layout.store, name),
        launch_time,
    };
    Ok(table.saved.iter().map(create_entry).collect())
}

fn create_symlinks(layout: &StateLayout, run_config: &RunConfig) -> io::Result<()> {
    let table = &layout.table;
    let directory = layout.get_run_directory();
    for (names, parent) in [
        (&table.settings, &layout.real_directory),
        (&table.shared, &layout.real_directory),
        (&table.workspace, &layout.store),
    ] {
        for name in names {
            let mut target = join_entry(parent, name);
            // Claude Code follows one symlink when it saves a file, and would replace the user's own.
            if name == "settings.json" && target.is_symlink() {
                target = target.canonicalize().unwrap_or(target);
            }
            symlink(target, join_entry(&directory, name))?;
        }
    }
    let is_copy = |name: &Path| table.saved.iter().chain(&table.copied).any(|copy| Path::new(copy) == name);
    let parent = layout.real_directory.parent().filter(|_| table.links_siblings);
    let siblings = parent.map(|parent| (parent, &layout.run_root));
    for (source, destination) in siblings.into_iter().chain([(&*layout.real_directory, &directory)]) {
        for target in find_granted_entries(run_config.policy(), source) {
            if let Some(name) = target.file_name().filter(|name| !is_copy(name.as_ref())) {
                files::create_symlink(&target, &destination.join(name))?;
            }
        }
    }
    Ok(())
}
