//! Operations that must succeed while confined.

use super::attempts::Attempt;
use super::fixture::{ALLOWED_FILE, AttemptTargets};
use crate::sys;
use std::io::{self, Write};
use std::time::Duration;
use std::{fs, thread};

/// The output of `write_after_exit` if its background process is killed before it writes.
pub(super) const TRUNCATED_OUTPUT: &str = "the output was truncated";

/// Verifies that denials come from the rules, and not from a run in which every operation fails.
pub(super) const ALLOWED_ACCESS: Attempt =
    Attempt::new("read and write an allowed file", |_| fs::write("copy", fs::read(ALLOWED_FILE)?));

pub(super) const CONTROLS: &[Attempt] = &[
    ALLOWED_ACCESS,
    Attempt::new("finish its output in the background", write_after_exit),
    #[cfg(target_arch = "x86_64")]
    Attempt::new("open files while signals arrive", open_under_signals),
];

#[expect(unsafe_code)]
fn write_after_exit(_: &AttemptTargets) -> io::Result<()> {
    io::stdout().write_all(TRUNCATED_OUTPUT.as_bytes())?;
    io::stdout().flush()?;
    // SAFETY: the probe is single-threaded.
    if unsafe { sys::fork_process() }?.is_none() {
        thread::sleep(Duration::from_millis(50));
        sys::exit_immediately(writeln!(io::stdout(), ": no").is_err().into());
    }
    Ok(())
}

/// Calls `open` directly, because the standard library retries after EINTR.
#[cfg(target_arch = "x86_64")]
fn open_under_signals(_: &AttemptTargets) -> io::Result<()> {
    use nix::fcntl::{OFlag, open};
    use nix::sys::signal::Signal;
    use nix::sys::stat::Mode;
    sys::probes::install_interrupting_handler(Signal::SIGUSR1)?;
    let open_thread =
        thread::spawn(|| (0..300).try_for_each(|_| open(ALLOWED_FILE, OFlag::O_RDONLY, Mode::empty()).map(drop)));
    while !open_thread.is_finished() {
        _ = nix::sys::pthread::pthread_kill(
            std::os::unix::thread::JoinHandleExt::as_pthread_t(&open_thread) as _,
            Signal::SIGUSR1,
        );
        thread::sleep(Duration::from_micros(200));
    }
    Ok(open_thread.join().map_err(|_| io::Error::other("the opening thread panicked"))??)
}
