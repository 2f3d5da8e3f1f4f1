//! `readlinkat` into a reusable buffer.

use nix::NixPath;
use nix::errno::Errno;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Replaces the contents of `target` with the target of the symlink at `path`. Allocates only if `target` has a
/// capacity below PATH_MAX.
pub fn read_link_into(directory: BorrowedFd, path: &(impl NixPath + ?Sized), target: &mut Vec<u8>) -> nix::Result<()> {
    target.clear();
    target.reserve(PATH_MAX);
    // SAFETY: `path` is NUL-terminated, and `target` has capacity for PATH_MAX bytes.
    let read_link = |path: &CStr| unsafe {
        libc::readlinkat(directory.as_raw_fd(), path.as_ptr(), target.as_mut_ptr().cast(), PATH_MAX)
    };
    let length = Errno::result(path.with_nix_path(read_link)?)? as usize;
    if length == PATH_MAX {
        return Err(Errno::ENAMETOOLONG);
    }
    // SAFETY: the kernel has initialized `length` bytes.
    unsafe { target.set_len(length) };
    Ok(())
}
