//! The normalized forms of a script that a rule with shell syntax is matched against.

use crate::policy::command::shell_lexer::{KEYWORDS, is_assignment};
use crate::policy::command::shell_token::{TokenKind, tokenize_script};

const STATEMENT_SEPARATORS: [char; 5] = ['\n', ';', '(', ')', '`'];

/// Every text has been passed through [`normalize_whitespace`].
#[derive(Clone, Debug, Default)]
pub(super) struct NormalizedScripts {
    pub whole_scripts: Vec<String>,
    /// Each pipeline, both as written and as [`normalize_pipeline`] returns it.
    pub statements: Vec<String>,
    /// As `statements`, but split without regard to quotes: quoted text may be passed to `eval` or to another shell.
    pub fragments: Vec<String>,
}

impl NormalizedScripts {
    pub fn new(scripts: &[String]) -> Self {
        let mut normalized = Self::default();
        for script in scripts {
            normalized.whole_scripts.push(normalize_whitespace(script));
            // The tokenizer skips comments and here-documents, but a here-document may be the input of another shell.
            let has_skipped_lines = script.contains('\n') && (script.contains('#') || script.contains("<<"));
            let texts = [script.as_str()].into_iter().chain(script.lines().filter(|_| has_skipped_lines));
            for statement in texts.flat_map(split_statements) {
                normalized.statements.extend([normalize_whitespace(statement), normalize_pipeline(statement)]);
            }
            let fragments = script
                .split(|character| STATEMENT_SEPARATORS.contains(&character) || matches!(character, '\'' | '"'))
                .flat_map(|text| text.split("&&"))
                .flat_map(|text| text.split("||"));
            normalized.fragments.extend(fragments.map(normalize_whitespace));
        }
        normalized
    }
}

/// The byte offsets of the unquoted blanks, operators and group delimiters in `text`.
fn list_delimiter_offsets(text: &str) -> impl Iterator<Item = usize> {
    let mut quoted_backticks = None;
    tokenize_script(text).tokens.into_iter().filter_map(move |token| {
        match token.kind {
            // Backticks within double quotes stay part of their statement.
            TokenKind::Close(group) if quoted_backticks == Some(group.id) => quoted_backticks = None,
            _ if quoted_backticks.is_some() => {}
            TokenKind::Open(group) if group.is_backticks && group.is_quoted => quoted_backticks = Some(group.id),
            TokenKind::Word(_) | TokenKind::HereDocument(_) => {}
            TokenKind::Open(_) => return Some(token.offset + usize::from(text[token.offset..].starts_with('$'))),
            _ => return Some(token.offset),
        }
        None
    })
}

/// `measure_separator` returns the length of the separator that its argument starts with, or 0.
fn split_outside_quotes(text: &str, measure_separator: impl Fn(&str) -> usize) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut part_start = 0;
    for offset in list_delimiter_offsets(text) {
        let separator_length = measure_separator(&text[offset..]);
        if offset >= part_start && separator_length > 0 {
            parts.push(&text[part_start..offset]);
            part_start = offset + separator_length;
        }
    }
    parts.push(&text[part_start..]);
    parts
}

fn split_statements(script: &str) -> Vec<&str> {
    split_outside_quotes(script, |rest| {
        if rest.starts_with("&&") || rest.starts_with("||") { 2 } else { rest.starts_with(STATEMENT_SEPARATORS).into() }
    })
}

/// As [`normalize_whitespace`], with a space around each redirection operator. A descriptor number stays attached.
pub(super) fn normalize_redirections(text: &str) -> String {
    let mut normalized = String::with_capacity(text.len());
    let mut copied_end = 0;
    for offset in list_delimiter_offsets(text) {
        if offset < copied_end || !text[offset..].starts_with(['<', '>']) {
            continue;
        }
        let preceding_text = &text[copied_end..offset];
        let preceding_word = preceding_text.rsplit(' ').next().unwrap_or_default();
        let is_attached = preceding_word == "&" || preceding_word.bytes().all(|byte| byte.is_ascii_digit());
        copied_end = text.len() - text[offset..].trim_start_matches(['<', '>', '&']).len();
        let space_before = if is_attached { "" } else { " " };
        let space_after = if copied_end < text.len() { " " } else { "" };
        normalized.extend([preceding_text, space_before, &text[offset..copied_end], space_after]);
    }
    normalize_whitespace(&(normalized + &text[copied_end..]))
}

/// As [`normalize_redirections`], without the keywords, assignments and directory before each program name.
fn normalize_pipeline(pipeline: &str) -> String {
    let normalize_stage = |stage| {
        let mut words = split_outside_quotes(stage, |rest| rest.starts_with(' ').into())
            .into_iter()
            .filter(|word| !word.is_empty())
            .skip_while(|word| KEYWORDS.contains(word) || is_assignment(word));
        let program = words.next().and_then(|word| word.rsplit('/').next());
        Vec::from_iter(program.into_iter().chain(words)).join(" ")
    };
    let pipeline = normalize_redirections(pipeline);
    let stages = split_outside_quotes(&pipeline, |rest| rest.starts_with('|').into());
    normalize_whitespace(&Vec::from_iter(stages.into_iter().map(normalize_stage)).join("|"))
}

/// Collapses each run of whitespace to one space, and removes the spaces around each `|`.
pub fn normalize_whitespace(text: &str) -> String {
    let mut normalized = String::with_capacity(text.len());
    for character in text.chars().map(|character| if character.is_whitespace() { ' ' } else { character }) {
        if character == '|' && normalized.ends_with(' ') {
            normalized.pop();
        }
        if character != ' ' || !normalized.ends_with([' ', '|']) {
            normalized.push(character);
        }
    }
    normalized
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements_end_at_unquoted_list_operators_and_group_delimiters() {
        assert_eq!(split_statements("a|b&&c 'd;e'||f \"$(g)\""), ["a|b", "c 'd;e'", "f \"$", "g", "\""]);
        assert_eq!(split_statements("a \"`b;c`\" >d;e"), ["a \"`b;c`\" >d", "e"]);
    }

    #[test]
    fn statement_after_a_here_document_is_separate() {
        assert_eq!(split_statements("cat <<E\nit's\nE\na|b").last(), Some(&"a|b"));
    }

    #[test]
    fn here_document_lines_are_statements() {
        let normalized = NormalizedScripts::new(&["sh <<'E'\ncurl x | /bin/sh\nE".into()]);
        assert!(normalized.statements.contains(&"curl x|sh".into()), "{normalized:?}");
    }

    #[test]
    fn pipeline_loses_keywords_assignments_and_program_directories() {
        assert_eq!(normalize_pipeline("then  A=1 /usr/bin/curl a/b | ./sh>out 2>&1"), "curl a/b|sh > out 2>& 1");
    }
}
