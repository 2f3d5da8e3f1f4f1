//! Finds and reads the policy files of a run, from the managed layer to the command line.

use super::dialect::Dialect;
use super::environment::Environment;
use super::error::{ConfigError, ConfigErrorKind};
use super::options::LoadOptions;
use super::policy_file::{
    CODEX_PROJECT_FILE, FileContents, PROJECT_FILES, PolicyFile, detect_dialect, read_policy_file,
};
use super::run_paths::RunPaths;
use crate::git::repository::find_main_worktree;
use crate::policy::rule::{Layer, RuleSource};
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::io;
use std::path::{Path, PathBuf};

/// Each `*.json` file in this directory is part of Claude Code's managed settings.
const MANAGED_DROP_IN_DIRECTORY: &str = "/etc/claude-code/managed-settings.d";

/// Returns the path, layer and format of each managed and user policy file, whether or not it exists.
pub(super) fn list_global_policy_paths(run_paths: &RunPaths, env: &Environment) -> Vec<(PathBuf, Layer, Dialect)> {
    let claude_directory = run_paths.resolve_directory_variable("CLAUDE_CONFIG_DIR", env).unwrap_or_default();
    vec![
        ("/etc/sandrun/policy.toml".into(), Layer::Managed, Dialect::Native),
        ("/etc/claude-code/managed-settings.json".into(), Layer::Managed, Dialect::Claude),
        (MANAGED_DROP_IN_DIRECTORY.into(), Layer::Managed, Dialect::Claude),
        (claude_directory.join("remote-settings.json"), Layer::Managed, Dialect::Claude),
        (run_paths.config.join("sandrun/policy.toml"), Layer::User, Dialect::Native),
        (claude_directory.join("settings.json"), Layer::User, Dialect::Claude),
        (run_paths.home.join(".owlcoda/settings.json"), Layer::User, Dialect::OwlCoda),
    ]
}

/// Returns the global files, the project files from the working directory upwards, and the `--policy` files.
pub fn discover_policy_files(options: &LoadOptions, run_paths: &RunPaths, env: &Environment) -> Vec<PolicyFile> {
    let mut collector = FileCollector { options, run_paths, files: Vec::new() };
    collector.add_global_files(env);
    collector.add_project_files();
    collector.add_option_files();
    collector.files
}

struct FileCollector<'a> {
    options: &'a LoadOptions,
    run_paths: &'a RunPaths,
    files: Vec<PolicyFile>,
}

impl FileCollector<'_> {
    fn add_global_files(&mut self, env: &Environment) {
        for (path, layer, dialect) in list_global_policy_paths(self.run_paths, env) {
            if path == Path::new(MANAGED_DROP_IN_DIRECTORY) {
                for drop_in in list_drop_in_files(self.options) {
                    self.add_if_present(drop_in, layer, dialect, None);
                }
            } else {
                self.add_if_present(path, layer, dialect, None);
            }
        }
    }

    fn add_project_files(&mut self) {
        let RunPaths { cwd, workspace, home, .. } = self.run_paths;
        let preset = self.options.get_preset_name();
        if let Some(codex_cwd) = self.options.agent_inputs.find_codex_directory(cwd) {
            for directory in codex_cwd.ancestors().take_while(|directory| !cwd.starts_with(directory)) {
                self.add_if_present(
                    directory.join(CODEX_PROJECT_FILE),
                    Layer::Project,
                    Dialect::Codex,
                    Some(directory),
                );
            }
        }
        let outside_cwd = workspace.ancestors().take_while(|directory| !cwd.starts_with(directory));
        for directory in outside_cwd.chain(cwd.ancestors()) {
            let anchor = (directory != workspace).then_some(directory);
            // Codex does not search above the repository's top level.
            let is_read_by_codex = preset == Some("codex")
                && directory.starts_with(&self.run_paths.outermost_repository)
                && directory != home;
            for (name, layer, dialect) in PROJECT_FILES {
                if dialect != Dialect::Codex || is_read_by_codex {
                    self.add_if_present(directory.join(name), layer, dialect, anchor);
                }
            }
        }
        // Claude Code applies the main worktree's local settings in every worktree.
        if preset == Some("claude")
            && let Some(main_worktree) = find_main_worktree(workspace)
        {
            let path = main_worktree.join(".claude/settings.local.json");
            self.add_if_present(path, Layer::Local, Dialect::Claude, Some(&main_worktree));
        }
    }

    fn add_option_files(&mut self) {
        for file in &self.options.files {
            let display_path = self.run_paths.format_path(&canonicalize_existing_prefix(&file.path));
            self.files.push(PolicyFile {
                source: RuleSource::new(Layer::CommandLine, &display_path),
                dialect: detect_dialect(file),
                path: file.path.clone(),
                anchor: None,
                bytes: Ok(file.bytes.clone()),
            });
        }
    }

    /// Adds the file at `path` once. An unsearchable directory or a dangling symlink is added with a read error,
    /// because treating it as absent would drop the file's restrictions.
    fn add_if_present(&mut self, path: PathBuf, layer: Layer, dialect: Dialect, anchor: Option<&Path>) {
        let preloaded_bytes = match self.get_preloaded_files(&path, layer) {
            Some(files) => match files.iter().find(|file| file.path == path) {
                Some(file) => Some(file.bytes.clone()),
                None => return,
            },
            None if is_absent(&path, layer) => return,
            None => None,
        };
        if self.files.iter().any(|file| file.path == path) {
            return;
        }
        let source = RuleSource::new(layer, &self.run_paths.format_path(&path));
        let bytes = preloaded_bytes.map_or_else(|| read_existing_file(&path, &source), Ok);
        self.files.push(PolicyFile { source, dialect, path, anchor: anchor.map(PathBuf::from), bytes });
    }

    /// Returns the snapshot or the revision's files, if one of them replaces the filesystem for `path`.
    fn get_preloaded_files(&self, path: &Path, layer: Layer) -> Option<&[FileContents]> {
        self.options.snapshot.as_deref().or_else(|| {
            let revision = self.options.revision.as_ref()?;
            let is_in_revision =
                matches!(layer, Layer::Project | Layer::Local) && path.starts_with(&revision.top_level);
            is_in_revision.then_some(&revision.files)
        })
    }
}

/// Reads a file that `lstat` found, so `ENOENT` means a dangling symlink.
fn read_existing_file(path: &Path, source: &RuleSource) -> Result<Vec<u8>, ConfigError> {
    read_policy_file(path, source)?.ok_or_else(|| {
        ConfigError::with_location(ConfigErrorKind::UnreadableFile, source, "the policy file is a dangling symlink")
    })
}

fn is_absent(path: &Path, layer: Layer) -> bool {
    // An unsearchable home directory, as after `su` without `-`, belongs to another user, and so does its policy.
    let is_user_file = layer == Layer::User || layer == Layer::Managed && !path.starts_with("/etc");
    path.symlink_metadata()
        .is_err_and(|error| is_not_found(&error) || is_user_file && error.kind() == io::ErrorKind::PermissionDenied)
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Returns the drop-in files in Claude Code's merge order. If the directory cannot be listed, the result is the
/// directory itself, so that reading it reports the error.
fn list_drop_in_files(options: &LoadOptions) -> Vec<PathBuf> {
    let directory = Path::new(MANAGED_DROP_IN_DIRECTORY);
    let mut paths: Vec<PathBuf> = match &options.snapshot {
        Some(files) => {
            files.iter().map(|file| file.path.clone()).filter(|path| path.parent() == Some(directory)).collect()
        }
        None => match directory.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
            Ok(paths) => paths,
            Err(error) if is_not_found(&error) => Vec::new(),
            Err(_) => return vec![directory.into()],
        },
    };
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.ends_with(b".json") && !name.starts_with(b".") && !path.is_dir()
    });
    paths.sort();
    paths
}

/// Reads the project files in `cwd` and its ancestors, except `loaded_paths`. The process that requests a sub-run calls
/// it inside the sandbox.
pub fn read_project_files(cwd: &Path, loaded_paths: &[PathBuf]) -> Result<Vec<FileContents>, ConfigError> {
    let mut files = Vec::new();
    for directory in cwd.ancestors() {
        // Codex's files are in `AgentInputs`, and only when the agent is Codex.
        for (name, ..) in PROJECT_FILES.iter().filter(|(.., dialect)| *dialect != Dialect::Codex) {
            let path = directory.join(name);
            if !loaded_paths.contains(&path)
                && let Some(bytes) = read_policy_file(&path, &RuleSource::new(Layer::Project, &path.to_string_lossy()))?
            {
                files.push(FileContents { path, bytes });
            }
        }
    }
    Ok(files)
}
