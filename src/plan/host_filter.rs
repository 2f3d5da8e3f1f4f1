//! The effect on sandrun of a seccomp filter that it inherits from a service manager or a container runtime.

use super::error::PlanError;
use crate::sys::syscall_probe::{ProbeResult, has_inherited_filter, probe_syscalls};
use libc::*;
use nix::errno::Errno;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq)]
enum Requirement {
    Always,
    /// `--kernel-only` works without it.
    Broker,
    /// An error from a Landlock syscall can come from the kernel too, so it counts only if `seccomp` is blocked as well.
    Landlock,
    /// Only a process that has capabilities must drop them.
    WithCapabilities,
    /// A run works without it.
    Optional,
}

/// The syscalls that sandrun makes and that filters commonly block.
const PROBED_SYSCALLS: [(i64, &str, Requirement); 12] = [
    (SYS_landlock_create_ruleset, "landlock_create_ruleset", Requirement::Landlock),
    (SYS_landlock_add_rule, "landlock_add_rule", Requirement::Landlock),
    (SYS_landlock_restrict_self, "landlock_restrict_self", Requirement::Landlock),
    (SYS_seccomp, "seccomp", Requirement::Always),
    (SYS_openat2, "openat2", Requirement::Always),
    (SYS_process_vm_readv, "process_vm_readv", Requirement::Broker),
    (SYS_process_vm_writev, "process_vm_writev", Requirement::Broker),
    (SYS_memfd_create, "memfd_create", Requirement::Always),
    (SYS_pidfd_open, "pidfd_open", Requirement::Always),
    (SYS_capset, "capset", Requirement::WithCapabilities),
    (SYS_pidfd_getfd, "pidfd_getfd", Requirement::Optional),
    (SYS_ptrace, "ptrace", Requirement::Optional),
];

/// The result for each of `PROBED_SYSCALLS`. Empty without a filter, or if no child can be started.
static PROBE_RESULTS: LazyLock<Vec<ProbeResult>> = LazyLock::new(|| {
    let numbers = PROBED_SYSCALLS.map(|(number, ..)| number);
    if has_inherited_filter() { probe_syscalls(&numbers).unwrap_or_default() } else { Vec::new() }
});

/// Whether the inherited filter blocks `number`, which is one of `PROBED_SYSCALLS`.
pub(super) fn is_syscall_blocked(number: i64) -> bool {
    PROBED_SYSCALLS.iter().zip(&*PROBE_RESULTS).any(|((probed, ..), result)| *probed == number && result.is_blocked())
}

/// Fails if the inherited filter blocks a syscall that the run needs, and names the systemd settings to change.
pub(super) fn check_inherited_filter(is_brokered: bool) -> Result<(), PlanError> {
    let has_capabilities = || caps::read(None, caps::CapSet::Permitted).is_ok_and(|permitted| !permitted.is_empty());
    let mut blocked = Vec::from_iter(PROBED_SYSCALLS.iter().zip(&*PROBE_RESULTS));
    blocked.retain(|((.., requirement), result)| match requirement {
        Requirement::Always | Requirement::Broker => result.is_blocked(),
        Requirement::Landlock => {
            **result == ProbeResult::Killed || result.is_blocked() && is_syscall_blocked(SYS_seccomp)
        }
        Requirement::WithCapabilities => result.is_blocked() && has_capabilities(),
        Requirement::Optional => false,
    });
    if blocked.iter().all(|((.., requirement), _)| *requirement == Requirement::Broker && !is_brokered) {
        return Ok(());
    }
    let mut settings = Vec::new();
    let mut filtered_names = Vec::new();
    for ((number, name, _), result) in &blocked {
        // That setting cannot inspect the mode argument of `openat2`, so it makes the syscall appear unimplemented.
        if *number == SYS_openat2 && **result == ProbeResult::Failed(Errno::ENOSYS) {
            settings.push("set RestrictSUIDSGID=no, which needs DynamicUser=no".to_owned());
        } else {
            filtered_names.push(*name);
        }
    }
    if !filtered_names.is_empty() {
        settings.push(format!("add SystemCallFilter={}", filtered_names.join(" ")));
    }
    let names = Vec::from_iter(blocked.iter().map(|((_, name, _), _)| *name)).join(", ");
    Err(PlanError::SyscallsBlocked { names, systemd_settings: settings.join(", and ") })
}
