//! Views of a script's tokens: words, simple commands, redirection targets and execution steps.

use crate::policy::command::shell_token::{
    Group, Token, TokenKind, Word, WordRole, tokenize_here_document, tokenize_script,
};
use crate::text;

/// The placeholder for a command substitution in a word.
pub const SUBSTITUTION: &str = "$(...)";

/// The reserved words that can precede a simple command.
pub(super) const KEYWORDS: [&str; 10] = ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "}"];

/// One step of a script, in execution order.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// A simple command without keywords, quotes or redirections. A substitution in a word is a variable reference.
    Command(Vec<String>),
    EnterSubshell,
    /// Holds the name of the variable that represents the subshell's output.
    LeaveSubshell(String),
}

#[derive(Default)]
pub(super) struct ParsedScript<'a> {
    /// The words of each simple command, without keywords or redirections. A substitution precedes its outer command.
    pub commands: Vec<Vec<String>>,
    /// The bodies of the here-documents that can run substitutions.
    pub here_documents: Vec<&'a str>,
}

pub(super) fn parse_script(script: &str) -> ParsedScript<'_> {
    collect_commands(tokenize_script(script).tokens)
}

/// Finds the commands of the substitutions in a here-document.
pub(super) fn parse_here_document(body: &str) -> ParsedScript<'_> {
    collect_commands(tokenize_here_document(body).tokens)
}

fn collect_commands(tokens: Vec<Token<'_>>) -> ParsedScript<'_> {
    let mut parsed = ParsedScript::default();
    let mut stack = CommandStack::default();
    for token in tokens {
        match token.kind {
            TokenKind::Word(word) if word.role == WordRole::Argument => {
                // Backticks count as expanding to nothing, so that a program name after them is still matched.
                let text = render_word(&word, |group| if group.is_backticks { "" } else { SUBSTITUTION });
                if !text.is_empty() || word.is_quoted {
                    stack.words.push(text);
                }
            }
            TokenKind::Separator | TokenKind::UnmatchedParenthesis => parsed.commands.extend(stack.take_command()),
            TokenKind::Open(group) => stack.enter_group(group),
            TokenKind::Close(_) => {
                parsed.commands.extend(stack.take_command());
                stack.leave_group();
            }
            TokenKind::HereDocument(body) => parsed.here_documents.push(body),
            TokenKind::Word(_) | TokenKind::Blank | TokenKind::Redirection => {}
        }
    }
    parsed.commands.extend(stack.take_command());
    parsed
}

pub fn read_steps(script: &str) -> Vec<Step> {
    let format_output_variable = |group: Group| format!("sandrun_output_{}", group.id);
    let take_step = |stack: &mut CommandStack| stack.take_command().filter(|_| !stack.is_arithmetic).map(Step::Command);
    let mut steps = Vec::new();
    let mut stack = CommandStack::default();
    for token in tokenize_script(script).tokens {
        match token.kind {
            TokenKind::Word(word) if word.role != WordRole::Argument => {}
            TokenKind::Word(word) if word.substitutions.is_empty() => stack.words.push(word.text),
            TokenKind::Word(word) => {
                stack.words.push(render_word(&word, |group| format!("${{{}}}", format_output_variable(group))));
            }
            TokenKind::Separator => steps.extend(take_step(&mut stack)),
            // The words before it are a `case` pattern, not a command.
            TokenKind::UnmatchedParenthesis => stack.words.clear(),
            TokenKind::Open(group) => {
                steps.push(Step::EnterSubshell);
                stack.enter_group(group);
            }
            TokenKind::Close(group) => {
                steps.extend(take_step(&mut stack));
                steps.push(Step::LeaveSubshell(format_output_variable(group)));
                stack.leave_group();
            }
            TokenKind::Blank | TokenKind::Redirection | TokenKind::HereDocument(_) => {}
        }
    }
    steps.extend(take_step(&mut stack));
    steps
}

/// The targets of the output redirections in `script` itself, not in a script that it passes to another shell.
pub fn list_output_targets(script: &str) -> Vec<String> {
    let targets = filter_words(tokenize_script(script).tokens).filter(|word| word.role == WordRole::OutputTarget);
    targets.map(|word| render_word(&word, |_| SUBSTITUTION)).collect()
}

/// Every word of `line` without its quotes, or `None` if a quote is not closed. Operators separate words.
pub fn split_words(line: &str) -> Option<Vec<String>> {
    let script = tokenize_script(line);
    let words = filter_words(script.tokens).map(|word| render_word(&word, |_| SUBSTITUTION));
    (!script.has_open_quote).then(|| words.collect())
}

/// Quotes `words` into a line that [`split_words`] splits into the same words.
pub fn join_words(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(words.into_iter().map(|word| format!("'{}'", text::escape_single_quotes(word.as_ref())))).join(" ")
}

pub fn has_open_quote(script: &str) -> bool {
    tokenize_script(script).has_open_quote
}

/// Whether `word` has the form `NAME=value`.
pub fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| {
        !name.is_empty() && name.chars().all(|character| character.is_alphanumeric() || character == '_')
    })
}

fn filter_words(tokens: Vec<Token<'_>>) -> impl Iterator<Item = Word> {
    tokens.into_iter().filter_map(|token| if let TokenKind::Word(word) = token.kind { Some(word) } else { None })
}

/// The text of `word`, with a placeholder at the position of each substitution.
fn render_word<P: AsRef<str>>(word: &Word, format_placeholder: impl Fn(Group) -> P) -> String {
    let mut rendered = String::with_capacity(word.text.len());
    let mut copied_end = 0;
    for &(offset, group) in &word.substitutions {
        rendered.extend([&word.text[copied_end..offset], format_placeholder(group).as_ref()]);
        copied_end = offset;
    }
    rendered + &word.text[copied_end..]
}

/// The command being read, and the outer commands that a group has interrupted.
#[derive(Default)]
struct CommandStack {
    words: Vec<String>,
    is_arithmetic: bool,
    /// The `words` and `is_arithmetic` of each outer command.
    suspended: Vec<(Vec<String>, bool)>,
}

impl CommandStack {
    fn enter_group(&mut self, group: Group) {
        self.suspended.push((std::mem::take(&mut self.words), self.is_arithmetic));
        self.is_arithmetic = group.is_arithmetic;
    }

    fn leave_group(&mut self) {
        (self.words, self.is_arithmetic) = self.suspended.pop().unwrap_or_default();
    }

    /// Ends the current command, and returns its words unless it has only keywords.
    fn take_command(&mut self) -> Option<Vec<String>> {
        let mut words = std::mem::take(&mut self.words);
        words.drain(..words.len() - skip_keywords(&words).len());
        (!words.is_empty()).then_some(words)
    }
}

fn skip_keywords(mut words: &[String]) -> &[String] {
    let is_keyword = |word: &String| KEYWORDS.contains(&word.as_str());
    loop {
        words = match words {
            [first, _function_name, rest @ ..] if first == "function" => rest,
            [first, rest @ ..] if is_keyword(first) || first == "time" && rest.first().is_some_and(is_keyword) => rest,
            _ => return words,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join_commands(parsed: ParsedScript) -> Vec<String> {
        parsed.commands.iter().map(|words| words.join(" ")).collect()
    }

    #[test]
    fn commands_are_found_in_lists_and_substitutions_but_not_in_quoted_text() {
        for (script, expected) in [
            ("a 1 && b '2;3' | c 2>&1 >out; d &", vec!["a 1", "b 2;3", "c", "d"]),
            ("a \"x $(b 1) y\" `c`", vec!["b 1", "c", "a x $(...) y"]),
            ("cat <<'END' >f\nrm -rf x\nEND\nb # rm x", vec!["cat", "b"]),
            ("a -m \"$(cat <<END\nit's (not) run\nEND\n)\"; b", vec!["cat", "a -m $(...)", "b"]),
            ("(a; b) && diff <(c) d\\ e", vec!["a", "b", "c", "diff d e"]),
            ("a $((1<<2))\nb $'it\\'s'; c", vec!["1<<2", "a $(...)", "b it's", "c"]),
            ("a \"$(b", vec!["b", "a $(...)"]),
            ("if ! a; then `b` c; fi", vec!["a", "b", "c", "fi"]),
        ] {
            assert_eq!(join_commands(parse_script(script)), expected, "{script}");
        }
    }

    #[test]
    fn here_document_yields_only_the_commands_of_its_substitutions() {
        assert_eq!(join_commands(parse_here_document("a; 'b' \"$(c 1)\" `d`")), ["c 1", "d"]);
    }

    #[test]
    fn steps_link_a_substitution_to_its_subshell() {
        let steps = read_steps("cd \"$(dirname x)/lib\" >log");
        let [Step::EnterSubshell, Step::Command(inner), Step::LeaveSubshell(variable), Step::Command(outer)] =
            &steps[..]
        else {
            panic!("unexpected steps: {steps:?}");
        };
        assert_eq!(inner, &["dirname", "x"]);
        assert_eq!(outer, &["cd", &format!("${{{variable}}}/lib")]);
    }

    #[test]
    fn steps_omit_case_patterns_and_arithmetic() {
        let steps = read_steps("pattern) a;; ((n > 1))");
        let commands = Vec::from_iter(steps.iter().filter(|step| matches!(step, Step::Command(_))));
        assert_eq!(commands, [&Step::Command(vec!["a".into()])]);
    }

    #[test]
    fn output_targets_include_substitution_placeholders() {
        assert_eq!(list_output_targets("a <in >'x y' 2>&1; b >>`c`.log '>no'"), ["x y", "$(...).log"]);
    }

    #[test]
    fn split_words_follows_posix_quoting() {
        assert_eq!(split_words(r#"'a.b'='c d' "e\f\"" g\ h '' # i"#).unwrap(), ["a.b=c d", r#"e\f""#, "g h", ""]);
        assert_eq!(split_words("a 'b"), None);
        assert_eq!(split_words("a \"b"), None);
    }

    #[test]
    fn joined_words_split_into_the_same_words() {
        let words = ["it's", "", "$(a) `b`", "#c;\n", "\\"];
        assert_eq!(split_words(&join_words(words)).unwrap(), words);
    }
}
