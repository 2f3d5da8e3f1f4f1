//! The text of the terminal prompt, and its division into pages.

use crate::config::approval_data::find_wrapped_command;
use crate::config::saved_rules::LOCAL_POLICY_FILE;
use crate::launcher::approval::answer::Answer;
use crate::launcher::approval::answer_parser::{PromptAction, PromptKeys};
use crate::policy::command::shell_lexer::split_words;
use crate::protocol::access_event::{AccessEvent, Action};
use crate::protocol::ask_details::FileChange;
use crate::text::{escape, truncate_middle};

/// A longer run of whitespace is replaced with its length.
const MAX_WHITESPACE_RUN: usize = 4;
const MAX_DIRECTORY_LENGTH: usize = 32;
/// The number of diff rows on a page, if the terminal is too small for more.
const MIN_PAGE_ROWS: usize = 4;
/// Starts each row of a diff, so that file contents cannot imitate the other lines of a prompt.
const GUTTER: &str = "  | ";
/// Starts each continuation row of a command or a reason, which could otherwise imitate the question.
const CONTINUATION_INDENT: &str = "        ";
const INPUT_LINE: &str = "Type a letter, then Enter: ";

/// Collapses whitespace in untrusted `text`, and truncates it to `max_length`. Long or padded text could otherwise
/// imitate a prompt and scroll the real one off the screen.
pub fn compact_untrusted_text(text: &str, max_length: usize) -> String {
    let characters: Vec<_> = text.chars().collect();
    let runs = characters.chunk_by(|left, right| left.is_whitespace() && right.is_whitespace());
    let format_run = |run: &[char]| {
        if run.len() > MAX_WHITESPACE_RUN { format!("[{} spaces]", run.len()) } else { String::from_iter(run) }
    };
    truncate_middle(runs.map(format_run).collect(), max_length)
}

/// Lists `files`, and then the diff of each.
pub fn list_diff_lines(files: &[FileChange]) -> Vec<String> {
    let format_heading = |file: &FileChange| format!("{} {}", file.status.as_str(), file.path);
    let mut lines = Vec::from_iter(files.iter().map(format_heading).filter(|_| files.len() > 1));
    for file in files.iter().filter(|file| !file.diff.is_empty()) {
        lines.extend((files.len() > 1).then(|| format!("=== {}", file.path)));
        lines.extend(file.diff.lines().map(String::from));
    }
    lines
}

#[derive(Clone, Copy)]
pub(in crate::launcher) struct ScreenSize {
    pub row_count: usize,
    pub column_count: usize,
}

impl ScreenSize {
    /// Returns an upper bound on the rows that `line` occupies.
    fn count_rows(self, line: &str) -> usize {
        wrap_line(line, self.column_count).len()
    }
}

/// One screen of a prompt. The answer is typed at the end of the last line.
pub(in crate::launcher) struct PromptPage {
    pub lines: Vec<String>,
    /// An upper bound on the rows that `lines` occupy.
    pub row_count: usize,
}

pub(in crate::launcher) struct Prompt {
    header: Vec<String>,
    diff_lines: Vec<String>,
    /// The lines that explain `keys`.
    legend: Vec<String>,
    pub keys: PromptKeys,
}

impl Prompt {
    pub fn new(event: &AccessEvent, is_atomic_save: bool) -> Self {
        match &event.missing_rule {
            Some(rule_text) => Self::from_unmatched(event, rule_text),
            None => Self::from_ask_rule(event, is_atomic_save),
        }
    }

    fn from_unmatched(event: &AccessEvent, rule_text: &str) -> Self {
        let rule_text = compact_untrusted_text(rule_text, 600);
        let mut header = match &event.details.reason {
            Some(reason) if event.is_access_request() => vec![
                format!("sandrun: grant {rule_text}?"),
                "  by    sandrun request, with a reason that sandrun cannot verify".into(),
                format!("  why   {}", compact_untrusted_text(reason, 400)),
            ],
            _ => vec![
                format!("sandrun: allow connect {}?", event.target),
                format!("  by    {}", format_command(&event.command)),
                format!("  rule  none matches; this adds {rule_text}"),
            ],
        };
        if event.action == Action::Socket {
            header.push("  The socket's server acts outside the sandbox, with all of its own access.".into());
        }
        let answers = [
            ("y", Answer::Target),
            ("yes", Answer::Target),
            ("a", Answer::Always),
            ("always", Answer::Always),
            ("n", Answer::No),
            ("no", Answer::No),
        ];
        let legend = vec![format!("  y for this run   a always, in {LOCAL_POLICY_FILE}   n no")];
        let keys = answers.map(|(key, answer)| (key, PromptAction::Answer(answer))).into();
        Self { header, diff_lines: Vec::new(), legend, keys }
    }

    fn from_ask_rule(event: &AccessEvent, is_atomic_save: bool) -> Self {
        let details = &event.details;
        let operation = details.operation.as_deref().unwrap_or(match event.action {
            Action::Net | Action::Socket => "connect",
            action => action.as_str(),
        });
        // Any process can imitate a wrapper, so the whole command line follows in place of a diff.
        let wrapped_command = (event.action == Action::Run).then(|| find_wrapped_script(&event.target)).flatten();
        let diff_lines = match wrapped_command {
            Some(_) => vec!["The whole command line:".into(), event.target.clone()],
            None => list_diff_lines(&details.files),
        };
        let target = match details.files.len() {
            0 | 1 => compact_untrusted_text(wrapped_command.as_ref().unwrap_or(&event.target), 600),
            file_count => format!("{file_count} files"),
        };
        let mut header = vec![
            format!("sandrun: allow {operation} {target}?"),
            format!("  by    {}", format_command(&event.command)),
            format!("  rule  {}", compact_untrusted_text(&event.format_reason(), 240)),
        ];
        header.extend(details.reason.iter().map(|reason| format!("  why   {}", compact_untrusted_text(reason, 400))));
        if is_atomic_save {
            header.push(
                "  This is a save. Its diff is asked about next; without one, it may replace a file beside it.".into(),
            );
        }
        let mut answers = vec![("y", Answer::Once), ("yes", Answer::Once), ("n", Answer::No), ("no", Answer::No)];
        answers.extend([("r", Answer::Rule), ("x", Answer::Never)]);
        let mut target_choice = String::new();
        if details.files.len() <= 1 {
            let target_kind = match event.action {
                Action::Run => "command",
                Action::Net | Action::Listen => "address",
                Action::Http => "URL",
                Action::Push => "ref",
                _ => "path",
            };
            answers.push(("p", Answer::Target));
            target_choice = format!("p this {target_kind} for the run   ");
        }
        let legend = vec![
            format!("  y once   {target_choice}r this rule for the run"),
            "  n no     x no to this rule for the run".into(),
        ];
        let keys = answers.into_iter().map(|(key, answer)| (key, PromptAction::Answer(answer)));
        let page_key = (!diff_lines.is_empty()).then_some(("d", PromptAction::NextPage));
        Self { header, diff_lines, legend, keys: keys.chain(page_key).collect() }
    }

    /// Returns at least one page. Each repeats the question, and has as much of the diff as fits in `size`.
    pub fn split_into_pages(&self, size: ScreenSize) -> Vec<PromptPage> {
        let (question, descriptions) = self.header.split_at(1);
        let description_rows = descriptions.iter().flat_map(|line| format_description_rows(line, size.column_count));
        let header = Vec::from_iter(question.iter().cloned().chain(description_rows));
        let fixed_lines = header.iter().chain(&self.legend).map(String::as_str).chain([INPUT_LINE]);
        let fixed_row_count: usize = fixed_lines.map(|line| size.count_rows(line)).sum();
        let text_width = size.column_count.saturating_sub(GUTTER.len());
        let diff_rows = Vec::from_iter(self.diff_lines.iter().flat_map(|line| format_diff_rows(line, text_width)));
        // One row is for the page number, and one for the separator above the prompt.
        let page_row_count = size.row_count.saturating_sub(fixed_row_count + 2).max(MIN_PAGE_ROWS);
        let page_count = diff_rows.len().div_ceil(page_row_count).max(1);
        let create_page = |page_index: usize| {
            let mut lines = header.clone();
            lines.extend(diff_rows.iter().skip(page_index * page_row_count).take(page_row_count).cloned());
            if page_count > 1 {
                lines.push(format!("  d next page (this is {} of {page_count})", page_index + 1));
            }
            let row_count = fixed_row_count + lines.len() - header.len();
            lines.extend(self.legend.iter().cloned().chain([INPUT_LINE.into()]));
            PromptPage { lines, row_count }
        };
        (0..page_count).map(create_page).collect()
    }
}

/// Omits the directory of a program that is deep in a package tree, which would otherwise fill the line.
fn format_command(command: &str) -> String {
    let program = command.split(' ').next().unwrap_or_default();
    let name_offset = program.rfind('/').filter(|offset| program.starts_with('/') && *offset > MAX_DIRECTORY_LENGTH);
    compact_untrusted_text(&command[name_offset.map_or(0, |offset| offset + 1)..], 200)
}

fn find_wrapped_script(command_line: &str) -> Option<String> {
    find_wrapped_command(split_words(command_line)?.last()?).or_else(|| find_wrapped_command(command_line)).map(escape)
}

/// Wraps `line` at `width` columns, and indents its continuation rows.
fn format_description_rows(line: &str, width: usize) -> Vec<String> {
    let (first_row, remainder) = line.split_at(wrap_line(line, width)[0].len());
    let rows = wrap_line(remainder, width.saturating_sub(CONTINUATION_INDENT.len())).into_iter();
    let indented_rows = rows.filter(|row| !row.is_empty()).map(|row| format!("{CONTINUATION_INDENT}{row}"));
    [first_row.into()].into_iter().chain(indented_rows).collect()
}

/// Wraps `line`, and colours its rows if it is an addition or a deletion. A continuation row is indented.
fn format_diff_rows(line: &str, width: usize) -> Vec<String> {
    let colour = match line.as_bytes().first() {
        Some(b'+') => "\x1b[32m",
        Some(b'-') => "\x1b[31m",
        _ => "",
    };
    let format_row = |(index, row): (usize, &str)| {
        format!("{GUTTER}{colour}{}{row}\x1b[m", if index == 0 { "" } else { "\u{2026}" })
    };
    wrap_line(line, width.saturating_sub(2)).into_iter().enumerate().map(format_row).collect()
}

/// Splits `line` into rows of at most `width` columns. Every non-ASCII character counts as two.
fn wrap_line(line: &str, width: usize) -> Vec<&str> {
    let mut rows = Vec::new();
    let (mut row_start, mut row_width) = (0, 0);
    for (offset, character) in line.char_indices() {
        let character_width = if character.is_ascii() { 1 } else { 2 };
        if row_width > 0 && row_width + character_width > width {
            rows.push(&line[row_start..offset]);
            (row_start, row_width) = (offset, 0);
        }
        row_width += character_width;
    }
    rows.push(&line[row_start..]);
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launcher::test_fixtures::create_access_event;
    use crate::protocol::ask_details::AskDetails;

    #[test]
    fn long_whitespace_is_replaced_with_its_length() {
        assert_eq!(compact_untrusted_text(&format!("a  b{}c", " ".repeat(80)), 100), "a  b[80 spaces]c");
    }

    #[test]
    fn every_page_fits_the_screen_and_the_pages_have_the_whole_diff() {
        let contents = format!("{}\n", "#".repeat(200)).repeat(30);
        let change = FileChange::new("/file".as_ref(), None, Some(contents.as_bytes()));
        let event = create_access_event().with_details(AskDetails::from_files([change]));
        let pages = Prompt::new(&event, false).split_into_pages(ScreenSize { row_count: 24, column_count: 80 });
        assert!(pages.iter().all(|page| page.row_count < 24 && page.lines[0].starts_with("sandrun: allow")));
        assert_eq!(pages.iter().flat_map(|page| &page.lines).flat_map(|line| line.matches('#')).count(), 6000);
    }
}
