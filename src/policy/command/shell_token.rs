//! The tokenizer behind every reading of shell text. It accepts any input and expands nothing.

use std::iter::Peekable;
use std::str::CharIndices;

#[derive(Debug, PartialEq)]
pub struct Token<'a> {
    /// The byte offset of the character that produced the token. For a word, that is the character after it.
    pub offset: usize,
    pub kind: TokenKind<'a>,
}

#[derive(Debug, PartialEq)]
pub enum TokenKind<'a> {
    /// A word follows the tokens of the substitutions that it contains.
    Word(Word),
    /// Unquoted whitespace other than a newline.
    Blank,
    /// An unquoted `;`, `&`, `|` or newline. `&&` and `||` are two tokens.
    Separator,
    /// An operator such as `>>`, `>&` or `<<-`.
    Redirection,
    Open(Group),
    Close(Group),
    /// A `)` outside any group, such as the one after a `case` pattern.
    UnmatchedParenthesis,
    /// The body of a here-document with an unquoted delimiter, in which the shell runs substitutions.
    HereDocument(&'a str),
}

#[derive(Debug, Default, PartialEq)]
pub struct Word {
    /// Without quotes, escapes and substitutions.
    pub text: String,
    /// Each command substitution, with its byte offset in `text`.
    pub substitutions: Vec<(usize, Group)>,
    /// Some part of the word was quoted or escaped.
    pub is_quoted: bool,
    pub role: WordRole,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WordRole {
    /// A keyword, an assignment, a program or an argument.
    #[default]
    Argument,
    /// The file of an output redirection.
    OutputTarget,
    /// The operand of any other redirection: an input file, a descriptor or a here-document delimiter.
    OtherOperand,
}

/// A subshell, a command or process substitution, or an arithmetic expression.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    /// Unique within one script.
    pub id: usize,
    pub is_backticks: bool,
    /// Within `((` and `))`, where `<<` is a shift.
    pub is_arithmetic: bool,
    /// The group was opened within double quotes.
    pub is_quoted: bool,
}

pub struct TokenizedScript<'a> {
    pub tokens: Vec<Token<'a>>,
    pub has_open_quote: bool,
}

/// Every [`TokenKind::Open`] in the result has a `Close`, at the end of `script` if the text has none.
pub fn tokenize_script(script: &str) -> TokenizedScript<'_> {
    Lexer::new(script, false).read_tokens()
}

/// Yields the tokens of the substitutions in `body`, which is like a double-quoted string that no quote ends.
pub fn tokenize_here_document(body: &str) -> TokenizedScript<'_> {
    Lexer::new(body, true).read_tokens()
}

/// The lexer's state within one group.
#[derive(Default)]
struct Frame<'a> {
    group: Group,
    word: Option<Word>,
    in_double_quotes: bool,
    /// The redirection operator whose operand is the next word.
    pending_operator: Option<&'a str>,
}

struct HereDocumentDelimiter {
    text: String,
    is_quoted: bool,
}

struct Lexer<'a> {
    script: &'a str,
    characters: Peekable<CharIndices<'a>>,
    /// The offset of the character being handled.
    offset: usize,
    is_here_document: bool,
    frame: Frame<'a>,
    outer_frames: Vec<Frame<'a>>,
    /// The here-documents whose bodies start after the current line.
    pending_delimiters: Vec<HereDocumentDelimiter>,
    output: TokenizedScript<'a>,
}

impl<'a> Lexer<'a> {
    fn new(script: &'a str, is_here_document: bool) -> Self {
        Self {
            script,
            characters: script.char_indices().peekable(),
            offset: 0,
            is_here_document,
            frame: Frame { in_double_quotes: is_here_document, ..Frame::default() },
            outer_frames: Vec::new(),
            pending_delimiters: Vec::new(),
            output: TokenizedScript { tokens: Vec::new(), has_open_quote: false },
        }
    }

    fn read_tokens(mut self) -> TokenizedScript<'a> {
        while let Some((offset, character)) = self.characters.next() {
            self.offset = offset;
            self.handle_character(character);
        }
        self.offset = self.script.len();
        self.output.has_open_quote |= self.outer_frames.iter().chain([&self.frame]).any(|frame| frame.in_double_quotes);
        while !self.outer_frames.is_empty() {
            self.close_group();
        }
        if !self.is_here_document {
            self.finish_word();
        }
        self.output
    }

    fn handle_character(&mut self, character: char) {
        match character {
            '"' if self.is_here_document && self.outer_frames.is_empty() => {}
            '\\' => self.read_escape(),
            '"' => {
                self.start_quoted_text();
                self.frame.in_double_quotes ^= true;
            }
            '$' if self.consume_character('(') => {
                let is_arithmetic = self.peek_character() == Some('(');
                self.open_substitution(Group { is_arithmetic, ..Group::default() });
            }
            '`' if self.frame.group.is_backticks => self.close_group(),
            '`' => self.open_substitution(Group { is_backticks: true, ..Group::default() }),
            _ if self.frame.in_double_quotes => self.push_character(character),
            '$' if self.consume_character('\'') => self.read_ansi_c_string(),
            '\'' => self.read_single_quoted_string(),
            '#' if self.frame.word.is_none() => while self.consume_if(|next| next != '\n').is_some() {},
            '(' => {
                let is_arithmetic = self.frame.group.is_arithmetic || self.peek_character() == Some('(');
                self.open_group(Group { is_arithmetic, ..Group::default() });
            }
            ')' => self.close_group(),
            '<' | '>' if self.frame.group.is_arithmetic => self.push_character(character),
            '<' | '>' => self.read_redirection(),
            '&' if self.peek_character() == Some('>') => self.finish_word(),
            ';' | '&' | '|' => self.push_delimiter(TokenKind::Separator),
            '\n' => {
                self.push_delimiter(TokenKind::Separator);
                self.read_here_documents();
            }
            _ if character.is_ascii_whitespace() => self.push_delimiter(TokenKind::Blank),
            _ => self.push_character(character),
        }
    }

    fn peek_character(&mut self) -> Option<char> {
        self.characters.peek().map(|(_, character)| *character)
    }

    fn peek_offset(&mut self) -> usize {
        self.characters.peek().map_or(self.script.len(), |(offset, _)| *offset)
    }

    fn consume_if(&mut self, predicate: impl FnOnce(char) -> bool) -> Option<char> {
        self.characters.next_if(|(_, character)| predicate(*character)).map(|(_, character)| character)
    }

    fn consume_character(&mut self, expected: char) -> bool {
        self.consume_if(|next| next == expected).is_some()
    }

    fn push_token(&mut self, kind: TokenKind<'a>) {
        self.output.tokens.push(Token { offset: self.offset, kind });
    }

    /// Pushes a token that ends the current word.
    fn push_delimiter(&mut self, kind: TokenKind<'a>) {
        self.finish_word();
        self.push_token(kind);
    }

    fn push_character(&mut self, character: char) {
        self.frame.word.get_or_insert_default().text.push(character);
    }

    /// Starts a word if there is none, so that `""` is an empty word.
    fn start_quoted_text(&mut self) {
        self.frame.word.get_or_insert_default().is_quoted = true;
    }

    fn finish_word(&mut self) {
        let Some(mut word) = self.frame.word.take() else { return };
        word.role = match self.frame.pending_operator.take() {
            None => WordRole::Argument,
            Some("<<" | "<<-") => {
                self.pending_delimiters
                    .push(HereDocumentDelimiter { text: word.text.clone(), is_quoted: word.is_quoted });
                WordRole::OtherOperand
            }
            Some(">&") if word.substitutions.is_empty() && word.text.parse::<u32>().is_ok() => WordRole::OtherOperand,
            Some(operator) if operator.contains('>') => WordRole::OutputTarget,
            Some(_) => WordRole::OtherOperand,
        };
        self.push_token(TokenKind::Word(word));
    }

    fn read_escape(&mut self) {
        let Some((_, escaped)) = self.characters.next().filter(|(_, next)| *next != '\n') else { return };
        self.start_quoted_text();
        // Within double quotes, a backslash before any other character is literal.
        if self.frame.in_double_quotes && !"$`\"\\".contains(escaped) {
            self.push_character('\\');
        }
        self.push_character(escaped);
    }

    fn read_single_quoted_string(&mut self) {
        self.start_quoted_text();
        while let Some(character) = self.consume_if(|next| next != '\'') {
            self.push_character(character);
        }
        self.output.has_open_quote |= !self.consume_character('\'');
    }

    /// Reads the rest of `$'...'`. An escape sequence yields the character after the backslash.
    fn read_ansi_c_string(&mut self) {
        while let Some(character) = self.consume_if(|next| next != '\'') {
            self.start_quoted_text();
            if let Some(character) = if character == '\\' { self.consume_if(|_| true) } else { Some(character) } {
                self.push_character(character);
            }
        }
        self.consume_character('\'');
    }

    fn read_redirection(&mut self) {
        // In `2>file`, the digits are a descriptor and not a word.
        self.frame
            .word
            .take_if(|word| word.substitutions.is_empty() && word.text.bytes().all(|byte| byte.is_ascii_digit()));
        self.push_delimiter(TokenKind::Redirection);
        while self.consume_if(|next| "<>&|-".contains(next)).is_some() {}
        let operator = &self.script[self.offset..self.peek_offset()];
        // `>&-` closes a descriptor, and `<(` starts a process substitution.
        let has_operand = !operator.ends_with("&-") && self.peek_character() != Some('(');
        self.frame.pending_operator = has_operand.then_some(operator);
    }

    fn read_here_documents(&mut self) {
        for delimiter in std::mem::take(&mut self.pending_delimiters) {
            let body_start = self.peek_offset();
            let mut body_end = body_start;
            while self.peek_character().is_some() {
                let line_start = self.peek_offset();
                while self.consume_if(|next| next != '\n').is_some() {}
                let line_end = self.peek_offset();
                self.offset = line_end;
                self.consume_character('\n');
                if self.script[line_start..line_end].trim() == delimiter.text {
                    break;
                }
                body_end = line_end;
            }
            if !delimiter.is_quoted {
                self.push_token(TokenKind::HereDocument(&self.script[body_start..body_end]));
            }
            // The newline after the delimiter line.
            if self.offset >= body_start && self.offset < self.script.len() {
                self.push_token(TokenKind::Separator);
            }
        }
    }

    fn open_substitution(&mut self, group: Group) {
        self.open_group(group);
        if let Some(outer_frame) = self.outer_frames.last_mut() {
            let word = outer_frame.word.get_or_insert_default();
            word.substitutions.push((word.text.len(), self.frame.group));
        }
    }

    fn open_group(&mut self, group: Group) {
        let group = Group { id: self.output.tokens.len(), is_quoted: self.frame.in_double_quotes, ..group };
        self.push_token(TokenKind::Open(group));
        self.outer_frames.push(std::mem::replace(&mut self.frame, Frame { group, ..Frame::default() }));
    }

    fn close_group(&mut self) {
        self.finish_word();
        let outer_frame = self.outer_frames.pop();
        let kind = match outer_frame {
            Some(_) => TokenKind::Close(self.frame.group),
            None => TokenKind::UnmatchedParenthesis,
        };
        self.push_token(kind);
        self.frame = outer_frame.unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_words(script: &str) -> Vec<(String, WordRole)> {
        let words = tokenize_script(script).tokens.into_iter().filter_map(|token| match token.kind {
            TokenKind::Word(word) => Some((word.text, word.role)),
            _ => None,
        });
        words.collect()
    }

    #[test]
    fn redirection_operands_are_classified() {
        let expected = [
            ("a", WordRole::Argument),
            ("in", WordRole::OtherOperand),
            ("log", WordRole::OutputTarget),
            ("1", WordRole::OtherOperand),
            ("both", WordRole::OutputTarget),
            ("b", WordRole::Argument),
        ];
        assert_eq!(list_words("a <in 2>>log 2>&1 &>both 3>&- b"), expected.map(|(text, role)| (text.into(), role)));
    }

    #[test]
    fn only_unquoted_here_documents_yield_a_body() {
        let tokens = tokenize_script("cat <<A <<'B'\n$(x)\ny\nA\n$(z)\nB\n").tokens;
        let bodies = Vec::from_iter(tokens.iter().filter(|token| matches!(token.kind, TokenKind::HereDocument(_))));
        assert_eq!(Vec::from_iter(bodies.iter().map(|token| &token.kind)), [&TokenKind::HereDocument("$(x)\ny")]);
    }

    #[test]
    fn unclosed_groups_are_closed_at_the_end_of_the_script() {
        let script = "(a \"$(b `c";
        let TokenizedScript { tokens, has_open_quote } = tokenize_script(script);
        let closes = tokens.iter().filter(|token| matches!(token.kind, TokenKind::Close(_)));
        assert_eq!(Vec::from_iter(closes.map(|token| token.offset)), [script.len(); 3]);
        assert!(has_open_quote);
    }
}
