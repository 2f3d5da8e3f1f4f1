//! The files of a git directory that need special treatment.

use crate::undo::blobs::open_contents;
use crate::undo::directories::DirectoryCursor;
use crate::undo::file_state::FileState;
use sha2::{Digest, Sha256};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_INDEX_BYTES: u64 = 32 << 20;

/// The outermost `.git` that is `path` or one of its ancestors.
pub fn find_git_directory(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|ancestor| ancestor.ends_with(".git")).last()
}

/// The object database above `path`: that of a repository, a submodule or Git LFS.
pub fn find_object_directory(path: &Path) -> Option<&Path> {
    let is_in_git_directory = |directory: &Path| {
        let mut names = directory.iter().rev().take_while(|name| *name != "refs" && *name != "logs");
        names.any(|name| name.as_bytes().ends_with(b".git"))
    };
    path.ancestors().skip(1).find(|directory| directory.ends_with("objects") && is_in_git_directory(directory))
}

pub fn is_git_index(path: &Path) -> bool {
    path.ends_with("index") && find_git_directory(path).is_some()
}

/// If `path` is a git index, returns a hash of what is staged in it. `git status` rewrites the index to refresh the
/// cached file metadata, and that is not a change by the user.
pub fn compute_index_digest(cursor: &DirectoryCursor, path: &Path, state: &FileState) -> Option<u64> {
    if !is_git_index(path) || state.size > MAX_INDEX_BYTES {
        return None;
    }
    let bytes = open_contents(cursor.open_path_fd(path).ok()?.as_fd()).ok()?.into_bytes().ok()?;
    // The index does not name its hash function: SHA-1 or SHA-256.
    [20, 32].into_iter().find_map(|object_id_length| hash_index_entries(&bytes, object_id_length))
}

/// Parses versions 2 and 3 of the format in gitformat-index(5).
fn hash_index_entries(bytes: &[u8], object_id_length: usize) -> Option<u64> {
    const MODE_RANGE: std::ops::Range<usize> = 24..28;
    const METADATA_LENGTH: usize = 40;
    const EXTENDED_FLAG: u16 = 0x4000;
    const NAME_LENGTH_MASK: u16 = 0xfff;
    let (version, rest) = bytes.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (entry_count, mut rest) = rest.split_first_chunk()?;
    matches!(u32::from_be_bytes(*version), 2 | 3).then_some(())?;
    let mut hasher = Sha256::new();
    for _ in 0..u32::from_be_bytes(*entry_count) {
        let flags_offset = METADATA_LENGTH + object_id_length;
        let flags = u16::from_be_bytes(*rest.get(flags_offset..)?.first_chunk()?);
        let name_offset = flags_offset + if flags & EXTENDED_FLAG == 0 { 2 } else { 4 };
        let name_length = memchr::memchr(0, rest.get(name_offset..)?)?;
        (name_length.min(NAME_LENGTH_MASK.into()) == usize::from(flags & NAME_LENGTH_MASK)).then_some(())?;
        hasher.update(&rest[MODE_RANGE]);
        hasher.update(&rest[METADATA_LENGTH..=name_offset + name_length]);
        rest = rest.get((name_offset + name_length + 1).next_multiple_of(8)..)?;
    }
    // A split index has most of its entries in another file.
    (!rest.starts_with(b"link")).then_some(())?;
    hasher.finalize().first_chunk().copied().map(u64::from_le_bytes)
}
