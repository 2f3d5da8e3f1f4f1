//! Opens the files that a run needs outside its sandbox: the `--log` file and `names.lock`.

use crate::config::run_paths::RunPaths;
use crate::config::write_scope::WriteScope;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::hooks::host_command::is_stream_path;
use crate::policy::normalize_path;
use crate::run_log::line_writer::LineWriter;
use crate::sys::symlinks::canonicalize_existing_prefix;
use crate::text::Escaped;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, openat2};
use nix::sys::stat::Mode;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens the lock file with which the brokers of this user's runs serialize directory entry changes.
pub(super) fn open_names_lock(run_paths: &RunPaths) -> Result<OwnedFd, LaunchError> {
    let path = run_paths.runtime.join("names.lock");
    let result = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
    result.map(OwnedFd::from).context(format_args!("open {}", Escaped(&path)))
}

/// Opens the `--log` file for appending.
pub(super) fn open_log_file(path: &Path, run_paths: &RunPaths, scope: WriteScope) -> Result<LineWriter, LaunchError> {
    let path = normalize_path(&run_paths.cwd.join(path));
    let is_stream = is_stream_path(&path);
    // An earlier run could have created a symlink, to have the log appended to a file that it cannot write.
    if !is_stream && path.is_symlink() {
        return Err(LaunchError::LogIsSymlink(path));
    }
    if !is_stream && scope.has_untrusted_symlink(&path) {
        return Err(LaunchError::LogBehindUntrustedSymlink(path));
    }
    let flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
    // It could also have created a FIFO, on which a blocking open would hang.
    let open_flags = if run_paths.is_untrusted_location(&path) { flags | OFlag::O_NONBLOCK } else { flags };
    let open_how = OpenHow::new().flags(open_flags).mode(Mode::S_IRUSR | Mode::S_IWUSR);
    let result = if is_stream {
        openat2(AT_FDCWD, &path, open_how)
    } else {
        openat2(AT_FDCWD, &canonicalize_existing_prefix(&path), open_how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))
    };
    if !is_stream && matches!(result, Err(Errno::ENXIO)) {
        return Err(LaunchError::LogWithoutReader(path));
    }
    let description = format!("the log {}", Escaped(&path));
    let fd = result
        .and_then(|fd| fcntl(&fd, FcntlArg::F_SETFL(flags)).map(|_| fd))
        .context(format_args!("write {description}"))?;
    Ok(LineWriter::new(fd.into(), description))
}
