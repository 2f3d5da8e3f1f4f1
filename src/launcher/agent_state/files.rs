//! File operations for trees that a run can write. The launcher is unconfined, so none of them follows a symlink.

use crate::output::print_diagnostic;
use crate::sys::get_proc_fd_path;
pub(super) use crate::sys::no_follow::{
    create_directories, create_symlink, ignore_error, open_entry, read_file, replace_file,
};
use crate::text::Escaped;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The limit on the total size of the files that [`copy_small_tree`] copies.
const MAX_TREE_BYTES: u64 = 64 << 20;

/// A file that [`copy_tree`] is about to copy.
pub(super) struct FileCopy<'a> {
    pub source: &'a Path,
    pub destination: &'a Path,
    pub modified: SystemTime,
    pub size: u64,
}

/// The regular files and directories in `directory`, which is open at `path`.
pub(super) fn list_entries(directory: &File, path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in get_proc_fd_path(directory.as_fd()).read_dir()? {
        let entry = entry?;
        if entry.file_type().is_ok_and(|file_type| file_type.is_file() || file_type.is_dir()) {
            paths.push(path.join(entry.file_name()));
        }
    }
    Ok(paths)
}

/// Copies the regular files at or beneath `source` that `should_copy` accepts, with their modification times.
pub(super) fn copy_tree(
    source: &Path,
    destination: &Path,
    should_copy: &dyn Fn(&FileCopy) -> io::Result<bool>,
) -> io::Result<()> {
    let mut pending = vec![(source.to_owned(), destination.to_owned())];
    while let Some((source, destination)) = pending.pop() {
        let Some(file) = open_entry(&source)? else { continue };
        let metadata = file.metadata()?;
        let (modified, size) = (metadata.modified()?, metadata.len());
        if metadata.is_dir() {
            for child in list_entries(&file, &source)? {
                let copy = destination.join(child.file_name().unwrap_or_default());
                pending.push((child, copy));
            }
        } else if metadata.is_file()
            && should_copy(&FileCopy { source: &source, destination: &destination, modified, size })?
        {
            replace_file(&destination, file.take(size), modified)?;
        }
    }
    Ok(())
}

/// As [`copy_tree`], for a tree that a run wrote. A sparse file there costs the run nothing, and its copy could fill
/// the disk. So this omits each file that would exceed the limit, and reports that once it has copied the others.
pub(super) fn copy_small_tree(
    source: &Path,
    destination: &Path,
    should_copy: &dyn Fn(&FileCopy) -> io::Result<bool>,
) -> io::Result<()> {
    let remaining_bytes = Cell::new(MAX_TREE_BYTES);
    let omitted_count = Cell::new(0);
    let reserve_bytes = |size| {
        let rest = remaining_bytes.get().checked_sub(size);
        match rest {
            Some(rest) => remaining_bytes.set(rest),
            None => omitted_count.update(|count| count + 1),
        }
        rest.is_some()
    };
    copy_tree(source, destination, &|file| Ok(should_copy(file)? && reserve_bytes(file.size)))?;
    match omitted_count.get() {
        0 => Ok(()),
        count => Err(io::Error::other(format!(
            "the total size exceeds {} MiB; files omitted: {count}",
            MAX_TREE_BYTES >> 20
        ))),
    }
}

/// `verb` and `path` complete the message "cannot ...".
pub(super) fn warn_on_error(verb: &str, path: &Path, result: io::Result<()>) {
    let Err(error) = result else { return };
    let reason = match error.raw_os_error() {
        Some(libc::ELOOP) => "the path has a symlink, which sandrun does not follow in an agent's state".into(),
        _ => error.to_string(),
    };
    print_diagnostic(format_args!("warning: cannot {verb} {}: {}", Escaped(path), Escaped(reason)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operation_follows_a_symlink() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        replace_file(&root.join("target/file"), &b"original"[..], SystemTime::now()).unwrap();
        create_symlink(&root.join("target"), &root.join("source/symlink")).unwrap();
        let through_symlink = root.join("source/symlink/file");
        assert!(read_file(&through_symlink, 100).is_err());
        assert!(replace_file(&through_symlink, io::empty(), SystemTime::now()).is_err());
        copy_tree(&root.join("source"), &root.join("copy"), &|_| Ok(true)).unwrap();
        assert!(!root.join("copy/symlink").exists());
        assert_eq!(read_file(&root.join("target/file"), 100).unwrap().unwrap(), b"original");
    }
}
