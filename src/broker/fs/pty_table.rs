//! The ptys that belong to the run. `/dev/pts` also contains the user's other terminals.

use crate::broker::path::resolved::{PATH_FD_FLAGS, is_same_inode};
use crate::sync::lock;
use crate::sys;
use nix::fcntl::{FcntlArg, fcntl, open};
use nix::sys::stat::{FileStat, Mode, fstat, major};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

/// The major device number of pty slaves.
pub const PTS_MAJOR: u64 = 136;

pub struct PtyTable {
    /// `O_PATH` descriptors of the slaves. The kernel reuses the number of a closed pty, and the old inode then has a
    /// link count of 0.
    slaves: Mutex<Vec<OwnedFd>>,
}

impl PtyTable {
    /// The table of those `inherited_fds` that are pty slaves.
    pub fn new(inherited_fds: &[OwnedFd]) -> Self {
        let table = Self { slaves: Mutex::default() };
        table.add_open_slaves(inherited_fds);
        table
    }

    /// Adds those of `fds` that are pty slaves, and that already give all the access that reopening them would.
    pub fn add_open_slaves(&self, fds: &[OwnedFd]) {
        for fd in fds {
            let is_read_write = fcntl(fd, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_ACCMODE == libc::O_RDWR);
            if is_read_write && fstat(fd).is_ok_and(|stat| major(stat.st_rdev) == PTS_MAJOR) {
                self.add_slave(&sys::get_proc_fd_path(fd.as_fd()));
            }
        }
    }

    pub fn add_slave(&self, path: &Path) {
        let mut slaves = lock(&self.slaves);
        slaves.retain(|slave| fstat(slave).is_ok_and(|stat| stat.st_nlink > 0));
        match open(path, PATH_FD_FLAGS, Mode::empty()) {
            Ok(slave) => slaves.push(slave),
            Err(errno) => log::debug!("cannot open the pty slave {}: {errno}", path.display()),
        }
    }

    /// An `O_PATH` descriptor of the run's slave with the device number `device`.
    pub fn find_by_device(&self, device: u64) -> Option<OwnedFd> {
        self.find_slave(|stat| stat.st_rdev == device)
    }

    pub fn contains_file(&self, file_stat: &FileStat) -> bool {
        file_stat.st_nlink > 0 && self.find_slave(|stat| is_same_inode(stat, file_stat)).is_some()
    }

    fn find_slave(&self, predicate: impl Fn(&FileStat) -> bool) -> Option<OwnedFd> {
        let is_match = |slave: &&OwnedFd| fstat(slave).is_ok_and(|stat| stat.st_nlink > 0 && predicate(&stat));
        lock(&self.slaves).iter().find(is_match)?.try_clone().ok()
    }
}
