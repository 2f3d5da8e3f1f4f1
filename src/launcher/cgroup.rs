//! A cgroup v2 that enforces `limits.memory` and `limits.processes`, where one is delegated to the user.

use crate::launcher::termination::LimitSetting;
use crate::policy::Limits;
use crate::sys::procfs::read_cgroup_path;
use crate::text::Escaped;
use nix::unistd::geteuid;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The cgroup of one run. Dropping it removes the directory.
pub(super) struct Cgroup {
    path: PathBuf,
    limits: Limits,
}

impl Cgroup {
    /// Returns `None` if `limits` needs no cgroup or none can be created. The launcher's sampling applies either way.
    pub fn create(run_id: &str, limits: Limits) -> Option<Self> {
        limits.memory.or(limits.processes)?;
        let Some(parent) = find_delegated_cgroup() else {
            log::debug!("no cgroup delegates the memory and pids controllers; limits are enforced by sampling");
            return None;
        };
        let path = parent.join(format!("sandrun-{run_id}"));
        Self::create_at(&path, limits)
            .inspect_err(|error| {
                log::warn!("cannot set up cgroup {}: {error}; limits are enforced by sampling", Escaped(&path))
            })
            .ok()
    }

    fn create_at(path: &Path, limits: Limits) -> io::Result<Self> {
        std::fs::create_dir(path)?;
        let cgroup = Self { path: path.into(), limits };
        if let Some(max_bytes) = limits.memory {
            std::fs::write(path.join("memory.max"), max_bytes.to_string())?;
            // The file is absent on a system without swap.
            _ = std::fs::write(path.join("memory.swap.max"), "0");
        }
        if let Some(max_count) = limits.processes {
            std::fs::write(path.join("pids.max"), max_count.to_string())?;
        }
        Ok(cgroup)
    }

    /// Returns the file through which a process joins the cgroup.
    pub fn get_procs_path(&self) -> PathBuf {
        self.path.join("cgroup.procs")
    }

    /// Returns the limit for which the kernel has killed a process or failed a fork.
    pub fn find_exceeded_limit(&self) -> Option<LimitSetting> {
        let memory = self.limits.memory.filter(|_| self.has_event("memory.events", "oom_kill"));
        memory.map(LimitSetting::Memory).or_else(|| {
            self.limits.processes.filter(|_| self.has_event("pids.events", "max")).map(LimitSetting::Processes)
        })
    }

    fn has_event(&self, file_name: &str, event_name: &str) -> bool {
        let counters = std::fs::read_to_string(self.path.join(file_name)).unwrap_or_default();
        counters.lines().filter_map(|line| line.split_once(' ')).any(|(name, count)| name == event_name && count != "0")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = std::fs::remove_dir(&self.path) {
            log::debug!("cannot remove cgroup {}: {error}", Escaped(&self.path));
        }
    }
}

/// Returns a cgroup of this user that enables the memory and pids controllers for its children.
pub(super) fn find_delegated_cgroup() -> Option<PathBuf> {
    let own_cgroup = Path::new(CGROUP_ROOT).join(read_cgroup_path()?);
    // Only the root cgroup can have both processes and such children, so the parent is tried too. For uid 0 it is
    // not: a sibling cgroup would escape the limits of the launcher's own service.
    let parent = own_cgroup.parent().filter(|path| !geteuid().is_root() && path.starts_with(CGROUP_ROOT));
    let is_delegated = |directory: &&Path| {
        let controllers = std::fs::read_to_string(directory.join("cgroup.subtree_control")).unwrap_or_default();
        ["memory", "pids"].iter().all(|name| controllers.contains(name))
            && directory.metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())
    };
    [&*own_cgroup].into_iter().chain(parent).find(is_delegated).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nonzero_counter_of_a_configured_limit_counts_as_exceeded() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("cgroup");
        let cgroup = Cgroup::create_at(&path, Limits { memory: Some(4096), ..Limits::default() }).unwrap();
        assert_eq!(std::fs::read_to_string(path.join("memory.max")).unwrap(), "4096");
        std::fs::write(path.join("pids.events"), "max 1\n").unwrap();
        std::fs::write(path.join("memory.events"), "max 9\noom_kill 0\noom_group_kill 1\n").unwrap();
        assert_eq!(cgroup.find_exceeded_limit(), None);
        std::fs::write(path.join("memory.events"), "oom_kill 1\n").unwrap();
        assert_eq!(cgroup.find_exceeded_limit(), Some(LimitSetting::Memory(4096)));
    }
}
