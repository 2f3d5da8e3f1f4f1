//! Gives the masked values of secrets that are bound to hosts their own placeholders, which the proxy substitutes.

use super::dotenv::{DotenvError, has_hidden_values, mask_text, replace_hidden_values, restore_values};
use crate::policy::Policy;
use crate::policy::credentials::{merge_ranges, redact_ranges};

/// As `mask_text`, with the placeholder of each secret that `policy` binds.
pub fn mask_with_placeholders(text: &[u8], policy: &Policy) -> Result<Vec<u8>, DotenvError> {
    replace_hidden_values(&mask_text(text)?, |name| {
        Some(&policy.iter_all_host_secrets().find(|secret| secret.name.as_bytes() == name)?.placeholder)
    })
}

/// As `restore_values`, for an `edited` result of [`mask_with_placeholders`].
pub fn restore_with_placeholders(original: &[u8], edited: &[u8], policy: &Policy) -> Result<Vec<u8>, DotenvError> {
    let mut ranges = Vec::new();
    for secret in policy.iter_all_host_secrets().filter(|_| has_hidden_values(original)) {
        let offsets = memchr::memmem::find_iter(edited, &secret.placeholder);
        ranges.extend(offsets.map(|offset| offset..offset + secret.placeholder.len()));
    }
    restore_values(original, &redact_ranges(edited, &merge_ranges(ranges)))
}
