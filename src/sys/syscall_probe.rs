//! Finds the syscalls that an inherited seccomp filter blocks. systemd's filters kill the caller, so a child makes them.

use super::process::spawn_with_shared_memory;
use nix::errno::Errno;
use nix::sys::prctl;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeResult {
    /// The kernel or a filter has returned this error.
    Failed(Errno),
    Killed,
}

impl ProbeResult {
    /// Whether the result is not the kernel's answer to invalid arguments.
    pub fn is_blocked(self) -> bool {
        matches!(self, Self::Killed | Self::Failed(Errno::EPERM | Errno::EACCES | Errno::ENOSYS))
    }
}

/// Whether this process has a seccomp filter.
pub fn has_inherited_filter() -> bool {
    // SAFETY: no argument is a pointer.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) == libc::SECCOMP_MODE_FILTER as i32 }
}

/// Calls each of the syscalls `numbers` with -1 for every argument. List only those that reject such arguments.
pub fn probe_syscalls(numbers: &[i64]) -> nix::Result<Vec<ProbeResult>> {
    // The child shares this process's memory, which must not end up in a core dump.
    let was_dumpable = prctl::get_dumpable()?;
    prctl::set_dumpable(false)?;
    let results = probe_in_children(numbers);
    prctl::set_dumpable(was_dumpable)?;
    results
}

fn probe_in_children(numbers: &[i64]) -> nix::Result<Vec<ProbeResult>> {
    let mut results = vec![ProbeResult::Killed; numbers.len()];
    let mut started_count = 0;
    while started_count < numbers.len() {
        let previous_count = started_count;
        let mut run_probes = || {
            for (number, result) in numbers.iter().zip(&mut results).skip(previous_count) {
                // Volatile, because the syscall may never return.
                // SAFETY: the pointer comes from a reference. The kernel accesses nothing at address -1.
                unsafe {
                    std::ptr::write_volatile(&mut started_count, started_count + 1);
                    libc::syscall(*number, -1i64, -1i64, -1i64, -1i64, -1i64, -1i64);
                    std::ptr::write_volatile(result, ProbeResult::Failed(Errno::last()));
                }
            }
        };
        // SAFETY: `run_probes` does not allocate, lock or panic.
        let pid = unsafe { spawn_with_shared_memory(&mut run_probes) }?;
        _ = nix::sys::wait::waitpid(pid, None);
        if started_count == previous_count {
            return Err(Errno::ECHILD);
        }
    }
    Ok(results)
}
