//! The tokenizer for variable references: `$NAME`, `${NAME}` and `${NAME:-default}`.
//!
//! What a reference expands to, and which references are errors, is up to the caller's lookup function.

use std::ffi::{OsStr, OsString};

/// Which references the tokenizer recognizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `${...}`, `$NAME`, and special parameters such as `$1` and `$@`.
    Shell,
    /// Only `${...}`; any other `$` is literal text.
    BracedOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReferenceForm {
    /// `$NAME`
    Bare,
    /// `${...}`
    Braced,
    /// A `${` without a matching `}`. The reference consists of these two characters.
    Unclosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference<'a> {
    /// The whole reference, including `$` and braces.
    pub source: &'a str,
    /// The name of a bare reference, or the text between the braces.
    pub body: &'a str,
    pub form: ReferenceForm,
}

impl<'a> Reference<'a> {
    /// Parses the reference that `text` starts with, if any.
    pub fn parse_prefix(text: &'a str) -> Option<Self> {
        let after_dollar = text.strip_prefix('$')?;
        let (body, delimiter_length, form) = match find_braced(after_dollar) {
            Some(body) => (body, "${}".len(), ReferenceForm::Braced),
            None if after_dollar.starts_with('{') => ("", "${".len(), ReferenceForm::Unclosed),
            None => (Some(parse_name(after_dollar)).filter(|name| !name.is_empty())?, "$".len(), ReferenceForm::Bare),
        };
        Some(Self { source: &text[..body.len() + delimiter_length], body, form })
    }

    /// The variable name at the start of `body`.
    pub fn name(&self) -> &'a str {
        parse_name(self.body)
    }

    /// The rest of `body`, such as `:-default` or `%/*`.
    pub fn modifier(&self) -> &'a str {
        &self.body[self.name().len()..]
    }
}

/// The text between the `{` that `text` starts with and its matching `}`.
pub fn find_braced(text: &str) -> Option<&str> {
    let body = text.strip_prefix('{')?;
    let mut depth = 1;
    let end = body.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })?;
    Some(&body[..end])
}

/// The variable name or one-character special parameter at the start of `text`; empty if there is neither.
fn parse_name(text: &str) -> &str {
    if text.starts_with(|character: char| character.is_ascii_digit() || "@*?#$!".contains(character)) {
        return &text[..1];
    }
    &text[..text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()]
}

/// Yields each reference with the literal text before it, and last the trailing text with no reference.
fn tokenize(text: &str, syntax: Syntax) -> impl Iterator<Item = (&str, Option<Reference<'_>>)> {
    let marker = if syntax == Syntax::Shell { "$" } else { "${" };
    let mut unread = Some(text);
    std::iter::from_fn(move || {
        let text = unread.take()?;
        for (offset, _) in text.match_indices('$').filter(|(offset, _)| text[*offset..].starts_with(marker)) {
            if let Some(reference) = Reference::parse_prefix(&text[offset..]) {
                unread = Some(&text[offset + reference.source.len()..]);
                return Some((&text[..offset], Some(reference)));
            }
        }
        Some((text, None))
    })
}

/// Replaces each reference with the result of `lookup`. Substituted values are not expanded again.
pub fn expand_to_os_string<'a, V: AsRef<OsStr>, E>(
    text: &'a str,
    syntax: Syntax,
    mut lookup: impl FnMut(Reference<'a>) -> Result<V, E>,
) -> Result<OsString, E> {
    let mut expanded = OsString::with_capacity(text.len());
    for (literal, reference) in tokenize(text, syntax) {
        expanded.push(literal);
        if let Some(reference) = reference {
            expanded.push(lookup(reference)?);
        }
    }
    Ok(expanded)
}

/// As [`expand_to_os_string`], for UTF-8 values.
pub fn expand_to_string<'a, V: AsRef<str>, E>(
    text: &'a str,
    syntax: Syntax,
    mut lookup: impl FnMut(Reference<'a>) -> Result<V, E>,
) -> Result<String, E> {
    let mut expanded = String::with_capacity(text.len());
    for (literal, reference) in tokenize(text, syntax) {
        expanded.push_str(literal);
        if let Some(reference) = reference {
            expanded.push_str(lookup(reference)?.as_ref());
        }
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStrExt;

    /// Replaces each reference with `<body>`, and fails on an unclosed one.
    fn mark_references(text: &str, syntax: Syntax) -> Result<String, ()> {
        expand_to_string(text, syntax, |reference| match reference.form {
            ReferenceForm::Unclosed => Err(()),
            _ => Ok(format!("<{}>", reference.body)),
        })
    }

    #[test]
    fn shell_syntax_expands_bare_braced_and_special_references() {
        for (text, expected) in [
            ("$A_1/${B}x", "<A_1>/<B>x"),
            ("${A:-${B}}é", "<A:-${B}>é"),
            ("$12 $@ $$A", "<1>2 <@> <$>A"),
            ("$ $/ $é a$", "$ $/ $é a$"),
            ("", ""),
        ] {
            assert_eq!(mark_references(text, Syntax::Shell).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn braced_only_syntax_leaves_other_dollar_signs() {
        assert_eq!(mark_references("$A $${B} $", Syntax::BracedOnly).as_deref(), Ok("$A $<B> $"));
    }

    #[test]
    fn unclosed_reference_is_passed_to_the_lookup() {
        assert_eq!(mark_references("a${B", Syntax::BracedOnly), Err(()));
        let sources =
            Vec::from_iter(tokenize("${A $B", Syntax::Shell).filter_map(|(_, reference)| Some(reference?.source)));
        assert_eq!(sources, ["${", "$B"]);
    }

    #[test]
    fn body_splits_into_name_and_modifier() {
        let reference = Reference::parse_prefix("${HOME:-/root}/bin").unwrap();
        assert_eq!(reference.source, "${HOME:-/root}");
        assert_eq!((reference.name(), reference.modifier()), ("HOME", ":-/root"));
    }

    #[test]
    fn values_may_be_any_bytes_and_are_not_expanded_again() {
        let expanded = expand_to_os_string("$A/x", Syntax::Shell, |_| Ok::<_, ()>(OsStr::from_bytes(b"\xff$B")));
        assert_eq!(expanded.unwrap().as_bytes(), b"\xff$B/x");
    }
}
