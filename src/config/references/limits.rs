//! Limits on the search for references, so that a repository's files cannot stall a launch.

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use std::cell::Cell;
use std::time::{Duration, Instant};

const MAX_DEPTH: usize = 16;
const MAX_FILE_COUNT: usize = 1024;
/// Counts commands and directory entries.
const MAX_STEP_COUNT: usize = 50_000;
/// `MAX_STEP_COUNT` alone is insufficient, because the cost of one step depends on text that a run can write.
const MAX_CPU_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum LimitExceeded {
    #[error(
        "hooks and settings exceed the limit of {MAX_DEPTH} nested scripts, {MAX_FILE_COUNT} files or \
         {MAX_STEP_COUNT} commands; scripts beyond it are not protected"
    )]
    Count,
    #[error(
        "following hooks and settings exceeds the limit of {} s of CPU time; scripts beyond it are not protected",
        MAX_CPU_TIME.as_secs()
    )]
    CpuTime,
}

pub(super) struct SearchLimits {
    file_count: usize,
    step_count: usize,
    initial_cpu_time: Duration,
    /// `MAX_CPU_TIME` cannot be exceeded before this instant, so most checks need no syscall.
    earliest_expiry: Cell<Instant>,
}

impl SearchLimits {
    pub fn new() -> Self {
        let earliest_expiry = Cell::new(Instant::now() + MAX_CPU_TIME);
        Self { file_count: 0, step_count: 0, initial_cpu_time: get_cpu_time(), earliest_expiry }
    }

    pub fn count_file(&mut self) {
        self.file_count += 1;
    }

    /// A step can copy the shell variables, so its cost grows with `variable_count`.
    pub fn count_step(&mut self, variable_count: usize, depth: usize) -> Result<(), LimitExceeded> {
        self.step_count += 1 + variable_count / 64;
        let is_exceeded = self.step_count > MAX_STEP_COUNT || self.file_count > MAX_FILE_COUNT || depth > MAX_DEPTH;
        if is_exceeded { Err(LimitExceeded::Count) } else { Ok(()) }
    }

    /// Measures CPU time rather than wall time, so a slow disk or a loaded machine loses no protection.
    pub fn is_cpu_time_exceeded(&self) -> bool {
        let now = Instant::now();
        if now < self.earliest_expiry.get() {
            return false;
        }
        let remaining = MAX_CPU_TIME.saturating_sub(get_cpu_time().saturating_sub(self.initial_cpu_time));
        self.earliest_expiry.set(now + remaining);
        remaining.is_zero()
    }
}

fn get_cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_THREAD);
    let microseconds = usage.map_or(0, |usage| (usage.user_time() + usage.system_time()).num_microseconds());
    Duration::from_micros(microseconds.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_limit_applies_per_step_and_step_limit_is_cumulative() {
        let mut limits = SearchLimits::new();
        assert_eq!(limits.count_step(0, MAX_DEPTH + 1), Err(LimitExceeded::Count));
        assert_eq!(limits.count_step(0, MAX_DEPTH), Ok(()));
        assert_eq!(limits.count_step(64 * MAX_STEP_COUNT, 0), Err(LimitExceeded::Count));
        assert_eq!(limits.count_step(0, 0), Err(LimitExceeded::Count));
    }
}
