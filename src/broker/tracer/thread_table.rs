//! The tracer's record of each thread. Every key is a thread id.

use crate::broker::tracer::repeat::RepeatedCall;
use crate::sync::lock;
use crate::sys::procfs::list_thread_ids;
use nix::unistd::{Pid, getsid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

/// How long a thread stays untraced after it was released to another tracer, or after it could not be seized.
const SEIZE_RETRY_DELAY: Duration = Duration::from_secs(1);
const MIN_PRUNED_LENGTH: usize = 64;

#[derive(Default)]
struct TracedThread {
    is_group_stopped: bool,
    repeated_call: Option<RepeatedCall>,
    /// Workers that wait for the detach, which they see as a disconnect.
    release_waiters: Vec<Sender<()>>,
}

#[derive(Default)]
pub(super) struct ThreadStates {
    traced_threads: FxHashMap<i32, TracedThread>,
    /// Tracees whose blocked syscall the broker has interrupted for a signal. Those must get EINTR.
    interrupted_threads: FxHashSet<i32>,
    /// Threads that are left to another tracer, with the time from which seizing them is retried.
    released_threads: FxHashMap<i32, Instant>,
}

impl ThreadStates {
    pub fn is_traced(&self, tid: i32) -> bool {
        self.traced_threads.contains_key(&tid)
    }

    pub fn can_seize(&self, tid: i32) -> bool {
        !self.is_traced(tid) && self.released_threads.get(&tid).is_none_or(|retry_time| *retry_time <= Instant::now())
    }

    /// Whether `tid` was released, and `SEIZE_RETRY_DELAY` has passed.
    pub fn is_retry_due(&self, tid: i32) -> bool {
        self.released_threads.contains_key(&tid) && self.can_seize(tid)
    }

    /// Adds `tid` if it can be seized, and returns whether it did.
    pub fn register_thread(&mut self, tid: i32) -> bool {
        let can_seize = self.can_seize(tid);
        if can_seize {
            self.released_threads.remove(&tid);
            self.traced_threads.entry(tid).or_default();
        }
        can_seize
    }

    /// Also registers a new thread, which the kernel attaches without a seize.
    pub fn record_resume(&mut self, tid: i32, is_group_stopped: bool, repeated_call: Option<RepeatedCall>) {
        let thread = self.traced_threads.entry(tid).or_default();
        thread.is_group_stopped = is_group_stopped;
        thread.repeated_call = repeated_call;
    }

    pub fn get_repeated_call(&self, tid: i32) -> Option<RepeatedCall> {
        self.traced_threads.get(&tid)?.repeated_call
    }

    pub fn remove_thread(&mut self, tid: i32) {
        self.traced_threads.remove(&tid);
        self.interrupted_threads.remove(&tid);
    }

    pub fn mark_released(&mut self, tid: i32) {
        // The exit of an untraced thread is not reported, so exited ones are pruned each time that the map doubles.
        if self.released_threads.len() >= MIN_PRUNED_LENGTH && self.released_threads.len().is_power_of_two() {
            self.released_threads.retain(|tid, _| getsid(Some(Pid::from_raw(*tid))).is_ok());
        }
        self.released_threads.insert(tid, Instant::now() + SEIZE_RETRY_DELAY);
    }

    /// Schedules the detach of `tid` for its next stop, at which `waiter` is dropped.
    pub fn request_release(&mut self, tid: i32, waiter: Sender<()>) {
        self.mark_released(tid);
        self.traced_threads.entry(tid).or_default().release_waiters.push(waiter);
    }

    pub fn is_release_requested(&self, tid: i32) -> bool {
        self.traced_threads.get(&tid).is_some_and(|thread| !thread.release_waiters.is_empty())
    }

    pub fn mark_interrupted(&mut self, tid: i32) {
        if self.is_traced(tid) {
            self.interrupted_threads.insert(tid);
        }
    }

    pub fn is_interrupted(&self, tid: i32) -> bool {
        self.interrupted_threads.contains(&tid)
    }

    pub fn clear_interrupted(&mut self, tid: i32) {
        self.interrupted_threads.remove(&tid);
    }
}

#[derive(Default)]
pub(super) struct ThreadTable {
    states: Mutex<ThreadStates>,
    /// Whether a thread is interrupted or released. Every intercepted syscall reads it, without the lock.
    has_marked_threads: AtomicBool,
}

impl ThreadTable {
    pub fn read_states<T>(&self, read: impl FnOnce(&ThreadStates) -> T) -> T {
        read(&lock(&self.states))
    }

    pub fn update_states<T>(&self, update: impl FnOnce(&mut ThreadStates) -> T) -> T {
        let mut states = lock(&self.states);
        let result = update(&mut states);
        let has_marked_threads = !states.interrupted_threads.is_empty() || !states.released_threads.is_empty();
        self.has_marked_threads.store(has_marked_threads, Relaxed);
        result
    }

    pub fn has_marked_threads(&self) -> bool {
        self.has_marked_threads.load(Relaxed)
    }

    /// Whether the tracee `tid` must stop: for its release, or because its process is entering a group stop.
    pub fn is_stop_pending(&self, tid: i32) -> bool {
        let sibling_tids = list_thread_ids(tid);
        let states = lock(&self.states);
        let is_group_stopped =
            |sibling| states.traced_threads.get(sibling).is_some_and(|thread| thread.is_group_stopped);
        states.is_release_requested(tid) || sibling_tids.iter().any(is_group_stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::{TryRecvError, channel};

    #[test]
    fn only_a_traced_thread_can_be_marked_interrupted() {
        let table = ThreadTable::default();
        table.update_states(|states| states.mark_interrupted(7));
        assert!(!table.has_marked_threads());
        assert!(table.update_states(|states| states.register_thread(7)));
        table.update_states(|states| states.mark_interrupted(7));
        assert!(table.has_marked_threads());
        table.update_states(|states| states.remove_thread(7));
        assert!(!table.has_marked_threads());
    }

    #[test]
    fn released_thread_disconnects_its_waiter_and_is_seized_again_only_after_the_delay() {
        let mut states = ThreadStates::default();
        let (waiter, receiver) = channel();
        states.request_release(7, waiter);
        assert_eq!(receiver.try_recv(), Err(TryRecvError::Empty));
        states.remove_thread(7);
        assert_eq!(receiver.try_recv(), Err(TryRecvError::Disconnected));

        states.released_threads.insert(7, Instant::now() + Duration::from_secs(3600));
        assert!(!states.register_thread(7));
        states.released_threads.insert(7, Instant::now());
        assert!(states.is_retry_due(7) && states.register_thread(7));
    }
}
