//! The shell state in which a referenced command would run.

use rustc_hash::FxHashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Every value that a word or a variable can have at run time.
pub(super) type PossibleValues = Vec<OsString>;
pub(super) type ShellVariables = FxHashMap<String, PossibleValues>;

#[derive(Clone, Default)]
pub(super) struct ShellScope {
    /// The top level of the checkout.
    pub root: PathBuf,
    pub git_directory: PathBuf,
    pub working_directory: PathBuf,
    pub variables: ShellVariables,
    pub function_names: Vec<String>,
    /// Only the user's or the administrator's files have influenced this state, so the paths in it may be granted.
    pub is_trusted: bool,
    /// The files that are being followed, outermost first. An inline script is an empty path.
    pub file_stack: Vec<PathBuf>,
}

impl ShellScope {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), git_directory: root.join(".git"), working_directory: root.into(), ..Self::default() }
    }

    /// Whether following `path` now would recurse.
    pub fn is_following(&self, path: &Path) -> bool {
        self.file_stack.iter().any(|active_path| active_path == path)
    }
}
