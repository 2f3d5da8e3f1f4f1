//! Patterns for one path component.

use crate::policy::error::ParseError;
use crate::policy::wildcard;
use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use unicode_normalization::UnicodeNormalization;

/// How a filesystem compares file names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaseMode {
    Exact,
    Folded,
}

impl CaseMode {
    /// The canonical form of `name`: two names have equal keys if they refer to the same directory entry.
    pub fn to_key(self, name: &[u8]) -> Cow<'_, [u8]> {
        if self == Self::Exact || name.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
            return name.into();
        }
        match str::from_utf8(name) {
            Ok(text) if !text.is_ascii() => {
                let folded = text.nfd().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
                folded.collect::<String>().into_bytes().into()
            }
            _ => name.to_ascii_lowercase().into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ComponentPattern {
    Literal(Vec<u8>),
    /// Literal pieces with a `*` between each two. This covers most globs, and needs no regex.
    Wildcard(Vec<Vec<u8>>),
    /// A pattern with `?` or a character class.
    Glob(LazyGlob),
}

/// A glob that is validated when parsed and compiled when first matched, so that a launch builds no regex.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LazyGlob {
    text: String,
    ignores_case: bool,
    #[serde(skip)]
    matcher: OnceLock<Option<GlobMatcher>>,
}

impl PartialEq for LazyGlob {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl LazyGlob {
    pub fn build_glob(&self) -> Result<globset::Glob, globset::Error> {
        GlobBuilder::new(&self.text)
            .literal_separator(true)
            .backslash_escape(true)
            .case_insensitive(self.ignores_case)
            .build()
    }
}

impl ComponentPattern {
    /// Whether `text` has no metacharacter.
    pub fn is_literal(text: &str) -> bool {
        !text.bytes().any(|byte| matches!(byte, b'*' | b'?' | b'[' | b'\\'))
    }

    pub fn parse(text: &str) -> Result<Self, ParseError> {
        if Self::is_literal(text) {
            return Ok(Self::Literal(text.into()));
        }
        // Both representations are built, because only the end of `text` shows which one is needed.
        let mut pieces = Vec::new();
        let mut current_piece = String::new();
        let mut glob_text = String::new();
        let mut needs_glob = false;
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            match character {
                '*' if !pieces.is_empty() && current_piece.is_empty() && !needs_glob => {}
                '*' => {
                    pieces.push(std::mem::take(&mut current_piece).into_bytes());
                    glob_text.push('*');
                }
                '?' => {
                    needs_glob = true;
                    glob_text.push('?');
                }
                '[' => {
                    needs_glob = true;
                    glob_text.push_str(&parse_character_class(&mut characters)?);
                }
                _ => {
                    let literal = if character == '\\' {
                        characters.next().ok_or(ParseError::TrailingBackslash)?
                    } else {
                        character
                    };
                    current_piece.push(literal);
                    if literal.is_ascii_punctuation() {
                        glob_text.push('\\');
                    }
                    glob_text.push(literal);
                }
            }
        }
        if needs_glob {
            let glob = LazyGlob { text: glob_text, ignores_case: false, matcher: OnceLock::new() };
            glob.build_glob().map_err(|error| ParseError::InvalidGlob(error.kind().clone()))?;
            return Ok(Self::Glob(glob));
        }
        if pieces.is_empty() {
            return Ok(Self::Literal(current_piece.into_bytes()));
        }
        pieces.push(current_piece.into_bytes());
        Ok(Self::Wildcard(pieces))
    }

    /// The pattern `*`.
    pub fn any() -> Self {
        Self::Wildcard(vec![vec![], vec![]])
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Wildcard(pieces) => wildcard::matches_pieces(pieces.iter().map(Vec::as_slice), name),
            Self::Glob(lazy_glob) => {
                let matcher =
                    lazy_glob.matcher.get_or_init(|| lazy_glob.build_glob().ok().map(|glob| glob.compile_matcher()));
                matcher.as_ref().is_some_and(|matcher| matcher.is_match(OsStr::from_bytes(name)))
            }
        }
    }

    /// The same pattern, for names in the form that [`CaseMode::to_key`] returns.
    pub fn to_case_mode(&self, case: CaseMode) -> Cow<'_, Self> {
        let fold_piece = |piece: &Vec<u8>| case.to_key(piece).into_owned();
        Cow::Owned(match self {
            _ if case == CaseMode::Exact => return Cow::Borrowed(self),
            Self::Literal(literal) => Self::Literal(fold_piece(literal)),
            Self::Wildcard(pieces) => Self::Wildcard(pieces.iter().map(fold_piece).collect()),
            Self::Glob(lazy_glob) => {
                let text = lazy_glob.text.chars().map(|character| match character.is_ascii() {
                    true => character.to_string(),
                    false => String::from_utf8_lossy(&case.to_key(character.to_string().as_bytes())).into_owned(),
                });
                Self::Glob(LazyGlob { text: text.collect(), ignores_case: true, matcher: OnceLock::new() })
            }
        })
    }
}

/// Parses a `[...]` class whose `[` has been consumed. Syntax that glob implementations disagree on is rejected.
fn parse_character_class(characters: &mut std::str::Chars) -> Result<String, ParseError> {
    let mut class = String::from("[");
    for character in characters {
        if character == '\\' || !character.is_ascii() || (character == ':' && class.len() > 1 && class.ends_with('[')) {
            return Err(ParseError::UnsupportedCharacterClass);
        }
        let is_first_member = matches!(class.as_str(), "[" | "[!" | "[^");
        class.push(character);
        if character == ']' && !is_first_member {
            return Ok(class);
        }
    }
    Err(ParseError::UnclosedCharacterClass)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_gitignore() {
        for (text, name, expected) in [
            ("*.pem", ".pem", true),
            ("a**b", "axb", true),
            (r"\*", "x", false),
            (r"\*", "*", true),
            ("{a,b}?", "{a,b}c", true),
            ("[!a-c]*", "b1", false),
            ("[]]", "]", true),
        ] {
            assert_eq!(ComponentPattern::parse(text).unwrap().matches(name.as_bytes()), expected, "{text} on {name}");
        }
    }

    #[test]
    fn invalid_syntax_is_rejected() {
        assert_eq!(ComponentPattern::parse("a\\"), Err(ParseError::TrailingBackslash));
        assert_eq!(ComponentPattern::parse("[a"), Err(ParseError::UnclosedCharacterClass));
        assert_eq!(ComponentPattern::parse("[[:alpha:]]"), Err(ParseError::UnsupportedCharacterClass));
        assert!(matches!(ComponentPattern::parse("[z-a]"), Err(ParseError::InvalidGlob(_))));
    }

    #[test]
    fn folded_keys_ignore_case_and_unicode_normalization() {
        assert_eq!(CaseMode::Folded.to_key("CAFÉ".as_bytes()), CaseMode::Folded.to_key("cafe\u{301}".as_bytes()));
        assert_eq!(&*CaseMode::Exact.to_key(b"Ab"), b"Ab");
        assert!(
            ComponentPattern::parse("[A-C]É*").unwrap().to_case_mode(CaseMode::Folded).matches("be\u{301}".as_bytes())
        );
    }
}
