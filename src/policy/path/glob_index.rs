//! A map from component globs to values, indexed by a substring that every match of the glob must contain.

use crate::policy::path::component::ComponentPattern;
use rustc_hash::FxHashMap;

/// The number of bytes that fit in `GlobIndexKey::packed_bytes`.
const MAX_KEY_LENGTH: usize = 8;

/// The position of a key's substring in a matching name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum AnchorKind {
    Prefix,
    Suffix,
    Infix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GlobIndexKey {
    anchor_kind: AnchorKind,
    length: u8,
    packed_bytes: u64,
}

impl GlobIndexKey {
    fn new(anchor_kind: AnchorKind, substring: &[u8]) -> Self {
        let packed_bytes = substring.iter().fold(0, |packed, &byte| packed << 8 | u64::from(byte));
        Self { anchor_kind, length: substring.len() as u8, packed_bytes }
    }

    /// The longest key of `glob`. A glob with `?` or a class gets the empty prefix, which every name has.
    fn from_glob(glob: &ComponentPattern) -> Self {
        let mut longest = Self::new(AnchorKind::Prefix, b"");
        let ComponentPattern::Wildcard(pieces) = glob else { return longest };
        for (index, piece) in pieces.iter().enumerate() {
            let length = piece.len().min(MAX_KEY_LENGTH);
            let key = match index {
                0 => Self::new(AnchorKind::Prefix, &piece[..length]),
                _ if index + 1 == pieces.len() => Self::new(AnchorKind::Suffix, &piece[piece.len() - length..]),
                _ => Self::new(AnchorKind::Infix, &piece[piece.len() - length..]),
            };
            if key.length > longest.length {
                longest = key;
            }
        }
        longest
    }
}

#[derive(Debug, Default)]
pub struct GlobIndex<V> {
    buckets: FxHashMap<GlobIndexKey, Vec<(ComponentPattern, V)>>,
    /// For each [`AnchorKind`], bit N is set if some key has length N.
    length_masks: [u16; 3],
}

impl<V: Copy> GlobIndex<V> {
    /// Returns the value of `glob`, after inserting `default` if it has none.
    pub fn get_or_insert(&mut self, glob: &ComponentPattern, default: V) -> V {
        let key = GlobIndexKey::from_glob(glob);
        self.length_masks[key.anchor_kind as usize] |= 1 << key.length;
        let bucket = self.buckets.entry(key).or_insert_with(|| Vec::with_capacity(1));
        if let Some((_, value)) = bucket.iter().find(|(existing, _)| existing == glob) {
            return *value;
        }
        bucket.push((glob.clone(), default));
        default
    }

    pub fn iter(&self) -> impl Iterator<Item = &(ComponentPattern, V)> {
        self.buckets.values().flatten()
    }

    /// Calls `visit` with the value of each glob that matches `name`, possibly more than once.
    pub fn visit_matches(&self, name: &[u8], mut visit: impl FnMut(V)) {
        let mut visit_bucket = |anchor_kind, substring| {
            for (glob, value) in self.buckets.get(&GlobIndexKey::new(anchor_kind, substring)).into_iter().flatten() {
                if glob.matches(name) {
                    visit(*value);
                }
            }
        };
        for length in 0..=name.len().min(MAX_KEY_LENGTH) {
            let has_keys = |anchor_kind: AnchorKind| self.length_masks[anchor_kind as usize] & 1 << length != 0;
            if has_keys(AnchorKind::Prefix) {
                visit_bucket(AnchorKind::Prefix, &name[..length]);
            }
            if has_keys(AnchorKind::Suffix) {
                visit_bucket(AnchorKind::Suffix, &name[name.len() - length..]);
            }
            if has_keys(AnchorKind::Infix) {
                for window in name.windows(length) {
                    visit_bucket(AnchorKind::Infix, window);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn lookup_agrees_with_a_linear_scan() {
        let texts = ["*", "id_*", "*.pem", "*secret*", "a*credentials.json", "very-long-prefix*", "?x", "*.pem"];
        let globs = texts.map(|text| ComponentPattern::parse(text).unwrap());
        let mut index = GlobIndex::default();
        let values = Vec::from_iter(globs.iter().enumerate().map(|(value, glob)| index.get_or_insert(glob, value)));
        assert_eq!(values, [0, 1, 2, 3, 4, 5, 6, 2]);
        for name in ["x", "id_secret.pem", "a-credentials.json", "very-long-prefix", "very-long", "ax", "secre"] {
            let mut actual = BTreeSet::new();
            index.visit_matches(name.as_bytes(), |value| _ = actual.insert(value));
            let matching = globs.iter().zip(&values).filter(|(glob, _)| glob.matches(name.as_bytes()));
            assert_eq!(actual, matching.map(|(_, value)| *value).collect(), "{name}");
        }
    }
}
