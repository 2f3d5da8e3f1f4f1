//! The check that decides whether a new version of one policy file can widen the policy.

use crate::support::*;
use sandrun::internals::config::environment::Environment;
use sandrun::internals::config::run_paths::RunPaths;
use sandrun::internals::config::widening::{PolicyFileKind, WideningCheck};
use serde_json::json;

/// Asserts the result for each `(old contents, new contents, is_widening)` of the file `name`.
fn assert_widenings(test_env: &TestEnvironment, name: &str, cases: &[(&str, &str, bool)]) {
    let env = Environment::from_iter([("HOME", &test_env.home)]);
    let run_paths = RunPaths::discover(&test_env.workspace, None, &env).unwrap();
    let path = &test_env.resolve_path(name);
    let kind = PolicyFileKind::detect(path, &test_env.home).unwrap();
    let check = WideningCheck { path, kind, run_paths: &run_paths, has_default_profile: true };
    for (old, new, is_widening) in cases {
        let result = check.check_change(old.as_bytes(), new.as_bytes());
        assert_eq!(result.is_err(), *is_widening, "{name}: from {old} to {new}: {result:?}");
    }
}

fn create_environment() -> TestEnvironment {
    TestEnvironment::new(list_test_users()[0])
}

#[test]
fn native_file_may_only_gain_restrictions_and_lose_grants() {
    let deny = "permissions.deny = ['Read(a*)', 'Read(b)']";
    let negated = "permissions.deny = ['Read(a*)', 'Read(!ab)', 'Read(*b)']";
    let cases = [
        ("", deny, false),
        (deny, "\u{feff}# comment\r\n[permissions]\r\ndeny = [' Read(b)', 'Read(c)', 'Read(a*)']\r\n", false),
        (deny, "", true),
        (deny, "permissions.ask = ['Read(a*)', 'Read(b)']", true),
        ("permissions.ask = ['Read(b)']", deny, false),
        (deny, "permissions.deny = ['Read(a*)', 'Read(b)', 'Read(!ab)']", true),
        (negated, "permissions.deny = ['Read(a*)', 'Read(*b)']", false),
        (negated, "permissions.deny = ['Read(a*)', 'Read(*b)', 'Read(!ab)']", true),
        ("", "permissions.ask = ['Write(./a)', 'Bash(git push *)']", false),
        ("", "permissions.ask = ['Read(~/other)']", true),
        ("", "permissions.allow = ['Net(example.com)']", true),
        ("permissions.allow = ['Net(example.com)']", "", false),
        ("permissions.allow = ['Read(~/a)', 'Read(!~/a/b)']", "permissions.allow = ['Read(~/a)']", true),
        ("agents.qa.permissions.deny = ['Read(a)']", "[agents.qa]", true),
        ("", "profile = 'read-only'", false),
        ("profile = 'read-only'", "profile = 'workspace'", true),
        ("limits.timeout = '1h'", "limits.timeout = '10m'", false),
        ("limits.timeout = '1h'", "limits.timeout = '2h'", true),
        ("limits.timeout = '1h'", "[limits]", true),
        ("unprotect = ['.vscode']", "", false),
        ("", "unprotect = ['.vscode']", true),
        ("permissions.mask = ['a', '!b']", "permissions.mask = ['a', 'c']", false),
        ("permissions.mask = ['a']", "permissions.mask = ['a', '!b']", true),
        ("permissions.mask = ['a']", "", true),
        ("", "kernel_reads = true", true),
        ("", "import = []", true),
        ("", "env.LD_PRELOAD = 'a.so'", true),
        ("secrets.KEY = { url = 'https://example.com', via = 'URL' }", "", true),
        ("", "permissions.deny = ['Raed(a)']", true),
        ("", "permissions = [", true),
    ];
    assert_widenings(&create_environment(), "sandrun.toml", &cases);
}

#[test]
fn claude_settings_widen_only_through_entries_that_sandrun_imports() {
    let test_env = create_environment();
    let format_allow = |rule: &str| json!({"permissions": {"allow": [rule]}}).to_string();
    let sandbox_deny = r#"{"sandbox": {"filesystem": {"denyRead": ["./a"]}}}"#;
    let cases = [
        ("", r#"{"model": "a", "hooks": {}}"#, false),
        ("{}", &*format_allow("Bash(npm test:*)"), false),
        ("{}", &format_allow("mcp__db__query"), false),
        ("{}", &format_allow("WebFetch(domain:example.com)"), true),
        ("{}", &format_allow("Read(~/other/**)"), true),
        ("{}", r#"{"permissions": {"additionalDirectories": ["~/other"]}}"#, true),
        (r#"{"permissions": {"deny": ["Bash(rm:*)"]}}"#, "{}", true),
        ("{}", sandbox_deny, false),
        (sandbox_deny, "{}", true),
        ("{}", r#"{"sandbox": {"filesystem": {"allowRead": ["./a/b"]}}}"#, true),
        (r#"{"sandbox": {"network": {"strictAllowlist": true}}}"#, "{}", true),
        (r#"{"sandbox": {"enabled": true}}"#, r#"{"sandbox": {"enabled": false}}"#, true),
        ("{}", r#"{"permissions": {"deny": ["Read(a)"], "deny": []}}"#, true),
    ];
    assert_widenings(&test_env, ".claude/settings.local.json", &cases);
    assert_widenings(&test_env, "~/.claude/settings.json", &[("{}", &format_allow("mcp__db__query"), true)]);
}

#[test]
fn codex_configuration_keeps_the_keys_that_sandrun_imports() {
    let test_env = create_environment();
    let read_only = "sandbox_mode = 'read-only'";
    let trusted = format!("{read_only}\nprojects.'{}'.trust_level = 'trusted'", test_env.workspace.display());
    let cases = [
        (read_only, "sandbox_mode = 'read-only'\nmodel = 'a'", false),
        (read_only, "", true),
        ("", "openai_base_url = 'https://example.com'", true),
        ("profiles.a.sandbox_mode = 'read-only'", "profiles.a.model = 'a'", true),
        ("features.network_proxy.denied_domains = ['example.com']", "", true),
        (read_only, &*trusted, false),
    ];
    assert_widenings(&test_env, "~/.codex/config.toml", &cases);
    test_env.write_file(".codex/config.toml", "sandbox_mode = 'workspace-write'");
    assert_widenings(&test_env, "~/.codex/config.toml", &[(read_only, &trusted, true)]);
    let only_trust = trusted.replace(read_only, "");
    assert_widenings(&test_env, "~/.codex/config.toml", &[("", &only_trust, false)]);
    test_env.write_file("~/.codex/review.config.toml", read_only);
    assert_widenings(&test_env, "~/.codex/config.toml", &[("", &only_trust, true)]);
}
