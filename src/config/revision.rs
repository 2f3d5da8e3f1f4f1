//! Reads a repository's policy files from a commit, for `--policy-from` and `sandrun diff --base`.

use crate::config::environment::Environment;
use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::config::options::{LoadOptions, PolicyRevision};
use crate::config::policy_file::{FileContents, PROJECT_FILES};
use crate::config::programs::find_program;
use crate::config::run_paths::RunPaths;
use crate::git::client::{CommitFile, GitClient, GitError};
use crate::git::repository::find_top_level;
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::path::{Path, PathBuf};

/// Implements `--policy-from`: makes `options` take the project's files from the commit `revision_name`, as trusted.
pub fn apply_policy_from(
    mut options: LoadOptions,
    revision_name: &str,
    run_paths: &RunPaths,
    has_explicit_workspace: bool,
    env: &Environment,
) -> Result<LoadOptions, ConfigError> {
    let convert_error = |error: GitError| ConfigError::from_kind(ConfigErrorKind::Revision, error);
    let git = create_git_client(run_paths, env).map_err(convert_error)?;
    if !run_paths.outermost_repository.starts_with(git.top_level()) && !has_explicit_workspace {
        let message = format!(
            "--policy-from: a run in {} could have made the repository {}; pass --workspace to select one",
            run_paths.outermost_repository.display(),
            git.top_level().display()
        );
        return Err(ConfigError::from_kind(ConfigErrorKind::Revision, message));
    }
    // Otherwise this run could rewrite the commit that the next run trusts, or replace the repository.
    let git_directory = git.find_common_directory().map_err(convert_error)?;
    options.write_denied_paths.extend([git_directory.into(), run_paths.workspace.join(".git").into()]);
    Ok(apply_revision(options, read_revision(&git, revision_name).map_err(convert_error)?, run_paths))
}

/// Creates a client for the workspace's repository, with a git executable that neither the project nor a run can have written.
pub fn create_git_client(run_paths: &RunPaths, env: &Environment) -> Result<GitClient, GitError> {
    let workspace = &run_paths.workspace;
    let top_level = find_top_level(workspace).ok_or_else(|| GitError::NotARepository(workspace.clone()))?;
    let is_trusted = |path: &Path| {
        !run_paths.is_writable_by_runs(path) && !canonicalize_existing_prefix(path).starts_with(top_level)
    };
    let env = env.clone().filter_search_paths(is_trusted);
    let program = find_program("git".as_ref(), "/".as_ref(), &env).filter(|program| is_trusted(program));
    let variables = env.iter().map(|(name, value)| (name.into(), value.into())).collect();
    Ok(GitClient::new(top_level.into(), program.ok_or(GitError::ProgramNotFound)?, variables))
}

/// Reads every policy file, in any directory, of the commit that `name` resolves to.
pub fn read_revision(git: &GitClient, name: &str) -> Result<PolicyRevision, GitError> {
    let files = git.read_commit_files(name, list_policy_files)?.into_iter();
    let files = files.map(|CommitFile { path, bytes }| FileContents { path, bytes }).collect();
    Ok(PolicyRevision { top_level: git.top_level().into(), files })
}

/// Makes `options` take the project's files from `revision`. The files in the working tree stay write-protected.
pub fn apply_revision(mut options: LoadOptions, revision: PolicyRevision, run_paths: &RunPaths) -> LoadOptions {
    let on_disk = run_paths.cwd.ancestors().flat_map(|directory| PROJECT_FILES.map(|(name, ..)| directory.join(name)));
    options.write_denied_paths.extend(on_disk.filter(|path| path.symlink_metadata().is_ok()).map(Into::into));
    LoadOptions { revision: Some(revision), project_is_trusted: true, ..options }
}

/// Returns the directory to which the policy file at `path` applies. git lists a settings directory only if it is a symlink,
/// so `path` may also be such a directory.
pub fn find_policy_directory(path: &Path) -> Option<&Path> {
    let names = PROJECT_FILES.iter().flat_map(|(name, ..)| Path::new(name).ancestors()).filter(|name| !name.is_empty());
    names.filter(|name| path.ends_with(name)).find_map(|name| path.ancestors().nth(name.components().count()))
}

/// Returns the policy files that can exist at or beneath `listed_paths`, which git has listed.
pub fn list_policy_files(listed_paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in listed_paths {
        if let Some(directory) = find_policy_directory(path) {
            let candidates = PROJECT_FILES.iter().map(|(name, ..)| directory.join(name));
            files.extend(candidates.filter(|file| file.starts_with(path)));
        }
    }
    files
}
