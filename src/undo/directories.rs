//! Access to a tree that a run has shaped. Nothing here follows a symlink, or is limited by PATH_MAX.

use crate::undo::file_state::FileState;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// A name in an open directory. The entry need not exist.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub directory: BorrowedFd<'a>,
    pub name: &'a OsStr,
    pub path: &'a Path,
}

impl Entry<'_> {
    pub fn find_state(self) -> nix::Result<Option<FileState>> {
        FileState::find_entry(self.directory, self.name)
    }

    pub fn open_path_fd(self) -> nix::Result<OwnedFd> {
        open_path_fd(self.directory, self.name)
    }
}

/// An [`Entry`] that keeps its directory open.
pub struct OwnedEntry<'a> {
    directory: Rc<OwnedFd>,
    path: &'a Path,
}

impl OwnedEntry<'_> {
    pub fn as_entry(&self) -> Entry<'_> {
        Entry { directory: self.directory.as_fd(), name: self.path.file_name().unwrap_or_default(), path: self.path }
    }
}

/// Keeps the last directory open, because consecutive paths are mostly siblings. It also remembers that the
/// directory is missing, so create a directory through an entry of the same cursor.
#[derive(Default)]
pub struct DirectoryCursor(RefCell<Option<(PathBuf, nix::Result<Rc<OwnedFd>>)>>);

impl DirectoryCursor {
    /// Opens the parent of the absolute `path`.
    pub fn open_entry<'a>(&self, path: &'a Path) -> nix::Result<OwnedEntry<'a>> {
        let parent = path.parent().ok_or(Errno::EINVAL)?;
        let mut cached = self.0.borrow_mut();
        let directory = match &*cached {
            Some((cached_path, directory)) if cached_path.as_os_str() == parent.as_os_str() => directory.clone(),
            _ => cached.insert((parent.into(), open_directory(parent).map(Rc::new))).1.clone(),
        }?;
        Ok(OwnedEntry { directory, path })
    }

    /// `None` if `path` does not exist, or if one of its ancestors is not a directory.
    pub fn find_state(&self, path: &Path) -> nix::Result<Option<FileState>> {
        match self.open_entry(path) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            entry => entry?.as_entry().find_state(),
        }
    }

    pub fn open_path_fd(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.open_entry(path)?.as_entry().open_path_fd()
    }

    /// Call it after a directory was moved or removed.
    pub fn clear_cache(&self) {
        self.0.take();
    }
}

pub fn open_path_fd(directory: BorrowedFd, name: &OsStr) -> nix::Result<OwnedFd> {
    openat(directory, name, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())
}

/// Returns an `O_PATH` descriptor for the absolute `path`.
pub fn open_directory(path: &Path) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    match openat2(AT_FDCWD, path, how) {
        Err(Errno::ENAMETOOLONG) => {
            path.iter().skip(1).try_fold(openat2(AT_FDCWD, "/", how)?, |parent, name| openat2(&parent, name, how))
        }
        result => result,
    }
}

pub fn list_names(path: &Path) -> nix::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in nix::dir::Dir::openat(open_directory(path)?, ".", OFlag::O_CLOEXEC, Mode::empty())? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if !matches!(name, b"." | b"..") {
            names.push(OsStr::from_bytes(name).into());
        }
    }
    Ok(names)
}

/// `path_fd` can be an `O_PATH` descriptor, but not that of a symlink.
pub fn set_permissions(path_fd: BorrowedFd, permissions: u32) -> nix::Result<()> {
    let path = crate::sys::get_proc_fd_path(path_fd);
    fchmodat(AT_FDCWD, &path, Mode::from_bits_retain(permissions), FchmodatFlags::FollowSymlink)
}

/// If the mode of `path_fd` denies its owner reading, allows that while `operation` runs.
pub fn run_with_read_permission<T>(path_fd: BorrowedFd, operation: impl FnOnce() -> T) -> nix::Result<T> {
    let state = FileState::from_fd(path_fd)?;
    if !state.lacks_owner_permissions(libc::S_IRUSR) {
        return Ok(operation());
    }
    set_permissions(path_fd, state.permissions() | libc::S_IRUSR)?;
    let output = operation();
    set_permissions(path_fd, state.permissions()).map(|()| output)
}

/// Creates the directory `path` of the store if it is missing. A broker has the umask of its last tracee.
pub fn create_store_directory(path: &Path) -> nix::Result<()> {
    match nix::sys::stat::mkdirat(AT_FDCWD, path, Mode::S_IRWXU) {
        Ok(()) | Err(Errno::EEXIST) => fchmodat(AT_FDCWD, path, Mode::S_IRWXU, FchmodatFlags::FollowSymlink),
        Err(errno) => Err(errno),
    }
}
