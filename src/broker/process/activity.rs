//! Distinguishes processes that still produce output from idle daemons, by their counters in `/proc`.

use crate::sys::procfs::{
    IoCounters, ProcessStat, list_fd_targets, list_thread_ids, read_current_syscall, read_fd_target,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::unix::ffi::OsStrExt;

/// An event loop wakes itself with at most this many bytes, written to an eventfd or to a self-pipe.
const WAKEUP_BYTES: u64 = 8;
/// CPU time is rounded to clock ticks, so an idle process can gain one between two samples.
const MIN_BUSY_TICKS: u64 = 2;
const WRITE_SYSCALLS: [i64; 4] = [libc::SYS_write, libc::SYS_writev, libc::SYS_sendto, libc::SYS_sendmsg];

#[derive(Default)]
pub struct ActivityMonitor {
    /// By pid.
    previous_samples: Option<FxHashMap<i32, ActivitySample>>,
}

#[derive(Clone, Copy, Default)]
struct ActivitySample {
    io: IoCounters,
    cpu_ticks: u64,
}

impl ActivityMonitor {
    /// Whether one of `pids` has produced output since the previous call. The first call only sets the baseline.
    pub fn detect_activity(&mut self, pids: &[i32]) -> bool {
        let samples: FxHashMap<_, _> = pids.iter().map(|pid| (*pid, read_sample(*pid))).collect();
        let has_activity = self.previous_samples.as_ref().is_some_and(|previous_samples| {
            let get_previous = |pid| previous_samples.get(pid).copied().unwrap_or_default();
            samples.iter().any(|(pid, sample)| is_active(*pid, get_previous(pid), *sample))
        });
        self.previous_samples = Some(samples);
        has_activity
    }
}

fn read_sample(pid: i32) -> ActivitySample {
    ActivitySample {
        io: IoCounters::read(pid).unwrap_or_default(),
        cpu_ticks: ProcessStat::read(pid).map_or(0, |stat| stat.cpu_ticks()),
    }
}

fn is_active(pid: i32, previous: ActivitySample, current: ActivitySample) -> bool {
    let written_bytes = current.io.written_bytes.saturating_sub(previous.io.written_bytes);
    let write_call_count = current.io.write_call_count.saturating_sub(previous.io.write_call_count);
    let has_written = written_bytes > 0 && (written_bytes > write_call_count * WAKEUP_BYTES || !has_event_loop(pid));
    // A filter such as `sort` or `xz` can compute for seconds between two writes.
    let is_busy = current.cpu_ticks.saturating_sub(previous.cpu_ticks) >= MIN_BUSY_TICKS;
    has_written || is_busy && is_stdin_a_pipe(pid) || is_blocked_in_write(pid)
}

/// Whether a thread of `pid` waits for a slow reader. `IoCounters` include a write only once it has returned.
fn is_blocked_in_write(pid: i32) -> bool {
    let mut syscalls = list_thread_ids(pid).into_iter().filter_map(|tid| read_current_syscall(tid).ok()?);
    syscalls.any(|syscall| WRITE_SYSCALLS.contains(&syscall.number))
}

/// Whether `pid` has an epoll descriptor or an eventfd, or, beyond its standard streams, both ends of a pipe.
fn has_event_loop(pid: i32) -> bool {
    let mut pipes = FxHashSet::default();
    list_fd_targets(pid).into_iter().skip(3).any(|target| {
        let name = target.as_os_str().as_bytes();
        name.starts_with(b"anon_inode:[event") || name.starts_with(b"pipe:") && !pipes.insert(target)
    })
}

fn is_stdin_a_pipe(pid: i32) -> bool {
    read_fd_target(pid, 0).is_some_and(|target| target.as_os_str().as_bytes().starts_with(b"pipe:"))
}
