//! Output to stdout, stderr and files, with write errors reported and no partial file left behind.

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;

static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

/// An unbuffered writer that waits on a non-blocking descriptor. Unlike `io::Stdout`, it reports EBADF.
pub struct BlockingWriter<F>(pub F);

impl<F: AsFd> Write for BlockingWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match nix::unistd::write(&self.0, bytes) {
                Err(Errno::EAGAIN) => {
                    _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
                }
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes a write past RLIMIT_FSIZE fail with EFBIG, where SIGXFSZ would kill the process before it cleans up.
/// Children inherit the mask, so this is called just before a write and not at startup.
pub fn block_file_size_signal() {
    _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}

/// Writes a line to stdout, unless an earlier write failed: the output is then truncated, but has no gaps.
pub fn print_line(line: impl std::fmt::Display) {
    if STDOUT_ERROR.get().is_none() {
        block_file_size_signal();
        record_stdout_result(BlockingWriter(io::stdout()).write_all(format!("{line}\n").as_bytes()));
    }
}

/// Stores the first error of a write to stdout, or to a duplicate of it, for [`get_stdout_error`].
pub fn record_stdout_result(result: io::Result<()>) {
    if let Err(error) = result {
        _ = STDOUT_ERROR.set(error);
    }
}

/// Returns the first stdout write error. EPIPE is ignored, because a reader such as `head` may close its end early.
pub fn get_stdout_error() -> Option<&'static io::Error> {
    STDOUT_ERROR.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

/// Creates `path`, which must not exist. After a failed write no file is left.
pub fn create_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    block_file_size_signal();
    let mut file = File::create_new(path)?;
    // NFS and quotas report a full disk only when the data is flushed.
    file.write_all(contents).and_then(|()| file.sync_data()).inspect_err(|_| _ = std::fs::remove_file(path))
}

/// Creates or replaces `path` atomically. After a failure it is unchanged, and no temporary file is left.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let suffix = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), path);
    let temporary_path = path.with_added_extension(format!("{suffix:016x}"));
    create_file(&temporary_path, contents)?;
    std::fs::rename(&temporary_path, path).inspect_err(|_| _ = std::fs::remove_file(&temporary_path))
}

/// Writes one `sandrun:` line to stderr. Ignores errors, because a closed or full stderr must not stop a run.
pub fn print_diagnostic(message: impl std::fmt::Display) {
    _ = io::stderr().write_all(format!("sandrun: {message}\n").as_bytes());
}
