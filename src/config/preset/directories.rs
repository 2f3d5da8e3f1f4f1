//! Resolves a preset's state directories for one run.

use super::definition::{DirectoryDefinition, PresetDefinition};
use super::error::PresetError;
use super::state::StateLayout;
use super::tool_config::ToolSetup;
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::policy::Rule;
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

/// What the launcher creates for a preset, and adds to the command line.
#[derive(Debug, Default)]
pub struct PresetSetup {
    /// The canonical state directories, by their `$NAME`.
    pub directories: BTreeMap<String, PathBuf>,
    pub subdirectories: Vec<PathBuf>,
    /// The files to create if they are missing, with their contents.
    pub initial_files: Vec<(PathBuf, String)>,
    pub state: Option<StateLayout>,
    /// Inserted into the command at `argument_index`.
    pub arguments: Vec<OsString>,
    pub argument_index: usize,
    pub tools: Option<ToolSetup>,
    /// The denies that the agent's commands would get. Empty unless the policy is only inspected.
    pub inspected_tool_rules: Vec<Rule>,
}

/// Resolves the directories of `agent`, and takes `definition.state`. Also returns `env` with a variable for each
/// directory that the preset's rules can reference.
pub(super) fn resolve_directories(
    agent: &'static str,
    definition: &mut PresetDefinition,
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<(PresetSetup, Environment), PresetError> {
    let mut setup = PresetSetup::default();
    let mut variables = env.clone();
    variables.set("XDG_DATA_HOME", run_paths.resolve_directory_variable("XDG_DATA_HOME", env).unwrap_or_default());
    for (name, directory) in &definition.directories {
        let override_path = env.get_absolute_path(name).filter(|_| directory.has_variable);
        let path = override_path.map_or_else(|| get_default_path(directory, run_paths, env), PathBuf::from);
        if run_paths.has_untrusted_symlink(&path) {
            return Err(PresetError::UntrustedSymlink { agent, path });
        }
        let path = canonicalize_existing_prefix(&path);
        if run_paths.home.starts_with(&path) {
            return Err(PresetError::ContainsHome { agent, path });
        }
        if let Some(table) = definition.state.take_if(|table| table.directory == *name) {
            let layout = StateLayout::new(table, path.clone(), override_path.is_some(), run_paths);
            variables.set("STORE", &layout.store);
            variables.set("RUN_STATE", &layout.run_root);
            setup.state = Some(layout);
        }
        variables.set(name, &path);
        setup.subdirectories.extend(directory.subdirectories.iter().map(|subdirectory| path.join(subdirectory)));
        setup.directories.insert(name.clone(), path);
    }
    Ok((setup, variables))
}

/// An unset `$NAME` at the start of `default_path` falls back to the home directory.
fn get_default_path(directory: &DirectoryDefinition, run_paths: &RunPaths, env: &Environment) -> PathBuf {
    let (first_component, relative_path) = directory.default_path.split_once('/').unwrap_or_default();
    let base = first_component.strip_prefix('$').and_then(|name| run_paths.resolve_directory_variable(name, env));
    base.as_ref().unwrap_or(&run_paths.home).join(relative_path)
}
