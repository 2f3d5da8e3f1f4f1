//! `--on-end`. A separate process waits for the run to end, so that the hook runs even if the launcher is killed.

use crate::broker::descriptors::release_stdio;
use crate::config::environment::Environment;
use crate::config::run_config::RunConfig;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::hooks::host_command::{HostCommand, HostCommandError};
use crate::output::print_diagnostic;
use crate::run_log::format::{EndEvent, LogEvent};
use crate::sys;
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
enum EndHookError {
    #[error("cannot parse the end event: {0}")]
    InvalidEndEvent(#[from] serde_json::Error),
    #[error(transparent)]
    UnsafeCommand(#[from] HostCommandError),
    #[error(transparent)]
    Spawn(#[from] io::Error),
    #[error("{0}")]
    Failed(ExitStatus),
}

pub struct EndHook {
    /// The process that waits for the end of the run.
    pub pid: Pid,
    /// Takes the run log's end event. The hook starts when every copy of this descriptor is closed.
    pub pipe: File,
}

impl EndHook {
    /// Forks the waiting process.
    ///
    /// # Safety
    /// The calling process must be single-threaded.
    #[expect(unsafe_code, reason = "the waiting process is forked to share the loaded policy")]
    pub unsafe fn spawn(command_line: &OsStr, env: &Environment, run_config: &RunConfig) -> Result<Self, LaunchError> {
        let (reader, writer) = io::pipe().context("create the end hook's pipe")?;
        // SAFETY: the caller guarantees that there is no other thread.
        if let Some(pid) = unsafe { sys::fork_process() }.context("fork the end hook")? {
            return Ok(Self { pid, pipe: OwnedFd::from(writer).into() });
        }
        drop(writer);
        _ = nix::unistd::setsid();
        release_stdio();
        let end_line = wait_for_end_line(reader, &run_config.run_paths().run_id);
        if let Err(error) = run_hook(command_line, env.clone(), run_config, &end_line) {
            print_diagnostic(format_args!("the end hook failed: {error}"));
        }
        sys::exit_immediately(0)
    }
}

/// Reads until end of file. Without a complete line, the launcher and the broker were both killed.
fn wait_for_end_line(mut reader: PipeReader, run_id: &str) -> String {
    let mut end_line = String::new();
    _ = reader.read_to_string(&mut end_line);
    if end_line.ends_with('\n') { end_line } else { LogEvent::End(EndEvent::new_abandoned()).format_line(run_id) }
}

fn run_hook(
    command_line: &OsStr,
    mut env: Environment,
    run_config: &RunConfig,
    end_line: &str,
) -> Result<(), EndHookError> {
    let end_event: EndEvent = serde_json::from_str(end_line.lines().next().unwrap_or_default())?;
    let run_paths = run_config.run_paths();
    env.set("SANDRUN_RUN", &run_paths.run_id);
    env.set("SANDRUN_OUTCOME", serde_json::to_value(end_event.outcome)?.as_str().unwrap_or_default());
    let mut command =
        HostCommand::new(command_line, &env, &run_paths.cwd).build_shell_command(run_config.to_write_scope())?;
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // EPIPE is no error: a hook need not read the event.
        _ = stdin.write_all(end_line.as_bytes());
    }
    let status = child.wait()?;
    if status.success() { Ok(()) } else { Err(EndHookError::Failed(status)) }
}
