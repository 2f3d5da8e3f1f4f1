//! Sums the CPU time, memory and threads of a run's processes from `/proc`.

use crate::launcher::termination::LimitSetting;
use crate::policy::Limits;
use crate::sys::procfs::{ProcessStat, list_descendants, read_anonymous_memory};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use std::time::Duration;

/// USER_HZ is 100 on every supported architecture.
const MILLISECONDS_PER_TICK: u64 = 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ResourceUsage {
    pub cpu_time: Duration,
    /// Anonymous, shared and swapped memory.
    pub memory_bytes: u64,
    pub thread_count: u64,
}

impl ResourceUsage {
    pub fn find_exceeded_limit(&self, limits: Limits) -> Option<LimitSetting> {
        let cpu = limits.cpu.filter(|max_time| self.cpu_time > *max_time).map(LimitSetting::Cpu);
        let memory = limits.memory.filter(|max_bytes| self.memory_bytes > *max_bytes).map(LimitSetting::Memory);
        let processes =
            limits.processes.filter(|max_count| self.thread_count > *max_count).map(LimitSetting::Processes);
        cpu.or(memory).or(processes)
    }
}

/// Identifies a process across pid reuse.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ProcessId {
    pid: i32,
    start_time: u64,
}

/// Samples one run, including the work that its brokers do for it.
#[derive(Default)]
pub(super) struct UsageSampler {
    /// The CPU time of each live process at its last sample.
    ticks_by_process: FxHashMap<ProcessId, u64>,
    /// The last sampled CPU time of the processes that have exited. The kernel does not add it to a parent that
    /// ignores SIGCHLD.
    exited_ticks: u64,
}

impl UsageSampler {
    /// Measures `broker_pids` and their descendants. `reaped_cpu_time` is that of brokers that have already exited.
    pub fn sample_usage(
        &mut self,
        broker_pids: &[Pid],
        reaped_cpu_time: Duration,
        includes_memory: bool,
    ) -> ResourceUsage {
        let mut usage = ResourceUsage::default();
        let mut ticks_by_process = FxHashMap::default();
        let mut reaped_ticks = 0;
        for broker_pid in broker_pids.iter().map(|pid| pid.as_raw()) {
            for pid in list_descendants(broker_pid).into_iter().chain([broker_pid]) {
                let Some(stat) = ProcessStat::read(pid) else { continue };
                ticks_by_process.insert(ProcessId { pid, start_time: stat.start_time }, stat.cpu_ticks());
                reaped_ticks += stat.children_cpu_ticks();
                if pid != broker_pid {
                    usage.thread_count += stat.thread_count;
                }
                if includes_memory {
                    usage.memory_bytes += read_anonymous_memory(pid);
                }
            }
        }
        let is_alive = |process: ProcessId| {
            ProcessStat::read(process.pid).is_some_and(|stat| stat.start_time == process.start_time)
        };
        self.replace_sample(ticks_by_process, is_alive);
        usage.cpu_time = self.get_cpu_time(reaped_cpu_time + convert_ticks(reaped_ticks));
        usage
    }

    fn replace_sample(&mut self, ticks_by_process: FxHashMap<ProcessId, u64>, is_alive: impl Fn(ProcessId) -> bool) {
        for (process, ticks) in std::mem::replace(&mut self.ticks_by_process, ticks_by_process) {
            if self.ticks_by_process.contains_key(&process) {
                continue;
            }
            // The scan misses a process that is being reparented.
            if is_alive(process) {
                self.ticks_by_process.insert(process, ticks);
            } else {
                self.exited_ticks += ticks;
            }
        }
    }

    /// `exited_ticks` and `reaped_cpu_time` are two lower bounds on the time of the same processes.
    fn get_cpu_time(&self, reaped_cpu_time: Duration) -> Duration {
        convert_ticks(self.ticks_by_process.values().sum()) + convert_ticks(self.exited_ticks).max(reaped_cpu_time)
    }
}

/// Returns the CPU time of the process `pid` and of all children that it has reaped.
pub(super) fn read_total_cpu_time(pid: Pid) -> Duration {
    convert_ticks(ProcessStat::read(pid.as_raw()).map_or(0, |stat| stat.cpu_ticks() + stat.children_cpu_ticks()))
}

fn convert_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks * MILLISECONDS_PER_TICK)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_sample(start_time: u64, ticks: u64) -> FxHashMap<ProcessId, u64> {
        FxHashMap::from_iter([(ProcessId { pid: 2, start_time }, ticks)])
    }

    #[test]
    fn the_time_of_an_exited_process_is_counted_once_even_if_its_pid_is_reused() {
        let mut sampler = UsageSampler::default();
        sampler.replace_sample(create_sample(1, 30), |_| false);
        sampler.replace_sample(create_sample(2, 5), |_| false);
        assert_eq!(sampler.get_cpu_time(Duration::ZERO), Duration::from_millis(350));
        assert_eq!(sampler.get_cpu_time(Duration::from_millis(320)), Duration::from_millis(370));
    }

    #[test]
    fn a_live_process_that_one_scan_misses_is_not_counted_twice() {
        let mut sampler = UsageSampler::default();
        for sample in [create_sample(1, 30), FxHashMap::default(), create_sample(1, 40)] {
            sampler.replace_sample(sample, |_| true);
        }
        assert_eq!(sampler.get_cpu_time(Duration::ZERO), Duration::from_millis(400));
    }

    #[test]
    fn usage_equal_to_a_limit_does_not_exceed_it() {
        let usage = ResourceUsage { cpu_time: Duration::from_secs(1), memory_bytes: 10, thread_count: 3 };
        let limits = Limits { cpu: Some(usage.cpu_time), memory: Some(10), processes: Some(3), ..Limits::default() };
        assert_eq!(usage.find_exceeded_limit(limits), None);
        assert_eq!(
            usage.find_exceeded_limit(Limits { processes: Some(2), ..limits }),
            Some(LimitSetting::Processes(2))
        );
    }
}
