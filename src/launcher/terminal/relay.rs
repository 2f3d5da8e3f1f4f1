//! Relays bytes between the user's terminal and the command's pty, and suspends the relay for a prompt.

use crate::broker::config::CommandPty;
use crate::broker::descriptors::CommandDescriptors;
use crate::launcher::approval::answer::Answer;
use crate::launcher::approval::prompt::{Prompt, ScreenSize};
use crate::launcher::terminal::input::{INPUT_QUEUE_BYTES, InputForwarder, read_keys};
use crate::launcher::terminal::output::{CHUNK_BYTES, OutputBuffer, PROMPT_BUFFER_BYTES, process_status_packet};
use crate::launcher::terminal::prompt_view::{PromptPlacement, PromptView};
use crate::launcher::terminal::pty::PtyPair;
use crate::launcher::terminal::user_terminal::{InputMode, TerminalStreams, UserTerminal};
use crate::proxy::async_fd::register_async_fd;
use crate::sys;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcgetsid, tcsetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the pty keeps the wrong size that forces a redraw.
const REDRAW_RESIZE_DURATION: Duration = Duration::from_millis(150);
/// For a terminal that reports no size, such as a serial line.
const DEFAULT_SCREEN_SIZE: ScreenSize = ScreenSize { row_count: 24, column_count: 80 };

pub enum TerminalEvent {
    PromptAnswered(Answer),
    /// Input is pending, and the command waits for it without being the pty's foreground job.
    InputRequested,
    /// The user's terminal was closed.
    HungUp,
}

/// The terminal's descriptors, registered with the async runtime.
pub struct TerminalRegistration {
    user: AsyncFd<OwnedFd>,
    master: AsyncFd<OwnedFd>,
    /// `tcsetattr` wakes the slave's writers, so an edge-triggered EPOLLOUT reports each change of modes.
    slave: AsyncFd<OwnedFd>,
}

pub struct Terminal {
    user: UserTerminal,
    pty: PtyPair,
    input: InputForwarder,
    output: OutputBuffer,
    prompt: Option<PromptView>,
    /// When to check again for a change of the foreground job or a hangup.
    foreground_check_time: Option<Instant>,
    /// When to restore the pty's size after a forced redraw.
    resize_time: Option<Instant>,
    is_pty_closed: bool,
}

impl Terminal {
    /// Replaces each of `descriptors` that is the controlling terminal with a new pty. `None` without such a terminal.
    pub fn open(descriptors: &mut CommandDescriptors) -> io::Result<Option<(Self, CommandPty)>> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let Ok(user_fd) = open("/dev/tty", flags, Mode::empty()) else { return Ok(None) };
        let master = open("/dev/ptmx", flags, Mode::empty())?;
        let slave = sys::open_pty_peer(master.as_fd())?;
        let user_modes = tcgetattr(&user_fd)?;
        let is_foreground = tcgetpgrp(&user_fd) == Ok(getpgrp());
        // Otherwise the modes belong to another program, such as a shell's line editor.
        let owns_terminal = is_foreground && user_modes.local_flags.contains(LocalFlags::ICANON);
        if owns_terminal {
            tcsetattr(&slave, SetArg::TCSANOW, &user_modes)?;
        }
        sys::set_window_size(master.as_fd(), &sys::get_window_size(user_fd.as_fd())?)?;
        let streams = replace_terminal_descriptors(descriptors, &slave)?;
        let pty = PtyPair::new(master, &slave)?;
        let terminal = Self {
            user: UserTerminal::new(user_fd, streams, is_foreground, owns_terminal),
            input: InputForwarder::new(&pty)?,
            pty,
            output: OutputBuffer::default(),
            prompt: None,
            foreground_check_time: None,
            resize_time: None,
            is_pty_closed: false,
        };
        Ok(Some((terminal, CommandPty { fd: slave, is_foreground: owns_terminal })))
    }

    pub fn register_descriptors(&self) -> io::Result<TerminalRegistration> {
        Ok(TerminalRegistration {
            user: register_async_fd(&self.user)?,
            master: register_async_fd(self.pty.master())?,
            slave: register_async_fd(self.pty.slave())?,
        })
    }

    pub fn is_foreground(&self) -> bool {
        self.user.is_foreground()
    }

    pub fn was_foreground(&self) -> bool {
        self.user.was_foreground()
    }

    pub fn is_hung_up(&self) -> bool {
        self.user.is_hung_up()
    }

    /// False once the terminal has hung up or its session leader has exited. No prompt can be answered then.
    pub fn is_controlling(&self) -> bool {
        self.user.is_controlling()
    }

    pub fn is_stderr(&self) -> bool {
        self.user.streams().stderr
    }

    pub fn is_forwarding_enabled(&self) -> bool {
        self.user.is_forwarding_enabled()
    }

    pub fn is_full_screen(&self) -> bool {
        self.output.is_alternate_screen() || self.pty.is_raw()
    }

    pub fn output_tail(&self) -> &[u8] {
        self.output.tail()
    }

    pub fn was_interrupted_by_key(&self) -> bool {
        self.input.has_forwarded_interrupt_key() && self.is_foreground()
    }

    pub fn was_suspended_by_key(&self) -> bool {
        self.input.has_recent_suspend_key()
    }

    /// Sends `signal` to the pty's foreground job. Returns false while that is still the broker.
    pub fn send_key_signal(&self, signal: i32, broker_pid: Pid) -> bool {
        self.pty.signal_foreground_group(signal, broker_pid)
    }

    /// Returns the error message for output that did not reach the user's terminal.
    pub fn describe_write_error(&self) -> Option<String> {
        let errno = self.output.write_error()?;
        Some(format!("cannot write the command's output to the terminal: {}", errno.desc()))
    }

    pub fn enable_forwarding(&mut self) {
        self.user.enable_forwarding();
        self.input.schedule_check();
        self.update_terminal_mode();
    }

    /// Sets or restores the modes of the user's terminal to match the foreground state, the prompt and the pty's modes.
    pub fn update_terminal_mode(&mut self) {
        let was_foreground = self.user.was_foreground();
        let is_foreground = self.user.refresh_foreground_state();
        if self.user.was_foreground() != was_foreground {
            self.input.schedule_check();
            self.copy_window_size();
        }
        let mode = if is_foreground && self.prompt.is_some() {
            InputMode::Raw
        } else if is_foreground && self.user.is_forwarding_enabled() {
            self.input.get_required_mode(&self.pty)
        } else {
            return self.user.restore_modes();
        };
        if mode == self.user.mode() {
            return;
        }
        if self.user.is_raw() {
            // Output that the command wrote in raw mode must not get the terminal's output processing.
            self.output.read_available(&self.pty, &mut self.user);
            if !self.output.is_empty() {
                return;
            }
        }
        // A TCSAFLUSH of the command applies only to input that was typed before this change.
        process_status_packet(&self.pty, &mut self.user);
        if self.user.set_mode(mode) {
            self.input.schedule_check();
        }
    }

    pub fn copy_window_size(&self) {
        _ = sys::get_window_size(self.user.as_fd()).and_then(|size| sys::set_window_size(self.pty.master(), &size));
    }

    /// Queues `line` in order with the command's output.
    pub fn print_line(&mut self, line: &str) {
        self.output.push_line(line);
    }

    pub fn flush_output(&mut self) {
        self.output.flush(&self.pty, &mut self.user);
    }

    /// Flushes the output and restores the original modes, before the launcher stops or exits.
    pub fn release_user_terminal(&mut self) {
        self.close_prompt("");
        self.flush_output();
        self.user.restore_modes();
    }

    /// See [`InputForwarder::discard_partial_type_ahead`].
    pub fn discard_partial_type_ahead(&mut self) -> bool {
        self.input.discard_partial_type_ahead(&self.pty, &mut self.user)
    }

    /// Draws a prompt. Until it is closed, all input goes to it and the command's output is buffered.
    pub fn open_prompt(&mut self, prompt: Prompt) {
        self.flush_output();
        let placement = if self.output.is_alternate_screen() {
            PromptPlacement::Overlay
        } else if self.pty.is_raw() {
            PromptPlacement::AlternateScreen
        } else {
            PromptPlacement::Inline
        };
        let size = match sys::get_window_size(self.user.as_fd()) {
            Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
                ScreenSize { row_count: size.ws_row.into(), column_count: size.ws_col.into() }
            }
            _ => DEFAULT_SCREEN_SIZE,
        };
        let prompt = PromptView::new(prompt, placement, size, Instant::now());
        let text = prompt.format_opening();
        self.prompt = Some(prompt);
        self.update_terminal_mode();
        self.input.queue_type_ahead(&[], &self.user);
        self.user.discard_input();
        self.write_prompt_text(&text);
    }

    /// `result_text` stays on the screen after an inline prompt.
    pub fn close_prompt(&mut self, result_text: &str) {
        let Some(mut prompt) = self.prompt.take() else { return };
        self.input.queue_returned_keys(&prompt.take_command_input());
        self.write_prompt_text(&prompt.format_closing(result_text));
        if prompt.placement() == PromptPlacement::Overlay {
            self.force_redraw();
        }
        self.update_terminal_mode();
    }

    /// A failure loses none of the command's output, so it is not recorded as a write error.
    fn write_prompt_text(&self, text: &str) {
        _ = self.user.write_all_output(text.as_bytes());
    }

    /// Shrinks the pty by one column for a moment: SIGWINCH is the only event on which every program redraws.
    fn force_redraw(&mut self) {
        if let Ok(size) = sys::get_window_size(self.user.as_fd()) {
            let smaller_size = libc::winsize { ws_col: size.ws_col.saturating_sub(1), ..size };
            _ = sys::set_window_size(self.pty.master(), &smaller_size);
            self.resize_time = Some(Instant::now() + REDRAW_RESIZE_DURATION);
        }
    }

    /// Relays in both directions until there is an event for the launcher. Cancel-safe.
    pub async fn relay_until_event(&mut self, registration: &TerminalRegistration) -> TerminalEvent {
        loop {
            let is_raw = self.user.is_raw();
            let has_prompt = self.prompt.is_some();
            let accepts_keys = is_raw && (has_prompt || self.input.queued_count() < CHUNK_BYTES);
            let output_capacity = if has_prompt { PROMPT_BUFFER_BYTES } else { CHUNK_BYTES };
            // `fg` sends no signal to a running job, and a terminal that is not polled reports no hangup.
            let awaits_foreground = !self.user.was_foreground() && (self.user.is_forwarding_enabled() || has_prompt);
            if awaits_foreground || is_raw && !accepts_keys {
                self.foreground_check_time.get_or_insert(Instant::now() + FOREGROUND_POLL_INTERVAL);
            }
            let timers = [self.foreground_check_time, self.resize_time, self.input.next_check_time()];
            let deadline = timers.into_iter().flatten().min();
            tokio::select! {
                readiness = registration.master.readable(), if self.output.len() < output_capacity && !self.is_pty_closed => {
                    let result = try_ready_io(readiness, || self.output.read_chunk(&self.pty, &mut self.user));
                    self.is_pty_closed = matches!(result, Some(Err(_)));
                    // The terminal must be raw before it replies to a query in this output.
                    self.update_terminal_mode();
                }
                Ok(mut guard) = registration.slave.writable() => {
                    guard.clear_ready();
                    self.update_terminal_mode();
                }
                readiness = registration.user.writable(), if !self.output.is_empty() && !has_prompt => {
                    try_ready_io(readiness, || self.output.write_available(&self.user));
                    if is_raw && self.output.is_empty() {
                        self.update_terminal_mode();
                    }
                }
                readiness = registration.master.writable(), if self.input.queued_count() > 0 => {
                    try_ready_io(readiness, || self.input.write_available(&self.pty));
                }
                readiness = registration.user.readable(), if accepts_keys || !is_raw => {
                    if let Some(event) = self.handle_user_input(readiness) {
                        return event;
                    }
                }
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    if let Some(event) = self.handle_timers() {
                        return event;
                    }
                }
                else => std::future::pending().await,
            }
        }
    }

    fn handle_user_input(&mut self, readiness: io::Result<AsyncFdReadyGuard<OwnedFd>>) -> Option<TerminalEvent> {
        if self.user.is_hung_up() {
            return Some(TerminalEvent::HungUp);
        }
        if !self.user.is_raw() || self.user.has_only_type_ahead() {
            if let Ok(mut guard) = readiness {
                guard.clear_ready();
            }
            self.input.schedule_check();
            return None;
        }
        self.user.release_type_ahead();
        match try_ready_io(readiness, || self.read_raw_input())? {
            Ok(answer) => answer.map(TerminalEvent::PromptAnswered),
            Err(_) => {
                self.user.restore_modes();
                None
            }
        }
    }

    /// Passes one read of input to the prompt if one is open, and to the command otherwise.
    fn read_raw_input(&mut self) -> nix::Result<Option<Answer>> {
        let Some(prompt) = &mut self.prompt else {
            return self.input.queue_raw_input(&self.pty, &self.user).map(|()| None);
        };
        let mut buffer = [0; INPUT_QUEUE_BYTES];
        let response = prompt.process_input(read_keys(&self.user, &mut buffer)?, Instant::now());
        if response.answer.is_some() {
            self.input.queue_returned_keys(&prompt.take_command_input());
        }
        self.write_prompt_text(&response.echo);
        // The rest of a paste goes to the command, like type-ahead before a prompt. It never answers the next prompt.
        if !response.remaining_input.is_empty() {
            self.input.queue_type_ahead(response.remaining_input, &self.user);
        }
        Ok(response.answer)
    }

    fn handle_timers(&mut self) -> Option<TerminalEvent> {
        let is_due = |time: &mut Instant| *time <= Instant::now();
        if self.resize_time.take_if(is_due).is_some() {
            self.copy_window_size();
        }
        if self.foreground_check_time.take_if(is_due).is_some() {
            if self.user.is_hung_up() {
                return Some(TerminalEvent::HungUp);
            }
            self.update_terminal_mode();
        }
        if !self.input.take_due_check() {
            return None;
        }
        self.update_terminal_mode();
        if !self.user.is_holding_input() {
            return None;
        }
        if self.prompt.is_some() {
            self.input.reset_check_state();
        } else if self.input.is_input_requested(&self.pty, &self.user) {
            if !self.user.is_forwarding_enabled() {
                return Some(TerminalEvent::InputRequested);
            }
            self.input.forward_pending_input(&self.pty, &mut self.user, &mut self.output);
        }
        None
    }
}

/// Replaces each of `descriptors` that is the controlling terminal with a duplicate of `slave`.
fn replace_terminal_descriptors(descriptors: &mut CommandDescriptors, slave: &OwnedFd) -> io::Result<TerminalStreams> {
    let mut streams = TerminalStreams::default();
    for (number, fd) in descriptors.iter_mut() {
        // `tcgetsid` also succeeds on the master of any pty.
        if tcgetsid(&*fd).is_err() || sys::get_pty_number(fd.as_fd()).is_ok() {
            continue;
        }
        *fd = sys::duplicate_descriptor(slave.as_raw_fd(), fd.as_raw_fd())?;
        match number {
            libc::STDIN_FILENO => streams.stdin = true,
            libc::STDOUT_FILENO => streams.stdout = true,
            libc::STDERR_FILENO => streams.stderr = true,
            _ => {}
        }
    }
    Ok(streams)
}

/// Runs `operation` on a ready descriptor. On EAGAIN, clears the readiness and returns `None`.
fn try_ready_io<T>(
    readiness: io::Result<AsyncFdReadyGuard<OwnedFd>>,
    operation: impl FnOnce() -> nix::Result<T>,
) -> Option<io::Result<T>> {
    match readiness {
        Ok(mut guard) => guard.try_io(|_| Ok(operation()?)).ok(),
        Err(error) => Some(Err(error)),
    }
}
