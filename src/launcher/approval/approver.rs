//! A program outside the sandbox that answers approval requests.

use crate::launcher::approval::answer::{Answer, Pending};
use crate::launcher::approval::callback::query_callback;
use crate::protocol::channel::Channel;
use crate::proxy::async_fd::register_async_fd;
use crate::sys;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use tokio::io::AsyncWriteExt;

/// The approver of one request.
pub enum Approver {
    /// The program that started the run through the library.
    Callback(Arc<Channel>),
    /// The `--approver` command, which reads the request as JSON from stdin and exits with 0 to approve it.
    Command(Box<Command>),
}

impl Approver {
    /// Dropping the future kills the command's process group.
    pub async fn request_answer(self, request: &Pending) -> io::Result<Answer> {
        match self {
            Self::Callback(channel) => query_callback(&channel, request).await,
            Self::Command(command) => run_approver_command(*command, request).await,
        }
    }
}

/// Kills the child's process group on drop, unless the child has exited.
struct ProcessGroupGuard(Child);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            _ = killpg(Pid::from_raw(self.0.id() as i32), Signal::SIGKILL);
            _ = self.0.wait();
        }
    }
}

async fn run_approver_command(mut command: Command, request: &Pending) -> io::Result<Answer> {
    let mut guard = ProcessGroupGuard(command.process_group(0).spawn()?);
    let child = &mut guard.0;
    let pidfd = register_async_fd(sys::pidfd_open(child.id() as i32, 0)?)?;
    if let Some(stdin) = child.stdin.take() {
        let mut stdin = tokio::net::unix::pipe::Sender::from_owned_fd(stdin.into())?;
        // EPIPE is no error: an approver need not read the request.
        _ = stdin.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await;
    }
    drop(pidfd.readable().await?);
    Ok(if child.wait()?.success() { Answer::Once } else { Answer::No })
}
