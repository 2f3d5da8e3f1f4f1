//! Signal handling for the processes that represent the command to its parent: the launcher and a sub-run's client.

use crate::protocol::messages::LauncherMessage;
use crate::sys;
use crate::sys::SignalDisposition;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{getpgrp, getpid};
use serde::{Deserialize, Serialize};

const FORWARDED_SIGNALS: [Signal; 10] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT]
};

/// Returns a signalfd for `FORWARDED_SIGNALS`, and the previous signal mask, which the command must get.
pub(super) fn block_forwarded_signals() -> nix::Result<(SignalFd, SigSet)> {
    // An inherited SIG_IGN would make the kernel discard exit statuses.
    sys::set_disposition(Signal::SIGCHLD, SignalDisposition::Default)?;
    let signals = SigSet::from_iter(FORWARDED_SIGNALS);
    // A diagnostic must not stop a background job (SIGTTOU), and a full run log must not kill it (SIGXFSZ).
    let previous_mask = (signals | Signal::SIGTTOU | Signal::SIGXFSZ).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    Ok((SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?, previous_mask))
}

/// Lets SIGHUP, SIGINT and SIGTERM terminate this process again.
pub(super) fn unblock_termination_signals() {
    _ = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_unblock();
}

/// Stops this process with SIGTSTP, so that the shell sees the job as stopped. Returns after SIGCONT, or immediately
/// in an orphaned process group. `includes_process_group` also stops the other commands of the pipeline.
pub(super) fn suspend_process(includes_process_group: bool) {
    _ = if includes_process_group { killpg(getpgrp(), Signal::SIGTSTP) } else { kill(getpid(), Signal::SIGTSTP) };
    let stop_signal = SigSet::from(Signal::SIGTSTP);
    _ = stop_signal.thread_unblock().and_then(|()| stop_signal.thread_block());
}

/// A signal for the command.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ForwardedSignal {
    pub number: i32,
    pub to_process_group: bool,
}

impl ForwardedSignal {
    /// A signal from the terminal goes to the command's whole process group, as it would without the sandbox.
    /// Returns `None` for SIGCONT, which is forwarded by the code that handles the preceding stop.
    pub fn from_siginfo(info: &siginfo) -> Option<Self> {
        let number = info.ssi_signo as i32;
        let to_process_group = info.ssi_code == libc::SI_KERNEL || number == libc::SIGTSTP;
        (number != libc::SIGCONT).then_some(Self { number, to_process_group })
    }

    pub fn for_process_group(number: i32) -> Self {
        Self { number, to_process_group: true }
    }

    pub fn to_message(self) -> LauncherMessage {
        LauncherMessage::Signal { signal: self.number, to_process_group: self.to_process_group }
    }
}

/// The processes that must still receive the SIGINT of a Ctrl-C that has killed the command.
#[derive(Clone, Copy)]
pub(super) enum InterruptScope {
    /// The terminal has signalled the whole job, and only this process has blocked the signal.
    Process,
    /// The key was forwarded to the command's pty, so no process of this job was signalled.
    ProcessGroup,
}

impl InterruptScope {
    pub fn from_siginfo(info: &siginfo) -> Option<Self> {
        (info.ssi_signo as i32 == libc::SIGINT && info.ssi_code == libc::SI_KERNEL).then_some(Self::Process)
    }

    /// Terminates this process with SIGINT. A shell aborts its loop or script only if the child was killed by it.
    pub fn raise_sigint(self) {
        _ = match self {
            Self::Process => kill(getpid(), Signal::SIGINT),
            Self::ProcessGroup => killpg(getpgrp(), Signal::SIGINT),
        };
        unblock_termination_signals();
    }
}
