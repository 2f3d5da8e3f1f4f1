//! The user's terminal: its foreground state, and the modes that the launcher sets on it.

use crate::launcher::terminal::line_discipline::{collapse_newlines, expands_newlines, get_original_length};
use crate::sys;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{
    FlushArg, LocalFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcflush, tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp, write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const WRITE_POLL_MILLISECONDS: u16 = 1000;

pub(super) const ECHO_FLAGS: LocalFlags = LocalFlags::ECHO
    .union(LocalFlags::ECHOE)
    .union(LocalFlags::ECHOK)
    .union(LocalFlags::ECHONL)
    .union(LocalFlags::ECHOCTL)
    .union(LocalFlags::ECHOKE);

/// How the launcher has configured the user's terminal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InputMode {
    Unchanged,
    /// Unchanged except for the [`ECHO_FLAGS`], which mirror the pty's, as at a password prompt.
    Echo(LocalFlags),
    /// Each key is forwarded immediately, and the pty's line discipline interprets it.
    Raw,
}

/// Which of the launcher's standard streams are the user's terminal.
#[derive(Clone, Copy, Default)]
pub(super) struct TerminalStreams {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
}

pub(super) struct UserTerminal {
    /// A non-blocking open file description of `/dev/tty`.
    fd: OwnedFd,
    streams: TerminalStreams,
    mode: InputMode,
    /// The modes to restore, unless `mode` is `Unchanged`.
    saved_modes: Option<Termios>,
    /// The result of the last foreground check. `tcgetpgrp` fails after a hangup.
    was_foreground: bool,
    /// Whether input is forwarded to the command while this job is in the foreground.
    is_forwarding_enabled: bool,
    /// The bytes that were already queued when the mode was last set, while they are still unread.
    type_ahead_count: usize,
}

impl AsFd for UserTerminal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Returns which of POLLIN, POLLHUP and POLLERR are set for `fd`, without blocking.
pub(super) fn poll_input_events(fd: impl AsFd) -> PollFlags {
    let mut poll_fds = [PollFd::new(fd.as_fd(), PollFlags::POLLIN)];
    _ = poll(&mut poll_fds, 0u8);
    poll_fds[0].revents().unwrap_or(PollFlags::empty())
}

impl UserTerminal {
    pub fn new(fd: OwnedFd, streams: TerminalStreams, is_foreground: bool, is_forwarding_enabled: bool) -> Self {
        Self {
            fd,
            streams,
            mode: InputMode::Unchanged,
            saved_modes: None,
            was_foreground: is_foreground,
            is_forwarding_enabled,
            type_ahead_count: 0,
        }
    }

    pub fn streams(&self) -> TerminalStreams {
        self.streams
    }

    pub fn mode(&self) -> InputMode {
        self.mode
    }

    pub fn is_raw(&self) -> bool {
        self.mode == InputMode::Raw
    }

    pub fn was_foreground(&self) -> bool {
        self.was_foreground
    }

    pub fn is_forwarding_enabled(&self) -> bool {
        self.is_forwarding_enabled
    }

    pub fn enable_forwarding(&mut self) {
        self.is_forwarding_enabled = true;
    }

    pub fn is_foreground(&self) -> bool {
        tcgetpgrp(&self.fd) == Ok(getpgrp())
    }

    /// False once the terminal has hung up or its session leader has exited.
    pub fn is_controlling(&self) -> bool {
        tcgetpgrp(&self.fd).is_ok()
    }

    pub fn is_hung_up(&self) -> bool {
        poll_input_events(&self.fd).contains(PollFlags::POLLHUP)
    }

    /// Like [`Self::is_foreground`], and stores the result for [`Self::was_foreground`] unless `tcgetpgrp` fails.
    pub fn refresh_foreground_state(&mut self) -> bool {
        let Ok(foreground_group) = tcgetpgrp(&self.fd) else { return false };
        self.was_foreground = foreground_group == getpgrp();
        self.was_foreground
    }

    /// Returns whether the terminal's modes were changed to an `Echo` or `Raw` mode.
    pub fn set_mode(&mut self, mode: InputMode) -> bool {
        let Some(saved_modes) = self.saved_modes.clone().or_else(|| tcgetattr(&self.fd).ok()) else { return false };
        let mut modes = saved_modes.clone();
        match mode {
            InputMode::Unchanged => {
                self.restore_modes();
                return false;
            }
            InputMode::Echo(flags) => modes.local_flags = modes.local_flags.difference(ECHO_FLAGS).union(flags),
            InputMode::Raw => cfmakeraw(&mut modes),
        }
        // Later commands of a pipeline write to the terminal directly, and need its output processing.
        if !self.streams.stdout {
            modes.output_flags = saved_modes.output_flags;
        }
        if tcsetattr(&self.fd, SetArg::TCSANOW, &modes).is_err() {
            return false;
        }
        self.mode = mode;
        self.saved_modes = Some(saved_modes);
        self.type_ahead_count = sys::count_readable_bytes(self.fd.as_fd()).unwrap_or(0);
        true
    }

    /// A background job leaves the modes to the job that now has the terminal.
    pub fn restore_modes(&mut self) {
        self.mode = InputMode::Unchanged;
        if let Some(saved_modes) = self.saved_modes.take().filter(|_| self.is_foreground()) {
            _ = tcsetattr(&self.fd, SetArg::TCSANOW, &saved_modes);
        }
    }

    /// Whether `input` contains the byte that the saved modes assign to the control character `index`.
    pub fn contains_control_character(&self, input: &[u8], index: SpecialCharacterIndices) -> bool {
        self.saved_modes.as_ref().is_some_and(|modes| input.contains(&modes.control_chars[index as usize]))
    }

    /// Whether queued input stays in the terminal until the command requests it.
    pub fn is_holding_input(&self) -> bool {
        !self.is_raw() || self.type_ahead_count > 0
    }

    /// Whether all queued input was typed before the mode was last set.
    pub fn has_only_type_ahead(&self) -> bool {
        self.type_ahead_count > 0 && sys::count_readable_bytes(self.fd.as_fd()) == Ok(self.type_ahead_count)
    }

    /// From now on, queued input is treated like newly typed input.
    pub fn release_type_ahead(&mut self) {
        self.type_ahead_count = 0;
    }

    /// Returns whether the input queue was flushed.
    pub fn discard_input(&mut self) -> bool {
        self.type_ahead_count = 0;
        tcflush(&self.fd, FlushArg::TCIFLUSH).is_ok()
    }

    /// Writes a prefix of `bytes` without blocking, and returns its length.
    pub fn write_output(&self, bytes: &[u8]) -> nix::Result<usize> {
        if !expands_newlines(&tcgetattr(&self.fd)?) {
            return write(&self.fd, bytes);
        }
        write(&self.fd, &collapse_newlines(bytes)).map(|count| get_original_length(bytes, count))
    }

    /// Blocks until all of `bytes` is written.
    pub fn write_all_output(&self, mut bytes: &[u8]) -> nix::Result<()> {
        while !bytes.is_empty() {
            match self.write_output(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    _ = poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLOUT)], WRITE_POLL_MILLISECONDS);
                }
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}
