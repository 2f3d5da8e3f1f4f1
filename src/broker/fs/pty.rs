//! Opens of `/dev/tty` and `/dev/ptmx`, and TIOCGPTPEER. Each resolves to a terminal that depends on the caller.

use crate::broker::context::SyscallContext;
use crate::broker::fs::pty_table::PTS_MAJOR;
use crate::broker::fs::reopen::{create_open_reply, reopen_fd};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::ResolvedFile;
use crate::broker::reply::{HandlerResult, Reply};
use crate::sys;
use crate::sys::procfs::{self, ProcessStat};
use nix::errno::Errno;
use nix::sys::stat::{fstat, makedev};
use nix::unistd::{Pid, getpid, getsid};
use std::os::fd::{AsFd, OwnedFd};

const DEV_TTY: u64 = makedev(5, 0);
const DEV_PTMX: u64 = makedev(5, 2);

/// Returns None if the character device `file` is neither `/dev/tty` nor `/dev/ptmx`.
pub(super) fn try_open_terminal(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    inherited_fds: &[OwnedFd],
    file: &ResolvedFile,
    flags: i32,
) -> HandlerResult<Option<Reply>> {
    match file.stat.st_rdev {
        DEV_TTY => {
            let device = find_controlling_terminal(context.tracee().tid(), inherited_fds);
            open_slave(context, filesystem, device, flags).map(Some)
        }
        DEV_PTMX => {
            let master = reopen_fd(context, file.path_fd.as_fd(), flags, false)?;
            filesystem.ptys().add_slave(format!("/dev/pts/{}", sys::get_pty_number(master.as_fd())?).as_ref());
            Ok(Some(create_open_reply(master, flags)))
        }
        _ => Ok(None),
    }
}

/// The device number that `/dev/tty` stands for in thread `tid`, or 0.
fn find_controlling_terminal(tid: i32, inherited_fds: &[OwnedFd]) -> u64 {
    let device = ProcessStat::read(tid).map_or(0, |stat| stat.terminal_device);
    // A sub-run's session has no controlling terminal, and uses the one that it inherited.
    if device == 0 && getsid(Some(Pid::from_raw(tid))) == Ok(getpid()) {
        let mut devices = inherited_fds.iter().filter_map(|fd| fstat(fd).ok()).map(|stat| stat.st_rdev);
        return devices.find(|device| *device != 0).unwrap_or(0);
    }
    device
}

/// Fails with ENXIO unless the pty `device` belongs to the run.
fn open_slave(context: &SyscallContext, filesystem: &FilesystemState, device: u64, flags: i32) -> HandlerResult {
    let path_fd = filesystem.ptys().find_by_device(device).ok_or(Errno::ENXIO)?;
    Ok(create_open_reply(reopen_fd(context, path_fd.as_fd(), flags, false)?, flags))
}

/// Handles `ioctl(master, TIOCGPTPEER, flags)`.
pub fn handle_pty_peer(context: &SyscallContext, filesystem: &FilesystemState) -> HandlerResult {
    let tracee = context.tracee();
    let pty_number = procfs::read_tty_index(tracee.tid(), tracee.get_int_argument(0)).or(Err(Errno::EBADF))?;
    let flags = tracee.get_int_argument(2) & (libc::O_ACCMODE | libc::O_CLOEXEC | libc::O_NONBLOCK);
    open_slave(context, filesystem, makedev(PTS_MAJOR, pty_number.ok_or(Errno::ENOTTY)?), flags)
}
