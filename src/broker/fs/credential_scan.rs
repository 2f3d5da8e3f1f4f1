//! Searches the user's readable trees for a file that must be redacted, such as the config of a nested repository.
//!
//! Landlock grants those trees whole, so after CONTINUE a racing thread could make the kernel open such a file. The
//! broker therefore performs every read until a scan has found none. The scan runs on its own thread, and only in a
//! run that makes enough reads to repay it.

use crate::broker::authorize::live_policy::LivePolicy;
use crate::broker::path::resolved::{PATH_FD_FLAGS, get_file_type};
use crate::broker::protection::redacted_names::RedactedNames;
use crate::config::redaction;
use crate::plan::is_case_insensitive;
use crate::policy::Policy;
use crate::sys::get_proc_fd_path;
use crate::text::Escaped;
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{FileStat, Mode, fstat};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The first scan starts at this read, and another at each later power of two while the trees keep changing.
const MIN_READ_COUNT: usize = 128;
const MAX_ENTRY_COUNT: usize = 2_000_000;
const MAX_DEPTH: usize = 128;
/// The coarsest timestamp resolution of a Linux filesystem, which is that of FAT.
const MAX_TIMESTAMP_STEP_SECONDS: i64 = 2;

/// Why a scan does not permit CONTINUE.
#[derive(Debug, PartialEq, thiserror::Error)]
enum ScanError {
    #[error("the file contains a credential, or cannot be read")]
    Credential,
    /// A rename can have moved a file from an unvisited directory to a visited one.
    #[error("the directory changed during the scan")]
    Changed,
    #[error("the tree exceeds {MAX_ENTRY_COUNT} entries or {MAX_DEPTH} levels")]
    TooLarge,
    #[error(transparent)]
    Errno(Errno),
}

impl From<Errno> for ScanError {
    fn from(errno: Errno) -> Self {
        if errno == Errno::ENOENT { Self::Changed } else { Self::Errno(errno) }
    }
}

pub struct CredentialScan {
    roots: Vec<PathBuf>,
    live_policy: Arc<LivePolicy>,
    read_count: AtomicUsize,
    /// False while a scan runs, and after one whose result is final.
    may_start: AtomicBool,
    is_clean: AtomicBool,
}

impl CredentialScan {
    pub fn new(roots: Vec<PathBuf>, live_policy: Arc<LivePolicy>) -> Arc<Self> {
        let is_clean = AtomicBool::new(roots.is_empty());
        Arc::new(Self { roots, live_policy, read_count: AtomicUsize::new(0), may_start: true.into(), is_clean })
    }

    /// Whether a complete scan has found no credential.
    pub fn is_clean(&self) -> bool {
        self.is_clean.load(Relaxed)
    }

    /// Counts a read that CONTINUE could have served, and starts a scan when one is due.
    pub fn count_emulated_read(self: &Arc<Self>) {
        let read_count = self.read_count.fetch_add(1, Relaxed) + 1;
        if read_count >= MIN_READ_COUNT && read_count.is_power_of_two() && self.may_start.swap(false, Relaxed) {
            let scan = self.clone();
            if let Err(error) = std::thread::Builder::new().spawn(move || scan.run_scan()) {
                log::debug!("cannot start the credential scan: {error}");
            }
        }
    }

    fn run_scan(&self) {
        let result = scan_roots(self.live_policy.initial(), &self.roots);
        self.is_clean.store(result.is_ok(), Relaxed);
        self.may_start.store(result == Err(ScanError::Changed), Relaxed);
    }
}

fn scan_roots(policy: &Policy, roots: &[PathBuf]) -> Result<(), ScanError> {
    let mut walker = TreeWalker {
        policy,
        names: RedactedNames::new(policy),
        // Timestamps come from this clock, or from the precise one, which is never behind it.
        start_time: clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?,
        entry_count: 0,
        path: PathBuf::new(),
    };
    let scan_root = |root: &PathBuf| {
        walker.path.clone_from(root);
        walker.scan_directory(AT_FDCWD, root.as_os_str(), 0)
    };
    let result = roots.iter().try_for_each(scan_root);
    match &result {
        Ok(()) => log::debug!("credential scan: no credential in {} entries", walker.entry_count),
        Err(error) => log::debug!("credential scan: stopped at {}: {error}", Escaped(&walker.path)),
    }
    result
}

struct TreeWalker<'a> {
    policy: &'a Policy,
    names: RedactedNames,
    start_time: TimeSpec,
    entry_count: usize,
    /// The path of the entry that is being visited.
    path: PathBuf,
}

impl TreeWalker<'_> {
    /// Does nothing if `name` is not a directory.
    fn scan_directory(&mut self, parent: BorrowedFd, name: &OsStr, depth: usize) -> Result<(), ScanError> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let mut directory = match Dir::openat(parent, name, flags, Mode::empty()) {
            Err(Errno::ENOTDIR | Errno::ELOOP) => return Ok(()),
            result => result?,
        };
        let mut candidates = Vec::new();
        for entry in directory.iter() {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            self.entry_count += 1;
            if self.entry_count > MAX_ENTRY_COUNT || depth > MAX_DEPTH {
                return Err(ScanError::TooLarge);
            }
            let may_be_directory =
                matches!(entry.file_type(), None | Some(Type::Directory)) && name != "." && name != "..";
            let may_be_redacted = self.names.may_match_name(name.as_bytes());
            if may_be_directory || may_be_redacted {
                candidates.push((name.to_owned(), may_be_redacted));
            }
        }
        for (name, may_be_redacted) in candidates {
            self.path.push(&name);
            if may_be_redacted {
                self.scan_file(directory.as_fd(), &name)?;
            }
            self.scan_directory(directory.as_fd(), &name, depth + 1)?;
            self.path.pop();
        }
        // Checked last, so that it also covers the entries that were opened by name.
        if has_changed_since(&fstat(&directory)?, self.start_time) { Err(ScanError::Changed) } else { Ok(()) }
    }

    /// Does nothing if `name` is not a regular file.
    fn scan_file(&self, parent: BorrowedFd, name: &OsStr) -> Result<(), ScanError> {
        let Some(format) = redaction::find_format(self.policy, &self.path, is_case_insensitive) else { return Ok(()) };
        let path_fd = openat(parent, name, PATH_FD_FLAGS | OFlag::O_NOFOLLOW, Mode::empty())?;
        let is_regular = get_file_type(&fstat(&path_fd)?) == libc::S_IFREG;
        if is_regular && !matches!(redaction::redact_file(format, &get_proc_fd_path(path_fd.as_fd())), Ok(None)) {
            return Err(ScanError::Credential);
        }
        Ok(())
    }
}

fn has_changed_since(stat: &FileStat, time: TimeSpec) -> bool {
    let truncated_seconds = if stat.st_ctime_nsec == 0 { MAX_TIMESTAMP_STEP_SECONDS } else { 0 };
    TimeSpec::new(stat.st_ctime + truncated_seconds, stat.st_ctime_nsec) >= time
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directory_that_changes_after_the_start_time_is_detected() {
        let directory = tempfile::tempdir().unwrap();
        let start_time = clock_gettime(ClockId::CLOCK_REALTIME_COARSE).unwrap();
        std::fs::write(directory.path().join("entry"), "").unwrap();
        let stat = nix::sys::stat::stat(directory.path()).unwrap();
        assert!(has_changed_since(&stat, start_time));
        assert!(!has_changed_since(&stat, start_time + TimeSpec::new(3600, 0)));
    }
}
