//! Bounded reads of the files that the broker validates.

use crate::broker::path::resolved::{ResolvedEntry, get_file_type};
use crate::git::config_redaction;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The command can swap in a FIFO or a terminal before the open.
const READ_FLAGS: OFlag = OFlag::O_NONBLOCK.union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);

pub struct FileContents {
    pub bytes: Vec<u8>,
    /// The permission bits, without set-id and sticky bits.
    pub mode: u32,
    pub modification_time: SystemTime,
}

pub fn convert_io_error(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// Opens `entry` for reading, and fails with ELOOP if it is a symlink.
pub fn open_entry(entry: &ResolvedEntry) -> nix::Result<File> {
    openat(&entry.directory, &*entry.name, READ_FLAGS | OFlag::O_NOFOLLOW, Mode::empty()).map(File::from)
}

impl FileContents {
    /// Reads `file` from its current offset. Fails with EINVAL unless it is a regular file, and with EFBIG above
    /// [`MAX_FILE_BYTES`].
    pub fn read_file(file: &File) -> nix::Result<Self> {
        let metadata = file.metadata().map_err(convert_io_error)?;
        if !metadata.is_file() {
            return Err(Errno::EINVAL);
        }
        let mut bytes = Vec::new();
        if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(convert_io_error)? as u64 > MAX_FILE_BYTES {
            return Err(Errno::EFBIG);
        }
        let modification_time = metadata.modified().map_err(convert_io_error)?;
        Ok(Self { bytes, mode: metadata.permissions().mode() & 0o777, modification_time })
    }

    /// As [`Self::read_file`]. Does not open `entry` if it has another file type.
    pub fn read_entry(entry: &ResolvedEntry) -> nix::Result<Self> {
        if get_file_type(&entry.stat()?) != libc::S_IFREG {
            return Err(Errno::EINVAL);
        }
        Self::read_file(&open_entry(entry)?)
    }

    /// As [`Self::read_file`]. Fails with ELOOP if `path` contains a symlink.
    pub fn read_path(path: &Path) -> nix::Result<Self> {
        let how = OpenHow::new().flags(READ_FLAGS).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        Self::read_file(&openat2(AT_FDCWD, path, how)?.into())
    }
}

/// Whether `entry`, parsed as a git config, contains a credential. True for a regular file that cannot be read.
pub(super) fn has_git_credentials(entry: &ResolvedEntry) -> bool {
    match FileContents::read_entry(entry) {
        Ok(contents) => config_redaction::redact_config(&contents.bytes).is_some(),
        Err(errno) => !matches!(errno, Errno::ENOENT | Errno::EINVAL),
    }
}
