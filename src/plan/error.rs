//! Why a policy cannot be enforced on this kernel, or in the requested mode.

use crate::text::Escaped;
use nix::errno::Errno;
use std::ffi::OsString;
use std::path::PathBuf;

/// Each `rule` is a citation, and each `String` path is formatted for display.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    #[error("Landlock is disabled; add `landlock` to `lsm=` on the kernel command line")]
    LandlockDisabled,
    #[error(
        "Landlock is not available ({}); it needs Linux 5.19 or later, and in a container a seccomp profile that \
         allows the landlock_* syscalls",
        .0.desc()
    )]
    LandlockUnavailable(Errno),
    #[error("an inherited seccomp filter blocks {names}; in a systemd unit, {systemd_settings}")]
    SyscallsBlocked { names: String, systemd_settings: String },
    #[error("Landlock ABI {0} is too old; sandrun needs ABI 2, from Linux 5.19")]
    LandlockAbiTooOld(u32),
    #[error("SANDRUN_MAX_ABI must be an integer, got \"{}\"", Escaped(.0))]
    InvalidMaxAbi(OsString),
    #[error(
        "Yama's ptrace_scope is {0}, so the broker cannot read the command's syscall arguments; set it to 1, or pass \
         --kernel-only"
    )]
    PtraceRestricted(char),
    #[error(
        "this kernel does not support SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV; use Linux 5.19 or later, or pass \
         --kernel-only"
    )]
    SeccompListenerUnsupported,
    #[error("/proc must be mounted for this pid namespace, and provide task/*/children (CONFIG_PROC_CHILDREN)")]
    ProcfsUnusable,
    #[error(
        "{} is on 9p (as Windows drives are under WSL), where Landlock rules may not apply and all access is then \
         denied; use a Linux filesystem",
        Escaped(.0)
    )]
    UnstableInodes(PathBuf),
    #[error("kernel_reads cannot enforce {rule}, which needs read interception; remove kernel_reads or the rule")]
    NeedsReadInterception { rule: String },
    #[error(
        "{option} cannot redact the credential in {path}; move it elsewhere, or expose it with \
         unprotect = [\"Read({pattern})\"]"
    )]
    UnredactedCredential { option: &'static str, path: String, pattern: String },
    #[error(
        "--kernel-only does not intercept reads, so it cannot enforce {rule}; remove the mask, or `unprotect` a preset's"
    )]
    MaskNeedsBroker { rule: String },
    #[error("--kernel-only does not intercept execve, so it cannot enforce {rule}; `ignore` or remove the rule")]
    CommandRuleNeedsBroker { rule: String },
    #[error("--kernel-only cannot enforce {rule}, which matches at any depth; anchor it, as in Read(./.env)")]
    UnanchoredRuleNeedsBroker { rule: String },
    #[error("--kernel-only cannot enforce rules within {path}, which is case-insensitive")]
    CaseInsensitiveDirectory { path: String },
    #[error("cannot open {} for a Landlock rule: {}", Escaped(.path), .errno.desc())]
    OpenGrantPath { path: PathBuf, errno: Errno },
    #[error("cannot build the Landlock ruleset: {}", Escaped(.0.to_string()))]
    Ruleset(#[from] landlock::RulesetError),
    #[error("landlock_create_ruleset returned no descriptor")]
    MissingRulesetDescriptor,
}
