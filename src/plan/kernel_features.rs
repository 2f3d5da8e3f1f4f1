//! Probes the features of the running kernel. Every Landlock ABI threshold is defined here.

use super::error::PlanError;
use super::host_filter::{check_inherited_filter, is_syscall_blocked};
use crate::config::environment::Environment;
use crate::sys;
use crate::sys::socket_access::SocketAccess;
use nix::errno::Errno;
use std::path::Path;

const MIN_LANDLOCK_ABI: u32 = 2;

/// A restriction that Landlock gained after `MIN_LANDLOCK_ABI`.
#[derive(Clone, Copy, Debug)]
pub struct LandlockFeature {
    pub name: &'static str,
    pub min_abi: u32,
    /// The first Linux release with `min_abi`.
    pub linux_version: &'static str,
    /// What enforces the restriction below `min_abi`.
    pub fallback: &'static str,
}

const TRUNCATION: LandlockFeature =
    LandlockFeature { name: "truncation", min_abi: 3, linux_version: "6.2", fallback: "the broker authorizes it" };
const TCP_PORTS: LandlockFeature = LandlockFeature {
    name: "TCP ports",
    min_abi: 4,
    linux_version: "6.7",
    fallback: "the broker makes every connection",
};
const DEVICE_IOCTLS: LandlockFeature = LandlockFeature {
    name: "device ioctls",
    min_abi: 5,
    linux_version: "6.10",
    fallback: "only devices that the policy grants can be opened",
};
const IPC_SCOPES: LandlockFeature = LandlockFeature {
    name: "signals and abstract sockets",
    min_abi: 6,
    linux_version: "6.12",
    fallback: "the broker authorizes them; pidfd_send_signal and F_SETOWN_EX are denied",
};
const SOCKET_PATHS: LandlockFeature = LandlockFeature {
    name: "socket paths",
    min_abi: 9,
    linux_version: "7.1",
    fallback: "the broker authorizes them; Unix datagram sockets are denied",
};

/// The features that `doctor` lists.
pub const OPTIONAL_LANDLOCK_FEATURES: [LandlockFeature; 5] =
    [TRUNCATION, TCP_PORTS, DEVICE_IOCTLS, IPC_SCOPES, SOCKET_PATHS];

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct KernelFeatures {
    /// The Landlock ABI version.
    pub abi: u32,
    /// Whether the broker can duplicate a descriptor of the command. Container seccomp profiles often deny it.
    pub pidfd_getfd: bool,
    /// Whether the broker can trace a process, to restart its interrupted syscalls. systemd's filters deny it.
    pub ptrace: bool,
}

impl KernelFeatures {
    /// Probes the running kernel. `SANDRUN_MAX_ABI` in `environment` caps `abi`, to emulate an older kernel.
    pub fn probe_kernel(environment: &Environment) -> Result<Self, PlanError> {
        check_inherited_filter(false)?;
        let mut abi = sys::get_landlock_abi().map_err(|errno| match errno {
            Errno::EOPNOTSUPP => PlanError::LandlockDisabled,
            _ => PlanError::LandlockUnavailable(errno),
        })?;
        if let Some(value) = environment.get("SANDRUN_MAX_ABI") {
            let max_abi = value.to_str().and_then(|text| text.parse().ok());
            abi = abi.min(max_abi.ok_or_else(|| PlanError::InvalidMaxAbi(value.into()))?);
        }
        if abi < MIN_LANDLOCK_ABI {
            return Err(PlanError::LandlockAbiTooOld(abi));
        }
        let pidfd_getfd =
            !is_syscall_blocked(libc::SYS_pidfd_getfd) && SocketAccess::probe() == SocketAccess::PidfdGetfd;
        Ok(Self { abi, pidfd_getfd, ptrace: !is_syscall_blocked(libc::SYS_ptrace) })
    }

    pub fn get_socket_access(self) -> SocketAccess {
        SocketAccess::from_probe(self.pidfd_getfd)
    }

    pub fn supports_feature(self, feature: LandlockFeature) -> bool {
        self.abi >= feature.min_abi
    }

    pub(super) fn restricts_truncation(self) -> bool {
        self.supports_feature(TRUNCATION)
    }

    pub(super) fn scopes_signals(self) -> bool {
        self.supports_feature(IPC_SCOPES)
    }

    pub(super) fn restricts_socket_paths(self) -> bool {
        self.supports_feature(SOCKET_PATHS)
    }
}

/// Fails if a broker could not read the command's memory, or receive its seccomp notifications.
pub fn check_broker_support() -> Result<(), PlanError> {
    check_inherited_filter(true)?;
    let ptrace_scope = std::fs::read("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match ptrace_scope.first() {
        Some(&level @ b'2'..) => Err(PlanError::PtraceRestricted(level.into())),
        _ if !sys::supports_listener() => Err(PlanError::SeccompListenerUnsupported),
        _ => Ok(()),
    }
}

/// Fails if `/proc` cannot be used to enumerate the processes of a run.
pub fn check_procfs() -> Result<(), PlanError> {
    let pid = std::process::id().to_string();
    let is_own_namespace = std::fs::read_link("/proc/self").is_ok_and(|target| target.as_os_str() == pid.as_str());
    if is_own_namespace && Path::new("/proc/thread-self/children").exists() {
        Ok(())
    } else {
        Err(PlanError::ProcfsUnusable)
    }
}

/// Fails if `path` is on 9p, which allocates a new inode at each lookup, while a Landlock rule is bound to an inode.
/// A run keeps its granted paths open, which is sufficient under QEMU and untested under WSL.
pub fn check_filesystem(path: &Path) -> Result<(), PlanError> {
    const V9FS_MAGIC: u32 = 0x0102_1997;
    let is_9p = nix::sys::statfs::statfs(path).is_ok_and(|stats| stats.filesystem_type().0 as u32 == V9FS_MAGIC);
    if is_9p { Err(PlanError::UnstableInodes(path.into())) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probe_with_max_abi(value: &str) -> Result<KernelFeatures, PlanError> {
        KernelFeatures::probe_kernel(&[("SANDRUN_MAX_ABI", value)].into_iter().collect())
    }

    #[test]
    fn max_abi_lowers_the_abi_and_never_raises_it() {
        assert_eq!(probe_with_max_abi("2").unwrap().abi, 2);
        assert_eq!(probe_with_max_abi("1000").unwrap().abi, sys::get_landlock_abi().unwrap());
        assert!(matches!(probe_with_max_abi("1"), Err(PlanError::LandlockAbiTooOld(1))));
        assert_eq!(probe_with_max_abi("x").unwrap_err().to_string(), "SANDRUN_MAX_ABI must be an integer, got \"x\"");
    }
}
