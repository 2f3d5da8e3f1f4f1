//! Separates the answer to a terminal prompt from the keys that were meant for the command.

use crate::launcher::approval::answer::Answer;
use std::time::{Duration, Instant};

/// Input is accepted only after this long without any. That excludes typing that was meant for the command, and the
/// terminal's own replies to the command's queries.
const QUIET_PERIOD: Duration = Duration::from_millis(400);
/// The number of characters of a line that are echoed.
const MAX_ECHO_LENGTH: usize = 40;
/// A line of at most this many bytes is a mistyped answer, unless it continues other input for the command.
const MAX_TYPO_BYTES: usize = 2;
const MAX_RETAINED_BYTES: usize = 1 << 20;

const CTRL_C: u8 = 0x03;
const BACKSPACE: u8 = 0x08;
const CTRL_U: u8 = 0x15;
const ESCAPE: u8 = 0x1b;
const DELETE: u8 = 0x7f;
const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::launcher) enum PromptAction {
    Answer(Answer),
    NextPage,
}

/// The lower-case lines that a prompt accepts.
pub(in crate::launcher) type PromptKeys = Vec<(&'static str, PromptAction)>;

#[derive(Clone, Copy, PartialEq)]
enum InputState {
    /// No quiet period has elapsed, so the user cannot have read the prompt.
    Initial,
    Editing,
    /// The bytes up to the next quiet period belong to an escape sequence, such as a mouse report.
    EscapeSequence,
}

/// A line editor that accepts one of its keys.
pub(in crate::launcher) struct AnswerParser {
    keys: PromptKeys,
    state: InputState,
    /// When the prompt opened, or the last byte arrived that was not part of an answer.
    quiet_period_start: Instant,
    line: String,
    /// The bytes that were typed for `line`, including those that it omits or replaces.
    line_bytes: Vec<u8>,
    /// The bytes of the current `InputState::EscapeSequence`.
    sequence_bytes: Vec<u8>,
    command_input: Vec<u8>,
}

impl AnswerParser {
    pub fn new(keys: PromptKeys, now: Instant) -> Self {
        Self {
            keys,
            state: InputState::Initial,
            quiet_period_start: now,
            line: String::new(),
            line_bytes: Vec::new(),
            sequence_bytes: Vec::new(),
            command_input: Vec::new(),
        }
    }

    /// The text typed so far, in printable ASCII.
    pub fn line(&self) -> &str {
        &self.line
    }

    /// Returns the action if `byte`, which arrived at `now`, completes one.
    pub fn push_byte(&mut self, byte: u8, now: Instant) -> Option<PromptAction> {
        if byte == CTRL_C {
            return Some(PromptAction::Answer(Answer::No));
        }
        if now.duration_since(self.quiet_period_start) < QUIET_PERIOD {
            self.quiet_period_start = now;
            self.retain_byte(byte);
            return None;
        }
        self.state = InputState::Editing;
        self.sequence_bytes.clear();
        self.retain_byte(byte);
        match byte {
            b'\r' | b'\n' => {
                self.quiet_period_start = now;
                return self.finish_line();
            }
            BACKSPACE | DELETE => _ = self.line.pop(),
            CTRL_U => self.line.clear(),
            _ if self.line.len() >= MAX_ECHO_LENGTH => {}
            b' '..=b'~' => self.line.push(byte.into()),
            _ => {
                self.quiet_period_start = now;
                // The placeholder keeps the letters after this byte from forming a valid answer.
                if byte != ESCAPE || !self.line.is_empty() {
                    self.line.push('?');
                }
            }
        }
        None
    }

    /// Returns the input that was not meant for the prompt. It contains an Enter only if that was typed before the
    /// prompt could be read: a later one would submit half a sentence, or confirm a dialog that the prompt has hidden.
    pub fn take_command_input(&mut self) -> Vec<u8> {
        self.finish_line();
        let input = std::mem::take(&mut self.command_input);
        let text = String::from_utf8_lossy(&input);
        let is_early_answer = text
            .lines()
            .flat_map(|line| line.split('\r'))
            .all(|line| line.is_empty() || self.find_action(line).is_some());
        if is_early_answer { Vec::new() } else { input }
    }

    fn retain_byte(&mut self, byte: u8) {
        match (self.state, byte) {
            _ if self.command_input.len() + self.line_bytes.len() + self.sequence_bytes.len() >= MAX_RETAINED_BYTES => {
            }
            (InputState::Initial, CTRL_U) => self.command_input.clear(),
            (InputState::Initial, _) => self.command_input.push(byte),
            (InputState::EscapeSequence, _) => {
                self.sequence_bytes.push(byte);
                if self.sequence_bytes.ends_with(PASTE_END)
                    && let Some(offset) = memchr::memmem::find(&self.sequence_bytes, PASTE_START)
                {
                    self.command_input.extend(self.sequence_bytes.drain(offset..));
                }
            }
            (InputState::Editing, ESCAPE) => {
                self.state = InputState::EscapeSequence;
                self.sequence_bytes.push(byte);
            }
            (InputState::Editing, CTRL_U) => self.line_bytes.clear(),
            (InputState::Editing, BACKSPACE | DELETE) => {
                let is_continuation_byte = |byte: u8| byte & 0xc0 == 0x80;
                while self.line_bytes.pop().is_some_and(is_continuation_byte) {}
            }
            (InputState::Editing, b' '..) => self.line_bytes.push(byte),
            (InputState::Editing, _) => {}
        }
    }

    fn finish_line(&mut self) -> Option<PromptAction> {
        let line = std::mem::take(&mut self.line);
        let line_bytes = std::mem::take(&mut self.line_bytes);
        let action = self.find_action(&line);
        if action.is_none() && (line_bytes.len() > MAX_TYPO_BYTES || !self.command_input.is_empty()) {
            self.command_input.extend(line_bytes);
        }
        action
    }

    fn find_action(&self, line: &str) -> Option<PromptAction> {
        self.keys.iter().find(|(key, _)| key.eq_ignore_ascii_case(line)).map(|(_, action)| *action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each element of `reads` is the milliseconds since the prompt opened, and the input that arrives then.
    /// Returns the first answer, and the input for the command.
    fn parse_reads(reads: &[(u64, &str)]) -> (Option<Answer>, String) {
        let keys = [("y", Answer::Once), ("yes", Answer::Once), ("p", Answer::Target), ("no", Answer::No)];
        let start_time = Instant::now();
        let mut parser =
            AnswerParser::new(keys.map(|(key, answer)| (key, PromptAction::Answer(answer))).into(), start_time);
        let action = reads.iter().find_map(|(delay, input)| {
            input.bytes().find_map(|byte| parser.push_byte(byte, start_time + Duration::from_millis(*delay)))
        });
        let answer =
            action.and_then(|action| if let PromptAction::Answer(answer) = action { Some(answer) } else { None });
        (answer, String::from_utf8(parser.take_command_input()).unwrap())
    }

    fn parse_slow_input(input: &str) -> Option<Answer> {
        let delays = (1..).map(|index| index * 500);
        parse_reads(&Vec::from_iter(delays.zip(input.split_inclusive(|_| true)))).0
    }

    #[test]
    fn a_letter_and_enter_after_the_quiet_period_is_an_answer() {
        assert_eq!(parse_reads(&[(500, "p"), (600, "\r")]), (Some(Answer::Target), String::new()));
        assert_eq!(parse_reads(&[(500, "y\x7fno\r")]), (Some(Answer::No), String::new()));
    }

    #[test]
    fn early_input_continuous_typing_and_terminal_replies_are_no_answer() {
        assert_eq!(parse_reads(&[(399, "y\r")]), (None, String::new()));
        assert_eq!(parse_reads(&[(100, "a"), (400, "b"), (700, "y\r")]), (None, "aby\r".into()));
        assert_eq!(parse_reads(&[(900, "\x1b[?1;2$y\r")]), (None, String::new()));
        assert_eq!(parse_reads(&[(900, "\x1b]l\ry\r\x1b\\")]), (None, String::new()));
    }

    #[test]
    fn a_bracketed_paste_is_returned_and_is_no_answer() {
        let paste = "\x1b[200~y\rtext\x1b[201~";
        assert_eq!(parse_reads(&[(900, paste), (2000, "no\r")]), (Some(Answer::No), paste.into()));
    }

    #[test]
    fn a_slowly_typed_word_is_parsed_as_a_whole() {
        for input in ["never\r", "stop\r", "no way\r", "éy\r", "n\x1by\r"] {
            assert_eq!(parse_slow_input(input), None, "{input}");
        }
        assert_eq!(["Yes\r", "stop\rno\r"].map(parse_slow_input), [Some(Answer::Once), Some(Answer::No)]);
    }

    #[test]
    fn an_interrupted_sentence_is_returned_without_the_answer_or_a_late_enter() {
        let reads = [(100, "fix the "), (900, "café menu\r"), (2000, "y\r")];
        assert_eq!(
            parse_reads(&[reads[0], reads[1], (1500, "\r"), reads[2]]),
            (Some(Answer::Once), "fix the café menu".into())
        );
        assert_eq!(parse_reads(&[(900, "yy\r"), reads[2]]), (Some(Answer::Once), String::new()));
    }
}
