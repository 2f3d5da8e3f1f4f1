//! Reads a tool's configuration file for a broker, which has no access to the file and its credentials.

use crate::config::ecosystems::served_files::find_served_file;
use crate::config::run_paths::RunPaths;
use crate::config::write_scope::WriteScope;
use crate::policy::{Policy, normalize_path};
use crate::protocol::channel::Channel;
use crate::sys::get_proc_fd_path;
use crate::sys::no_follow::open_path_fd;
use crate::sys::paths::read_bounded_file;
use crate::sys::sealed_file::create_sealed_file;
use crate::sys::symlinks::resolve_with_aliases;
use crate::text::Escaped;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

/// The reply is a few bytes on a new socket, so only a faulty broker can make the send wait.
const SEND_TIMEOUT: Duration = Duration::from_millis(1);

/// Answers `BrokerMessage::ReadToolFile` on the socket in `fds`.
pub(super) fn send_tool_file(policy: &Policy, run_paths: &RunPaths, path: &Path, mut fds: Vec<OwnedFd>) {
    let Some(channel) = fds.pop().map(Channel::from) else { return };
    let result = create_copy(policy, run_paths, &normalize_path(path))
        .and_then(|copy| channel.send_with_timeout(&(), SEND_TIMEOUT, &[copy.as_fd()]));
    if let Err(error) = result {
        log::debug!("cannot serve {}: {error}", Escaped(path));
    }
}

/// `path` comes from the broker, so the decision is made again.
fn create_copy(policy: &Policy, run_paths: &RunPaths, path: &Path) -> io::Result<File> {
    let (resolved, aliases) = resolve_with_aliases(path);
    let file = find_served_file(policy, run_paths, &resolved, &aliases)
        .filter(|file| file.path == path)
        .ok_or_else(|| io::Error::other("it is not a configuration file that the policy serves"))?;
    // Such a symlink could give any file the name of a configuration file. A run can replace one after it was resolved,
    // so its location is checked, and not its presence.
    let scope = WriteScope::new(policy, run_paths);
    if aliases.iter().any(|alias| run_paths.is_untrusted_location(alias) || scope.may_write(alias))
        || scope.has_untrusted_symlink(path)
    {
        return Err(io::Error::other("a run could have created one of its symlinks"));
    }
    let original = open_path_fd(&resolved)?;
    let contents =
        if file.needs_contents() { read_bounded_file(&get_proc_fd_path(original.as_fd()))? } else { Some(Vec::new()) };
    create_sealed_file("sandrun-tool-file", &file.create_copy(contents.ok_or(io::ErrorKind::NotFound)?), libc::S_IRUSR)
}
