//! Leaves typed input in the user's terminal until the command reads it, so that the shell gets the rest.
//!
//! Input cannot be pushed back: current kernels reject TIOCSTI. While the pty has its initial modes, the user's
//! terminal therefore keeps its own, and edits and echoes each line. A line is forwarded when a process waits for it.

use crate::launcher::terminal::line_discipline::EncodedLine;
use crate::launcher::terminal::output::{CHUNK_BYTES, OutputBuffer, PROMPT_BUFFER_BYTES};
use crate::launcher::terminal::pty::PtyPair;
use crate::launcher::terminal::user_terminal::{InputMode, UserTerminal, poll_input_events};
use crate::launcher::terminal::waiters::{InputDemand, WaiterScanner};
use crate::sys;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::termios::{LocalFlags, SpecialCharacterIndices, tcgetattr};
use nix::unistd::{read, write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// While input is pending, the interval between checks for a reader doubles from the minimum to the maximum.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// These three bound the time for which forwarding a paste blocks the event loop.
const MAX_LINES_PER_BATCH: usize = 64;
const READ_WAIT_STEPS: usize = 4;
const READ_WAIT_INTERVAL: Duration = Duration::from_micros(50);
/// One character and a newline: an answer such as `q`, and too short for a useful shell command.
const SHORT_LINE_BYTES: usize = 2;
/// A stop of the command within this time after Ctrl-Z is attributed to that key.
const SUSPEND_KEY_TIMEOUT: Duration = Duration::from_secs(2);
/// The size of a terminal's input queue.
pub(super) const INPUT_QUEUE_BYTES: usize = 4096;

pub(super) struct InputForwarder {
    /// Input that has been read from the user's terminal and not yet written to the pty.
    queued_bytes: Vec<u8>,
    scanner: WaiterScanner,
    next_check_time: Option<Instant>,
    check_interval: Duration,
    /// The readable bytes in the user's terminal at the last check.
    pending_count: usize,
    /// The user has followed pending lines with an empty line, which forces them to be forwarded.
    is_forced: bool,
    /// The bytes forwarded in raw mode.
    raw_byte_count: usize,
    /// A line was entered in raw mode, as in a shell. The terminal then stays raw, so that Ctrl-C and Ctrl-Z
    /// reach only the pty's foreground job.
    is_interactive: bool,
    /// Type-ahead was forwarded that the shell would otherwise have read.
    has_forwarded_type_ahead: bool,
    /// The bytes of short lines that were forwarded since a process last waited. Their loss is not reported.
    short_line_byte_count: usize,
    has_forwarded_interrupt_key: bool,
    suspend_key_time: Option<Instant>,
}

impl InputForwarder {
    pub fn new(pty: &PtyPair) -> nix::Result<Self> {
        Ok(Self {
            queued_bytes: Vec::new(),
            scanner: WaiterScanner::new(nix::sys::stat::fstat(pty.slave())?.st_rdev),
            next_check_time: None,
            check_interval: MIN_CHECK_INTERVAL,
            pending_count: 0,
            is_forced: false,
            raw_byte_count: 0,
            is_interactive: false,
            has_forwarded_type_ahead: false,
            short_line_byte_count: 0,
            has_forwarded_interrupt_key: false,
            suspend_key_time: None,
        })
    }

    pub fn queued_count(&self) -> usize {
        self.queued_bytes.len()
    }

    pub fn next_check_time(&self) -> Option<Instant> {
        self.next_check_time
    }

    pub fn has_forwarded_interrupt_key(&self) -> bool {
        self.has_forwarded_interrupt_key
    }

    pub fn has_recent_suspend_key(&self) -> bool {
        self.suspend_key_time.is_some_and(|time| time.elapsed() < SUSPEND_KEY_TIMEOUT)
    }

    /// Returns the mode that the user's terminal needs while input is forwarded.
    pub fn get_required_mode(&self, pty: &PtyPair) -> InputMode {
        if self.is_interactive { InputMode::Raw } else { pty.get_required_mode() }
    }

    pub fn schedule_check(&mut self) {
        self.check_interval = MIN_CHECK_INTERVAL;
        self.next_check_time = Some(Instant::now() + MIN_CHECK_INTERVAL);
    }

    /// Returns whether the scheduled check is due, and unschedules it if so.
    pub fn take_due_check(&mut self) -> bool {
        self.next_check_time.take_if(|time| *time <= Instant::now()).is_some()
    }

    /// Discards what earlier checks have observed about the pending input.
    pub fn reset_check_state(&mut self) {
        self.scanner.clear_history();
        self.pending_count = 0;
        self.is_forced = false;
    }

    /// Whether the command waits for the input that is pending in the user's terminal. If not, schedules the next check.
    pub fn is_input_requested(&mut self, pty: &PtyPair, user: &UserTerminal) -> bool {
        if !user.is_foreground() || poll_input_events(user) != PollFlags::POLLIN {
            self.reset_check_state();
            return false;
        }
        let pending_count = sys::count_readable_bytes(user.as_fd()).unwrap_or(0);
        let is_canonical = tcgetattr(user).is_ok_and(|modes| modes.local_flags.contains(LocalFlags::ICANON));
        self.is_forced |= is_canonical && self.pending_count > 0 && pending_count == self.pending_count + 1;
        self.pending_count = pending_count;
        // A pager in the same pipeline gets time to read its own input first.
        let allows_heuristics = user.streams().stdin
            && (user.streams().stdout || self.check_interval == MAX_CHECK_INTERVAL)
            && (is_canonical || user.is_raw());
        let is_short_line = is_canonical && (1..=SHORT_LINE_BYTES).contains(&pending_count);
        let demand = self.detect_demand(pty);
        if demand == InputDemand::Certain {
            self.short_line_byte_count = 0;
        } else if allows_heuristics && is_short_line {
            self.short_line_byte_count += pending_count;
            return true;
        }
        if demand == InputDemand::Certain || allows_heuristics && (demand == InputDemand::Possible || self.is_forced) {
            self.has_forwarded_type_ahead = true;
            return true;
        }
        self.check_interval = MAX_CHECK_INTERVAL.min(self.check_interval * 2);
        self.next_check_time = Some(Instant::now() + self.check_interval);
        false
    }

    fn detect_demand(&mut self, pty: &PtyPair) -> InputDemand {
        if !self.queued_bytes.is_empty() || pty.has_unread_input() {
            return InputDemand::Absent;
        }
        if pty.has_blocked_reader() {
            return InputDemand::Certain;
        }
        let minimum_demand = if pty.is_nonblocking() { InputDemand::Possible } else { InputDemand::Absent };
        self.scanner.scan_processes().max(minimum_demand)
    }

    /// Forwards one line for each read of the command, or all pending input if the user's terminal is raw.
    pub fn forward_pending_input(&mut self, pty: &PtyPair, user: &mut UserTerminal, output: &mut OutputBuffer) {
        user.release_type_ahead();
        self.schedule_check();
        if user.is_raw() {
            _ = self.queue_raw_input(pty, user);
            return;
        }
        // The runtime's timer has a resolution of one millisecond, which is too slow for a long paste.
        for _ in 0..MAX_LINES_PER_BATCH {
            self.queue_line(pty, user, output);
            if poll_input_events(&*user) != PollFlags::POLLIN || !self.wait_for_next_read(pty, user, output) {
                return;
            }
        }
    }

    /// Reads keys from the user's terminal, which must be raw, and queues them for the pty.
    pub fn queue_raw_input(&mut self, pty: &PtyPair, user: &UserTerminal) -> nix::Result<()> {
        let mut buffer = [0; INPUT_QUEUE_BYTES];
        let keys = read_keys(user, &mut buffer)?;
        self.has_forwarded_interrupt_key |=
            user.contains_control_character(keys, SpecialCharacterIndices::VINTR) && pty.has_signal_keys();
        if user.contains_control_character(keys, SpecialCharacterIndices::VSUSP) {
            self.suspend_key_time = Some(Instant::now());
        }
        self.is_interactive |= keys.iter().any(|byte| b"\r\n".contains(byte));
        self.raw_byte_count += keys.len();
        self.queued_bytes.extend(keys);
        Ok(())
    }

    /// Writes as much queued input as the pty accepts. Any error but EAGAIN discards the queue.
    pub fn write_available(&mut self, pty: &PtyPair) -> nix::Result<()> {
        match write(pty.master(), &self.queued_bytes) {
            Ok(count) => drop(self.queued_bytes.drain(..count)),
            Err(Errno::EAGAIN) => return Err(Errno::EAGAIN),
            Err(_) => self.queued_bytes.clear(),
        }
        Ok(())
    }

    /// Writes the queued input, and returns whether the command immediately reads again with the same modes.
    fn wait_for_next_read(&mut self, pty: &PtyPair, user: &mut UserTerminal, output: &mut OutputBuffer) -> bool {
        let written_count = write(pty.master(), &self.queued_bytes).unwrap_or(0);
        self.queued_bytes.drain(..written_count);
        let is_reading = (0..READ_WAIT_STEPS).any(|_| {
            std::thread::sleep(READ_WAIT_INTERVAL);
            !pty.has_unread_input() && pty.has_blocked_reader()
        });
        output.read_available(pty, user);
        is_reading
            && self.queued_bytes.is_empty()
            && output.len() < CHUNK_BYTES
            && self.get_required_mode(pty) == user.mode()
    }

    fn queue_line(&mut self, pty: &PtyPair, user: &mut UserTerminal, output: &mut OutputBuffer) {
        let mut buffer = [0; INPUT_QUEUE_BYTES];
        let (Ok(user_modes), Ok(pty_modes)) = (tcgetattr(&*user), tcgetattr(pty.master())) else { return };
        let Ok(length) = read(&*user, &mut buffer) else { return };
        self.pending_count = self.pending_count.saturating_sub(length);
        if !(user_modes.local_flags & pty_modes.local_flags).contains(LocalFlags::ICANON) {
            return self.queued_bytes.extend(&buffer[..length]);
        }
        let line = EncodedLine::new(&buffer[..length], &pty_modes);
        self.queued_bytes.extend(line.input);
        if user_modes.local_flags.intersects(LocalFlags::ECHO | LocalFlags::ECHONL) {
            // Earlier output must not be mistaken for the echo.
            output.read_available(pty, user);
            output.expect_echo(&line.echo);
        }
    }

    /// Queues `keys`, which a prompt has read from the user's terminal.
    pub fn queue_returned_keys(&mut self, keys: &[u8]) {
        self.queued_bytes.extend(keys);
        self.has_forwarded_type_ahead |= !keys.is_empty();
    }

    /// Queues `initial_bytes` and everything in the user's terminal, which must be raw, so that no prompt reads them.
    pub fn queue_type_ahead(&mut self, initial_bytes: &[u8], user: &UserTerminal) {
        let previous_count = self.queued_bytes.len();
        self.queued_bytes.extend(initial_bytes);
        let mut buffer = [0; INPUT_QUEUE_BYTES];
        // The rest of a long paste enters the input queue as it is drained.
        while self.queued_bytes.len() < PROMPT_BUFFER_BYTES
            && let Ok(keys) = read_keys(user, &mut buffer)
        {
            self.queued_bytes.extend(keys);
        }
        self.has_forwarded_type_ahead |= self.queued_bytes.len() > previous_count;
    }

    /// Discards the remaining type-ahead if an earlier part of it is unread in the pty, and returns whether it did.
    /// The shell would otherwise run the second half of what was typed.
    pub fn discard_partial_type_ahead(&self, pty: &PtyPair, user: &mut UserTerminal) -> bool {
        if !self.has_forwarded_type_ahead && self.raw_byte_count == 0 || !user.is_foreground() {
            return false;
        }
        let unread_count = pty.count_unread_input() + self.queued_bytes.len();
        let is_lost = unread_count > self.short_line_byte_count
            && (self.has_forwarded_type_ahead || unread_count >= self.raw_byte_count);
        is_lost && user.discard_input()
    }
}

/// Reads from a raw terminal, where end of file can only mean a hangup and is returned as EIO.
pub(super) fn read_keys<'a>(user: &UserTerminal, buffer: &'a mut [u8]) -> nix::Result<&'a [u8]> {
    match read(user, buffer)? {
        0 => Err(Errno::EIO),
        length => Ok(&buffer[..length]),
    }
}
