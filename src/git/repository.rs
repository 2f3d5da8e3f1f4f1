//! Finds the git directory, worktrees and submodules of a workspace. A run can write a gitfile, so each is verified.

use crate::git::config::{Setting, parse_config};
use crate::sys::paths::{normalize_path, read_bounded_file};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

/// The start of a gitfile: a `.git` file that contains the path of the git directory.
const GITFILE_PREFIX: &str = "gitdir:";
/// Limits the directory levels that are searched beneath `modules`.
const MAX_SUBMODULE_DEPTH: usize = 16;

#[derive(Debug)]
pub struct Repository {
    /// Contains the objects, the config and the hooks. It need not exist.
    pub common_directory: PathBuf,
    /// The gitfiles, and the `gitdir` and `commondir` files, which link each checkout and its git directory.
    pub pointer_files: Vec<PathBuf>,
    /// The target of the workspace's gitfile, if it failed verification.
    pub unverified_directory: Option<PathBuf>,
}

impl Repository {
    pub fn discover(workspace: &Path) -> Self {
        let dot_git = workspace.join(".git");
        let mut repository =
            Self { common_directory: dot_git.clone(), pointer_files: Vec::new(), unverified_directory: None };
        if let Some(git_directory) = read_gitfile(&dot_git) {
            repository.pointer_files.push(dot_git);
            match verify_git_directory(workspace, &git_directory) {
                Some(common_directory) => repository.common_directory = common_directory,
                None => repository.unverified_directory = Some(git_directory),
            }
        }
        let pointer_files = &mut repository.pointer_files;
        for entry in repository.common_directory.join("worktrees").read_dir().into_iter().flatten().flatten() {
            let directory = entry.path();
            pointer_files.extend(["commondir", "gitdir"].map(|name| directory.join(name)));
            pointer_files.extend(read_pointer_file(&directory.join("gitdir"), ""));
            collect_submodule_gitfiles(&directory.join("modules"), 0, pointer_files);
        }
        collect_submodule_gitfiles(&repository.common_directory.join("modules"), 0, pointer_files);
        repository
    }

    /// The linked worktrees and the submodules' checkouts.
    pub fn list_checkouts(&self) -> impl Iterator<Item = &Path> {
        self.pointer_files.iter().filter(|path| path.ends_with(".git")).filter_map(|path| path.parent())
    }
}

/// Whether `directory` has the sticky bit, as `/tmp` does. Any run can have created entries there.
fn is_shared_directory(directory: &Path) -> bool {
    directory.metadata().is_ok_and(|metadata| metadata.mode() & libc::S_ISVTX != 0)
}

/// The nearest directory at or above `start` that has a `.git` entry. An invalid entry counts, because a run could
/// otherwise corrupt it to move the next run's workspace to an ancestor.
pub fn find_top_level(start: &Path) -> Option<&Path> {
    start.ancestors().find(|directory| is_top_level(directory))
}

pub fn is_top_level(directory: &Path) -> bool {
    directory.join(".git").symlink_metadata().is_ok() && !is_shared_directory(directory)
}

/// The settings of the configuration file at `path`. Empty if it is missing, unreadable or invalid.
pub fn read_settings(path: &Path) -> Vec<Setting> {
    read_bounded_file(path).ok().flatten().and_then(|bytes| parse_config(&bytes)).unwrap_or_default()
}

/// The canonical form of the path that follows `prefix` in `file`. A relative path starts at the parent of `file`.
pub fn read_pointer_file(file: &Path, prefix: &str) -> Option<PathBuf> {
    let bytes = read_bounded_file(file).ok()??;
    let target = bytes.strip_prefix(prefix.as_bytes())?.trim_ascii();
    file.parent()?.join(OsStr::from_bytes(target)).canonicalize().ok()
}

/// The git directory that the gitfile at `path` points to, without verification.
pub fn read_gitfile(path: &Path) -> Option<PathBuf> {
    read_pointer_file(path, GITFILE_PREFIX)
}

/// Whether `worktree`, a value of `core.worktree` in `git_directory`, is a checkout whose gitfile points back.
pub fn is_submodule_worktree(git_directory: &Path, worktree: &Path) -> bool {
    // A directory before a `..` could later be replaced by a symlink.
    let mut descent = worktree.components().skip_while(|component| *component == Component::ParentDir);
    let checkout = normalize_path(&git_directory.join(worktree));
    descent.all(|component| matches!(component, Component::Normal(_)))
        && !checkout.iter().any(|name| name.eq_ignore_ascii_case(".git"))
        && !git_directory.starts_with(&checkout)
        && checkout.canonicalize().is_ok_and(|real_path| real_path == checkout)
        && read_gitfile(&checkout.join(".git")).is_some_and(|target| target == git_directory)
}

/// The common directory for `git_directory`, the target of the gitfile of `workspace`, if it points back to
/// `workspace`. A run can write the gitfile, but only git, run in that repository, writes the reverse pointer.
fn verify_git_directory(workspace: &Path, git_directory: &Path) -> Option<PathBuf> {
    if git_directory.starts_with(workspace) {
        return Some(git_directory.into());
    }
    let verify_worktree = || {
        let common_directory = git_directory.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
        (read_pointer_file(&git_directory.join("gitdir"), "")? == workspace.join(".git")).then_some(common_directory)
    };
    let verify_submodule = || {
        let settings = read_settings(&git_directory.join("config"));
        let worktree = settings.iter().rfind(|setting| setting.has_key("core", "worktree"))?;
        (git_directory.join(worktree.get_value()).canonicalize().ok()? == workspace).then_some(git_directory)
    };
    let common_directory = verify_worktree().or_else(verify_submodule)?;
    is_external_repository(common_directory, workspace).then(|| common_directory.into())
}

/// Whether `directory` has the layout and the name of a repository. A run can create the layout in any writable
/// directory, to make a later run grant the other contents of that directory, so the name is required too.
fn is_external_repository(directory: &Path, workspace: &Path) -> bool {
    let is_modules_directory = |path: &Path| {
        path.ends_with("modules")
            && path.ancestors().any(|ancestor| has_repository_name(ancestor) && !workspace.starts_with(ancestor))
    };
    (has_repository_name(directory) || directory.ancestors().skip(1).any(is_modules_directory))
        && directory.join("objects").is_dir()
        && directory.join("HEAD").exists()
        && directory.join("config").is_file()
        && !workspace.starts_with(directory)
        && !is_shared_directory(directory)
}

fn has_repository_name(directory: &Path) -> bool {
    [".git", "/.bare"].iter().any(|suffix| directory.as_os_str().as_bytes().ends_with(suffix.as_bytes()))
}

/// The main worktree of `workspace`, if that is a linked worktree whose git directory points back.
pub fn find_main_worktree(workspace: &Path) -> Option<PathBuf> {
    let common_directory = verify_git_directory(workspace, &read_gitfile(&workspace.join(".git"))?)?;
    get_main_worktree(&common_directory).map(PathBuf::from)
}

/// The checkout that contains `git_directory`, unless that is bare or a submodule's.
pub fn get_main_worktree(git_directory: &Path) -> Option<&Path> {
    git_directory.parent().filter(|_| git_directory.ends_with(".git"))
}

/// Reads `core.worktree` from each config beneath `modules`, because those are protected and `.gitmodules` is not.
fn collect_submodule_gitfiles(modules: &Path, depth: usize, gitfiles: &mut Vec<PathBuf>) {
    if depth >= MAX_SUBMODULE_DEPTH {
        return;
    }
    let entries = modules.read_dir().into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir())) {
        let directory = entry.path();
        let settings = read_settings(&directory.join("config"));
        let worktrees = settings.iter().filter(|setting| setting.has_key("core", "worktree"));
        gitfiles.extend(worktrees.map(|setting| normalize_path(&directory.join(setting.get_value())).join(".git")));
        // A submodule's name can contain slashes, so a directory without a config is a component of that name.
        let nested_modules = if settings.is_empty() { directory } else { directory.join("modules") };
        collect_submodule_gitfiles(&nested_modules, depth + 1, gitfiles);
    }
}

/// The value of `setting` as a path, resolved against `base`. The caller expands `%(prefix)`.
pub fn expand_setting_path(setting: &Setting, base: &Path, home: &Path) -> PathBuf {
    normalize_path(&base.join(expand_home(get_path_value(setting), home)))
}

/// The value of `setting` as a path, without git's `:(optional)` prefix.
pub fn get_path_value(setting: &Setting) -> &Path {
    let value = setting.get_value().as_bytes();
    OsStr::from_bytes(value.strip_prefix(b":(optional)").unwrap_or(value)).as_ref()
}

/// Replaces a leading `~` in `path` with `home`, and a leading `~user` with that user's home directory.
pub fn expand_home(path: &Path, home: &Path) -> PathBuf {
    let mut components = path.iter();
    let directory = match components.next().and_then(|first| first.to_str()?.strip_prefix('~')) {
        Some("") => Some(home.into()),
        Some(user) => nix::unistd::User::from_name(user).ok().flatten().map(|account| account.dir),
        None => None,
    };
    directory.map_or_else(|| path.into(), |directory| directory.iter().chain(components).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Creates a repository at `root/name` with one linked worktree, `root/checkout`, and returns the latter.
    fn create_linked_worktree(root: &Path, name: &str) -> PathBuf {
        let (common_directory, checkout) = (root.join(name), root.join("checkout"));
        let git_directory = common_directory.join("worktrees/a");
        for directory in [&git_directory, &common_directory.join("objects"), &checkout] {
            std::fs::create_dir_all(directory).unwrap();
        }
        for name in ["HEAD", "config"] {
            std::fs::write(common_directory.join(name), "").unwrap();
        }
        std::fs::write(git_directory.join("gitdir"), format!("{}/.git\n", checkout.display())).unwrap();
        std::fs::write(checkout.join(".git"), format!("gitdir: {}\n", git_directory.display())).unwrap();
        checkout
    }

    #[test]
    fn gitfile_is_verified_only_with_a_reverse_pointer() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let checkout = create_linked_worktree(&root, "main/.git");
        assert_eq!(Repository::discover(&checkout).common_directory, root.join("main/.git"));
        assert_eq!(find_main_worktree(&checkout), Some(root.join("main")));

        std::fs::remove_file(root.join("main/.git/worktrees/a/gitdir")).unwrap();
        let repository = Repository::discover(&checkout);
        assert_eq!(repository.common_directory, checkout.join(".git"));
        assert_eq!(repository.unverified_directory, Some(root.join("main/.git/worktrees/a")));
    }

    #[test]
    fn directory_without_a_repository_name_is_not_verified() {
        let directory = tempfile::tempdir().unwrap();
        let checkout = create_linked_worktree(&directory.path().canonicalize().unwrap(), "documents");
        assert!(Repository::discover(&checkout).unverified_directory.is_some());
    }
}
