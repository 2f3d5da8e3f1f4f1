//! File operations that follow no symlink, for trees that a run can write.

use crate::sys::fs::get_proc_fd_path;
use crate::text::Escaped;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{Mode, mkdirat};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

/// Opens `path` with `O_PATH`. Fails with ELOOP if any component is a symlink.
pub fn open_path_fd(path: &Path) -> nix::Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(AT_FDCWD, path, how)
}

pub fn ignore_error(result: io::Result<()>, kind: ErrorKind) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

/// Creates `path` and its ancestors, and returns an `O_PATH` descriptor of it.
pub fn create_directories(path: &Path) -> io::Result<OwnedFd> {
    match open_path_fd(path) {
        Err(Errno::ENOENT) => {
            let (parent, name) = create_parent(path)?;
            ignore_error(mkdirat(&parent, name, Mode::S_IRWXU).map_err(Into::into), ErrorKind::AlreadyExists)?;
            Ok(open_path_fd(path)?)
        }
        result => Ok(result?),
    }
}

fn create_parent(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok((create_directories(parent)?, name))
}

/// Does nothing if `link` already exists.
pub fn create_symlink(target: &Path, link: &Path) -> io::Result<()> {
    let (parent, name) = create_parent(link)?;
    ignore_error(nix::unistd::symlinkat(target, &parent, name).map_err(Into::into), ErrorKind::AlreadyExists)
}

/// Opens `path` for reading, without blocking on a FIFO. Returns None if it does not exist.
pub fn open_entry(path: &Path) -> io::Result<Option<File>> {
    let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    match openat2(AT_FDCWD, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
        Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(None),
        result => Ok(Some(result?.into())),
    }
}

/// Reads at most `limit` bytes. Returns None if `path` does not exist.
pub fn read_file(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = open_entry(path)? else { return Ok(None) };
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// Replaces `path` atomically, so that a concurrent run reads the old contents or the new.
pub fn replace_file(path: &Path, mut contents: impl Read, modified: SystemTime) -> io::Result<()> {
    let (parent, name) = create_parent(path)?;
    let directory = get_proc_fd_path(parent.as_fd());
    let temporary = directory.join(format!(".sandrun-{}.tmp", std::process::id()));
    remove_temporary_file(&temporary);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
    io::copy(&mut contents, &mut file)
        .and_then(|_| file.set_modified(modified))
        .and_then(|()| std::fs::rename(&temporary, directory.join(name)))
        .inspect_err(|_| remove_temporary_file(&temporary))
}

fn remove_temporary_file(path: &Path) {
    if let Err(error) = ignore_error(std::fs::remove_file(path), ErrorKind::NotFound) {
        log::debug!("cannot remove {}: {error}", Escaped(path));
    }
}
