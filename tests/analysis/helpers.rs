//! Helpers that the analysis tests share.

use crate::support::{RunOutput, TestEnvironment, list_test_users};

pub fn create_test_env() -> TestEnvironment {
    TestEnvironment::new(list_test_users()[0])
}

/// Returns a TOML policy whose line 2 is the deny list.
pub fn format_deny_policy(rules: &[&str]) -> String {
    format!("[permissions]\ndeny = {}\n", serde_json::json!(rules))
}

/// Asserts the exit code, and that stdout or stderr contains each of `expected_texts`.
#[track_caller]
pub fn assert_output(run: &RunOutput, exit_code: i32, expected_texts: &[&str]) {
    assert_eq!(run.exit_code, exit_code, "{run:?}");
    for text in expected_texts {
        assert!(run.stdout.contains(text) || run.stderr.contains(text), "no {text:?} in\n{}{}", run.stdout, run.stderr);
    }
}
