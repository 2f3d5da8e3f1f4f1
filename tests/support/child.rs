//! Child processes of a test.

use super::wait::TIMEOUT;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

#[derive(Debug)]
pub struct RunOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A process that the test started. Dropping it kills it.
pub struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl ChildGuard {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn send_signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    pub fn write_line(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Reads one line of stdout, without consuming the bytes after it.
    pub fn read_line(&mut self) -> String {
        let (stdout, mut line, mut byte) = (self.0.stdout.as_mut().unwrap(), Vec::new(), [0]);
        while stdout.read(&mut byte).unwrap() == 1 && byte != *b"\n" {
            line.extend(byte);
        }
        String::from_utf8_lossy(&line).into()
    }

    /// Closes the child's stdin, and collects its output and exit status.
    pub fn wait_for_output(mut self) -> RunOutput {
        fn spawn_reader(stream: Option<impl Read + Send + 'static>) -> std::thread::JoinHandle<String> {
            std::thread::spawn(move || {
                let mut bytes = Vec::new();
                _ = stream.map(|mut stream| stream.read_to_end(&mut bytes));
                String::from_utf8_lossy(&bytes).into()
            })
        }
        drop(self.0.stdin.take());
        let (stdout, stderr) = (spawn_reader(self.0.stdout.take()), spawn_reader(self.0.stderr.take()));
        let (start, mut poll_interval) = (Instant::now(), Duration::from_micros(500));
        let status = loop {
            if let Some(status) = self.0.try_wait().unwrap() {
                break status;
            }
            assert!(start.elapsed() < TIMEOUT * 10, "the child did not exit within {:?}", TIMEOUT * 10);
            std::thread::sleep(poll_interval);
            poll_interval = (poll_interval * 2).min(Duration::from_millis(20));
        };
        let exit_code = status.code().unwrap_or_else(|| -status.signal().unwrap());
        RunOutput { exit_code, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}
