//! The command's resource limits.

use crate::policy::Limits;
use crate::sys::procfs::read_system_thread_count;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ResourceLimit {
    resource: Resource,
    value: u64,
}

impl ResourceLimit {
    /// Lowers the soft and hard limits to `value`, and never raises either. It does not allocate.
    pub(super) fn apply(self) -> nix::Result<()> {
        let (soft_limit, hard_limit) = getrlimit(self.resource)?;
        setrlimit(self.resource, soft_limit.min(self.value), hard_limit.min(self.value))
    }
}

/// The rlimits for `limits`. Those that the launcher also monitors get a margin, because the launcher's message names
/// the exceeded limit and a failed syscall does not.
pub(super) fn compute_rlimits(limits: Limits) -> Vec<ResourceLimit> {
    // RLIMIT_NPROC counts all of the user's threads, and the system's thread count is an upper bound for those.
    let compute_thread_limit =
        |count: u64| Some(count.saturating_mul(2).saturating_add(read_system_thread_count()? + 64));
    let values = [
        (Resource::RLIMIT_CPU, limits.cpu.map(|cpu_time| cpu_time.as_secs() + 2)),
        (Resource::RLIMIT_DATA, limits.memory.map(|bytes| bytes.saturating_mul(2).saturating_add(1 << 30))),
        (Resource::RLIMIT_NPROC, limits.processes.and_then(compute_thread_limit)),
        (Resource::RLIMIT_FSIZE, limits.file_size),
    ];
    values.into_iter().filter_map(|(resource, value)| Some(ResourceLimit { resource, value: value? })).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_monitored_limits_get_a_margin() {
        let limits = Limits { cpu: Some(std::time::Duration::from_secs(5)), file_size: Some(100), ..Limits::default() };
        let expected = [
            ResourceLimit { resource: Resource::RLIMIT_CPU, value: 7 },
            ResourceLimit { resource: Resource::RLIMIT_FSIZE, value: 100 },
        ];
        assert_eq!(compute_rlimits(limits), expected);
    }
}
