//! Warnings for rules that are valid but likely to be a mistake.

use super::rule_parser::{is_variable_name, trim_pattern};
use crate::policy::RuleSubject;
use crate::text::needs_escaping;

const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];

struct PatternCheck {
    is_suspicious: fn(&str) -> bool,
    /// Printed after the text of the rule.
    warning: &'static str,
}

const STRAY_SPACE_CHECK: PatternCheck = PatternCheck {
    is_suspicious: |pattern| [" *", " /", "* ", "/ ", " .*"].iter().any(|fragment| pattern.contains(fragment)),
    warning: "has a space inside the pattern, and matches only names with that space",
};

const OTHER_CHECKS: [PatternCheck; 8] = [
    PatternCheck {
        is_suspicious: |pattern| pattern.split('{').skip(1).any(|suffix| suffix.contains(',') && suffix.contains('}')),
        warning: "has braces, which are matched literally; write one rule for each alternative",
    },
    PatternCheck {
        is_suspicious: |pattern| pattern.starts_with(QUOTES) && pattern.ends_with(QUOTES),
        warning: "has quotes, and matches only names with those quotes",
    },
    PatternCheck {
        is_suspicious: |pattern| {
            let is_ordinary = |character: char| character.is_ascii_alphanumeric() || character == '.';
            pattern.split('\\').skip(1).any(|suffix| suffix.starts_with(is_ordinary))
        },
        warning: "has a backslash, which is not a path separator; write `/`",
    },
    PatternCheck {
        is_suspicious: |pattern| pattern.matches(',').count() > pattern.matches("\\,").count(),
        warning: "has a comma, and matches only names with that comma; write one rule for each path",
    },
    PatternCheck {
        is_suspicious: |pattern| pattern.matches('(').count() != pattern.matches(')').count(),
        warning: "has an unbalanced parenthesis, and matches only names with that parenthesis",
    },
    PatternCheck {
        is_suspicious: |pattern| {
            pattern.split('/').any(|component| component.strip_prefix('$').is_some_and(is_variable_name))
        },
        warning: "has a `$NAME`, which is not expanded; write `${NAME}` and pass --var",
    },
    PatternCheck {
        is_suspicious: |pattern| pattern.split('/').any(|component| component != "**" && component.contains("**")),
        warning: "has a `**` inside a path component, where it means `*`; make it a whole component, as in `a/**/*.pem`",
    },
    PatternCheck {
        is_suspicious: |pattern| pattern.ends_with(":*"),
        warning: "ends in `:*`, which is for commands, and matches only names with that colon",
    },
];

/// Returns the first warning for the rule with `rule_text` and `subject`, to be printed after that text.
pub(super) fn find_rule_warning(rule_text: &str, subject: &RuleSubject, is_imported_allow: bool) -> Option<String> {
    let is_path_rule = matches!(subject, RuleSubject::Path { .. });
    if is_path_rule && let Some(warning) = find_pattern_warning(rule_text, is_imported_allow) {
        return Some(warning.into());
    }
    if is_imported_allow {
        return None;
    }
    let is_invisible = |character: &char| match character {
        ' ' => false,
        // These separate the words of a command, but are literal in a path.
        '\t' | '\n' => is_path_rule,
        _ => character.is_whitespace() || needs_escaping(*character),
    };
    let (tool, argument) = rule_text.split_once('(').unwrap_or((rule_text, ""));
    let argument = trim_pattern(argument.strip_suffix(')').unwrap_or(argument));
    let code_point = u32::from(tool.trim_end().chars().chain(argument.chars()).find(is_invisible)?);
    Some(format!("has the invisible character U+{code_point:04X}, and matches only text with that character"))
}

/// Returns the first warning for the path rule `rule_text`. An imported allow is checked only for stray spaces: the
/// other tool may have generated it, and at worst it grants too little.
pub fn find_pattern_warning(rule_text: &str, is_imported_allow: bool) -> Option<&'static str> {
    let pattern = trim_pattern(rule_text.trim().split_once('(')?.1.strip_suffix(')')?);
    let other_checks = if is_imported_allow { &[][..] } else { &OTHER_CHECKS };
    let mut checks = std::iter::once(&STRAY_SPACE_CHECK).chain(other_checks);
    checks.find(|check| (check.is_suspicious)(pattern)).map(|check| check.warning)
}
