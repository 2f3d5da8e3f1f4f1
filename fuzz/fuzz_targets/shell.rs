//! A shell's text. Whatever follows it, a command on the first line is found.
#![no_main]

use sandrun::internals::config::environment::Environment;
use sandrun::internals::config::shell_invocations::list_invocations;
use sandrun::internals::policy::{CommandPattern, ParseError};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let env: Environment = [("PATH", "/nonexistent")].into_iter().collect();
    let found = list_invocations(&format!("a | b\n{text}"), "/nonexistent".as_ref(), &env);
    for rule in ["b *", "a | b"] {
        let pattern =
            CommandPattern::parse(rule, "/".as_ref(), false, |text| Ok::<_, ParseError>(text.into())).unwrap();
        assert!(found.iter().any(|invocation| pattern.matches_restriction(invocation)));
    }
});
