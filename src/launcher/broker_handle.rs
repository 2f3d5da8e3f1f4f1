//! The launcher's handle on one broker process, with a watchdog for a broker that is stopped or hung.

use crate::protocol::channel::Channel;
use crate::protocol::messages::LauncherMessage;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that a broker has to kill the run's processes and report its end.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// `KILL_TIMEOUT` plus the two seconds that a broker waits between SIGTERM and SIGKILL.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2).saturating_add(KILL_TIMEOUT);

/// What the launcher does to a broker at a deadline.
#[derive(Clone, Copy)]
enum Watchdog {
    /// `limits.timeout` expires. The broker gets SIGCONT, so that it can end the run gracefully.
    Continue(Instant),
    /// The broker should have reported the end of the run. It is killed with every process of that run.
    Kill(Instant),
}

impl Watchdog {
    fn deadline(self) -> Instant {
        let (Self::Continue(deadline) | Self::Kill(deadline)) = self;
        deadline
    }
}

pub(super) struct BrokerHandle {
    pid: Pid,
    channel: Arc<Channel>,
    watchdog: Option<Watchdog>,
}

impl BrokerHandle {
    /// `pid` must be an unreaped child of the launcher.
    pub fn new(pid: Pid, channel: Channel) -> Self {
        Self { pid, channel: channel.into(), watchdog: None }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    /// Kills the broker, and so its run, if it does not read its channel for `SEND_TIMEOUT`.
    pub fn send_message(&self, message: &LauncherMessage) {
        self.send_with_descriptors(message, &[]);
    }

    pub fn send_with_descriptors(&self, message: &LauncherMessage, fds: &[BorrowedFd]) {
        let Err(error) = self.channel.send_with_timeout(message, SEND_TIMEOUT, fds) else { return };
        log::debug!("cannot send to broker {}: {error}", self.pid);
        if error.kind() == ErrorKind::WouldBlock {
            _ = kill(self.pid, Signal::SIGKILL);
        }
    }

    /// Sends [`LauncherMessage::Cancel`], and sets the deadline by which the broker must report the end of the run.
    pub fn send_cancel(&mut self) {
        self.continue_with_deadline(CANCEL_TIMEOUT);
        self.send_message(&LauncherMessage::Cancel);
    }

    /// Sends [`LauncherMessage::Kill`], and sets the deadline by which the broker must report the end of the run.
    pub fn send_kill(&mut self) {
        self.continue_with_deadline(KILL_TIMEOUT);
        self.send_message(&LauncherMessage::Kill);
    }

    /// Arms the watchdog for the run's `timeout`, unless it is already armed.
    pub fn arm_watchdog(&mut self, timeout: Option<Duration>) {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.watchdog = self.watchdog.or(deadline.map(Watchdog::Continue));
    }

    pub fn get_deadline(&self) -> Option<Instant> {
        self.watchdog.map(Watchdog::deadline)
    }

    /// Handles a deadline that has passed at `now`. Returns true if the broker is unresponsive and must be killed.
    pub fn advance_watchdog(&mut self, now: Instant) -> bool {
        match self.watchdog.take_if(|watchdog| watchdog.deadline() <= now) {
            Some(Watchdog::Continue(_)) => {
                self.continue_with_deadline(CANCEL_TIMEOUT);
                false
            }
            Some(Watchdog::Kill(_)) => true,
            None => false,
        }
    }

    /// Kills the broker and waits until its children are reparented. It stays a zombie, so its CPU time is readable.
    pub fn kill_without_reaping(&self) {
        _ = kill(self.pid, Signal::SIGKILL);
        _ = waitid(Id::Pid(self.pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
    }

    /// The broker may still be alive if only its channel has failed.
    pub fn kill_and_reap(&self) {
        _ = kill(self.pid, Signal::SIGKILL);
        _ = waitpid(self.pid, None);
    }

    /// Continues a broker that may be stopped, and schedules its kill in `timeout`, unless that is due earlier.
    fn continue_with_deadline(&mut self, timeout: Duration) {
        _ = kill(self.pid, Signal::SIGCONT);
        // Counted from now: after a stop of the launcher itself, the broker's last messages are still unread.
        let deadline = Instant::now() + timeout;
        if !matches!(self.watchdog, Some(Watchdog::Kill(earlier_deadline)) if earlier_deadline < deadline) {
            self.watchdog = Some(Watchdog::Kill(deadline));
        }
    }
}
