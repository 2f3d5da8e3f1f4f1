//! The escape sequences that draw and erase an approval prompt, and the echo of its answer.

use crate::launcher::approval::answer::Answer;
use crate::launcher::approval::answer_parser::{AnswerParser, PromptAction};
use crate::launcher::approval::prompt::{Prompt, PromptPage, ScreenSize};
use std::time::Instant;

/// CAN and ST, which end any escape sequence that the command has left incomplete.
const CANCEL_SEQUENCE: &str = "\x18\x1b\\";
/// Resets what could hide or garble a prompt: colours, the character set, line wrapping, side margins, synchronized
/// output and the kitty keyboard protocol.
const RESET_ATTRIBUTES: &str = "\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?69l\x1b[?2026l\x1b[>0u";
const RESTORE_KEYBOARD_MODE: &str = "\x1b[<u";
/// A desktop notification (OSC 9), and the bell. The text is constant, because a notification leaves the terminal.
const ALERT_SEQUENCE: &str = "\x1b]9;sandrun needs an approval\x1b\\\x07";
/// White on blue. The command can make the default colours and the palette invisible, but not direct colours.
const QUESTION_COLOURS: &str = "\x1b[38;2;255;255;255;48;2;0;0;128m";
const ERASE_CHARACTER: &str = "\x08 \x08";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PromptPlacement {
    /// Between lines of ordinary output.
    Inline,
    /// On the alternate screen, because a full-screen program uses the main screen.
    AlternateScreen,
    /// Over the last rows of a program that uses the alternate screen. The program must redraw afterwards.
    Overlay,
}

/// The result of passing one read of keyboard input to a prompt.
pub(super) struct PromptResponse<'a> {
    pub echo: String,
    pub answer: Option<Answer>,
    /// The input that follows the answer, which is not meant for the prompt.
    pub remaining_input: &'a [u8],
}

pub(super) struct PromptView {
    parser: AnswerParser,
    placement: PromptPlacement,
    size: ScreenSize,
    pages: Vec<PromptPage>,
    page_index: usize,
}

impl PromptView {
    pub fn new(prompt: Prompt, placement: PromptPlacement, size: ScreenSize, now: Instant) -> Self {
        let pages = prompt.split_into_pages(size);
        Self { parser: AnswerParser::new(prompt.keys, now), placement, size, pages, page_index: 0 }
    }

    pub fn placement(&self) -> PromptPlacement {
        self.placement
    }

    pub fn format_opening(&self) -> String {
        let screen_setup = match self.placement {
            // A scrolling region of the command would draw every line of the prompt over the previous one.
            PromptPlacement::Inline => "\x1b7\x1b[r\x1b8",
            PromptPlacement::AlternateScreen => "\x1b[?1049h\x1b[r",
            PromptPlacement::Overlay => "\x1b7\x1b[r",
        };
        format!("{CANCEL_SEQUENCE}{ALERT_SEQUENCE}{screen_setup}{RESET_ATTRIBUTES}{}", self.format_page())
    }

    fn format_page(&self) -> String {
        let page_setup = match self.placement {
            PromptPlacement::Inline => "\r\n\x1b[J".into(),
            PromptPlacement::AlternateScreen => "\x1b[H\x1b[2J".into(),
            PromptPlacement::Overlay => {
                // No later page is taller than the first.
                let first_row = self.size.row_count.saturating_sub(self.pages[0].row_count).max(1);
                format!("\x1b[{first_row};1H\x1b[J{}\r\n", "=".repeat(self.size.column_count - 1))
            }
        };
        let lines = self.pages[self.page_index].lines.iter().enumerate();
        let format_line = |(index, line): (usize, &String)| {
            if index == 0 { format!("{QUESTION_COLOURS}{line}\x1b[m") } else { line.clone() }
        };
        page_setup + &Vec::from_iter(lines.map(format_line)).join("\x1b[K\r\n")
    }

    /// See [`AnswerParser::take_command_input`].
    pub fn take_command_input(&mut self) -> Vec<u8> {
        self.parser.take_command_input()
    }

    /// `result_text` stays on the screen after an inline prompt.
    pub fn format_closing(&self, result_text: &str) -> String {
        match self.placement {
            PromptPlacement::Inline => format!("{RESTORE_KEYBOARD_MODE}{result_text}\r\n"),
            PromptPlacement::AlternateScreen => format!("{RESTORE_KEYBOARD_MODE}\x1b[?1049l"),
            PromptPlacement::Overlay => format!("{RESTORE_KEYBOARD_MODE}\x1b[2J\x1b8"),
        }
    }

    /// Consumes `input` up to the end of the first answer.
    pub fn process_input<'a>(&mut self, input: &'a [u8], now: Instant) -> PromptResponse<'a> {
        let mut echo = String::new();
        for (index, &byte) in input.iter().enumerate() {
            let previous_length = self.parser.line().len();
            let action = self.parser.push_byte(byte, now);
            match self.parser.line().get(previous_length..) {
                Some(added_text) => echo.push_str(added_text),
                None => echo.push_str(&ERASE_CHARACTER.repeat(previous_length - self.parser.line().len())),
            }
            if action == Some(PromptAction::NextPage) {
                self.page_index = (self.page_index + 1) % self.pages.len();
                echo.push_str(&self.format_page());
            }
            if let Some(PromptAction::Answer(answer)) = action {
                // The LF of a pasted CR LF belongs to the answer, and could confirm a default in the command.
                let terminator_length = if input[index..].starts_with(b"\r\n") { 2 } else { 1 };
                return PromptResponse {
                    echo,
                    answer: Some(answer),
                    remaining_input: &input[index + terminator_length..],
                };
            }
        }
        PromptResponse { echo, answer: None, remaining_input: &[] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn process_after_delay(input: &[u8], delay: Duration) -> PromptResponse<'_> {
        let start_time = Instant::now();
        let prompt = Prompt::new(&crate::launcher::test_fixtures::create_access_event(), false);
        let size = ScreenSize { row_count: 24, column_count: 80 };
        PromptView::new(prompt, PromptPlacement::Inline, size, start_time).process_input(input, start_time + delay)
    }

    #[test]
    fn input_after_the_answer_is_returned_without_the_line_terminator() {
        for input in [&b"y\rmore\r"[..], b"y\nmore\r", b"y\r\nmore\r"] {
            let response = process_after_delay(input, Duration::from_secs(1));
            assert_eq!((response.answer, response.remaining_input), (Some(Answer::Once), &b"more\r"[..]));
        }
    }

    #[test]
    fn input_in_the_quiet_period_is_neither_echoed_nor_an_answer() {
        let response = process_after_delay(b"y\rmore\r", Duration::ZERO);
        assert!(response.answer.is_none() && response.echo.is_empty() && response.remaining_input.is_empty());
    }
}
