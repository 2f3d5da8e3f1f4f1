//! Translates patterns to the byte regexes from which automata are built.

use crate::policy::path::component::ComponentPattern;
use std::collections::BTreeMap;

const EMPTY_LANGUAGE: &str = r"[^\x00-\xff]";

pub fn escape_literal(text: impl AsRef<[u8]>) -> String {
    let escape_byte =
        |byte: &u8| if byte.is_ascii_alphanumeric() { char::from(*byte).into() } else { format!(r"\x{byte:02x}") };
    text.as_ref().iter().map(escape_byte).collect()
}

/// Joins literal pieces with `.*`.
pub fn join_pieces(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    Vec::from_iter(pieces.into_iter().map(escape_literal)).join(".*")
}

/// Translates a pattern whose only metacharacter is `*`.
pub fn translate_wildcard(pattern: &str) -> String {
    join_pieces(pattern.split('*'))
}

pub fn translate_component(pattern: &ComponentPattern) -> String {
    match pattern {
        ComponentPattern::Literal(text) => escape_literal(text),
        ComponentPattern::Wildcard(pieces) => join_pieces(pieces),
        ComponentPattern::Glob(lazy_glob) => {
            let regex = lazy_glob.build_glob().map(|glob| glob.regex().to_owned()).unwrap_or_default();
            let unanchored = regex.strip_prefix("(?-u)^").and_then(|regex| regex.strip_suffix('$'));
            format!("(?:{})", unanchored.unwrap_or(&regex))
        }
    }
}

/// Factors out a leading and a trailing `.*`; otherwise the DFA would need a state for each subset of `alternatives`.
pub fn build_union(alternatives: impl IntoIterator<Item = String>) -> String {
    let mut infixes_by_affixes: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for alternative in alternatives {
        let (prefix, rest) = alternative.strip_prefix(".*").map_or(("", &*alternative), |rest| (".*", rest));
        let (suffix, infix) = rest.strip_suffix(".*").map_or(("", rest), |infix| (".*", infix));
        infixes_by_affixes.entry((prefix, suffix)).or_default().push(infix.into());
    }
    let groups = infixes_by_affixes
        .into_iter()
        .map(|((prefix, suffix), infixes)| format!("{prefix}(?:{}){suffix}", infixes.join("|")));
    groups.reduce(|union, group| format!("{union}|{group}")).unwrap_or_else(|| EMPTY_LANGUAGE.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn union_factors_out_leading_and_trailing_wildcards() {
        assert_eq!(build_union(["*a*", "c.", "*b*"].map(translate_wildcard)), r"(?:c\x2e)|.*(?:a|b).*");
    }
}
