//! Pipes for `splice`. A connection holds one only while bytes are in flight.

use crate::sync::lock;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const SPLICE_FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_MOVE.union(SpliceFFlags::SPLICE_F_NONBLOCK);
const LARGE_PIPE_BYTES: usize = 1 << 20;
/// Above `fs.pipe-user-pages-soft` the kernel shrinks every new pipe of the user, so few pipes are enlarged.
const MAX_LARGE_PIPES: usize = 8;

struct PipeEnds {
    reader: OwnedFd,
    writer: OwnedFd,
}

/// Reuses up to `MAX_LARGE_PIPES` enlarged pipes, and creates default-sized ones beyond that.
#[derive(Default)]
pub(super) struct PipePool {
    idle_pipes: Mutex<Vec<PipeEnds>>,
    large_pipe_count: AtomicUsize,
}

impl PipePool {
    /// Moves the available bytes of `source` into a pipe, without blocking. The pipe is empty at end of stream.
    pub(super) fn splice_from(&self, source: BorrowedFd) -> io::Result<PooledPipe<'_>> {
        let mut pipe = self.acquire_pipe()?;
        if let Some(ends) = &pipe.ends {
            pipe.buffered_bytes = splice(source, None, &ends.writer, None, LARGE_PIPE_BYTES, SPLICE_FLAGS)?;
        }
        Ok(pipe)
    }

    fn acquire_pipe(&self) -> io::Result<PooledPipe<'_>> {
        if let Some(ends) = lock(&self.idle_pipes).pop() {
            return Ok(PooledPipe { ends: Some(ends), is_large: true, buffered_bytes: 0, pool: self });
        }
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let increment_below_limit = |count| (count < MAX_LARGE_PIPES).then_some(count + 1);
        let is_large = self.large_pipe_count.try_update(Relaxed, Relaxed, increment_below_limit).is_ok();
        if is_large && let Err(errno) = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(LARGE_PIPE_BYTES as i32)) {
            log::debug!("F_SETPIPE_SZ {LARGE_PIPE_BYTES} failed: {errno}");
        }
        Ok(PooledPipe { ends: Some(PipeEnds { reader, writer }), is_large, buffered_bytes: 0, pool: self })
    }
}

/// Returns to the pool on drop only if it is empty, so that no connection receives another's bytes.
pub(super) struct PooledPipe<'a> {
    /// `None` only during drop.
    ends: Option<PipeEnds>,
    is_large: bool,
    buffered_bytes: usize,
    pool: &'a PipePool,
}

impl PooledPipe<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.buffered_bytes == 0
    }

    /// Moves buffered bytes to `destination` without blocking, and returns their count.
    pub(super) fn splice_to(&mut self, destination: BorrowedFd) -> io::Result<usize> {
        let ends = self.ends.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let byte_count = splice(&ends.reader, None, destination, None, self.buffered_bytes, SPLICE_FLAGS)?;
        self.buffered_bytes -= byte_count;
        Ok(byte_count)
    }
}

impl Drop for PooledPipe<'_> {
    fn drop(&mut self) {
        if self.is_large && self.is_empty() {
            lock(&self.pool.idle_pipes).extend(self.ends.take());
        } else if self.is_large {
            self.pool.large_pipe_count.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::os::fd::AsFd;

    #[test]
    fn pipe_with_unsent_bytes_is_not_reused() {
        let pool = PipePool::default();
        let (source, mut source_writer) = io::pipe().unwrap();
        let (mut destination_reader, destination) = io::pipe().unwrap();
        source_writer.write_all(b"abandoned").unwrap();
        drop(pool.splice_from(source.as_fd()).unwrap());
        assert_eq!((lock(&pool.idle_pipes).len(), pool.large_pipe_count.load(Relaxed)), (0, 0));

        source_writer.write_all(b"sent").unwrap();
        assert_eq!(pool.splice_from(source.as_fd()).unwrap().splice_to(destination.as_fd()).unwrap(), 4);
        assert_eq!(lock(&pool.idle_pipes).len(), 1);
        drop(destination);
        let mut received = String::new();
        destination_reader.read_to_string(&mut received).unwrap();
        assert_eq!(received, "sent");
    }
}
