//! The absolute paths that validated gitfiles point to.
//!
//! A symlink that later replaced a directory on such a path could lead git to an unprotected repository. A sub-run or
//! a later run could create it too, so the paths are stored in `names.lock`, each between two NUL bytes.

use nix::errno::Errno;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) struct GitfileTargets {
    file: Arc<File>,
}

impl GitfileTargets {
    pub fn new(file: Arc<File>) -> Self {
        Self { file }
    }

    pub fn record_target(&self, target: &Path) -> std::io::Result<()> {
        if self.list_targets_beneath(target)?.iter().any(|relative| relative.as_os_str().is_empty()) {
            return Ok(());
        }
        if self.file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(Errno::EFBIG.into());
        }
        (&*self.file).write_all(&[b"\0", target.as_os_str().as_bytes(), b"\0"].concat())
    }

    /// The recorded targets at or beneath `path`, relative to it.
    pub fn list_targets_beneath(&self, path: &Path) -> nix::Result<Vec<PathBuf>> {
        let mut bytes = vec![0; nix::sys::stat::fstat(&self.file)?.st_size as usize];
        self.file.read_exact_at(&mut bytes, 0).or(Err(Errno::EIO))?;
        let offsets = memchr::memmem::find_iter(&bytes, path.as_os_str().as_bytes());
        let targets = offsets.filter(|offset| bytes[..*offset].ends_with(b"\0")).filter_map(|offset| {
            let target = bytes[offset..].split(|byte| *byte == 0).next()?;
            Path::new(OsStr::from_bytes(target)).strip_prefix(path).ok().map(PathBuf::from)
        });
        Ok(targets.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_recorded_once_and_listed_by_whole_components() {
        let targets = GitfileTargets::new(Arc::new(tempfile::tempfile().unwrap()));
        for target in ["/a/b/c", "/a/b/c", "/a/bb", "/x/a/b"] {
            targets.record_target(target.as_ref()).unwrap();
        }
        assert_eq!(targets.list_targets_beneath("/a/b".as_ref()).unwrap(), [Path::new("c")]);
    }
}
