//! The findings of `sandrun doctor`: the kernel features and directories that a run needs.

use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::plan::{self, KernelFeatures, OPTIONAL_LANDLOCK_FEATURES, PlanError};
use crate::sys;
use crate::text::escape;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FindingStatus {
    Ok,
    /// Runs work, with a fallback or a restriction.
    Note,
    /// Runs fail, at least in the default mode.
    Missing,
}

impl FindingStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Missing => "missing",
        }
    }
}

pub struct DoctorFinding {
    pub status: FindingStatus,
    pub subject: &'static str,
    pub detail: String,
}

impl DoctorFinding {
    pub fn new(status: FindingStatus, subject: &'static str, detail: impl ToString) -> Self {
        Self { status, subject, detail: detail.to_string() }
    }
}

/// Also creates the state and runtime directories, to test that they are writable.
pub fn diagnose_host(run_paths: &RunPaths, env: &Environment) -> Vec<DoctorFinding> {
    let mut findings = match KernelFeatures::probe_kernel(env) {
        Ok(kernel) => describe_kernel_features(kernel),
        // The probes of the other findings could be killed by that filter.
        Err(error @ PlanError::SyscallsBlocked { .. }) => {
            return vec![DoctorFinding::new(FindingStatus::Missing, "syscalls", error)];
        }
        Err(error) => vec![DoctorFinding::new(FindingStatus::Missing, "Landlock", error)],
    };
    findings.extend([
        diagnose_broker(),
        diagnose_procfs(),
        diagnose_workspace(run_paths),
        diagnose_directory("run logs", &run_paths.state),
        diagnose_directory("control sockets", &run_paths.runtime),
    ]);
    findings
}

fn describe_kernel_features(kernel: KernelFeatures) -> Vec<DoctorFinding> {
    let mut findings = vec![DoctorFinding::new(FindingStatus::Ok, "Landlock", format!("ABI {}", kernel.abi))];
    for feature in OPTIONAL_LANDLOCK_FEATURES {
        findings.push(if kernel.supports_feature(feature) {
            DoctorFinding::new(FindingStatus::Ok, feature.name, "enforced by Landlock")
        } else {
            let detail = format!("{}; Landlock enforces this from Linux {}", feature.fallback, feature.linux_version);
            DoctorFinding::new(FindingStatus::Note, feature.name, detail)
        });
    }
    findings.push(if kernel.pidfd_getfd {
        DoctorFinding::new(FindingStatus::Ok, "pidfd_getfd", "available")
    } else {
        let detail = "blocked, as in Docker; the broker creates the command's sockets instead";
        DoctorFinding::new(FindingStatus::Note, "pidfd_getfd", detail)
    });
    if !kernel.ptrace {
        let detail =
            "blocked, so a signal can fail a syscall with EINTR; in a systemd unit, add SystemCallFilter=ptrace";
        findings.push(DoctorFinding::new(FindingStatus::Note, "ptrace", detail));
    }
    findings
}

fn diagnose_broker() -> DoctorFinding {
    match plan::check_broker_support() {
        Err(error) => DoctorFinding::new(FindingStatus::Missing, "broker", error),
        Ok(()) if sys::has_inherited_listener() => {
            let detail = "another program owns this process's seccomp listener; pass --kernel-only";
            DoctorFinding::new(FindingStatus::Missing, "broker", detail)
        }
        Ok(()) => DoctorFinding::new(FindingStatus::Ok, "broker", "usable"),
    }
}

fn diagnose_procfs() -> DoctorFinding {
    match plan::check_procfs() {
        Ok(()) => DoctorFinding::new(FindingStatus::Ok, "/proc", "usable"),
        Err(error) => DoctorFinding::new(FindingStatus::Missing, "/proc", error),
    }
}

fn diagnose_workspace(run_paths: &RunPaths) -> DoctorFinding {
    match plan::check_filesystem(&run_paths.workspace) {
        Err(error) => DoctorFinding::new(FindingStatus::Missing, "workspace", error),
        Ok(()) if !run_paths.workspace_granted => {
            DoctorFinding::new(FindingStatus::Note, "workspace", "none here; start in a project, or pass --workspace")
        }
        Ok(()) if access(&run_paths.workspace, AccessFlags::W_OK) == Err(Errno::EROFS) => {
            let detail = "on a read-only mount; in a systemd unit with ProtectSystem= or ProtectHome=, add it to ReadWritePaths=";
            DoctorFinding::new(FindingStatus::Note, "workspace", detail)
        }
        Ok(()) => DoctorFinding::new(FindingStatus::Ok, "workspace", escape(&run_paths.workspace)),
    }
}

fn diagnose_directory(subject: &'static str, path: &Path) -> DoctorFinding {
    match sys::create_private_directory(path) {
        Ok(()) => DoctorFinding::new(FindingStatus::Ok, subject, escape(path)),
        Err(error) => {
            let detail = format!(
                "{}: {error}; set XDG_STATE_HOME to a writable directory, or in a systemd unit add ReadWritePaths= or PrivateTmp=yes",
                escape(path)
            );
            DoctorFinding::new(FindingStatus::Missing, subject, detail)
        }
    }
}
