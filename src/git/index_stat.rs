//! Replaces the cached `stat` results in a git index. git treats a file that does not match its own as modified.

use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// The times, device and inode, with which an entry starts in every version of the index format.
const IDENTITY_BYTES: usize = 24;
/// The mode follows the identity, and is git's own. The owner, group and size follow it.
const OWNER_OFFSET: usize = 28;
const STAT_BYTES: usize = 40;

/// A `stat` result in the encoding of an index entry.
#[derive(Clone, Copy)]
pub struct IndexStat([u8; STAT_BYTES]);

impl From<&Metadata> for IndexStat {
    fn from(metadata: &Metadata) -> Self {
        let fields = [
            metadata.ctime() as u32,
            metadata.ctime_nsec() as u32,
            metadata.mtime() as u32,
            metadata.mtime_nsec() as u32,
            metadata.dev() as u32,
            metadata.ino() as u32,
            metadata.mode(),
            metadata.uid(),
            metadata.gid(),
            metadata.size() as u32,
        ];
        let mut bytes = [0; STAT_BYTES];
        bytes.copy_from_slice(fields.map(u32::to_be_bytes).as_flattened());
        Self(bytes)
    }
}

fn has_checksum<D: Digest>(index: &[u8]) -> bool {
    let length = index.len().checked_sub(<D as Digest>::output_size());
    length.is_some_and(|length| D::digest(&index[..length])[..] == index[length..])
}

fn write_checksum<D: Digest>(index: &mut [u8]) {
    let (contents, checksum) = index.split_at_mut(index.len() - <D as Digest>::output_size());
    checksum.copy_from_slice(&D::digest(contents));
}

/// Applies each `(old, new)` of `replacements` to the entry that has `old`. Returns whether `index` changed.
pub fn replace_index_stats<'a>(
    index: &mut [u8],
    replacements: impl Iterator<Item = &'a (IndexStat, IndexStat)>,
) -> bool {
    let matches = Vec::from_iter(replacements.filter_map(|(IndexStat(old), IndexStat(new))| {
        let offset = memchr::memmem::find(index, &old[..IDENTITY_BYTES])?;
        (offset + STAT_BYTES <= index.len()).then_some((offset, new))
    }));
    if matches.is_empty() {
        return false;
    }
    // Under `index.skipHash` the checksum is zero, and stays so.
    let is_sha1 = has_checksum::<Sha1>(index);
    let is_sha256 = !is_sha1 && has_checksum::<Sha256>(index);
    for (offset, new) in matches {
        let entry = &mut index[offset..offset + STAT_BYTES];
        entry[..IDENTITY_BYTES].copy_from_slice(&new[..IDENTITY_BYTES]);
        entry[OWNER_OFFSET..].copy_from_slice(&new[OWNER_OFFSET..]);
    }
    if is_sha1 {
        write_checksum::<Sha1>(index);
    } else if is_sha256 {
        write_checksum::<Sha256>(index);
    }
    true
}
