//! One call in a tool run, from the side of the shim that represents it to the agent.

use crate::broker::descriptors::{CommandDescriptors, release_stdio};
use crate::broker::start_error::EXIT_FAILED;
use crate::config::environment::Environment;
use crate::config::preset::tool_config::ToolRunKind;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::signals::{ForwardedSignal, block_forwarded_signals};
use crate::launcher::sub_run::client::LauncherClient;
use crate::launcher::sub_run::messages::ClientRequest;
use crate::launcher::tool_run::messages::{CallEnd, CallEvent, SpawnEvent, SpawnRequest, ToolRequest};
use crate::launcher::tool_run::spawner::DESCRIPTOR_LIMIT;
use crate::output::print_diagnostic;
use crate::protocol::channel::Channel;
use crate::sys;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;
use nix::sys::stat::{Mode, umask};
use nix::sys::termios::tcgetsid;
use nix::unistd::getpid;
use serde::de::DeserializeOwned;
use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal};
use std::os::fd::AsFd;

/// A call prints at most this many denial lines, so that they do not displace its output.
const MAX_DENIAL_COUNT: usize = 20;
/// A line waits this long for the command to exit, because it would otherwise split the command's own error message.
const PRINT_DELAY_MILLISECONDS: u16 = 200;

pub struct ToolCallRequest {
    pub kind: ToolRunKind,
    pub command: Vec<OsString>,
    pub environment: Environment,
    /// The MCP server that the call is, behind a filter.
    pub mcp_server: Option<String>,
    /// False for a server, whose stderr the model does not see.
    pub shows_denials: bool,
}

/// Sends `request` to the launcher of the enclosing run, and returns the reply.
pub fn send_tool_request<T: DeserializeOwned>(request: ToolRequest) -> Result<T, LaunchError> {
    LauncherClient::connect().ok_or(LaunchError::OuterRunUnreachable)?.send_request(&ClientRequest::Tool(request))
}

/// The descriptors that the agent gave this process. Call it before any other descriptor is opened.
pub fn inherit_call_descriptors() -> Result<CommandDescriptors, LaunchError> {
    let open_fds = (3..DESCRIPTOR_LIMIT).filter(|fd| sys::duplicate_descriptor(*fd, DESCRIPTOR_LIMIT).is_ok());
    Ok(CommandDescriptors::inherit(&Vec::from_iter(open_fds))?)
}

/// Runs the command in a tool run, prints its denials on stderr, and returns its exit code.
pub fn run_tool_call(request: ToolCallRequest, descriptors: CommandDescriptors) -> Result<i32, LaunchError> {
    let ToolCallRequest { kind, command, environment, mcp_server, shows_denials } = request;
    let (signal_fd, _) = block_forwarded_signals().context("block the forwarded signals")?;
    let (spawner, spawner_end) = Channel::create_pair().context("create a socket pair")?;
    let (descriptor_numbers, fds): (Vec<_>, Vec<_>) =
        descriptors.iter().map(|(number, fd)| (number, fd.as_fd())).unzip();
    let terminal = fds.iter().copied().find(IsTerminal::is_terminal);
    let launcher = LauncherClient::connect().ok_or(LaunchError::OuterRunUnreachable)?.into_channel();
    let attached_fds = Vec::from_iter([spawner_end.as_fd()].into_iter().chain(terminal));
    launcher
        .send(&ClientRequest::Tool(ToolRequest::StartCall { kind, mcp_server }), &attached_fds)
        .context("reach the outer run")?;
    drop(spawner_end);
    let spawn_request = SpawnRequest {
        command,
        environment,
        cwd: std::env::current_dir().context("get the working directory")?.into(),
        umask: umask(Mode::S_IRWXG | Mode::S_IRWXO).bits(),
        descriptor_numbers,
        takes_terminal: terminal.is_some() && release_terminal(&signal_fd),
    };
    // If this fails the tool run has not started, and the launcher sends the reason.
    _ = spawner.send(&spawn_request, &fds);
    drop(descriptors);
    release_stdio();
    let mut call = RunningCall {
        launcher,
        spawner,
        shows_denials,
        pid: None,
        pending_lines: Vec::new(),
        end: CallEnd::default(),
        failure: None,
    };
    let exit_code = call.wait_for_exit(&signal_fd);
    call.finish_call();
    Ok(exit_code.unwrap_or_else(|| {
        print_diagnostic(
            call.failure.as_deref().unwrap_or("the sub-run of the agent's tools ended during this command"),
        );
        EXIT_FAILED
    }))
}

/// Gives up stdin as the controlling terminal if this process leads its session, as under a pty that the agent made.
fn release_terminal(signal_fd: &SignalFd) -> bool {
    let stdin = std::io::stdin();
    let is_released = tcgetsid(&stdin) == Ok(getpid()) && sys::release_controlling_terminal(stdin.as_fd()).is_ok();
    // The kernel has sent this process SIGHUP and SIGCONT, which are not for the command.
    while is_released && matches!(signal_fd.read_signal(), Ok(Some(_))) {}
    is_released
}

struct RunningCall {
    launcher: Channel,
    spawner: Channel,
    shows_denials: bool,
    pid: Option<i32>,
    pending_lines: Vec<String>,
    end: CallEnd,
    /// Why the tool run did not start.
    failure: Option<String>,
}

impl RunningCall {
    /// Returns `None` if the spawner has disconnected.
    fn wait_for_exit(&mut self, signal_fd: &SignalFd) -> Option<i32> {
        let mut is_launcher_connected = true;
        loop {
            // A denial is attributed by the command's pid, so none is read before that is known.
            let launcher_fd = (is_launcher_connected && self.pid.is_some()).then(|| self.launcher.as_fd());
            let fds = [self.spawner.as_fd(), signal_fd.as_fd()].into_iter().chain(launcher_fd);
            let mut poll_fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            let timeout =
                if self.pending_lines.is_empty() { PollTimeout::NONE } else { PRINT_DELAY_MILLISECONDS.into() };
            let is_idle = poll(&mut poll_fds, timeout) == Ok(0);
            let has_event = poll_fds.get(2).is_some_and(|poll_fd| poll_fd.any() == Some(true));
            while let Ok(Some(info)) = signal_fd.read_signal() {
                _ = self.spawner.send(&ForwardedSignal::for_process_group(info.ssi_signo as i32), &[]);
            }
            if is_idle || self.end.shown_denial_ids.len() > MAX_DENIAL_COUNT {
                self.print_pending_lines();
            }
            if has_event {
                match self.launcher.try_receive() {
                    Ok((event, _)) => self.handle_event(event),
                    Err(error) => is_launcher_connected = error.kind() == ErrorKind::WouldBlock,
                }
            }
            match self.spawner.try_receive().map(|(event, _)| event) {
                Ok(SpawnEvent::Started(pid)) => self.pid = Some(pid),
                Ok(SpawnEvent::Exited(exit_code)) => return Some(exit_code),
                Ok(SpawnEvent::Failed { exit_code, message }) => {
                    print_diagnostic(message);
                    return Some(exit_code);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => return None,
            }
        }
    }

    /// Waits until the launcher has sent every denial that preceded the command's exit.
    fn finish_call(&mut self) {
        while let Ok((event, _)) = self.launcher.try_receive() {
            self.handle_event(event);
        }
        _ = self.launcher.send(&self.end, &[]);
        while let Ok((event, _)) = self.launcher.receive() {
            self.handle_event(event);
        }
        self.print_pending_lines();
    }

    fn print_pending_lines(&mut self) {
        for line in self.pending_lines.drain(..) {
            print_diagnostic(line);
        }
    }

    fn handle_event(&mut self, event: CallEvent) {
        match event {
            CallEvent::Failed(message) => self.failure = Some(message),
            CallEvent::Denial { id, origin_pids, line } => {
                let is_own = self.pid.is_none_or(|pid| origin_pids.is_empty() || origin_pids.contains(&pid));
                let shown_ids = &mut self.end.shown_denial_ids;
                if self.shows_denials && is_own && shown_ids.len() <= MAX_DENIAL_COUNT {
                    shown_ids.push(id);
                    let is_last = shown_ids.len() > MAX_DENIAL_COUNT;
                    self.pending_lines.push(if is_last {
                        "further denials are not shown; see `sandrun log`".into()
                    } else {
                        line
                    });
                }
            }
        }
    }
}
