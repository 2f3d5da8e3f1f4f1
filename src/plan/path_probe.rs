//! The filesystem queries on which grants and path decisions depend.

use crate::config::builtin::PUBLIC_ROOT;
use crate::config::run_paths::RunPaths;
use crate::policy::{PathRequest, Rights, is_beneath};
pub use crate::sys::no_follow::open_path_fd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PathKind {
    Directory,
    Device,
    File,
    /// Absent, or reached through a symlink: an allow rule matches only resolved paths.
    Missing,
}

pub(super) fn get_path_kind(path: &Path, run_paths: &RunPaths) -> PathKind {
    // The launcher creates these two directories after the plan is compiled.
    if path == run_paths.tmp || path == run_paths.cache && !is_beneath(path, &run_paths.tmp) {
        return PathKind::Directory;
    }
    match open_path_fd(path).and_then(nix::sys::stat::fstat).map(|stat| stat.st_mode & libc::S_IFMT) {
        Ok(libc::S_IFDIR) => PathKind::Directory,
        Ok(libc::S_IFCHR) => PathKind::Device,
        Ok(_) => PathKind::File,
        Err(_) => PathKind::Missing,
    }
}

/// Builds the request for `right` on the resolved `path`, with `is_private` read from the filesystem.
pub fn build_path_request(right: Rights, path: &Path, is_dir: bool) -> PathRequest<'_> {
    PathRequest { is_private: is_private_system_file(path), ..PathRequest::new(right, path, is_dir) }
}

/// Whether `path` is beneath `PUBLIC_ROOT` and not world-readable, by its own mode or an ancestor's.
pub(super) fn is_private_system_file(path: &Path) -> bool {
    let root = Path::new(PUBLIC_ROOT);
    is_beneath(path, root)
        && path.ancestors().take_while(|ancestor| *ancestor != root).any(|ancestor| {
            ancestor.symlink_metadata().is_ok_and(|metadata| {
                let required_bit = if metadata.is_dir() { libc::S_IXOTH } else { libc::S_IROTH };
                metadata.mode() & required_bit == 0
            })
        })
}
