//! Lexical path normalization and bounded reads, for the files that are inspected at launch.

use nix::fcntl::OFlag;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

/// The size limit of [`read_bounded_file`].
pub const MAX_FILE_BYTES: u64 = 2 << 20;

/// Removes the `.` and `..` components of `path` lexically, without accessing the filesystem.
pub fn normalize_path(path: &Path) -> PathBuf {
    let is_normal = |rest: &[u8]| rest.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."));
    if path.as_os_str().as_bytes().strip_prefix(b"/").is_some_and(is_normal) {
        return path.into();
    }
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = normalized.pop(),
            Component::CurDir => {}
            _ => normalized.push(component),
        }
    }
    normalized
}

/// Reads a regular file of at most [`MAX_FILE_BYTES`]. Returns `None` if `path` does not exist.
/// `O_NONBLOCK` prevents a FIFO or a device at `path` from blocking the open.
pub fn read_bounded_file(path: &Path) -> io::Result<Option<Vec<u8>>> {
    read_file_up_to(path, MAX_FILE_BYTES)
}

/// As [`read_bounded_file`], with the size limit `max_bytes`.
pub fn read_file_up_to(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = match File::options().read(true).custom_flags(flags.bits()).open(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        result => result?,
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::with_capacity(metadata.len().min(max_bytes) as usize + 1);
    if file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("the file is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    Ok(Some(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounded_read_rejects_a_fifo_and_an_oversized_file() {
        let directory = tempfile::tempdir().unwrap();
        let [fifo, file] = ["fifo", "file"].map(|name| directory.path().join(name));
        assert_eq!(read_bounded_file(&file).unwrap(), None);
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(read_bounded_file(&fifo).is_err());
        for (size, is_accepted) in [(MAX_FILE_BYTES, true), (MAX_FILE_BYTES + 1, false)] {
            File::create(&file).unwrap().set_len(size).unwrap();
            assert_eq!(read_bounded_file(&file).is_ok(), is_accepted, "{size}");
        }
    }
}
