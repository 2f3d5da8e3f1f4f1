//! Syscalls that only the selftest makes. Each is harmless if it succeeds.

use super::fd::take_new_fd;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Makes `command` start in a new session, so that it cannot prompt on the user's controlling terminal.
pub fn set_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) }
}

/// Exempts this process from Yama's ptrace restriction. The `prctl` fails harmlessly without Yama.
pub fn allow_any_tracer() {
    // SAFETY: no argument is a pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
}

/// Installs an empty handler for `signal`, without SA_RESTART.
#[cfg(target_arch = "x86_64")]
pub fn install_interrupting_handler(signal: nix::sys::signal::Signal) -> nix::Result<()> {
    super::process::set_disposition(signal, super::process::SignalDisposition::Interrupt)
}

/// Attaches to `pid` as its tracer without stopping it.
pub fn seize_process(pid: i32) -> nix::Result<()> {
    ptrace::seize(Pid::from_raw(pid), ptrace::Options::empty())
}

pub fn disable_core_dumps(pid: i32) -> nix::Result<()> {
    let limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel reads one `rlimit` from `limit`, and the old limit may be null.
    Errno::result(unsafe { libc::prlimit(pid, libc::RLIMIT_CORE, &limit, std::ptr::null_mut()) }).map(drop)
}

pub fn lower_priority(pid: i32) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::setpriority(libc::PRIO_PROCESS, pid as u32, 19) }).map(drop)
}

/// Directs SIGIO for `fd` to `pid`.
pub fn set_sigio_owner(fd: BorrowedFd, pid: i32) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETOWN, pid) }).map(drop)
}

pub fn inject_terminal_input(terminal: BorrowedFd, byte: u8) -> nix::Result<()> {
    // SAFETY: TIOCSTI reads one byte from `byte`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSTI, &byte) }).map(drop)
}

/// Sets FS_NODUMP_FL on `file`, as `chattr +d` does.
pub fn set_nodump_flag(file: BorrowedFd) -> nix::Result<()> {
    const FS_NODUMP_FL: i32 = 0x40;
    let mut flags = 0i32;
    // SAFETY: FS_IOC_GETFLAGS writes one `c_int`, and FS_IOC_SETFLAGS reads one.
    unsafe {
        Errno::result(libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &mut flags))?;
        Errno::result(libc::ioctl(file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &(flags | FS_NODUMP_FL))).map(drop)
    }
}

pub fn create_io_uring() -> nix::Result<OwnedFd> {
    let mut parameters = [0u64; 15];
    // SAFETY: `parameters` has the size of `io_uring_params`, and the result is a new descriptor.
    unsafe { take_new_fd(libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr())) }
}

/// Creates a BPF array map with one element. Closing the descriptor destroys it.
pub fn create_bpf_map() -> nix::Result<OwnedFd> {
    const BPF_MAP_CREATE: i32 = 0;
    const BPF_MAP_TYPE_ARRAY: u32 = 2;
    // `map_type`, `key_size`, `value_size` and `max_entries` of `bpf_attr`.
    let attributes = [BPF_MAP_TYPE_ARRAY, 4, 4, 1];
    // SAFETY: the size is that of `attributes`, and the result is a new descriptor.
    unsafe { take_new_fd(libc::syscall(libc::SYS_bpf, BPF_MAP_CREATE, &attributes, size_of_val(&attributes))) }
}

/// Creates the process keyring, which is destroyed when this process exits.
pub fn create_process_keyring() -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_GET_KEYRING_ID, libc::KEY_SPEC_PROCESS_KEYRING, 1) };
    Errno::result(result).map(drop)
}

pub fn get_file_handle(path: &CStr) -> nix::Result<()> {
    const MAX_HANDLE_SZ: u32 = 128;
    let mut handle = [MAX_HANDLE_SZ; 2 + MAX_HANDLE_SZ as usize / 4];
    let mut mount_id = 0i32;
    // SAFETY: `handle` is a `file_handle` whose `handle_bytes` is the size that follows its two-word header.
    let result = unsafe {
        libc::syscall(libc::SYS_name_to_handle_at, libc::AT_FDCWD, path.as_ptr(), handle.as_mut_ptr(), &mut mount_id, 0)
    };
    Errno::result(result).map(drop)
}

/// Attaches the System V segment `id` until this process exits.
pub fn attach_shared_memory(id: i32) -> nix::Result<()> {
    // SAFETY: with a null address the kernel chooses an unmapped range.
    Errno::result(unsafe { libc::shmat(id, std::ptr::null(), 0) } as isize).map(drop)
}

/// Calls `getpid` through `int 0x80`. A kernel without 32-bit emulation kills the process.
#[cfg(target_arch = "x86_64")]
pub fn call_i386_getpid() -> nix::Result<()> {
    const I386_GETPID: i32 = 20;
    let mut eax = I386_GETPID;
    // SAFETY: the syscall accesses no memory and clobbers only the listed registers.
    unsafe {
        std::arch::asm!("int 0x80", inout("eax") eax, out("r8") _, out("r9") _, out("r10") _, out("r11") _);
    }
    if eax < 0 { Err(Errno::from_raw(-eax)) } else { Ok(()) }
}
