//! Finds the processes of a run that wait for its pty in `poll`, `select` or `epoll_wait`.
//!
//! The kernel does not show a terminal's wait queue, so this reads each thread's current syscall from `/proc`.
//! The result only decides when typed input is forwarded, so a process gains nothing by faking it.

use crate::sys::procfs::{self, CurrentSyscall, ProcessStat, ThreadStatus};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use std::io::IoSliceMut;
use std::os::unix::fs::MetadataExt;

/// Bounds the work for one `poll` or `select` call.
const MAX_DESCRIPTORS: usize = 1024;
/// A process that has been seen in this many separate sleeps may be polling with a zero timeout between them.
const POLLING_SLEEP_COUNT: u32 = 4;
const DEV_TTY: u64 = libc::makedev(5, 0);

/// Whether the command waits for terminal input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InputDemand {
    Absent,
    /// It may be testing for input without blocking, which cannot be observed.
    Possible,
    Certain,
}

#[derive(Clone, Copy, PartialEq)]
enum WaitSyscall {
    Poll,
    Select,
    Epoll,
    Sleep,
}

#[derive(Default)]
struct SleepHistory {
    context_switch_count: u64,
    sleep_count: u32,
}

pub(super) struct WaiterScanner {
    /// The device number of the pty's slave.
    device: u64,
    sleeps_by_pid: FxHashMap<i32, SleepHistory>,
}

impl WaiterScanner {
    pub fn new(device: u64) -> Self {
        Self { device, sleeps_by_pid: FxHashMap::default() }
    }

    pub fn clear_history(&mut self) {
        self.sleeps_by_pid.clear();
    }

    /// Scans the launcher's descendants, which include the processes of sub-runs.
    pub fn scan_processes(&mut self) -> InputDemand {
        let mut demand = InputDemand::Absent;
        for pid in procfs::list_descendants(std::process::id() as i32) {
            for tid in procfs::list_thread_ids(pid) {
                demand = demand.max(self.inspect_thread(pid, tid));
                if demand == InputDemand::Certain {
                    return demand;
                }
            }
        }
        demand
    }

    fn inspect_thread(&mut self, pid: i32, tid: i32) -> InputDemand {
        let syscall = match procfs::read_current_syscall(tid) {
            Ok(Some(syscall)) => syscall,
            // Yama can hide the syscalls of a process whose descriptors are visible.
            Err(Errno::EPERM | Errno::EACCES) if self.is_pty(tid, 0) => return InputDemand::Possible,
            Ok(None) | Err(_) => return InputDemand::Absent,
        };
        let Some(kind) = classify_syscall(tid, &syscall) else { return InputDemand::Absent };
        let [first, second, ..] = syscall.arguments.map(|argument| argument as usize);
        let descriptors = match kind {
            WaitSyscall::Poll => read_poll_descriptors(tid, first, second),
            WaitSyscall::Select => read_select_descriptors(tid, second, first),
            WaitSyscall::Epoll => vec![first as i32],
            WaitSyscall::Sleep => Vec::new(),
        };
        if descriptors.iter().any(|&fd| self.is_pty(tid, fd) || self.is_epoll_of_pty(tid, fd)) {
            InputDemand::Certain
        } else if descriptors.is_empty() && tid == pid && self.is_pty(tid, 0) && self.count_sleep(pid) {
            InputDemand::Possible
        } else {
            InputDemand::Absent
        }
    }

    /// Records that `pid` is asleep, and returns whether it has been in `POLLING_SLEEP_COUNT` separate sleeps.
    fn count_sleep(&mut self, pid: i32) -> bool {
        let switch_count = ThreadStatus::read(pid).map_or(0, |status| status.voluntary_switch_count);
        let history = self.sleeps_by_pid.entry(pid).or_default();
        history.sleep_count += u32::from(history.context_switch_count != switch_count);
        history.context_switch_count = switch_count;
        history.sleep_count >= POLLING_SLEEP_COUNT
    }

    fn is_pty(&self, tid: i32, fd: i32) -> bool {
        // A stat of any other file could block on its file system.
        if !procfs::read_fd_target(tid, fd).is_some_and(|target| target.starts_with("/dev")) {
            return false;
        }
        match std::fs::metadata(format!("/proc/{tid}/fd/{fd}")).map(|metadata| metadata.rdev()) {
            Ok(DEV_TTY) => ProcessStat::read(tid).is_some_and(|stat| stat.terminal_device == self.device),
            device => device.is_ok_and(|device| device == self.device),
        }
    }

    /// Whether `fd` is an epoll set that waits for input on the pty.
    fn is_epoll_of_pty(&self, tid: i32, fd: i32) -> bool {
        let entries = procfs::list_epoll_entries(tid, fd).into_iter();
        let readers = entries.filter(|entry| entry.events & libc::EPOLLIN as u32 != 0);
        readers.take(MAX_DESCRIPTORS).any(|entry| self.is_pty(tid, entry.fd))
    }
}

/// Returns `None` for a syscall that is neither a sleep nor a wait for descriptors.
fn classify_syscall(tid: i32, syscall: &CurrentSyscall) -> Option<WaitSyscall> {
    Some(match syscall.number {
        libc::SYS_ppoll => WaitSyscall::Poll,
        libc::SYS_pselect6 => WaitSyscall::Select,
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => WaitSyscall::Epoll,
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => WaitSyscall::Sleep,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => WaitSyscall::Poll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => WaitSyscall::Select,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => WaitSyscall::Epoll,
        // After a stop, `poll`, a sleep or a futex wait resumes under this number, with its arguments intact.
        libc::SYS_restart_syscall => match procfs::read_wait_channel(tid)? {
            function if function.contains("futex") => return None,
            function if function.contains("sleep") => WaitSyscall::Sleep,
            _ => WaitSyscall::Poll,
        },
        _ => return None,
    })
}

fn read_memory(tid: i32, address: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let remote = [RemoteIoVec { base: address, len: length }];
    let read_count = process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(&mut bytes)], &remote).unwrap_or(0);
    bytes.truncate(read_count);
    bytes
}

/// Returns the descriptors with a read event in the array of `count` `pollfd` at `address`.
fn read_poll_descriptors(tid: i32, address: usize, count: usize) -> Vec<i32> {
    const SIZE: usize = size_of::<libc::pollfd>();
    let bytes = read_memory(tid, address, count.min(MAX_DESCRIPTORS) * SIZE);
    let parse_entry = |entry: &[u8; SIZE]| {
        let (fd, rest) = entry.split_first_chunk()?;
        let events = i16::from_ne_bytes(*rest.first_chunk()?);
        (events & (libc::POLLIN | libc::POLLRDNORM) != 0).then_some(i32::from_ne_bytes(*fd))
    };
    bytes.as_chunks().0.iter().filter_map(parse_entry).collect()
}

/// Returns the descriptors below `count` in the `fd_set` at `address`. Both supported architectures are little-endian.
fn read_select_descriptors(tid: i32, address: usize, count: usize) -> Vec<i32> {
    let count = count.min(MAX_DESCRIPTORS);
    let bytes = read_memory(tid, address, count.div_ceil(8));
    let is_set = |fd: &usize| bytes.get(fd / 8).is_some_and(|byte| byte >> (fd % 8) & 1 == 1);
    (0..count).filter(is_set).map(|fd| fd as i32).collect()
}
