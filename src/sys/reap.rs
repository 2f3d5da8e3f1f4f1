//! Kills and reaps the descendants of a child subreaper.

use crate::sys::procfs::list_children;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpgid, getpid, getsid};
use std::time::Duration;

const REAP_RETRY_DELAY: Duration = Duration::from_micros(200);

/// Kills each child for which `is_spared` is false, then the orphans that this process adopts, until none is left.
/// A child keeps its pid until it is reaped, so no unrelated process can be signalled.
pub fn kill_children(is_spared: impl Fn(Pid) -> bool) {
    // WNOHANG, because a tracer delays its tracee's exit and may itself be among the next orphans.
    let flags = WaitPidFlag::__WALL | WaitPidFlag::WNOHANG;
    kill_until_childless(is_spared, |killed_pids| {
        killed_pids.iter().filter(|pid| waitpid(**pid, Some(flags)).is_ok_and(|status| status.pid().is_some())).count()
    });
}

/// Like [`kill_children`], but also reaps tracees: a process cannot be reaped before its traced threads.
pub fn kill_children_and_tracees() {
    kill_until_childless(
        |_| false,
        |_| std::iter::from_fn(|| crate::sys::process::wait_for_any_child(libc::WNOHANG).ok()?).count(),
    );
}

/// `reap_children` receives the pids that were just killed, and returns how many processes it has reaped.
fn kill_until_childless(is_spared: impl Fn(Pid) -> bool, reap_children: impl Fn(&[Pid]) -> usize) {
    let own_pid = getpid();
    let own_session = getsid(None);
    loop {
        let children = list_children(own_pid.as_raw()).into_iter().map(Pid::from_raw);
        let target_pids: Vec<Pid> = children.filter(|pid| !is_spared(*pid)).collect();
        if target_pids.is_empty() {
            return;
        }
        for &pid in &target_pids {
            // `killpg` is atomic with respect to `fork`, so a fork loop cannot outrun it.
            let is_in_run_session = getsid(Some(pid)) != own_session || own_session == Ok(own_pid);
            if let Some(group) = getpgid(Some(pid)).ok().filter(|group| is_in_run_session && *group != own_pid) {
                _ = killpg(group, Signal::SIGKILL);
            }
            _ = kill(pid, Signal::SIGKILL);
        }
        if reap_children(&target_pids) == 0 {
            std::thread::sleep(REAP_RETRY_DELAY);
        }
    }
}
