//! Snapshots of directory entries: the pre-images and the staged contents of a transaction.

use crate::broker::path::file_id::FileId;
use crate::broker::path::resolved::{ResolvedEntry, get_file_type, has_execute_bit};
use crate::broker::protection::contents::{FileContents, convert_io_error, open_entry};
use crate::plan::open_path_fd;
use crate::sys;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use std::fs::{File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

const COPY_BUFFER_BYTES: u64 = 256 << 10;
/// A file of this size is kept open across its unlink instead of being copied.
const MIN_RETAINED_BYTES: u64 = 1 << 20;
const MAX_RETAINED_COUNT: usize = 256;

#[derive(Clone)]
pub(super) enum EntryState {
    Absent,
    Directory(Attributes),
    File(SavedFile),
    Symlink(Vec<u8>),
}

#[derive(Clone, Copy)]
pub(super) struct Attributes {
    pub mode: u32,
    /// The uid and gid. None for a new entry, which gets the default.
    pub owner: Option<(u32, u32)>,
}

/// The contents are `length` bytes of `storage` at `offset`.
#[derive(Clone)]
pub(super) struct SavedFile {
    storage: Arc<File>,
    offset: u64,
    pub length: u64,
    pub attributes: Attributes,
    modification_time: SystemTime,
}

impl SavedFile {
    pub fn load_contents(&self) -> nix::Result<FileContents> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.length as usize).or(Err(Errno::ENOMEM))?;
        bytes.resize(self.length as usize, 0);
        self.storage.read_exact_at(&mut bytes, self.offset).map_err(convert_io_error)?;
        Ok(FileContents { bytes, mode: self.attributes.mode & 0o777, modification_time: self.modification_time })
    }
}

impl EntryState {
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory(_))
    }

    pub fn is_symlink(&self) -> bool {
        matches!(self, Self::Symlink(_))
    }

    pub fn load_version(&self) -> nix::Result<Version> {
        Ok(match self {
            Self::Absent => Version::Absent,
            Self::Directory(_) => Version::Directory,
            Self::File(file) => Version::File {
                bytes: file.load_contents()?.bytes,
                is_executable: has_execute_bit(file.attributes.mode),
            },
            Self::Symlink(target) => Version::Symlink(target.clone()),
        })
    }
}

/// The properties of an entry that git tracks.
#[derive(PartialEq)]
pub(super) enum Version {
    Absent,
    Directory,
    File { bytes: Vec<u8>, is_executable: bool },
    Symlink(Vec<u8>),
}

/// Changes when an entry is replaced, or when a file is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fingerprint {
    Absent,
    Directory(FileId),
    Other { file_id: FileId, size: u64, modification_time: Option<SystemTime> },
}

impl Fingerprint {
    pub fn from_path(path: &Path) -> Self {
        match path.symlink_metadata() {
            Err(_) => Self::Absent,
            Ok(metadata) if metadata.is_dir() => Self::Directory(metadata.into()),
            Ok(metadata) => {
                let (size, modification_time) = (metadata.len(), metadata.modified().ok());
                Self::Other { file_id: metadata.into(), size, modification_time }
            }
        }
    }

    /// As [`Self::from_path`], but a path beneath a symlink is absent.
    pub fn from_physical_path(path: &Path) -> Self {
        open_parent(path).map_or(Self::Absent, |entry| Self::from_path(&entry.to_proc_path()))
    }
}

/// Resolves the directory of `path`. Fails with ELOOP if that contains a symlink.
pub(super) fn open_parent(path: &Path) -> nix::Result<ResolvedEntry> {
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok(ResolvedEntry::new(open_path_fd(directory)?, name.into(), path.into()))
}

/// Whether `errno`, from resolving a path without symlinks, means that nothing is at that path.
pub(super) fn is_absence(errno: Errno) -> bool {
    matches!(errno, Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP)
}

/// Copies file contents to one unnamed file, which the command cannot reach and which ends with the transaction.
pub(super) struct SnapshotStore {
    directory: PathBuf,
    /// Created at the first copy.
    storage: Option<Arc<File>>,
    length: u64,
    retained_count: usize,
}

impl SnapshotStore {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, storage: None, length: 0, retained_count: 0 }
    }

    /// `will_be_unlinked` permits a snapshot that shares the inode. Fails with EINVAL for a special file.
    pub fn capture_entry(&mut self, entry: &ResolvedEntry, will_be_unlinked: bool) -> nix::Result<EntryState> {
        let stat = match entry.stat() {
            Err(errno) if is_absence(errno) => return Ok(EntryState::Absent),
            stat => stat?,
        };
        let attributes = Attributes { mode: stat.st_mode & 0o7777, owner: Some((stat.st_uid, stat.st_gid)) };
        match get_file_type(&stat) {
            libc::S_IFDIR => Ok(EntryState::Directory(attributes)),
            libc::S_IFLNK => sys::read_link(entry.directory.as_fd(), &*entry.name).map(EntryState::Symlink),
            libc::S_IFREG => self.capture_file(open_entry(entry)?, attributes, will_be_unlinked),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn capture_path(&mut self, path: &Path) -> nix::Result<EntryState> {
        match open_parent(path) {
            Err(errno) if is_absence(errno) => Ok(EntryState::Absent),
            entry => self.capture_entry(&entry?, false),
        }
    }

    pub fn capture_file(&mut self, file: File, attributes: Attributes, may_retain: bool) -> nix::Result<EntryState> {
        let metadata = file.metadata().ok().filter(Metadata::is_file).ok_or(Errno::EINVAL)?;
        let (length, modification_time) = (metadata.size(), metadata.modified().map_err(convert_io_error)?);
        // Another hard link could modify a retained inode.
        let (storage, offset) = if may_retain
            && metadata.nlink() == 1
            && length >= MIN_RETAINED_BYTES
            && self.retained_count < MAX_RETAINED_COUNT
        {
            self.retained_count += 1;
            (Arc::new(file), 0)
        } else {
            self.append_copy(&file, length)?
        };
        Ok(EntryState::File(SavedFile { storage, offset, length, attributes, modification_time }))
    }

    /// Returns the storage, and the offset of the copy in it.
    fn append_copy(&mut self, file: &File, length: u64) -> nix::Result<(Arc<File>, u64)> {
        let storage = match &self.storage {
            Some(storage) => storage.clone(),
            None => self.storage.insert(Arc::new(self.create_storage()?)).clone(),
        };
        let mut buffer = vec![0; length.min(COPY_BUFFER_BYTES) as usize];
        for position in (0..length).step_by(COPY_BUFFER_BYTES as usize) {
            let chunk = &mut buffer[..(length - position).min(COPY_BUFFER_BYTES) as usize];
            file.read_exact_at(chunk, position).map_err(convert_io_error)?;
            storage.write_all_at(chunk, self.length + position).map_err(convert_io_error)?;
        }
        self.length += length;
        Ok((storage, self.length - length))
    }

    /// Some filesystems lack O_TMPFILE, and the command could open a named file.
    fn create_storage(&self) -> nix::Result<File> {
        let flags = OFlag::O_TMPFILE | OFlag::O_EXCL | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        let result = open(&self.directory, flags, Mode::empty());
        result.or_else(|_| memfd_create("sandrun-snapshots", MFdFlags::MFD_CLOEXEC)).map(File::from)
    }
}
