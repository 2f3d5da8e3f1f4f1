//! The directories of a run: workspace, home, state, cache and temporary directory.

use super::ecosystems::table::select_path_variables;
use super::environment::Environment;
use super::error::{ConfigError, ConfigErrorKind};
use crate::git::repository;
use crate::policy::path::pattern::{escape_pattern, normalize_path};
use crate::sys::symlinks::{canonicalize_existing_prefix, list_traversed_symlinks};
use crate::text::{escape, raw_path};
use nix::unistd::{AccessFlags, User, access, geteuid};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The directories in which the built-in profiles let a run create entries, and use only those.
pub const SHARED_DIRECTORIES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// Appended to a directory, to evaluate an arbitrary entry in it.
pub(super) const PROBE_NAME: &str = "any";

/// Every path is absolute, with symlinks resolved as far as it exists. Only the first four must exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunPaths {
    #[serde(with = "raw_path")]
    pub cwd: PathBuf,
    #[serde(with = "raw_path")]
    pub workspace: PathBuf,
    #[serde(with = "raw_path")]
    pub home: PathBuf,
    /// The outermost repository that contains the workspace, or the workspace itself. A run in that repository could
    /// have created the workspace.
    #[serde(with = "raw_path")]
    pub outermost_repository: PathBuf,
    /// False if the workspace defaulted to home or one of its ancestors, without `--workspace`.
    pub workspace_granted: bool,
    /// `$XDG_CONFIG_HOME`.
    #[serde(with = "raw_path")]
    pub config: PathBuf,
    /// The directory of the trust files and run logs.
    #[serde(with = "raw_path")]
    pub state: PathBuf,
    /// The directory of the control sockets.
    #[serde(with = "raw_path")]
    pub runtime: PathBuf,
    /// The directory of the workspace's private package caches.
    #[serde(with = "raw_path")]
    pub cache: PathBuf,
    /// The run's private `TMPDIR`, which is removed when the run ends.
    #[serde(with = "raw_path")]
    pub tmp: PathBuf,
    /// Ten random hexadecimal digits.
    pub run_id: String,
    /// The variables of the launcher that locate a tool's files. Each value is an absolute path.
    #[serde(default)]
    pub tool_variables: Environment,
}

impl RunPaths {
    /// `explicit_workspace` is the value of `--workspace`, relative to `cwd`.
    pub fn discover(cwd: &Path, explicit_workspace: Option<&Path>, env: &Environment) -> Result<Self, ConfigError> {
        let home = find_home_directory(env)?;
        let workspace = find_workspace(cwd, explicit_workspace, &home)?;
        let resolve_xdg_directory = |variable, default| {
            canonicalize_existing_prefix(
                &env.get_absolute_path(variable).map_or_else(|| home.join(default), PathBuf::from),
            )
        };
        let run_id = format!("{:010x}", RandomState::new().hash_one(std::process::id()) >> 24);
        let tmp = select_temp_root(env).join(format!("sandrun-{run_id}"));
        let state = resolve_xdg_directory("XDG_STATE_HOME", ".local/state").join("sandrun");
        let state = if is_writable_or_creatable(&state) || state.exists() { state } else { find_fallback_directory() };
        let runtime =
            match env.get_absolute_path("XDG_RUNTIME_DIR").filter(|directory| is_writable_directory(directory)) {
                Some(directory) => canonicalize_existing_prefix(directory).join("sandrun"),
                None if is_writable_or_creatable(&state) => state.join("live"),
                None => find_fallback_directory().join("live"),
            };
        let cache_root = resolve_xdg_directory("XDG_CACHE_HOME", ".cache").join("sandrun");
        let cache = cache_root.join(compute_workspace_key(&workspace));
        Ok(Self {
            cwd: cwd.into(),
            outermost_repository: find_outermost_repository(&workspace, &home).into(),
            workspace_granted: explicit_workspace.is_some() || !home.starts_with(&workspace),
            config: resolve_xdg_directory("XDG_CONFIG_HOME", ".config"),
            cache: if is_writable_or_creatable(&cache) { cache } else { tmp.join("cache") },
            workspace,
            home,
            state,
            runtime,
            tmp,
            run_id,
            tool_variables: select_path_variables(env),
        })
    }

    /// Whether `name` has the form of the last component of `tmp` in an outermost run.
    pub(crate) fn is_temp_directory_name(name: &std::ffi::OsStr) -> bool {
        let run_id = name.as_bytes().strip_prefix(b"sandrun-");
        run_id.is_some_and(|run_id| run_id.len() == 10 && run_id.iter().all(u8::is_ascii_hexdigit))
    }

    /// Returns the `TMPDIR` of the sub-run that the current process requests inside this run.
    pub(crate) fn get_sub_run_temp_directory(&self) -> PathBuf {
        self.tmp.join(format!("sub-{}", std::process::id()))
    }

    /// Returns the directory that `$name` stands for in a built-in pattern or value.
    pub fn resolve_directory_variable(&self, name: &str, env: &Environment) -> Option<PathBuf> {
        let default_in_home = match name {
            "WORKSPACE" => return self.workspace_granted.then(|| self.workspace.clone()),
            "TMPDIR" => return Some(self.tmp.clone()),
            "CACHE" => return Some(self.cache.clone()),
            "STATE" => return Some(self.state.clone()),
            "RUNTIME" => return Some(self.runtime.clone()),
            "XDG_CONFIG_HOME" => return Some(self.config.clone()),
            // `TMUX` has the form SOCKET,PID,SESSION.
            "TMUX_SOCKET" => {
                let socket = env.get_absolute_path("TMUX")?.to_str()?.rsplitn(3, ',').last()?;
                return Some(canonicalize_existing_prefix(socket.as_ref()));
            }
            "XDG_CACHE_HOME" => Some(".cache"),
            "XDG_DATA_HOME" => Some(".local/share"),
            "XDG_STATE_HOME" => Some(".local/state"),
            "CARGO_HOME" => Some(".cargo"),
            "RUSTUP_HOME" => Some(".rustup"),
            "PYENV_ROOT" => Some(".pyenv"),
            "NVM_DIR" => Some(".nvm"),
            "GOPATH" => Some("go"),
            "CLAUDE_CONFIG_DIR" => Some(".claude"),
            _ => None,
        };
        env.get_absolute_path(name).map(normalize_path).or_else(|| Some(self.home.join(default_in_home?)))
    }

    /// Whether a repository or an earlier run could have created an entry at `path`.
    pub fn is_untrusted_location(&self, path: &Path) -> bool {
        // A built-in grant is omitted if it contains home, unless it is a top-level directory.
        let is_shared = |directory: &&str| *directory != "/var/tmp" || !self.home.starts_with(directory);
        let mut directories = SHARED_DIRECTORIES.into_iter().filter(is_shared);
        let is_in_shared_directory =
            path.parent().is_some_and(|parent| directories.any(|directory| parent.starts_with(directory)));
        self.workspace_granted && path.starts_with(&self.outermost_repository)
            || is_in_shared_directory && !path.starts_with(&self.home)
            || self.cache.parent().is_some_and(|cache_root| path.starts_with(cache_root))
    }

    /// Whether resolving `path` follows a symlink at an untrusted location.
    pub fn has_untrusted_symlink(&self, path: &Path) -> bool {
        list_traversed_symlinks(path).any(|symlink| self.is_untrusted_location(&symlink))
    }

    /// Whether a repository or a run controls what `path` resolves to, or the contents of that file or directory.
    pub fn is_writable_by_runs(&self, path: &Path) -> bool {
        self.is_untrusted_location(&canonicalize_existing_prefix(path).join(PROBE_NAME))
            || self.has_untrusted_symlink(path)
    }

    /// Escapes `path` for display, relative to `$TMPDIR`, the workspace or `~` if it is inside one of them.
    pub fn format_path(&self, path: &Path) -> String {
        let strip_base = |base: &Path| path.strip_prefix(base).ok().filter(|_| base != "/");
        let format_with_prefix =
            |prefix: &str, relative| escape(Path::new(prefix).join(relative).components().as_path());
        if let Some(relative) = strip_base(&self.tmp) {
            format_with_prefix("$TMPDIR", relative)
        } else if let Some(relative) = strip_base(&self.workspace) {
            if relative.is_empty() {
                ".".into()
            } else if relative.starts_with("~") || relative.starts_with("$TMPDIR") {
                escape(Path::new(".").join(relative))
            } else {
                escape(relative)
            }
        } else if let Some(relative) = strip_base(&self.home) {
            format_with_prefix("~", relative)
        } else {
            escape(path)
        }
    }

    /// Returns the text of a pattern that matches exactly `path`.
    pub fn format_pattern(&self, path: &Path) -> String {
        // A rule cannot reference `$TMPDIR`.
        let is_temporary = self.tmp != Path::new("/") && path.starts_with(&self.tmp);
        let mut pattern = escape_pattern(&if is_temporary { escape(path) } else { self.format_path(path) });
        // The rule parser trims trailing whitespace.
        if pattern.ends_with(' ') {
            pattern.insert(pattern.len() - 1, '\\');
        } else if pattern.ends_with(char::is_whitespace) {
            pattern.push_str("/.");
        }
        if matches!(pattern.split('/').next(), Some("" | "~" | ".")) { pattern } else { format!("./{pattern}") }
    }
}

/// Returns the hash of `workspace` that names its trust file and cache directory.
pub fn compute_workspace_key(workspace: &Path) -> String {
    let digest = Sha256::digest(workspace.as_os_str().as_bytes());
    format!("{:032x}", digest.iter().take(16).fold(0_u128, |key, byte| key << 8 | u128::from(*byte)))
}

fn find_home_directory(env: &Environment) -> Result<PathBuf, ConfigError> {
    let read_passwd_entry = || User::from_uid(geteuid()).ok().flatten().map(|user| user.dir);
    let Some(home) = env.get_absolute_path("HOME").map(PathBuf::from).or_else(read_passwd_entry) else {
        let message = "cannot determine the home directory; set HOME to an absolute path";
        return Err(ConfigError::from_kind(ConfigErrorKind::InvalidDirectory, message));
    };
    Ok(canonicalize_existing_prefix(&home))
}

fn find_workspace(cwd: &Path, explicit_workspace: Option<&Path>, home: &Path) -> Result<PathBuf, ConfigError> {
    let Some(workspace) = explicit_workspace else {
        // A dotfiles repository in home is not the project of every directory beneath it.
        return Ok(repository::find_top_level(cwd)
            .filter(|top_level| !home.starts_with(top_level))
            .unwrap_or(cwd)
            .into());
    };
    cwd.join(workspace).canonicalize().ok().filter(|path| path.is_dir()).ok_or_else(|| {
        let message = format!("--workspace {}: no such directory", workspace.display());
        ConfigError::from_kind(ConfigErrorKind::InvalidDirectory, message)
    })
}

fn find_outermost_repository<'a>(workspace: &'a Path, home: &Path) -> &'a Path {
    let ancestors = workspace.ancestors().skip(1).take_while(|directory| !home.starts_with(directory));
    ancestors.filter(|directory| repository::is_top_level(directory)).last().unwrap_or(workspace)
}

/// Selects the parent of the run's `TMPDIR`. `/tmp` is the last choice, because policies often allow all of it.
fn select_temp_root(env: &Environment) -> PathBuf {
    let configured = env.get_absolute_path("TMPDIR");
    let candidates = [configured.filter(|path| !path.starts_with("/tmp")), Some(Path::new("/var/tmp")), configured];
    let writable = candidates.into_iter().flatten().find(|directory| is_writable_directory(directory));
    writable.map_or_else(|| "/tmp".into(), canonicalize_existing_prefix)
}

/// Returns the state directory for a user whose home directory is not writable.
fn find_fallback_directory() -> PathBuf {
    let parent = if is_writable_directory(Path::new("/var/tmp")) { "/var/tmp" } else { "/tmp" };
    canonicalize_existing_prefix(Path::new(parent)).join(format!("sandrun-user-{}", geteuid()))
}

fn is_writable_directory(path: &Path) -> bool {
    access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}

fn is_writable_or_creatable(directory: &Path) -> bool {
    is_writable_directory(directory)
        || directory.ancestors().find(|ancestor| ancestor.exists()).is_some_and(is_writable_directory)
}
