//! Detects that a run has exceeded its limit on CPU time, memory, processes or file size.
//!
//! An rlimit applies to each process separately, and a cgroup is not always available, so the launcher also samples
//! the usage of the whole run.

use crate::launcher::cgroup::{Cgroup, find_delegated_cgroup};
use crate::launcher::resource_usage::{UsageSampler, read_total_cpu_time};
use crate::launcher::run_table::{MAIN_RUN, RunId, RunTable};
use crate::launcher::termination::{LimitSetting, TerminationReason};
use crate::policy::Limits;
use crate::protocol::messages::ExitStatus;
use crate::sys::procfs::read_anonymous_memory;
use nix::unistd::{Pid, geteuid, getpid};
use rustc_hash::FxHashMap;
use std::time::Duration;

pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct LimitMonitor {
    /// The cgroup of the outermost run, which its sub-runs also join.
    cgroup: Option<Cgroup>,
    samplers: FxHashMap<RunId, UsageSampler>,
    exited_sub_run_cpu_time: Duration,
}

impl LimitMonitor {
    pub fn new(cgroup: Option<Cgroup>) -> Self {
        Self { cgroup, samplers: FxHashMap::default(), exited_sub_run_cpu_time: Duration::ZERO }
    }

    /// Whether [`Self::find_exceeded_limits`] must be called every `SAMPLE_INTERVAL`.
    pub fn needs_sampling(runs: &RunTable) -> bool {
        runs.iter().any(|(_, run)| has_sampled_limit(run.limits()))
    }

    /// Samples each run that has a sampled limit, and returns those that exceed one.
    pub fn find_exceeded_limits(&mut self, runs: &RunTable) -> Vec<(RunId, TerminationReason)> {
        let mut exceeded_limits = Vec::new();
        for (run_id, run) in runs.iter().filter(|(_, run)| has_sampled_limit(run.limits())) {
            if let Some(limit) = self.find_cgroup_limit(run_id).or_else(|| self.sample_run(run_id, run.limits(), runs))
            {
                exceeded_limits.push((run_id, limit.into()));
            }
        }
        exceeded_limits
    }

    /// Returns the limit that the kernel has enforced on a run whose command exited with `status`.
    pub fn find_limit_at_exit(&self, run_id: RunId, limits: Limits, status: ExitStatus) -> Option<LimitSetting> {
        // Comparing exit codes also matches a shell that passes on the status of its child.
        let is_sigxfsz = status.to_exit_code() == ExitStatus::Signaled(libc::SIGXFSZ).to_exit_code();
        self.find_cgroup_limit(run_id).or(limits.file_size.filter(|_| is_sigxfsz).map(LimitSetting::FileSize))
    }

    /// Charges a sub-run's CPU time to the outermost run. Call it before `broker_pid` is reaped.
    pub fn record_sub_run_exit(&mut self, run_id: RunId, broker_pid: Pid) {
        self.samplers.remove(&run_id);
        self.exited_sub_run_cpu_time += read_total_cpu_time(broker_pid);
    }

    fn find_cgroup_limit(&self, run_id: RunId) -> Option<LimitSetting> {
        self.cgroup.as_ref().filter(|_| run_id == MAIN_RUN)?.find_exceeded_limit()
    }

    fn sample_run(&mut self, run_id: RunId, limits: Limits, runs: &RunTable) -> Option<LimitSetting> {
        let nested_runs = runs.iter().filter(|(other_id, _)| runs.is_nested_in(*other_id, run_id));
        let broker_pids: Vec<_> = nested_runs.map(|(_, run)| run.broker().pid()).collect();
        let reaped_cpu_time = if run_id == MAIN_RUN { self.exited_sub_run_cpu_time } else { Duration::ZERO };
        let sampler = self.samplers.entry(run_id).or_default();
        let mut usage = sampler.sample_usage(&broker_pids, reaped_cpu_time, limits.memory.is_some());
        if run_id == MAIN_RUN {
            // The command can make the launcher allocate, for example through the proxy.
            usage.memory_bytes += read_anonymous_memory(getpid().as_raw());
        }
        usage.find_exceeded_limit(limits)
    }
}

fn has_sampled_limit(limits: Limits) -> bool {
    limits.cpu.is_some() || limits.memory.is_some() || limits.processes.is_some()
}

/// Returns each limit that is set, with the mechanism that enforces it on this machine.
pub fn describe_limit_enforcement(limits: Limits) -> Vec<(String, &'static str)> {
    const SAMPLING: &str = "the launcher, which samples the run every 100 ms";
    const SAMPLING_AND_RLIMIT: &str = "the launcher, which samples the run every 100 ms, with an rlimit as a fallback";
    let (memory_mechanism, process_mechanism) = match find_delegated_cgroup() {
        Some(_) => ("a cgroup", "a cgroup"),
        // RLIMIT_NPROC does not apply to root.
        None if geteuid().is_root() => (SAMPLING_AND_RLIMIT, SAMPLING),
        None => (SAMPLING_AND_RLIMIT, SAMPLING_AND_RLIMIT),
    };
    let mechanisms = [
        (limits.timeout.map(LimitSetting::Timeout), "the broker"),
        (limits.cpu.map(LimitSetting::Cpu), SAMPLING_AND_RLIMIT),
        (limits.memory.map(LimitSetting::Memory), memory_mechanism),
        (limits.processes.map(LimitSetting::Processes), process_mechanism),
        (limits.file_size.map(LimitSetting::FileSize), "an rlimit"),
        (limits.refusals.map(LimitSetting::Denials), "the launcher"),
    ];
    mechanisms.into_iter().filter_map(|(limit, mechanism)| Some((limit?.to_string(), mechanism))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::test_fixtures::{TestRuns, create_config};

    #[test]
    fn sigxfsz_is_attributed_to_the_file_size_limit_only_if_one_is_set() {
        let monitor = LimitMonitor::new(None);
        let limits = Limits { file_size: Some(10), ..Limits::default() };
        for status in [ExitStatus::Signaled(libc::SIGXFSZ), ExitStatus::Exited(128 + libc::SIGXFSZ)] {
            assert_eq!(monitor.find_limit_at_exit(MAIN_RUN, limits, status), Some(LimitSetting::FileSize(10)));
            assert_eq!(monitor.find_limit_at_exit(MAIN_RUN, Limits::default(), status), None);
        }
        assert_eq!(monitor.find_limit_at_exit(MAIN_RUN, limits, ExitStatus::Exited(1)), None);
    }

    #[test]
    fn only_the_run_that_sets_a_sampled_limit_is_reported() {
        let mut fixture = TestRuns::new(Limits { refusals: Some(1), ..Limits::default() });
        let run_id = fixture.add_sub_run(MAIN_RUN);
        assert!(!LimitMonitor::needs_sampling(&fixture.runs));
        fixture.runs.set_sub_run_config(run_id, create_config(Limits { memory: Some(1), ..Limits::default() }));
        assert!(LimitMonitor::needs_sampling(&fixture.runs));
        let exceeded_limits = LimitMonitor::new(None).find_exceeded_limits(&fixture.runs);
        assert_eq!(exceeded_limits, [(run_id, LimitSetting::Memory(1).into())]);
    }
}
