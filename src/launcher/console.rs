//! Everything that the launcher shows to the user during a run: diagnostic lines and approval prompts.

use crate::launcher::approval::prompt::Prompt;
use crate::launcher::approval::queue::QueuedRequest;
use crate::launcher::resume_hint::list_exit_hints;
use crate::launcher::shutdown::ExitActions;
use crate::launcher::signals::InterruptScope;
use crate::launcher::terminal::{Terminal, TerminalEvent, TerminalRegistration};
use crate::output::print_diagnostic;
use crate::protocol::messages::ExitStatus;
use crate::run_log::format::{EndEvent, RunOutcome};
use crate::sync::BackgroundSender;
use std::collections::BTreeSet;
use std::time::Duration;

/// After this many lines, denials are written only to the run log.
const MAX_LINE_COUNT: usize = 200;
/// How long the event loop waits for a write to stderr, so that a denial line precedes the command's own error message.
const STDERR_TIMEOUT: Duration = Duration::from_millis(20);

pub(super) struct Console {
    /// The id that `sandrun log` takes.
    log_id: String,
    /// `None` if there is no controlling terminal, or after a hangup.
    terminal: Option<Terminal>,
    stderr: BackgroundSender<String>,
    printed_lines: BTreeSet<String>,
    /// Lines that are printed after the run, because they would corrupt a full-screen program's display.
    deferred_lines: Vec<String>,
    /// The id of the approval request whose prompt is open.
    prompted_id: Option<String>,
    /// A prompt is due, but another job has the terminal.
    is_prompt_deferred: bool,
    /// The error message for output that a closed terminal did not accept.
    hangup_write_error: Option<String>,
}

impl Console {
    pub fn new(log_id: &str, terminal: Option<Terminal>) -> Self {
        Self {
            log_id: log_id.into(),
            terminal,
            stderr: BackgroundSender::new(print_diagnostic),
            printed_lines: BTreeSet::new(),
            deferred_lines: Vec::new(),
            prompted_id: None,
            is_prompt_deferred: false,
            hangup_write_error: None,
        }
    }

    pub fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_ref()
    }

    pub fn prompted_id(&self) -> Option<&str> {
        self.prompted_id.as_deref()
    }

    pub fn is_prompt_deferred(&self) -> bool {
        self.is_prompt_deferred
    }

    /// Prints `line` unless it has already been printed.
    pub fn print_once(&mut self, mut line: String) {
        if self.printed_lines.len() > MAX_LINE_COUNT || !self.printed_lines.insert(line.clone()) {
            return;
        }
        if self.printed_lines.len() > MAX_LINE_COUNT {
            line = format!("further denials are not shown; see `sandrun log {}`", self.log_id);
        }
        match self.terminal.as_mut().filter(|terminal| terminal.is_stderr()) {
            Some(terminal) if terminal.is_full_screen() => self.deferred_lines.push(line),
            Some(terminal) => terminal.print_line(&format!("sandrun: {line}")),
            None => self.stderr.send(line, STDERR_TIMEOUT),
        }
    }

    /// Opens the prompt for `next_request`, if no prompt is open and this job is in the foreground.
    pub fn open_next_prompt(&mut self, next_request: Option<&QueuedRequest>) {
        self.is_prompt_deferred = false;
        let (None, Some(queued), Some(terminal)) = (&self.prompted_id, next_request, &mut self.terminal) else {
            return;
        };
        if terminal.is_foreground() {
            terminal.open_prompt(Prompt::new(&queued.request().event, queued.request().is_atomic_save));
            self.prompted_id = Some(queued.id().into());
        } else {
            self.is_prompt_deferred = true;
        }
    }

    /// Closes the prompt if it belongs to `approval_id`. `result_text` stays on the screen.
    pub fn close_prompt(&mut self, approval_id: &str, result_text: &str) {
        if self.prompted_id.take_if(|id| id == approval_id).is_some()
            && let Some(terminal) = &mut self.terminal
        {
            terminal.close_prompt(result_text);
        }
    }

    /// Relays the terminal until it has an event. Returns `None` immediately if there is no terminal.
    pub async fn relay_terminal(&mut self, registration: Option<&TerminalRegistration>) -> Option<TerminalEvent> {
        Some(self.terminal.as_mut()?.relay_until_event(registration?).await)
    }

    pub fn update_terminal_mode(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.update_terminal_mode();
        }
    }

    pub fn enable_input_forwarding(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.enable_forwarding();
        }
    }

    /// Returns the terminal to the shell. An open prompt is closed unanswered, and is opened again later.
    pub fn release_terminal(&mut self) {
        self.prompted_id = None;
        if let Some(terminal) = &mut self.terminal {
            terminal.release_user_terminal();
        }
    }

    /// Takes a terminal that has hung up, so that further lines go to stderr.
    pub fn detach_terminal(&mut self) -> Option<Terminal> {
        self.terminal.take()
    }

    /// Records whether output is lost with the result of [`Self::detach_terminal`], and closes the command's pty.
    pub fn close_detached_terminal(&mut self, mut terminal: Terminal) {
        terminal.flush_output();
        self.hangup_write_error = terminal.describe_write_error();
    }

    /// Restores the terminal, and marks `end_event` as failed if output was lost.
    /// `received_interrupt` is set if the launcher itself has received a SIGINT from the terminal.
    pub fn into_exit_actions(
        mut self,
        end_event: &mut EndEvent,
        received_interrupt: Option<InterruptScope>,
    ) -> ExitActions {
        self.release_terminal();
        let was_killed_by_sigint = end_event.outcome == RunOutcome::Signaled
            && end_event.code == Some(ExitStatus::Signaled(libc::SIGINT).to_exit_code());
        let was_key_forwarded = self.terminal().is_some_and(Terminal::was_interrupted_by_key);
        let interrupt = if was_key_forwarded { Some(InterruptScope::ProcessGroup) } else { received_interrupt };
        self.deferred_lines.extend(end_event.detail.clone());
        if self.terminal.as_mut().is_some_and(Terminal::discard_partial_type_ahead) {
            self.deferred_lines
                .push("the command did not read the input that was passed to it; type-ahead was discarded".into());
        }
        if let Some(message) =
            self.terminal.as_ref().and_then(Terminal::describe_write_error).or(self.hangup_write_error)
        {
            end_event.mark_write_failure(&message);
            self.deferred_lines.push(message);
        }
        if let Some(terminal) = &self.terminal {
            self.deferred_lines.extend(list_exit_hints(&Vec::from_iter(std::env::args_os()), terminal.output_tail()));
        }
        ExitActions::new(self.stderr, self.deferred_lines, interrupt.filter(|_| was_killed_by_sigint))
    }
}
