//! Reads the two sets of policy files to compare: two named files, or a commit and the working tree.

use super::comparison::PolicyComparer;
use super::report::PolicyDiff;
use crate::analysis::error::AnalysisError;
use crate::config::environment::Environment;
use crate::config::options::LoadOptions;
use crate::config::policy_file::{FileContents, PROJECT_FILES};
use crate::config::revision::{create_git_client, find_policy_directory, list_policy_files, read_revision};
use crate::config::run_paths::RunPaths;
use crate::git::client::GitClient;
use crate::policy::Layer;
use crate::sys::paths::read_bounded_file;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Loads each file as the project's only policy file. `variables` are `NAME=VALUE` assignments.
pub fn diff_policy_files(
    old_path: &Path,
    new_path: &Path,
    variables: &[String],
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<PolicyDiff, AnalysisError> {
    let build_options = |path| {
        let mut options = LoadOptions { snapshot: Some(Vec::new()), ..LoadOptions::default() };
        options.add_policy_file(&run_paths.cwd, path).map(|()| options)
    };
    let comparer = PolicyComparer { run_paths, env, variables, directory: None, changed_symlinks: &[] };
    let mut diff = PolicyDiff::default();
    comparer.compare_options(build_options(old_path)?, build_options(new_path)?, &mut diff)?;
    Ok(diff)
}

/// Compares the policy files of the commit `base` with the working tree's. The user's own policy is not loaded.
pub fn diff_against_revision(
    base: &str,
    variables: &[String],
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<PolicyDiff, AnalysisError> {
    let git = create_git_client(run_paths, env)?;
    let old_files = read_revision(&git, base)?.files;
    let new_files = read_working_tree_files(&git, run_paths)?;
    let changed_symlinks = git.list_changed_symlinks(base)?;
    let build_options = |files: &[FileContents]| LoadOptions {
        snapshot: Some(files.to_vec()),
        project_is_trusted: true,
        ..LoadOptions::default()
    };
    let mut diff = PolicyDiff::default();
    for cwd in list_affected_directories(&old_files, &new_files, &run_paths.workspace) {
        let comparer = PolicyComparer {
            run_paths: &RunPaths { cwd: cwd.into(), ..run_paths.clone() },
            env,
            variables,
            directory: (cwd != run_paths.workspace).then(|| run_paths.format_path(cwd)),
            changed_symlinks: &changed_symlinks,
        };
        comparer.compare_options(build_options(&old_files), build_options(&new_files), &mut diff)?;
    }
    Ok(diff)
}

/// Skips an untracked file of the local layer, because it is not part of the change under review.
fn read_working_tree_files(git: &GitClient, run_paths: &RunPaths) -> Result<Vec<FileContents>, AnalysisError> {
    let tracked_files = git.list_tracked_files()?;
    let is_shared = |path: &PathBuf| {
        let is_local = PROJECT_FILES.iter().any(|(name, layer, _)| *layer == Layer::Local && path.ends_with(name));
        !is_local || tracked_files.iter().any(|tracked| path.starts_with(tracked))
    };
    let mut files = Vec::new();
    for path in list_policy_files(&git.list_unignored_files()?).into_iter().filter(is_shared) {
        let contents = read_bounded_file(&path)
            .map_err(|error| AnalysisError::ReadFile { path: run_paths.format_path(&path).into(), error })?;
        files.extend(contents.map(|bytes| FileContents { path, bytes }));
    }
    Ok(files)
}

/// The workspace, and each subdirectory with a changed policy file, which applies only to runs that start there.
fn list_affected_directories<'a>(
    old_files: &'a [FileContents],
    new_files: &'a [FileContents],
    workspace: &'a Path,
) -> BTreeSet<&'a Path> {
    let contains_file = |files: &[FileContents], file: &FileContents| {
        files.iter().any(|candidate| candidate.path == file.path && candidate.bytes == file.bytes)
    };
    let changed_files = old_files
        .iter()
        .chain(new_files)
        .filter(|file| !contains_file(old_files, file) || !contains_file(new_files, file));
    let directories = changed_files.filter_map(|file| find_policy_directory(&file.path));
    directories.filter(|directory| directory.starts_with(workspace)).chain([workspace]).collect()
}
