//! The launcher's descriptors for the command's pty, and queries of its state.

use crate::launcher::terminal::user_terminal::{ECHO_FLAGS, InputMode, poll_input_events};
use crate::sys;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use nix::sys::termios::{InputFlags, LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, read, tcgetpgrp};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The input flags that change the meaning of a key. The others are for serial lines, and `stty sane` changes some.
const KEY_FLAGS: InputFlags =
    InputFlags::ICRNL.union(InputFlags::INLCR).union(InputFlags::IGNCR).union(InputFlags::IXON);

pub(super) struct PtyPair {
    /// Non-blocking, and in packet mode.
    master: OwnedFd,
    /// A non-blocking open file description of the slave, which only the launcher has.
    slave: OwnedFd,
    /// The open file description that the command has, for reading its status flags.
    shared_slave: OwnedFd,
    initial_modes: Termios,
}

impl PtyPair {
    pub fn new(master: OwnedFd, shared_slave: &OwnedFd) -> io::Result<Self> {
        sys::enable_packet_mode(master.as_fd())?;
        let slave = sys::open_pty_peer(master.as_fd())?;
        fcntl(&slave, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { master, shared_slave: shared_slave.try_clone()?, initial_modes: tcgetattr(&slave)?, slave })
    }

    pub fn master(&self) -> BorrowedFd<'_> {
        self.master.as_fd()
    }

    pub fn slave(&self) -> BorrowedFd<'_> {
        self.slave.as_fd()
    }

    /// Returns the mode that the user's terminal needs for the pty's current modes to take effect.
    pub fn get_required_mode(&self) -> InputMode {
        let Ok(modes) = tcgetattr(&self.slave) else { return InputMode::Raw };
        let changed_flags = modes.local_flags ^ self.initial_modes.local_flags;
        if !ECHO_FLAGS.contains(changed_flags)
            || (modes.input_flags ^ self.initial_modes.input_flags).intersects(KEY_FLAGS)
            || modes.output_flags != self.initial_modes.output_flags
            || modes.control_chars != self.initial_modes.control_chars
        {
            InputMode::Raw
        } else if changed_flags.is_empty() {
            InputMode::Unchanged
        } else {
            InputMode::Echo(modes.local_flags & ECHO_FLAGS)
        }
    }

    pub fn is_raw(&self) -> bool {
        tcgetattr(&self.master).is_ok_and(|modes| !modes.local_flags.intersects(LocalFlags::ICANON | LocalFlags::ISIG))
    }

    /// Whether ISIG is set, so that Ctrl-C sends SIGINT.
    pub fn has_signal_keys(&self) -> bool {
        tcgetattr(&self.master).is_ok_and(|modes| modes.local_flags.contains(LocalFlags::ISIG))
    }

    /// Whether the command has set O_NONBLOCK or O_ASYNC on its open file description.
    pub fn is_nonblocking(&self) -> bool {
        fcntl(&self.shared_slave, FcntlArg::F_GETFL).is_ok_and(|flags| flags & (libc::O_NONBLOCK | libc::O_ASYNC) != 0)
    }

    pub fn has_unread_input(&self) -> bool {
        poll_input_events(&self.slave).contains(PollFlags::POLLIN)
    }

    /// A blocked reader holds the terminal's read lock, and only then does a zero-length read fail with EAGAIN.
    pub fn has_blocked_reader(&self) -> bool {
        read(&self.slave, &mut []) == Err(Errno::EAGAIN)
    }

    /// Counts the bytes in the input queue. Clears ICANON, because FIONREAD otherwise omits an unfinished line.
    pub fn count_unread_input(&self) -> usize {
        if let Ok(mut modes) = tcgetattr(&self.slave) {
            modes.local_flags.remove(LocalFlags::ICANON);
            _ = tcsetattr(&self.slave, SetArg::TCSANOW, &modes);
        }
        sys::count_readable_bytes(self.slave.as_fd()).unwrap_or(0)
    }

    /// Signals the foreground process group, unless that is still the broker's. Returns whether it did.
    pub fn signal_foreground_group(&self, signal: i32, broker_pid: Pid) -> bool {
        tcgetpgrp(&self.master).is_ok_and(|group| group.as_raw() > 0 && group != broker_pid)
            && sys::signal_foreground_group(self.master.as_fd(), signal).is_ok()
    }
}
