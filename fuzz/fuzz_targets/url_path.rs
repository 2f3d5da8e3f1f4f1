//! A URL path, a line break, and a pattern. Normalization is idempotent, and a restriction matches whatever a grant does.
#![no_main]

use sandrun::internals::policy::http::{UrlPath, UrlPathPattern};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (path, pattern) = input.split_once('\n').unwrap_or((input, "/**"));
    let Ok(path) = path.parse::<UrlPath>() else { return };
    assert_eq!(path.as_str().parse().as_ref(), Ok(&path));
    assert!(path.as_str().bytes().all(|byte| byte.is_ascii_graphic() && !b"?#\\".contains(&byte)));
    assert!(path.iter_segments().all(|segment| segment != b"." && segment != b".."));
    let exact = UrlPathPattern::from_exact(&path);
    assert!(exact.matches_grant(&path) && exact.matches_restriction(&path));
    if let Ok(pattern) = pattern.parse::<UrlPathPattern>() {
        assert!(!pattern.matches_grant(&path) || pattern.matches_restriction(&path));
    }
});
