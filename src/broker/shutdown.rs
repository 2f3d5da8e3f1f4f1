//! Decides how long processes may outlive the command, signals them, and reports those that were terminated.

use crate::broker::process::activity::ActivityMonitor;
use crate::sys;
use crate::sys::procfs::{ThreadStatus, iter_ancestry, list_descendants, read_process_name};
use crate::text::escape;
use nix::sys::signal::Signal;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// SIGTERM is sent once no process has produced output for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// SIGTERM is sent this long after the command's exit at the latest.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// The time between SIGTERM and SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_NAMED_PROCESSES: usize = 8;

/// Terminates the processes that are still running after the command has exited.
pub(super) struct Shutdown {
    phase: ShutdownPhase,
    next_step: Instant,
    /// When a process last produced output or waited for an approval.
    last_activity: Option<Instant>,
    monitor: ActivityMonitor,
    /// The processes that were signalled, by pid.
    signalled_processes: BTreeMap<i32, SignalledProcess>,
}

enum ShutdownPhase {
    Waiting { started: Instant, deadline: Instant },
    Terminating,
}

struct SignalledProcess {
    /// Escaped for display.
    name: String,
    signal: Signal,
}

impl Shutdown {
    /// With `is_interrupted`, processes get one sample interval: the signal that ended the command usually reached
    /// them too, and they are already exiting.
    pub(super) fn new(is_interrupted: bool) -> Self {
        let started = Instant::now();
        let deadline = started + if is_interrupted { SAMPLE_INTERVAL } else { MAX_WAIT };
        Self {
            phase: ShutdownPhase::Waiting { started, deadline },
            next_step: started + SAMPLE_INTERVAL,
            last_activity: None,
            monitor: ActivityMonitor::default(),
            signalled_processes: BTreeMap::new(),
        }
    }

    /// When [`Self::advance_phase`] is next due.
    pub(super) fn next_step(&self) -> Instant {
        self.next_step
    }

    /// Whether a process was producing output within the last idle timeout of the wait.
    pub(super) fn has_active_writer(&self) -> bool {
        self.last_activity.is_some()
    }

    /// Samples activity or sends SIGTERM, if `next_step` is due. Returns whether the remaining processes must now be killed.
    pub(super) fn advance_phase(&mut self, has_pending_approval: bool) -> bool {
        let now = Instant::now();
        match self.phase {
            _ if now < self.next_step => {}
            ShutdownPhase::Terminating => return true,
            ShutdownPhase::Waiting { started, deadline } => {
                if self.monitor.detect_activity(&list_run_processes()) || has_pending_approval {
                    self.last_activity = Some(now);
                }
                let idle_deadline = self.last_activity.unwrap_or(started) + IDLE_TIMEOUT;
                self.next_step = (now + SAMPLE_INTERVAL).min(idle_deadline).min(deadline);
                if idle_deadline <= now {
                    self.last_activity = None;
                }
                if self.next_step <= now {
                    self.terminate_processes();
                }
            }
        }
        false
    }

    /// Sends SIGTERM to every process of the run, once.
    pub(super) fn terminate_processes(&mut self) {
        if matches!(self.phase, ShutdownPhase::Terminating) {
            return;
        }
        self.phase = ShutdownPhase::Terminating;
        self.next_step = Instant::now() + KILL_TIMEOUT;
        // All names are read first, because a signal to one process often terminates others.
        for pid in self.record_processes(Signal::SIGTERM) {
            // Only a direct child keeps its pid until the broker reaps it. The pidfd rules out pid reuse.
            let Ok(pidfd) = sys::pidfd_open(pid, 0) else { continue };
            if iter_ancestry(pid).any(|ancestor| ancestor == std::process::id() as i32) {
                for signal in [libc::SIGTERM, libc::SIGCONT] {
                    _ = sys::pidfd_send_signal(pidfd.as_fd(), signal);
                }
            }
        }
    }

    /// Records that each live process is about to get `signal`, and returns their pids.
    fn record_processes(&mut self, signal: Signal) -> Vec<i32> {
        let mut pids = Vec::new();
        for pid in list_run_processes() {
            if let Some(name) = get_live_process_name(pid) {
                self.signalled_processes.insert(pid, SignalledProcess { name, signal });
                pids.push(pid);
            }
        }
        pids
    }

    /// The notice that lists the signalled processes, if there are any. Call it just before the final SIGKILL.
    pub(super) fn into_notice(mut self) -> Option<String> {
        self.record_processes(Signal::SIGKILL);
        let count = self.signalled_processes.len();
        let describe_process =
            |(pid, process): (&i32, &SignalledProcess)| format!("{} (pid {pid}, {})", process.name, process.signal);
        let mut names: Vec<_> =
            self.signalled_processes.iter().take(MAX_NAMED_PROCESSES).map(describe_process).collect();
        if count > MAX_NAMED_PROCESSES {
            names.push(format!("and {} more", count - MAX_NAMED_PROCESSES));
        }
        let noun = if count == 1 { "process" } else { "processes" };
        let warning =
            if self.has_active_writer() { "; output was still being written and may be incomplete" } else { "" };
        (count > 0).then(|| format!("ended {count} {noun} that outlived the command: {}{warning}", names.join(", ")))
    }
}

fn list_run_processes() -> Vec<i32> {
    list_descendants(std::process::id() as i32)
}

/// The escaped name of `pid`, or `None` if it has exited. The command line is not used: it can contain a secret.
fn get_live_process_name(pid: i32) -> Option<String> {
    let status = ThreadStatus::read(pid).ok()?;
    // A zombie group leader can have live threads.
    if matches!(status.state, b'Z' | b'X') && status.thread_count == 1 {
        return None;
    }
    read_process_name(pid).map(escape)
}
