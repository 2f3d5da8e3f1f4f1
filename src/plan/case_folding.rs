//! Detects case-insensitive directories, in which `.ENV` opens `.env`.

use crate::sys;
use nix::sys::statfs::statfs;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The `statfs` magic numbers of FAT, exFAT, NTFS, HFS, HFS+, CIFS and SMB2.
const CASE_INSENSITIVE_FILESYSTEMS: [u32; 7] =
    [0x4d44, 0x2011_bab0, 0x7366_746e, 0x4244, 0x482b, 0xff53_4d42, 0xfe53_4d42];

/// Whether `path` or any ancestor is case-insensitive. It makes several syscalls for each component, so call it only
/// when the result can change a verdict.
pub fn is_case_insensitive(path: &Path) -> bool {
    path.ancestors().any(|ancestor| {
        let Ok(metadata) = ancestor.symlink_metadata() else { return false };
        has_swapped_case_alias(ancestor, &metadata) || metadata.is_dir() && is_marked_case_insensitive(ancestor)
    })
}

/// Whether the last component of `path`, with its ASCII case swapped, names the same inode. This detects FUSE and
/// shared folders of virtual machines, which have no flag or magic number for it.
fn has_swapped_case_alias(path: &Path, metadata: &Metadata) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let swapped: Vec<u8> =
        name.iter().map(|byte| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte }).collect();
    // With `nlink` above 1, the other name could be a hard link.
    let is_same_entry = |alias: Metadata| alias.ino() == metadata.ino() && (metadata.is_dir() || metadata.nlink() == 1);
    swapped != name && path.with_file_name(OsString::from_vec(swapped)).symlink_metadata().is_ok_and(is_same_entry)
}

/// Whether `directory` has the casefold attribute, or is on one of `CASE_INSENSITIVE_FILESYSTEMS`.
fn is_marked_case_insensitive(directory: &Path) -> bool {
    let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(directory);
    opened.is_ok_and(|file| sys::has_casefold_flag(file.as_fd()))
        || statfs(directory)
            .is_ok_and(|stats| CASE_INSENSITIVE_FILESYSTEMS.contains(&(stats.filesystem_type().0 as u32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hard_link_in_swapped_case_is_not_case_insensitivity() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("name");
        std::fs::write(&path, "").unwrap();
        std::fs::hard_link(&path, directory.path().join("NAME")).unwrap();
        assert!(!is_case_insensitive(&path));
    }
}
