//! A filter on file names that excludes nearly every path from redaction without a walk of the trie.

use crate::config::redaction;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::Segment;
use crate::policy::{CaseMode, Policy};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The last two bytes of a case-folded name.
type NameSuffix = [u8; 2];

/// The last components of the redaction patterns, case-folded.
pub struct RedactedNames {
    patterns: Vec<ComponentPattern>,
    /// True at the hash of the suffix of every name that `patterns` matches.
    suffix_table: [bool; 256],
}

fn hash_suffix([first, last]: NameSuffix) -> usize {
    usize::from(first.to_ascii_lowercase().wrapping_mul(37).wrapping_add(last.to_ascii_lowercase()))
}

fn get_literal_suffix(pattern: &ComponentPattern) -> Option<NameSuffix> {
    match pattern {
        ComponentPattern::Literal(literal) => literal.last_chunk().copied(),
        ComponentPattern::Wildcard(pieces) => pieces.last()?.last_chunk().copied(),
        ComponentPattern::Glob(_) => None,
    }
}

impl RedactedNames {
    pub fn new(policy: &Policy) -> Self {
        Self::from_patterns(policy.iter_chain().flat_map(redaction::list_patterns).map(|pattern| {
            match pattern.segments.last() {
                Some(Segment::Component(name)) => name.clone(),
                Some(_) => ComponentPattern::any(),
                None => ComponentPattern::Literal(pattern.root.file_name().unwrap_or_default().as_bytes().into()),
            }
        }))
    }

    fn from_patterns(exact_patterns: impl Iterator<Item = ComponentPattern>) -> Self {
        let mut patterns = Vec::new();
        for pattern in exact_patterns {
            let pattern = pattern.to_case_mode(CaseMode::Folded).into_owned();
            if !patterns.contains(&pattern) {
                patterns.push(pattern);
            }
        }
        let mut suffix_table = [false; _];
        for pattern in &patterns {
            match get_literal_suffix(pattern) {
                Some(suffix) => suffix_table[hash_suffix(suffix)] = true,
                None => suffix_table.fill(true),
            }
        }
        Self { patterns, suffix_table }
    }

    pub fn may_match(&self, path: &Path) -> bool {
        self.may_match_name(path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default())
    }

    #[inline]
    pub fn may_match_name(&self, name: &[u8]) -> bool {
        // Folding an ASCII name only lowercases it, so its suffix is known without an allocation.
        let is_excluded = name.last_chunk().is_some_and(|suffix| !self.suffix_table[hash_suffix(*suffix)]);
        !(is_excluded && name.is_ascii()) && self.matches_pattern(name)
    }

    #[inline(never)]
    fn matches_pattern(&self, name: &[u8]) -> bool {
        let folded_name = CaseMode::Folded.to_key(name);
        self.patterns.iter().any(|pattern| pattern.matches(&folded_name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffix_filter_never_excludes_a_matching_name() {
        let create_filter = |texts: &[&str]| {
            RedactedNames::from_patterns(texts.iter().map(|text| ComponentPattern::parse(text).unwrap()))
        };
        let filter = create_filter(&["Config", "*.sh", "hook"]);
        for path in ["/a/config", "/a/CONFIG", "/a/b.SH", "/a/hoo\u{212a}"] {
            assert!(filter.may_match(path.as_ref()), "{path}");
        }
        for path in ["/config/a.rs", "/a/flash", "/a/h"] {
            assert!(!filter.may_match(path.as_ref()), "{path}");
        }
        assert!(create_filter(&["config", "env*"]).may_match("/a/env.local".as_ref()));
    }
}
