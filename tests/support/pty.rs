//! An interactive shell on a pty that the test controls.

use crate::support::*;
use nix::fcntl::OFlag;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const CTRL_U: char = '\x15';

pub struct TerminalSession {
    pub master: File,
    pub slave: OwnedFd,
    /// The output that no `wait_for_text` has consumed yet.
    screen: String,
    _shell: ChildGuard,
}

/// Calls `send_letter` until `has_echo`. A prompt ignores input during its quiet period, restarts that period for each
/// ignored key, and echoes what it accepts, so the retries must be further apart than the period.
pub fn retry_until_echoed(mut send_letter: impl FnMut(), mut has_echo: impl FnMut() -> bool) {
    let mut retry_interval = Duration::from_millis(500);
    while retry_interval < TIMEOUT {
        send_letter();
        let deadline = Instant::now() + retry_interval;
        while Instant::now() < deadline {
            if has_echo() {
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        retry_interval *= 2;
    }
    panic!("the prompt never echoed the answer");
}

/// Returns the master and the slave of a new pty that the test user owns.
pub fn open_pty(test_env: &TestEnvironment) -> (File, OwnedFd) {
    let master = nix::fcntl::open(
        "/dev/ptmx",
        OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK,
        nix::sys::stat::Mode::empty(),
    )
    .unwrap();
    let slave = sandrun::internals::sys::open_pty_peer(master.as_fd()).unwrap();
    std::os::unix::fs::fchown(&slave, Some(test_env.uid), None).unwrap();
    (master.into(), slave)
}

impl TerminalSession {
    pub fn new(test_env: &TestEnvironment) -> Self {
        let (master, slave) = open_pty(test_env);
        let mut command = test_env.build_command("--ctty");
        command.args(["bash", "--norc", "--noediting", "-i"]).env("PS1", "prompt> ").env("TERM", "xterm");
        command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave.try_clone().unwrap());
        let mut session = Self { master, slave, screen: String::new(), _shell: ChildGuard::spawn(&mut command) };
        session.resize(24, 80);
        session.wait_for_text("prompt> ");
        session
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        sandrun::internals::sys::set_window_size(
            self.master.as_fd(),
            &libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }

    pub fn send_keys(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Appends the available output to `screen`, and returns whether there was any.
    fn read_output(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let length = self.master.read(&mut buffer).unwrap_or(0);
        self.screen += &String::from_utf8_lossy(&buffer[..length]);
        length > 0
    }

    /// Waits for `text`, and consumes and returns the output up to its end.
    pub fn wait_for_text(&mut self, text: &str) -> String {
        let deadline = Instant::now() + TIMEOUT / scale_count(4) as u32;
        while !self.screen.contains(text) {
            if !self.read_output() {
                std::thread::sleep(POLL_INTERVAL);
            }
            assert!(Instant::now() < deadline, "timed out waiting for {text:?} in {:?}", self.screen);
        }
        self.screen.drain(..self.screen.find(text).unwrap() + text.len()).collect()
    }

    pub fn send_and_wait(&mut self, keys: &str, text: &str) -> String {
        self.send_keys(keys);
        self.wait_for_text(text)
    }

    /// Types `letter` at an open prompt, without Enter. Returns the output up to its echo.
    pub fn type_answer(&mut self, letter: &str) -> String {
        let mut master = self.master.try_clone().unwrap();
        // Ctrl-U erases the letter of an earlier attempt whose echo is late.
        let send_letter = || master.write_all(format!("{CTRL_U}{letter}").as_bytes()).unwrap();
        retry_until_echoed(send_letter, || self.read_output() && self.screen.contains(letter));
        self.wait_for_text(letter)
    }

    /// Waits for the next prompt, answers it with `letter`, and returns its text.
    pub fn answer_prompt(&mut self, letter: &str) -> String {
        let prompt = self.wait_for_text("then Enter: ");
        self.type_answer(letter);
        self.send_keys("\r");
        prompt
    }

    /// Waits until some process has read all complete lines of input.
    pub fn wait_until_input_is_read(&self) {
        let is_empty = || sandrun::internals::sys::count_readable_bytes(self.slave.as_fd()) == Ok(0);
        wait_until("the input queue to be empty", || is_empty().then_some(()));
    }

    /// Hangs up, as closing a terminal window does.
    pub fn close_master(&mut self) {
        self.master = File::open("/dev/null").unwrap();
    }

    pub fn get_modes(&self) -> nix::sys::termios::Termios {
        nix::sys::termios::tcgetattr(&self.slave).unwrap()
    }
}
