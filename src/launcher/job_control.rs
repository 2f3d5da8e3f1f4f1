//! The user's shell sees only the launcher, which therefore forwards signals and hangups, and stops when the command
//! stops.

use crate::launcher::console::Console;
use crate::launcher::run_table::{MAIN_RUN, RunId, RunTable};
use crate::launcher::signals::{ForwardedSignal, InterruptScope, suspend_process};
use crate::launcher::terminal::Terminal;
use crate::policy::Limits;
use crate::protocol::messages::LauncherMessage;
use nix::sys::signalfd::siginfo;
use std::time::{Duration, Instant};

/// The shell and the kernel each send SIGHUP for one hangup. A second signal could interrupt the command's cleanup.
const DUPLICATE_SIGHUP_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq)]
enum HangupState {
    #[default]
    Connected,
    /// The terminal is closed. A background job gets SIGHUP only from its shell, so that a disowned job survives.
    Unsignaled,
    /// The terminal is closed, and the command was sent SIGHUP at this time.
    Signaled(Instant),
}

/// What remains to be done for a SIGHUP that the launcher has received.
pub(super) enum HangupSignalAction {
    CloseTerminal,
    Ignore,
    /// The terminal did not cause it, so it is forwarded like any other signal.
    Forward,
}

#[derive(Default)]
pub(super) struct JobControl {
    /// A SIGTSTP was forwarded, and the command has not stopped yet.
    has_forwarded_stop: bool,
    pending_interrupt: Option<InterruptScope>,
    hangup_state: HangupState,
}

impl JobControl {
    /// Set once the launcher has received a SIGINT from the terminal.
    pub fn pending_interrupt(&self) -> Option<InterruptScope> {
        self.pending_interrupt
    }

    pub fn forward_signal(&mut self, info: &siginfo, runs: &RunTable, console: &mut Console) {
        let number = info.ssi_signo as i32;
        match (number, console.terminal()) {
            (libc::SIGWINCH, Some(terminal)) => {
                terminal.copy_window_size();
                // The pty has then signalled its own foreground process group.
                if terminal.is_forwarding_enabled() {
                    return;
                }
            }
            (libc::SIGCONT, _) => console.update_terminal_mode(),
            (libc::SIGTSTP, _) => self.has_forwarded_stop = true,
            _ => {}
        }
        self.pending_interrupt = self.pending_interrupt.or(InterruptScope::from_siginfo(info));
        let broker = runs.main_run().broker();
        let is_from_key =
            info.ssi_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT | libc::SIGTSTP);
        if is_from_key && console.terminal().is_some_and(|terminal| terminal.send_key_signal(number, broker.pid())) {
            return;
        }
        if let Some(signal) = ForwardedSignal::from_siginfo(info) {
            broker.send_message(&signal.to_message());
        }
    }

    /// Forwards a signal that the client of the sub-run `run_id` has received.
    pub fn forward_client_signal(&self, run_id: RunId, signal: ForwardedSignal, runs: &RunTable) {
        if signal.number == libc::SIGHUP && self.hangup_state != HangupState::Connected {
            send_hangup_signals(run_id, runs);
        } else {
            runs.send_to_broker(run_id, &signal.to_message());
        }
    }

    pub fn handle_hangup_signal(&mut self, runs: &RunTable, console: &Console) -> HangupSignalAction {
        if console.terminal().is_some_and(Terminal::is_hung_up) {
            return HangupSignalAction::CloseTerminal;
        }
        match self.hangup_state {
            HangupState::Unsignaled => {
                self.begin_hangup(true, runs);
                HangupSignalAction::Ignore
            }
            HangupState::Signaled(time) if time.elapsed() < DUPLICATE_SIGHUP_INTERVAL => HangupSignalAction::Ignore,
            HangupState::Signaled(_) | HangupState::Connected => HangupSignalAction::Forward,
        }
    }

    /// Records that the user's terminal is closed, and sends SIGHUP to the command if `needs_signal`.
    pub fn begin_hangup(&mut self, needs_signal: bool, runs: &RunTable) {
        if needs_signal {
            self.hangup_state = HangupState::Signaled(Instant::now());
            send_hangup_signals(MAIN_RUN, runs);
        } else {
            self.hangup_state = HangupState::Unsignaled;
        }
    }

    /// Stops the launcher if `signal` has stopped the command as a job, and continues the command afterwards.
    pub fn handle_command_stop(&mut self, signal: i32, runs: &RunTable, console: &mut Console) {
        let is_job_stop = console.terminal().is_some() && signal != libc::SIGSTOP;
        let is_from_key = console.terminal().is_some_and(Terminal::was_suspended_by_key);
        let is_from_user = std::mem::take(&mut self.has_forwarded_stop) || is_from_key;
        if is_from_user || is_job_stop && can_command_stop_launcher(runs) {
            suspend_launcher(is_from_key, console);
        }
        if is_from_user || is_job_stop {
            runs.send_to_broker(MAIN_RUN, &ForwardedSignal::for_process_group(libc::SIGCONT).to_message());
        }
    }

    /// Starts to forward input. A background launcher first stops, as the command would on SIGTTIN.
    pub fn move_command_to_foreground(runs: &RunTable, console: &mut Console) {
        if console.terminal().is_some_and(|terminal| !terminal.is_foreground()) && can_command_stop_launcher(runs) {
            suspend_launcher(false, console);
        }
        console.enable_input_forwarding();
        runs.send_to_broker(MAIN_RUN, &LauncherMessage::SetForeground);
    }
}

/// A stopped launcher enforces no limit, so the command must not be able to stop it if any limit is set.
fn can_command_stop_launcher(runs: &RunTable) -> bool {
    runs.iter().all(|(_, run)| run.limits() == Limits::default())
}

fn suspend_launcher(includes_process_group: bool, console: &mut Console) {
    console.release_terminal();
    suspend_process(includes_process_group);
    console.update_terminal_mode();
}

/// Signals the command's process group as the kernel signals a terminal's foreground job on a hangup.
fn send_hangup_signals(run_id: RunId, runs: &RunTable) {
    for number in [libc::SIGHUP, libc::SIGCONT] {
        runs.send_to_broker(run_id, &ForwardedSignal::for_process_group(number).to_message());
    }
}
