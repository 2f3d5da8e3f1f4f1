//! The patterns of `Bash` rules.

use crate::policy::command::invocation::Invocation;
use crate::policy::command::script::{NormalizedScripts, normalize_redirections, normalize_whitespace};
use crate::policy::command::shell_lexer::is_assignment;
use crate::policy::error::ParseError;
use crate::policy::variable::{Syntax, expand_to_string};
use crate::policy::wildcard;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::convert::Infallible;
use std::ffi::OsString;
use std::path::Path;

const SHELL_OPERATORS: [char; 5] = ['|', '&', ';', '<', '>'];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandPattern {
    /// Each variant is the literal pieces between the pattern's wildcards. The first has `~` and `$HOME` expanded; a
    /// second, if it differs, has them as written.
    pub variants: Vec<Vec<String>>,
    /// The first variant without its quotes, as a program receives its arguments. `None` if it has no quotes.
    unquoted_variant: Option<Vec<String>>,
    /// The pattern ends in ` *` or `:*`, so further arguments are optional.
    pub allows_trailing_arguments: bool,
    /// The pattern has a pipe, a redirection, a list or an assignment, so it is also matched against scripts.
    pub has_shell_syntax: bool,
    /// The pattern is from an imported settings file, and matches only agent-initiated invocations.
    pub agent_initiated_only: bool,
}

impl CommandPattern {
    /// A pattern that matches only the command line of `invocation`.
    pub fn from_exact(invocation: &Invocation) -> Self {
        Self {
            variants: vec![vec![invocation.to_command_line().trim().into()]],
            unquoted_variant: None,
            allows_trailing_arguments: false,
            has_shell_syntax: false,
            agent_initiated_only: false,
        }
    }

    /// `expand_variables` is applied to each literal piece, so a `*` in a variable's value is not a wildcard.
    pub fn parse<E: From<ParseError>>(
        text: &str,
        home: &Path,
        agent_initiated_only: bool,
        expand_variables: impl Fn(&str) -> Result<String, E>,
    ) -> Result<Self, E> {
        let text = text.replace(r"\(", "(").replace(r"\)", ")");
        let prefix = text.strip_suffix(":*").or(text.strip_suffix(" *"));
        let words = Vec::from_iter(prefix.unwrap_or(&text).split_whitespace());
        let first_word = words.first().ok_or(ParseError::EmptyCommand)?;
        let home = home.to_string_lossy();
        let written = words.join(" ");
        let expanded = Vec::from_iter(words.iter().map(|word| expand_home(word, &home))).join(" ");
        let mut variants = vec![expanded.split('*').map(&expand_variables).collect::<Result<Vec<_>, _>>()?];
        if expanded != written {
            variants.push(written.split('*').map(String::from).collect());
        }
        let unquoted = Vec::from_iter(variants[0].iter().map(|piece| piece.replace(['"', '\''], "")));
        let is_distinct = unquoted != variants[0] && unquoted.iter().any(|piece| !piece.trim().is_empty());
        Ok(Self {
            variants,
            unquoted_variant: is_distinct.then_some(unquoted),
            allows_trailing_arguments: prefix.is_some(),
            has_shell_syntax: written.contains(SHELL_OPERATORS) || is_assignment(first_word),
            agent_initiated_only,
        })
    }

    /// The only invocation that the pattern matches, or `None` if it has wildcards or shell syntax.
    pub fn build_example(&self) -> Option<Invocation> {
        let [command_line] = &self.variants[0][..] else { return None };
        if self.allows_trailing_arguments || self.has_shell_syntax {
            return None;
        }
        let words = Vec::from_iter(command_line.split(' ').map(OsString::from));
        Some(Invocation::new(&[&words[0]], &words[1..], true))
    }

    /// Matches as a deny or ask: any variant, against any part of a script.
    pub fn matches_restriction(&self, invocation: &Invocation) -> bool {
        self.matches_invocation(invocation, self.list_restriction_variants(), |pieces, scripts| {
            let has_operator = self.variants[0].iter().any(|piece| piece.contains(SHELL_OPERATORS));
            let has_redirection = pieces.iter().any(|piece| piece.contains(['<', '>']));
            let space_redirections = || Vec::from_iter(pieces.iter().map(|piece| normalize_redirections(piece)));
            self.matches_any(pieces, &scripts.whole_scripts)
                || self.matches_any(pieces, &scripts.statements)
                || has_operator && self.matches_any(pieces, &scripts.fragments)
                || has_redirection && self.matches_any(&space_redirections(), &scripts.statements)
        })
    }

    /// Matches as an allow, which must match a script as a whole.
    pub fn matches_grant(&self, invocation: &Invocation) -> bool {
        self.matches_invocation(invocation, self.variants.iter(), |pieces, scripts| {
            self.matches_any(pieces, &scripts.whole_scripts)
        })
    }

    pub fn list_restriction_variants(&self) -> impl Iterator<Item = &Vec<String>> {
        self.variants.iter().chain(&self.unquoted_variant)
    }

    fn matches_invocation<'a>(
        &self,
        invocation: &Invocation,
        mut variants: impl Iterator<Item = &'a Vec<String>>,
        matches_scripts: impl Fn(&[String], &NormalizedScripts) -> bool,
    ) -> bool {
        if self.agent_initiated_only && !invocation.is_agent_initiated {
            return false;
        }
        // `sqlite3 db "a; b"` has an operator in an argument, so shell syntax is matched against command lines too.
        variants.any(|pieces| {
            let normalize_pieces = || Vec::from_iter(pieces.iter().map(|piece| normalize_whitespace(piece)));
            self.matches_any(pieces, invocation.command_lines())
                || self.has_shell_syntax && matches_scripts(&normalize_pieces(), invocation.get_normalized_scripts())
        })
    }

    fn matches_any(&self, pieces: &[String], texts: &[String]) -> bool {
        texts.iter().any(|text| self.matches_text(pieces, text.trim()))
    }

    fn matches_text(&self, pieces: &[String], text: &str) -> bool {
        let [leading_pieces @ .., last_piece] = pieces else { return false };
        let matches_with = |trailing_pieces: &[&str]| {
            let pieces = leading_pieces.iter().map(String::as_str).chain(trailing_pieces.iter().copied());
            wildcard::matches_pieces(pieces.map(str::as_bytes), text.as_bytes())
        };
        // `ls *` matches `ls` alone, or followed by a space and any text.
        text.starts_with(&pieces[0])
            && (matches_with(&[last_piece])
                || self.allows_trailing_arguments && matches_with(&[&append_argument_separator(last_piece), ""]))
    }
}

/// `last_piece` as it appears before further arguments. Normalized text has no space after `|`.
pub fn append_argument_separator(last_piece: &str) -> Cow<'_, str> {
    if last_piece.ends_with('|') { last_piece.into() } else { format!("{last_piece} ").into() }
}

/// Expands a leading `~`, or else `$HOME` and `${HOME}`.
fn expand_home(word: &str, home: &str) -> String {
    if let Some(rest) = word.strip_prefix('~')
        && (rest.is_empty() || rest.starts_with(['/', '*']))
    {
        return format!("{home}{rest}");
    }
    let Ok(expanded) = expand_to_string::<_, Infallible>(word, Syntax::Shell, |reference| {
        Ok(if reference.body == "HOME" { home } else { reference.source })
    });
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_pattern(text: &str, agent_initiated_only: bool) -> Result<CommandPattern, ParseError> {
        CommandPattern::parse(text, "/home/u".as_ref(), agent_initiated_only, |piece| Ok(piece.into()))
    }

    fn create_invocation(words: &[&str], is_agent_initiated: bool) -> Invocation {
        Invocation::new(
            &[words[0].as_ref()],
            &Vec::from_iter(words[1..].iter().map(OsString::from)),
            is_agent_initiated,
        )
    }

    #[test]
    fn restriction_matches_arguments_home_and_script_parts() {
        for (text, words, expected) in [
            ("ls *", &["ls"][..], true),
            ("ls:*", &["/bin/ls", "-l"], true),
            ("ls *", &["lsof"], false),
            ("ls", &["ls", "-l"], false),
            ("rm -rf ~/*", &["rm", "-rf", "/home/u/x"], true),
            ("cat ${HOME}/a $HOME/b", &["cat", "/home/u/a", "/home/u/b"], true),
            ("curl * | sh", &["bash", "-c", "cd x && curl y|/bin/sh"], true),
            ("curl * | sh", &["bash", "-c", "curl y | shasum"], false),
            ("echo * > f", &["sh", "-c", "a; echo b>f"], true),
        ] {
            let pattern = parse_pattern(text, false).unwrap();
            assert_eq!(pattern.matches_restriction(&create_invocation(words, true)), expected, "{text} on {words:?}");
        }
    }

    #[test]
    fn grant_matches_neither_script_parts_nor_unquoted_variants() {
        for (text, words, is_granted) in [
            ("a | b", &["sh", "-c", "a|b"][..], true),
            ("a | b", &["sh", "-c", "a | b; c | b"], false),
            ("CI=1 make", &["sh", "-c", "c | b; CI=1 make"], false),
            ("a -m \"*\"", &["a", "-m", "x", "--force"], false),
        ] {
            let pattern = parse_pattern(text, false).unwrap();
            let invocation = create_invocation(words, true);
            assert!(pattern.matches_restriction(&invocation), "{text} on {words:?}");
            assert_eq!(pattern.matches_grant(&invocation), is_granted, "{text} on {words:?}");
        }
    }

    #[test]
    fn imported_pattern_matches_only_agent_initiated_invocations() {
        let pattern = parse_pattern("rm *", true).unwrap();
        assert!(pattern.matches_restriction(&create_invocation(&["rm", "x"], true)));
        assert!(!pattern.matches_restriction(&create_invocation(&["rm", "x"], false)));
    }

    #[test]
    fn empty_command_is_rejected() {
        assert_eq!(parse_pattern(" :*", false), Err(ParseError::EmptyCommand));
    }
}
