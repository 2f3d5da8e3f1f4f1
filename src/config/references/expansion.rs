//! Expands a shell word without running anything. No condition is evaluated, so a word has a set of possible values.

use super::limits::SearchLimits;
use super::scope::{PossibleValues, ShellVariables};
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::policy::variable::{Reference, ReferenceForm, find_braced};
use crate::policy::wildcard;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// A placeholder byte for text that is only known at run time. No path contains a NUL.
pub(super) const UNKNOWN: u8 = 0;
const MAX_VALUE_COUNT: usize = 16;
const MAX_VALUE_LENGTH: usize = libc::PATH_MAX as usize;

pub(super) fn create_unknown_value() -> PossibleValues {
    vec![OsString::from_vec(vec![UNKNOWN])]
}

/// Appends each new element of `added` to `values`, within `MAX_VALUE_COUNT` and `MAX_VALUE_LENGTH`.
pub(super) fn merge_values(values: &mut PossibleValues, added: impl IntoIterator<Item = OsString>) {
    for value in added {
        if values.len() < MAX_VALUE_COUNT && value.len() <= MAX_VALUE_LENGTH && !values.contains(&value) {
            values.push(value);
        }
    }
}

pub(super) struct WordExpander<'a> {
    variables: &'a ShellVariables,
    env: &'a Environment,
    run_paths: &'a RunPaths,
    limits: &'a SearchLimits,
}

impl<'a> WordExpander<'a> {
    pub fn new(
        variables: &'a ShellVariables,
        env: &'a Environment,
        run_paths: &'a RunPaths,
        limits: &'a SearchLimits,
    ) -> Self {
        Self { variables, env, run_paths, limits }
    }

    /// Expands `~`, variables and one `{a,b}` list. Wildcards are left to the caller.
    pub fn expand_word(&self, word: &str) -> PossibleValues {
        if word.len() > MAX_VALUE_LENGTH {
            return create_unknown_value();
        }
        let (mut values, mut rest) = match word.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => (vec![self.run_paths.home.clone().into()], rest),
            _ => (vec![OsString::new()], word),
        };
        while !rest.is_empty() {
            if self.limits.is_cpu_time_exceeded() {
                return create_unknown_value();
            }
            let (parts, length) = self.expand_prefix(rest);
            rest = &rest[length..];
            if let ([value], [part]) = (&mut values[..], &parts[..]) {
                value.push(part);
                continue;
            }
            for prefix in std::mem::take(&mut values) {
                merge_values(&mut values, parts.iter().map(|part| OsString::from_iter([&*prefix, part])));
            }
        }
        values.retain(|value| value.len() <= MAX_VALUE_LENGTH);
        values
    }

    /// The values of the construct that `text` starts with, and its length.
    fn expand_prefix(&self, text: &str) -> (PossibleValues, usize) {
        match Reference::parse_prefix(text) {
            Some(reference @ Reference { form: ReferenceForm::Braced, .. }) => {
                return (self.expand_parameter(reference), reference.source.len());
            }
            Some(Reference { form: ReferenceForm::Bare, body, source }) => {
                return (self.get_variable(body).unwrap_or_else(create_unknown_value), source.len());
            }
            Some(Reference { form: ReferenceForm::Unclosed, .. }) | None => {}
        }
        if let Some(body) = find_braced(text).filter(|body| body.contains(',')) {
            return (body.split(',').map(OsString::from).collect(), body.len() + "{}".len());
        }
        let length = text.bytes().skip(1).position(|byte| b"${".contains(&byte)).map_or(text.len(), |index| index + 1);
        (vec![text[..length].into()], length)
    }

    pub fn get_variable(&self, name: &str) -> Option<PossibleValues> {
        let get_inherited = || match name {
            "HOME" => Some(self.run_paths.home.as_os_str()),
            "XDG_CONFIG_HOME" => Some(self.run_paths.config.as_os_str()),
            _ => self.env.get(name).filter(|value| !value.is_empty()),
        };
        self.variables.get(name).cloned().or_else(|| Some(vec![get_inherited()?.into()]))
    }

    /// Expands `${NAME}`, with a default value or a prefix or suffix removal. Any other modifier gives an unknown
    /// value.
    fn expand_parameter(&self, reference: Reference) -> PossibleValues {
        let values = self.get_variable(reference.name());
        let modifier = reference.modifier().trim_start_matches("[0]");
        let get_default = |operator| modifier.trim_start_matches(':').strip_prefix(operator);
        if let Some(default) = get_default('-').or_else(|| get_default('=')) {
            let mut values = values.unwrap_or_default();
            if values.is_empty() || values.iter().any(|value| value.is_empty() || value.as_bytes().contains(&UNKNOWN)) {
                merge_values(&mut values, self.expand_word(default));
            }
            return values;
        }
        let Some(values) = values else { return create_unknown_value() };
        let pattern = modifier.trim_start_matches(['%', '#']);
        match &modifier[..modifier.len() - pattern.len()] {
            "" if modifier.is_empty() || get_default('?').is_some() => values,
            "" => create_unknown_value(),
            operator => values.iter().map(|value| trim_pattern(value.as_bytes(), operator, pattern)).collect(),
        }
    }
}

/// `operator` is `%` or `%%` for a suffix, and `#` or `##` for a prefix.
fn trim_pattern(value: &[u8], operator: &str, pattern: &str) -> OsString {
    let trim_at = |index: usize| match value.split_at(index) {
        (kept, removed) if operator.starts_with('%') => wildcard::matches(pattern, removed).then_some(kept),
        (removed, kept) => wildcard::matches(pattern, removed).then_some(kept),
    };
    let mut remainders = (0..=value.len()).filter_map(trim_at);
    let remainder = if matches!(operator, "#" | "%%") { remainders.next() } else { remainders.next_back() };
    OsString::from_vec(remainder.unwrap_or(value).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_operator_trims_the_shortest_match_and_double_the_longest() {
        for (operator, pattern, expected) in
            [("%", "/*", "a/b"), ("%%", "/*", "a"), ("#", "*/", "b/c"), ("##", "*/", "c"), ("#", "x", "a/b/c")]
        {
            assert_eq!(trim_pattern(b"a/b/c", operator, pattern), expected, "{operator}{pattern}");
        }
    }
}
