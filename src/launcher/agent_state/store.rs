//! Creates and updates the state that persists between runs: the agent's real directories and the workspace's store.

use super::files::{self, warn_on_error};
use super::filtered_copy::update_filtered_copy;
use super::session_import::import_sessions;
use crate::config::preset::state::{StateLayout, join_entry};
use crate::config::run_config::RunConfig;
use crate::config::run_paths::RunPaths;
use crate::launcher::error::{IoContext, LaunchError};
use crate::output::{create_file, print_diagnostic};
use crate::text::Escaped;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// Creates the preset's missing directories and updates the store. Call it before the plan is compiled.
pub fn prepare_store(run_config: &RunConfig) -> Result<(), LaunchError> {
    let setup = run_config.preparation();
    for path in setup.directories.values().filter(|path| !path.is_dir()) {
        DirBuilder::new().mode(0o700).recursive(true).create(path).context(format_args!("create {}", Escaped(path)))?;
    }
    for path in &setup.subdirectories {
        create_directory_or_warn(path);
    }
    for (path, text) in setup.initial_files.iter().filter(|(path, _)| path.symlink_metadata().is_err()) {
        warn_on_error("create", path, create_file(path, text.as_bytes()));
    }
    let Some(layout) = &setup.state else { return Ok(()) };
    // A run can corrupt its store, so the remaining failures are warnings and do not stop the launch.
    create_state_entries(layout);
    for file in &layout.table.filtered {
        warn_on_error("update", &layout.store.join(&file.name), update_filtered_copy(file, layout, run_config));
    }
    report_superseded_files(layout, run_config.run_paths());
    if let Some(import) = &layout.table.import {
        let result = import_sessions(import, layout, run_config);
        warn_on_error("import sessions from", &layout.real_directory.join(&import.directory), result);
    }
    Ok(())
}

/// Creates the store, the directories that the `[state]` table lists, and the store's symlinks to the project entries.
fn create_state_entries(layout: &StateLayout) {
    let StateLayout { table, real_directory, store, .. } = layout;
    create_directory_or_warn(store);
    // The user's settings directories may be symlinks.
    let settings = list_directory_entries(&table.settings, real_directory).filter(|path| !path.is_symlink());
    let shared = list_directory_entries(&table.shared, real_directory);
    for path in settings.chain(shared).chain(list_directory_entries(&table.workspace, store)) {
        create_directory_or_warn(&path);
    }
    for name in layout.list_project_entries() {
        let target = real_directory.join(&name);
        let result =
            files::create_directories(&target).and_then(|_| files::create_symlink(&target, &store.join(&name)));
        warn_on_error("create", &target, result);
    }
}

/// The paths beneath `parent` of the `names` that end in a slash.
fn list_directory_entries(names: &[String], parent: &Path) -> impl Iterator<Item = PathBuf> {
    names.iter().filter(|name| name.ends_with('/')).map(|name| join_entry(parent, name))
}

fn create_directory_or_warn(path: &Path) {
    warn_on_error("create", path, files::create_directories(path).map(drop));
}

fn report_superseded_files(layout: &StateLayout, run_paths: &RunPaths) {
    for (old_name, new_name) in &layout.table.superseded {
        let old_path = layout.real_directory.join(old_name);
        let new_path = layout.store.join(new_name);
        if old_path.exists() && !new_path.exists() {
            print_diagnostic(format_args!(
                "the sessions of earlier releases are in {}; to give this workspace all of them, copy that file over {}",
                run_paths.format_path(&old_path),
                run_paths.format_path(&new_path)
            ));
        }
    }
}
