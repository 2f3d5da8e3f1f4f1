//! Identifies the processes of the run and of the broker.

use crate::sys;
use crate::sys::procfs;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};
use std::os::fd::{AsFd, OwnedFd};

/// The broker is a session leader and a subreaper, so the run's processes are exactly its descendants.
#[derive(Clone, Copy)]
pub struct ProcessTree {
    broker_pid: i32,
}

impl ProcessTree {
    pub fn from_current_process() -> Self {
        Self { broker_pid: nix::unistd::getpid().as_raw() }
    }

    pub fn broker_pid(self) -> i32 {
        self.broker_pid
    }

    pub fn is_broker_thread(self, tid: i32) -> bool {
        sys::signal_thread(self.broker_pid, tid, 0).is_ok()
    }

    /// Whether `pid` is a process or thread of the run. The broker's own threads are not.
    pub fn contains_process(self, pid: i32) -> bool {
        let is_in_session = getsid(Some(Pid::from_raw(pid))).is_ok_and(|session| session.as_raw() == self.broker_pid);
        let is_descendant = || procfs::iter_ancestry(pid).any(|ancestor| ancestor == self.broker_pid);
        pid > 0 && (is_in_session || is_descendant()) && !self.is_broker_thread(pid)
    }
}

/// Identifies a process across pid reuse.
pub struct ProcessHandle {
    pid: i32,
    pidfd: OwnedFd,
}

impl ProcessHandle {
    pub fn open(pid: i32) -> nix::Result<Self> {
        Ok(Self { pid, pidfd: sys::pidfd_open(pid, 0)? })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// True until the process is reaped.
    pub fn exists(&self) -> bool {
        sys::pidfd_send_signal(self.pidfd.as_fd(), 0).is_ok()
    }

    /// Kills the process and its descendants.
    pub fn kill_tree(&self) {
        let descendants = procfs::list_descendants(self.pid);
        if sys::pidfd_send_signal(self.pidfd.as_fd(), libc::SIGKILL).is_ok() {
            let process_tree = ProcessTree::from_current_process();
            for pid in descendants.into_iter().filter(|pid| process_tree.contains_process(*pid)) {
                _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
    }
}
