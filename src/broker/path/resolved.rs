//! The results of path resolution.

use crate::sys::get_proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{FileStat, fstatat};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const PATH_FD_FLAGS: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// The paths on which the policy decides for one file.
#[derive(Clone, Debug)]
pub struct ResolvedPath {
    /// Absolute, with no symlink, `.` or `..` among its directories.
    pub path: PathBuf,
    /// The path before each symlink was followed. Deny and ask rules match these too.
    pub aliases: Vec<PathBuf>,
}

impl ResolvedPath {
    /// A path that was reached through no symlink.
    pub fn new(path: PathBuf) -> Self {
        Self { path, aliases: Vec::new() }
    }

    /// A placeholder for any file in `directory`, such as one from O_TMPFILE.
    pub fn from_unnamed_child(directory: &Path) -> Self {
        Self::new(directory.join("#"))
    }
}

/// A name in an open directory. The entry need not exist.
#[derive(Debug)]
pub struct ResolvedEntry {
    pub directory: OwnedFd,
    /// One path component. It may be `.`, `..`, or empty for the root.
    pub name: OsString,
    pub has_trailing_slash: bool,
    pub resolved: ResolvedPath,
    /// The tracee's path went through a `/proc` link, so it would resolve differently in the broker.
    pub is_through_procfs: bool,
}

impl ResolvedEntry {
    /// The entry `name` in `directory`. `path` must be its resolved path.
    pub fn new(directory: OwnedFd, name: OsString, path: PathBuf) -> Self {
        Self { directory, name, has_trailing_slash: false, resolved: ResolvedPath::new(path), is_through_procfs: false }
    }

    pub fn path(&self) -> &Path {
        &self.resolved.path
    }

    pub fn has_normal_name(&self) -> bool {
        is_normal_name(self.name.as_bytes())
    }

    /// `name` with the tracee's trailing slash, so that the kernel returns its own errno for a non-directory.
    pub fn to_syscall_name(&self) -> OsString {
        let mut name = self.name.clone();
        if self.has_trailing_slash || name.is_empty() {
            name.push("/");
        }
        name
    }

    /// A path to the entry that does not depend on the location of its directory.
    pub fn to_proc_path(&self) -> PathBuf {
        get_proc_fd_path(self.directory.as_fd()).join(&self.name)
    }

    pub fn stat(&self) -> nix::Result<FileStat> {
        fstatat(&self.directory, &*self.name, AtFlags::AT_SYMLINK_NOFOLLOW)
    }

    /// Fails with the kernel's errno if the entry cannot be created. That errno takes precedence over a denial.
    pub fn require_absent(&self, is_directory: bool) -> nix::Result<()> {
        let name = if self.has_normal_name() { &*self.name } else { ".".as_ref() };
        match fstatat(&self.directory, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) if is_directory || !self.has_trailing_slash => Ok(()),
            Err(errno) => Err(errno),
            Ok(_) => Err(Errno::EEXIST),
        }
    }

    pub fn get_sibling(&self, name: &str) -> nix::Result<Self> {
        let directory = self.directory.try_clone().or(Err(Errno::EMFILE))?;
        Ok(Self::new(directory, name.into(), self.path().with_file_name(name)))
    }
}

/// An existing file of any type.
#[derive(Debug)]
pub struct ResolvedFile {
    pub path_fd: OwnedFd,
    pub stat: FileStat,
    /// None for a pipe, a socket or a memfd, which no rule can match.
    pub resolved: Option<ResolvedPath>,
    /// The tracee named the file by a descriptor or by a `/proc` magic link.
    pub is_from_descriptor: bool,
}

impl ResolvedFile {
    pub fn path(&self) -> Option<&Path> {
        self.resolved.as_ref().map(|resolved| &*resolved.path)
    }

    pub fn file_type(&self) -> u32 {
        get_file_type(&self.stat)
    }

    pub fn to_proc_path(&self) -> PathBuf {
        get_proc_fd_path(self.path_fd.as_fd())
    }
}

/// The subject of a path decision. `is_dir` also applies to a symlink, which can lead to a directory.
#[derive(Clone, Copy)]
pub enum AccessTarget<'a> {
    File {
        file: &'a ResolvedFile,
        resolved: &'a ResolvedPath,
    },
    ExistingEntry {
        entry: &'a ResolvedEntry,
        is_dir: bool,
    },
    /// An entry that the syscall creates. The syscall must fail if the entry exists.
    NewEntry {
        resolved: &'a ResolvedPath,
        is_dir: bool,
    },
}

impl<'a> AccessTarget<'a> {
    /// None if `file` has no path.
    pub fn from_file(file: &'a ResolvedFile) -> Option<Self> {
        file.resolved.as_ref().map(|resolved| Self::File { file, resolved })
    }

    pub fn from_existing_entry(entry: &'a ResolvedEntry, is_dir: bool) -> Self {
        Self::ExistingEntry { entry, is_dir }
    }

    pub fn from_new_entry(entry: &'a ResolvedEntry, is_dir: bool) -> Self {
        Self::NewEntry { resolved: &entry.resolved, is_dir }
    }

    fn resolved(self) -> &'a ResolvedPath {
        match self {
            Self::File { resolved, .. } | Self::NewEntry { resolved, .. } => resolved,
            Self::ExistingEntry { entry, .. } => &entry.resolved,
        }
    }

    pub fn path(self) -> &'a Path {
        &self.resolved().path
    }

    pub fn aliases(self) -> &'a [PathBuf] {
        &self.resolved().aliases
    }

    pub fn is_dir(self) -> bool {
        match self {
            Self::File { file, .. } => file.file_type() == libc::S_IFDIR,
            Self::ExistingEntry { is_dir, .. } | Self::NewEntry { is_dir, .. } => is_dir,
        }
    }
}

/// Whether the path component `name` is neither empty, `.` nor `..`.
pub fn is_normal_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
}

/// The S_IFMT bits of `stat`.
pub fn get_file_type(stat: &FileStat) -> u32 {
    stat.st_mode & libc::S_IFMT
}

/// Whether a path can continue through a file of `file_type`.
pub fn is_directory_or_symlink(file_type: u32) -> bool {
    matches!(file_type, libc::S_IFDIR | libc::S_IFLNK)
}

pub fn has_execute_bit(mode: u32) -> bool {
    mode & 0o111 != 0
}

pub fn is_same_inode(first: &FileStat, second: &FileStat) -> bool {
    (first.st_dev, first.st_ino) == (second.st_dev, second.st_ino)
}

pub struct DirectoryEntry {
    pub name: OsString,
    /// True also if the filesystem reports no type.
    pub may_be_dir: bool,
}

/// The entries of the directory at `path`, relative to `base`. Fails with ELOOP if `path` contains a symlink.
pub fn list_directory(base: BorrowedFd, path: &Path) -> nix::Result<Vec<DirectoryEntry>> {
    let how = OpenHow::new().flags(OFlag::O_DIRECTORY | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    let mut entries = Vec::new();
    for entry in nix::dir::Dir::from_fd(openat2(base, path, how)?)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if is_normal_name(name) {
            let may_be_dir = entry.file_type().is_none_or(|file_type| file_type == nix::dir::Type::Directory);
            entries.push(DirectoryEntry { name: OsStr::from_bytes(name).into(), may_be_dir });
        }
    }
    Ok(entries)
}
