//! The address and the messages of a run's control socket. There is no daemon: a listing queries each run in turn.
//!
//! No run can connect to one: every policy denies connecting to a path with `SOCKET_EXTENSION`, in any directory.

use crate::config::run_paths::RunPaths;
use crate::launcher::approval::answer::{Answer, Pending};
use crate::launcher::control::runtime_rules::RuleChange;
use crate::protocol::channel::Channel;
use crate::sys::get_proc_fd_path;
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

const SOCKET_EXTENSION: &str = "sandrun-control";
/// A stopped launcher, as after Ctrl-Z, never responds.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A request on the control socket. The variant and field names are the wire format.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Describe,
    Answer {
        id: String,
        answer: Answer,
    },
    Amend {
        change: RuleChange,
        rule: String,
        /// Also adds a granted rule to the local policy file.
        #[serde(default)]
        save: bool,
    },
    Cancel,
}

/// A live run, as `sandrun ps --json` prints it. All strings are escaped.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunDescription {
    pub id: String,
    /// The launcher's pid.
    pub pid: u32,
    /// An RFC 3339 timestamp.
    pub started: String,
    pub workspace: String,
    pub command: String,
    #[serde(rename = "refusals")]
    pub denial_count: u64,
    /// The rules that `grant`, `forbid` and answers have added, each preceded by its verdict.
    #[serde(rename = "records")]
    pub runtime_rules: Vec<String>,
    pub pending: Vec<Pending>,
}

/// The launcher's reason for rejecting a [`Command`]. On the wire it is the bare, unescaped message.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(transparent)]
#[error("{message}")]
pub struct ControlRejection {
    pub message: String,
}

pub type ControlResponse = Result<RunDescription, ControlRejection>;

/// Calls `operation` with a `/proc/self/fd` path for the socket, because a deep home can overflow `sun_path`.
fn call_with_short_path<T>(
    run_paths: &RunPaths,
    run_id: &str,
    operation: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let directory = open(&run_paths.runtime, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
    operation(&get_proc_fd_path(directory.as_fd()).join(run_id).with_extension(SOCKET_EXTENSION))
}

pub(in crate::launcher) fn bind_control_socket(run_paths: &RunPaths) -> io::Result<UnixListener> {
    call_with_short_path(run_paths, &run_paths.run_id, |path| UnixListener::bind(path))
}

pub(in crate::launcher) fn remove_control_socket(run_paths: &RunPaths, run_id: &str) {
    _ = std::fs::remove_file(run_paths.runtime.join(run_id).with_extension(SOCKET_EXTENSION));
}

/// Returns the ids of the runs that have a control socket.
pub fn list_run_ids(run_paths: &RunPaths) -> Vec<String> {
    let entries = run_paths.runtime.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter_map(|name| Some(name.strip_suffix(SOCKET_EXTENSION)?.strip_suffix('.')?.into())).collect()
}

/// Sends `command` to the launcher of `run_id`. Fails with `WouldBlock` after `RESPONSE_TIMEOUT`.
pub fn send_command(run_paths: &RunPaths, run_id: &str, command: &Command) -> io::Result<ControlResponse> {
    let stream = call_with_short_path(run_paths, run_id, |path| UnixStream::connect(path))?;
    // The command can stop its launcher through job control, which must not prevent a cancel.
    if matches!(command, Command::Cancel) {
        let launcher_pid = getsockopt(&stream, sockopt::PeerCredentials)?.pid();
        // The pid is 0 for a process in another pid namespace.
        if launcher_pid > 0 {
            _ = kill(Pid::from_raw(launcher_pid), Signal::SIGCONT);
        }
    }
    stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
    let channel = Channel::from(OwnedFd::from(stream));
    channel.send(command, &[])?;
    let (response, _) = channel.receive()?;
    Ok(response)
}
