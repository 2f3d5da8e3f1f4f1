//! Patterns whose only metacharacter is `*`.

/// Below this length, a linear scan is faster than setting up a `memmem` search.
const MIN_MEMMEM_LENGTH: usize = 64;

/// Whether `text` matches the pattern that has a `*` between each two of `pieces`.
pub fn matches_pieces<'a>(mut pieces: impl DoubleEndedIterator<Item = &'a [u8]>, text: &[u8]) -> bool {
    let Some(text) = text.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last_piece) = pieces.next_back() else { return text.is_empty() };
    let Some(text) = text.strip_suffix(last_piece) else { return false };
    pieces.try_fold(text, skip_past_piece).is_some()
}

/// The suffix of `text` after the first occurrence of `piece`.
fn skip_past_piece<'a>(text: &'a [u8], piece: &[u8]) -> Option<&'a [u8]> {
    if let Some(first_byte) = piece.first()
        && text.len() < MIN_MEMMEM_LENGTH
    {
        let mut offsets = (0..text.len()).filter(|offset| text[*offset] == *first_byte);
        return offsets.find_map(|offset| text[offset..].strip_prefix(piece));
    }
    memchr::memmem::find(text, piece).map(|offset| &text[offset + piece.len()..])
}

pub fn matches(pattern: impl AsRef<[u8]>, text: impl AsRef<[u8]>) -> bool {
    matches_pieces(pattern.as_ref().split(|&byte| byte == b'*'), text.as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_match_in_order_without_overlap() {
        let long_text = format!("a{}bc", "x".repeat(MIN_MEMMEM_LENGTH));
        for (pattern, text, expected) in [
            ("", "", true),
            ("*", "", true),
            ("a", "ab", false),
            ("a*a", "a", false),
            ("a**b*c", "abc", true),
            ("*b*a*", "ab", false),
            ("a*b*c", &long_text, true),
            ("a*c*c", &long_text, false),
        ] {
            assert_eq!(matches(pattern, text), expected, "{pattern} on {text}");
        }
    }
}
