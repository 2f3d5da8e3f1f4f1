//! Terminal ioctls.

use super::fd::take_new_fd;
use nix::errno::Errno;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// Returns N such that `/dev/pts/N` is the slave of `master`.
pub fn get_pty_number(master: BorrowedFd) -> nix::Result<u32> {
    let mut number = 0u32;
    // SAFETY: TIOCGPTN writes one `u32` to `number`.
    Errno::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCGPTN, &mut number) }).map(|_| number)
}

/// Unlocks and opens the slave of `master`.
pub fn open_pty_peer(master: BorrowedFd) -> nix::Result<OwnedFd> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::unlockpt(master.as_raw_fd()) })?;
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: no argument is a pointer, and the result is a new descriptor.
    unsafe { take_new_fd(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags)) }
}

/// Makes `terminal` the controlling terminal of the calling session leader.
pub fn set_controlling_terminal(terminal: BorrowedFd) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) }).map(drop)
}

/// Detaches the calling session leader from `terminal`. Its foreground process group gets SIGHUP and SIGCONT.
pub fn release_controlling_terminal(terminal: BorrowedFd) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) }).map(drop)
}

pub fn get_window_size(terminal: BorrowedFd) -> nix::Result<libc::winsize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize` to `size`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) }).map(|_| size)
}

pub fn set_window_size(terminal: BorrowedFd, size: &libc::winsize) -> nix::Result<()> {
    // SAFETY: TIOCSWINSZ reads one `winsize` from `size`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, size) }).map(drop)
}

/// Returns FIONREAD of `terminal`. In canonical mode it counts only complete lines.
pub fn count_readable_bytes(terminal: BorrowedFd) -> nix::Result<usize> {
    let mut byte_count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one `c_int` to `byte_count`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::FIONREAD, &mut byte_count) })?;
    Ok(byte_count as usize)
}

/// Makes each read of `master` start with a status byte, which is 0 before data.
pub fn enable_packet_mode(master: BorrowedFd) -> nix::Result<()> {
    let enabled: libc::c_int = 1;
    // SAFETY: TIOCPKT reads one `c_int` from `enabled`.
    Errno::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCPKT, &enabled) }).map(drop)
}

/// Sends SIGINT, SIGQUIT or SIGTSTP to the foreground process group of the pty, as the control character would.
pub fn signal_foreground_group(master: BorrowedFd, signal: i32) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSIG, signal as libc::c_ulong) }).map(drop)
}
