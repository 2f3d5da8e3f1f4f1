//! Reads the magic links `/proc/TID/fd/N` and `/proc/TID/cwd` without a path lookup.
//!
//! An `O_PATH | O_NOFOLLOW` descriptor refers to the link itself, so `readlinkat(fd, "")` returns its current target.
//! It holds no reference to the tracee's file, which would keep a flock alive. It is bound to the thread and not to
//! its number, so it fails after that thread has exited.

use crate::broker::proc_path::ProcPath;
use crate::sys::link_buffer::read_link_into;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// fts(3) rotates among about five descriptor numbers, and a parallel search has one link for each thread.
const CAPACITY: usize = 16;

struct CachedLink {
    tid: i32,
    fd: i32,
    /// Opened at the second use, so that a link which is evicted before its reuse costs no extra syscall.
    link_fd: Option<OwnedFd>,
}

pub struct LinkCache {
    links: [Option<CachedLink>; CAPACITY],
    next_eviction_index: usize,
}

impl LinkCache {
    pub const fn new() -> Self {
        Self { links: [const { None }; CAPACITY], next_eviction_index: 0 }
    }

    /// Replaces the contents of `target` with the path of descriptor `fd` of thread `tid`.
    pub fn read_link(&mut self, proc_root: BorrowedFd, tid: i32, fd: i32, target: &mut Vec<u8>) -> nix::Result<()> {
        let Some(link) = self.links.iter_mut().flatten().find(|link| link.tid == tid && link.fd == fd) else {
            self.links[self.next_eviction_index] = Some(CachedLink { tid, fd, link_fd: None });
            self.next_eviction_index = (self.next_eviction_index + 1) % CAPACITY;
            return read_link_into(proc_root, ProcPath::from_tracee_fd(tid, fd).as_bytes(), target);
        };
        if link.link_fd.as_ref().is_some_and(|link_fd| read_link_into(link_fd.as_fd(), c"", target).is_ok()) {
            return Ok(());
        }
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        link.link_fd = None;
        let link_fd = openat(proc_root, ProcPath::from_tracee_fd(tid, fd).as_bytes(), flags, Mode::empty())?;
        let link_fd: &OwnedFd = link.link_fd.insert(link_fd);
        read_link_into(link_fd.as_fd(), c"", target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;
    use std::os::fd::AsRawFd;

    #[test]
    fn cached_link_follows_a_replaced_descriptor() {
        let proc_root = File::open("/proc").unwrap();
        let mut descriptor = OwnedFd::from(File::open("/usr").unwrap());
        let fd = descriptor.as_raw_fd();
        let mut cache = LinkCache::new();
        let mut read_target = || {
            let mut target = Vec::new();
            cache.read_link(proc_root.as_fd(), nix::unistd::gettid().as_raw(), fd, &mut target).unwrap();
            target
        };
        for _ in 0..3 {
            assert_eq!(read_target(), b"/usr");
        }
        nix::unistd::dup2(File::open("/etc").unwrap(), &mut descriptor).unwrap();
        assert_eq!(read_target(), b"/etc");
    }

    #[test]
    fn cached_link_of_an_exited_process_fails() {
        let proc_root = File::open("/proc").unwrap();
        let mut child = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let pid = child.id() as i32;
        let mut cache = LinkCache::new();
        let mut read_cwd = || cache.read_link(proc_root.as_fd(), pid, libc::AT_FDCWD, &mut Vec::new());
        for _ in 0..3 {
            read_cwd().unwrap();
        }
        child.wait().unwrap();
        assert!(read_cwd().is_err());
    }
}
