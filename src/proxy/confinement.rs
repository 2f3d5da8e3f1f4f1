//! The sandbox of the proxy process, which parses what the command and remote servers send.
//!
//! It has no capability and can open no file. It can create TCP sockets, and no process, thread or other socket.

use crate::sys;
use caps::CapSet;
use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use libc::*;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use std::collections::BTreeMap;

/// Bounds what the command can make the proxy buffer.
const MAX_HEAP_BYTES: u64 = 4 << 30;

#[rustfmt::skip]
const ALLOWED_SYSCALLS: &[c_long] = &[
    // Memory, time, and the start of the writer thread, for glibc and std.
    SYS_brk, SYS_mremap, SYS_munmap, SYS_madvise, SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity,
    SYS_sched_yield, SYS_getrandom, SYS_clock_gettime, SYS_getpid, SYS_gettid, SYS_sigaltstack, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_restart_syscall, SYS_exit, SYS_exit_group,
    // Descriptors.
    SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_close, SYS_pipe2, SYS_splice, SYS_epoll_ctl, SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    SYS_epoll_wait,
    // Sockets. Without `bind` and `listen`, none accepts a connection.
    SYS_connect, SYS_shutdown, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg, SYS_getsockopt, SYS_setsockopt,
];
const ALLOWED_FCNTL_COMMANDS: [c_int; 4] = [F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETPIPE_SZ];

#[derive(Debug, thiserror::Error)]
pub(super) enum ConfinementError {
    #[error("cannot drop capabilities: {0}")]
    Capabilities(#[from] caps::errors::CapsError),
    #[error("cannot set a process attribute: {0}")]
    ProcessAttribute(#[from] nix::Error),
    #[error("cannot enter a Landlock domain: {0}")]
    Landlock(#[from] landlock::RulesetError),
    #[error("the kernel does not enforce Landlock")]
    LandlockUnavailable,
    #[error("cannot build the seccomp filter: {0}")]
    BuildFilter(#[from] BackendError),
    #[error("cannot install the seccomp filter: {0}")]
    InstallFilter(#[from] seccompiler::Error),
}

/// Applies the restrictions that are per thread, so the process must be single-threaded. Returns the descriptor limit.
pub(super) fn enter_landlock_domain() -> Result<u64, ConfinementError> {
    let (_, max_fd_count) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_fd_count, max_fd_count)?;
    let heap_bytes = sys::get_soft_limit(0, Resource::RLIMIT_DATA)?.min(MAX_HEAP_BYTES);
    setrlimit(Resource::RLIMIT_DATA, heap_bytes, heap_bytes)?;
    for set in [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::clear(None, set)?;
    }
    // A core dump would contain the secrets and the CA's key.
    nix::sys::prctl::set_dumpable(false)?;
    // Best effort above the broker's minimum ABI: the seccomp filter covers what an older Landlock does not handle.
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(ABI::V6))?;
    if ruleset.create()?.restrict_self()?.ruleset == RulesetStatus::NotEnforced {
        return Err(ConfinementError::LandlockUnavailable);
    }
    Ok(max_fd_count)
}

pub(super) fn install_seccomp_filter() -> Result<(), ConfinementError> {
    Ok(seccompiler::apply_filter_all_threads(&build_proxy_filter()?)?)
}

/// An unlisted syscall fails with ENOSYS.
fn build_proxy_filter() -> Result<BpfProgram, BackendError> {
    let build_condition = |argument_index, operator, value: c_int| {
        SeccompCondition::new(argument_index, SeccompCmpArgLen::Dword, operator, value as u64)
    };
    let mut rules: BTreeMap<c_long, Vec<SeccompRule>> =
        ALLOWED_SYSCALLS.iter().map(|number| (*number, Vec::new())).collect();
    let mut add_rule =
        |number, conditions| SeccompRule::new(conditions).map(|rule| rules.entry(number).or_default().push(rule));
    for family in [AF_INET, AF_INET6] {
        let type_mask = SeccompCmpOp::MaskedEq(!(SOCK_CLOEXEC | SOCK_NONBLOCK) as u32 as u64);
        let conditions = vec![
            build_condition(0, SeccompCmpOp::Eq, family)?,
            build_condition(1, type_mask, SOCK_STREAM)?,
            build_condition(2, SeccompCmpOp::Eq, 0)?,
        ];
        add_rule(SYS_socket, conditions)?;
    }
    for command in ALLOWED_FCNTL_COMMANDS {
        add_rule(SYS_fcntl, vec![build_condition(1, SeccompCmpOp::Eq, command)?])?;
    }
    add_rule(SYS_ioctl, vec![build_condition(1, SeccompCmpOp::Eq, FIONBIO as c_int)?])?;
    for number in [SYS_mmap, SYS_mprotect] {
        add_rule(number, vec![build_condition(2, SeccompCmpOp::MaskedEq(PROT_EXEC as u64), 0)?])?;
    }
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow, architecture)?.try_into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::os::unix::net::UnixDatagram;

    #[test]
    fn filter_allows_tcp_connects_and_no_file_process_or_other_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let attempt_operations = move || {
            [
                TcpStream::connect(address).is_ok(),
                TcpListener::bind("127.0.0.1:0").is_ok(),
                UdpSocket::bind("127.0.0.1:0").is_ok(),
                UnixDatagram::unbound().is_ok(),
                std::fs::File::open("/dev/null").is_ok(),
                std::process::Command::new("true").status().is_ok(),
            ]
        };
        assert_eq!(attempt_operations(), [true; 6]);
        let filtered_thread = std::thread::spawn(move || {
            seccompiler::apply_filter(&build_proxy_filter().unwrap()).unwrap();
            attempt_operations()
        });
        assert_eq!(filtered_thread.join().unwrap(), [true, false, false, false, false, false]);
    }
}
