//! Maps the broker's descriptors back to paths, through `/proc/self/fd`.

use crate::broker::path::resolved::{PATH_FD_FLAGS, ResolvedEntry, is_same_inode, list_directory};
use crate::broker::proc_path::ProcPath;
use crate::broker::process_tree::ProcessTree;
use crate::sys;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, open, openat, readlinkat};
use nix::sys::stat::{Mode, fstat, fstatat, lstat};
use nix::sys::statfs::{HUGETLBFS_MAGIC, PROC_SUPER_MAGIC, TMPFS_MAGIC, fstatfs};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// What `/proc` appends to the path of an unlinked file.
pub const DELETED_SUFFIX: &[u8] = b" (deleted)";

pub struct PathLocator {
    root: OwnedFd,
    fd_directory: OwnedFd,
    process_tree: ProcessTree,
}

impl PathLocator {
    pub fn new(process_tree: ProcessTree) -> nix::Result<Self> {
        let open_directory = |path: &str| open(path, PATH_FD_FLAGS, Mode::empty());
        Ok(Self { root: open_directory("/")?, fd_directory: open_directory("/proc/self/fd")?, process_tree })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// `/proc/self/fd`, in which [`ProcPath::from_broker_fd`] names a descriptor.
    pub fn fd_directory(&self) -> BorrowedFd<'_> {
        self.fd_directory.as_fd()
    }

    /// The current path of `fd`, or the last path of an unlinked file. None for a pipe, a socket or a memfd.
    pub fn get_fd_path(&self, fd: BorrowedFd) -> nix::Result<Option<PathBuf>> {
        let target = match sys::read_link(self.fd_directory(), ProcPath::from_broker_fd(fd).as_bytes()) {
            Err(Errno::ENAMETOOLONG) => return self.reconstruct_long_path(fd).map(Some),
            target => target?,
        };
        if !target.starts_with(b"/") {
            return Ok(None);
        }
        let Some(last_path) = target.strip_suffix(DELETED_SUFFIX) else {
            return Ok(Some(OsString::from_vec(target).into()));
        };
        let stat = fstat(fd)?;
        let is_in_memory =
            || fstatfs(fd).is_ok_and(|statfs| [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&statfs.filesystem_type()));
        Ok(match lstat(&*target) {
            // The suffix is part of the file's name.
            Ok(named) if is_same_inode(&named, &stat) => Some(OsString::from_vec(target).into()),
            _ if last_path.starts_with(b"/memfd:") && stat.st_nlink == 0 && is_in_memory() => None,
            _ => Some(OsStr::from_bytes(last_path).into()),
        })
    }

    /// As [`Self::get_fd_path`], but fails with ENOTDIR if `directory` has no path.
    pub fn get_directory_path(&self, directory: BorrowedFd) -> nix::Result<PathBuf> {
        self.get_fd_path(directory)?.ok_or(Errno::ENOTDIR)
    }

    /// Updates the path of `entry`, whose directory may have been renamed since it was resolved. Returns whether the
    /// path changed.
    pub fn refresh_entry_path(&self, entry: &mut ResolvedEntry) -> nix::Result<bool> {
        let mut path = self.get_directory_path(entry.directory.as_fd())?;
        path.push(&entry.name);
        let has_changed = path.as_os_str() != entry.path().as_os_str();
        entry.resolved.path = path;
        Ok(has_changed)
    }

    /// Builds the path of a directory that exceeds PATH_MAX, by following `..` until `/proc` can show the rest.
    fn reconstruct_long_path(&self, directory: BorrowedFd) -> nix::Result<PathBuf> {
        let mut current = openat(directory, ".", PATH_FD_FLAGS, Mode::empty()).or(Err(Errno::ENAMETOOLONG))?;
        let mut names = Vec::new();
        loop {
            if let Ok(prefix) = readlinkat(&self.fd_directory, ProcPath::from_broker_fd(current.as_fd()).as_bytes()) {
                return Ok([prefix].into_iter().chain(names.into_iter().rev()).collect());
            }
            let expected = fstat(&current)?;
            let parent = openat(&current, "..", PATH_FD_FLAGS, Mode::empty())?;
            let is_current = |name: &OsString| {
                fstatat(&parent, &**name, AtFlags::AT_SYMLINK_NOFOLLOW)
                    .is_ok_and(|stat| is_same_inode(&stat, &expected))
            };
            let mut siblings = list_directory(parent.as_fd(), ".".as_ref())?.into_iter().map(|entry| entry.name);
            names.push(siblings.find(is_current).ok_or(Errno::ENOENT)?);
            current = parent;
        }
    }

    /// Fails with EACCES if `path` is in the broker's own `/proc` directory, where the broker has access that the
    /// command must not get. `path_fd` must be open already, or a new broker thread could take the pid after the check.
    pub fn deny_broker_procfs(&self, path_fd: BorrowedFd, path: &Path) -> nix::Result<()> {
        let is_exposed = match parse_proc_pid(path) {
            Some(pid) => self.process_tree.is_broker_thread(pid),
            None => has_numeric_directory(path) && !path.starts_with("/proc") && is_on_procfs(path_fd),
        };
        if is_exposed { Err(Errno::EACCES) } else { Ok(()) }
    }
}

/// The PID of a path in `/proc/PID`.
pub fn parse_proc_pid(path: &Path) -> Option<i32> {
    let relative = path.as_os_str().as_bytes().strip_prefix(b"/proc/")?;
    str::from_utf8(relative.split(|&byte| byte == b'/').next()?).ok()?.parse().ok()
}

/// Whether `path` could be in a process directory of a procfs that is mounted outside `/proc`.
pub fn has_numeric_directory(path: &Path) -> bool {
    let mut directories = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').skip(1);
    directories.any(|name| !name.is_empty() && name.iter().all(u8::is_ascii_digit))
}

pub fn is_on_procfs(fd: BorrowedFd) -> bool {
    fstatfs(fd).is_ok_and(|statfs| statfs.filesystem_type() == PROC_SUPER_MAGIC)
}
