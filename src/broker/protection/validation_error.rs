//! Why a change to a protected path needs an approval.

use crate::config::inert_settings::SettingsError;
use crate::git::config_redaction::RestoreError;
use crate::git::config_validation::UnsafeChange;
use std::path::PathBuf;

/// Each message follows "PATH failed validation: ". The reporter escapes it.
#[derive(Debug, thiserror::Error)]
pub(super) enum ValidationError {
    #[error(transparent)]
    UnsafeConfigChange(#[from] UnsafeChange),
    #[error(transparent)]
    UnrestorableCredential(#[from] RestoreError),
    #[error(transparent)]
    UnsafeSetting(#[from] SettingsError),
    #[error("core.repositoryformatversion must stay at the start of the file")]
    MissingRepositoryHeader,
    #[error("stat failed on the parent directory")]
    UnidentifiedDirectory,
    #[error("the path is not a regular file of at most 4 MiB")]
    UnreadableFile,
    #[error("core.worktree = {} is not a writable directory of the superproject", .0.display())]
    InvalidSubmoduleCheckout(PathBuf),
    #[error("commondir must contain `../..`, and be in a subdirectory of `worktrees`")]
    InvalidCommonDirectory,
    #[error("a gitfile at the workspace root would select the workspace's git directory")]
    WorkspaceGitfile,
    #[error("a gitfile must be a single `gitdir:` line")]
    MalformedGitfile,
    #[error("gitdir {} is not a worktree or submodule of a protected repository", .0.display())]
    UnprotectedGitfileTarget(PathBuf),
    #[error("cannot record the gitdir in names.lock: {0}")]
    UnrecordedGitfileTarget(std::io::Error),
    #[error("git runs {}, which would be writable in this checkout", .0.display())]
    WritableHookScript(PathBuf),
    #[error("core.{0} would name a writable path in this checkout")]
    WritableProgramSetting(String),
    #[error("the contents differ from the file that the run removed from this path")]
    DiffersFromRemovedFile,
    #[error("the contents differ from {}", .0.display())]
    DiffersFromOriginal(PathBuf),
    #[error("the file is executable, and {} is not", .0.display())]
    AddedExecuteBit(PathBuf),
    #[error("the parent would become a git directory that contains hooks")]
    HooksInNewGitDirectory,
    #[error("git would run the hooks at the symlink's target")]
    HooksSymlink,
    #[error("git would run the hooks in the renamed directory")]
    HooksDirectory,
    #[error("a gitfile could point git through this symlink")]
    SymlinkInGitfileTarget,
    #[error("git would check out a submodule through this symlink")]
    SymlinkInSubmoduleCheckout,
    #[error("a gitfile or core.worktree would point through a symlink in the renamed directory")]
    SymlinkInRenamedDirectory,
    #[error("the rename would change the common directory of a linked worktree")]
    MovedCommonDirectory,
    #[error("the rename would change the directory that a relative core.worktree names")]
    MovedSubmoduleConfig,
}
