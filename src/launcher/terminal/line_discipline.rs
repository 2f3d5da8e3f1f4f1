//! Conversions for bytes that pass through two line disciplines, the user's terminal's and the pty's, and must
//! look as if they had passed through one.

use nix::sys::termios::{LocalFlags, OutputFlags, SpecialCharacterIndices, Termios};
use std::time::{Duration, Instant};

/// After this long an echo is no longer expected: the command has changed the pty's modes in between.
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn expands_newlines(modes: &Termios) -> bool {
    modes.output_flags.contains(OutputFlags::OPOST | OutputFlags::ONLCR)
}

/// Removes the CR of each CR LF, for a terminal that will add it again.
pub(super) fn collapse_newlines(output: &[u8]) -> Vec<u8> {
    let mut collapsed = Vec::with_capacity(output.len());
    let mut start = 0;
    for index in memchr::memmem::find_iter(output, b"\r\n") {
        collapsed.extend_from_slice(&output[start..index]);
        start = index + 1;
    }
    collapsed.extend_from_slice(&output[start..]);
    collapsed
}

/// Returns the length of the prefix of `output` that collapses to `collapsed_length` bytes.
pub(super) fn get_original_length(output: &[u8], collapsed_length: usize) -> usize {
    let removed = memchr::memmem::find_iter(output, b"\r\n").enumerate();
    collapsed_length + removed.take_while(|(removed_count, index)| index - removed_count < collapsed_length).count()
}

/// A line that the user's terminal has already edited and echoed, as input for the pty.
#[derive(Default)]
pub(super) struct EncodedLine {
    pub input: Vec<u8>,
    /// What the pty will echo for `input`.
    pub echo: Vec<u8>,
}

impl EncodedLine {
    /// `line` is the result of one canonical read, and `modes` are the pty's.
    pub fn new(line: &[u8], modes: &Termios) -> Self {
        let mut encoded = Self::default();
        let text = line.strip_suffix(b"\n");
        let echoes_controls = modes.local_flags.contains(LocalFlags::ECHOCTL);
        for &byte in text.unwrap_or(line) {
            let is_control = byte.is_ascii_control() && byte != b'\t';
            // The first line discipline has passed this byte literally, so the second must not interpret it.
            if is_control && modes.local_flags.contains(LocalFlags::IEXTEN) {
                encoded.input.push(modes.control_chars[SpecialCharacterIndices::VLNEXT as usize]);
                encoded.echo.extend(if echoes_controls { &b"^\x08"[..] } else { b"" });
            }
            encoded.input.push(byte);
            if is_control && echoes_controls {
                encoded.echo.extend([b'^', byte ^ 0x40]);
            } else {
                encoded.echo.push(byte);
            }
        }
        if !modes.local_flags.contains(LocalFlags::ECHO) {
            encoded.echo.clear();
        }
        if text.is_none() {
            encoded.input.push(modes.control_chars[SpecialCharacterIndices::VEOF as usize]);
            return encoded;
        }
        encoded.input.push(b'\n');
        if modes.local_flags.intersects(LocalFlags::ECHO | LocalFlags::ECHONL) {
            encoded.echo.extend(if expands_newlines(modes) { &b"\r\n"[..] } else { b"\n" });
        }
        encoded
    }
}

/// Removes the pty's echo of a line from the command's output.
#[derive(Default)]
pub(super) struct EchoFilter {
    expected: Vec<u8>,
    deadline: Option<Instant>,
}

impl EchoFilter {
    pub fn expect_echo(&mut self, echo: &[u8]) {
        self.expected.extend(echo);
        self.deadline = Some(Instant::now() + ECHO_TIMEOUT);
    }

    /// Appends `chunk` to `output`, without the part of the expected echo that it contains.
    pub fn copy_output(&mut self, chunk: &[u8], output: &mut Vec<u8>) {
        if self.deadline.take_if(|deadline| *deadline < Instant::now()).is_some() {
            self.expected.clear();
        }
        // The kernel echoes byte by byte, so a chunk can end inside the echo.
        let is_echo = |start: &usize| chunk[*start..].iter().zip(&self.expected).all(|(left, right)| left == right);
        let start = (0..chunk.len()).find(is_echo).unwrap_or(chunk.len());
        let length = self.expected.len().min(chunk.len() - start);
        self.expected.drain(..length);
        output.extend_from_slice(&chunk[..start]);
        output.extend_from_slice(&chunk[start + length..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_write_of_collapsed_output_resumes_without_loss() {
        let output = b"\r\na\r\r\n\nb\r\n\r";
        let collapsed = collapse_newlines(output);
        assert_eq!(collapsed, b"\na\r\n\nb\n\r");
        for length in 0..=collapsed.len() {
            assert_eq!(collapse_newlines(&output[get_original_length(output, length)..]), collapsed[length..]);
        }
    }

    #[test]
    fn an_echo_is_removed_once_wherever_the_chunks_split() {
        let stream = b"1\r\nyes\r\nyes\r\n";
        for index in 0..stream.len() {
            let mut filter = EchoFilter::default();
            let mut output = Vec::new();
            filter.expect_echo(b"yes\r\n");
            filter.copy_output(&stream[..index], &mut output);
            filter.copy_output(&stream[index..], &mut output);
            assert_eq!(output, b"1\r\nyes\r\n");
        }
    }
}
