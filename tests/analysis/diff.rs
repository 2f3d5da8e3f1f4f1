//! `sandrun diff`.

use super::helpers::{assert_output, create_test_env, format_deny_policy};
use crate::support::{RunOutput, TestEnvironment};
use serde_json::json;

fn run_diff(test_env: &TestEnvironment, old_policy: &str, new_policy: &str, flags: &[&str]) -> RunOutput {
    test_env.write_file("old.toml", old_policy);
    test_env.write_file("new.toml", new_policy);
    test_env.run_cli(&[&["diff", "old.toml", "new.toml"], flags].concat())
}

#[test]
fn rules_are_compared_semantically_and_each_widening_has_an_example() {
    let test_env = create_test_env();
    for (old, new, example) in [
        (&["Write(./infra/**)"][..], &["Edit(infra/**)", "Write(./infra/prod/**)"][..], None),
        (&["Read(*.[ch])"], &["Read(*.c)", "Read(*.h)"], None),
        (&["Bash(git push --force *)"], &["Bash(git push:*)"], None),
        (&["Write(./infra/**)"], &["Write(./infra/prod/**)"], Some("write infra: deny -> allow")),
        (&["Read(.env*)"], &["Read(.env)", "Read(.env.*)"], Some("read .envx: deny -> allow")),
        (&["Read(*.pem)"], &["Read(*.pem)", "Read(!test.pem)"], Some("read test.pem: deny -> allow")),
        (&["Read(.env)"], &["Read(./.env)"], Some("read x/.env: deny -> allow")),
        (&["Bash(git push *)"], &["Bash(git push --force *)"], Some("run git push: deny -> allow")),
        (&["Bash(curl * | sh)"], &[], Some("run curl")),
        (&["mcp__jira__write_*"], &["mcp__jira__write_issue"], Some("tool mcp__jira__write_: deny -> allow")),
        (&["Net(localhost:7000)"], &[], Some("localhost:7000 (where the run listens): deny -> allow")),
        (&["Socket(*.sock)"], &["Socket(./*.sock)"], Some("(where the run listens): deny -> allow")),
        (&["Socket(./a.sock)"], &["Socket(*.sock)"], None),
        (&["Net(10.0.0.0/8)"], &[], None),
        (&["WebSearch"], &[], Some("tool WebSearch: deny -> allow")),
    ] {
        assert_output(
            &run_diff(&test_env, &format_deny_policy(old), &format_deny_policy(new), &[]),
            example.is_some().into(),
            &[example.unwrap_or("Nothing widens")],
        );
    }
}

#[test]
fn hosts_profiles_limits_settings_and_agents_are_compared() {
    let old =
        "limits.timeout = '1m'\n[agents.notes]\nprofile = 'empty'\npermissions.allow = ['Write(./docs/${V}/**)']\n";
    let new = "unprotect = ['.vscode']\nenv.NODE_OPTIONS = '-r x'\npermissions.allow = ['Net(*.example.com)']\n\
               [agents.notes]\nprofile = 'empty'\npermissions.allow = ['Write(./docs/**)']\n";
    let test_env = create_test_env();
    let run = run_diff(&test_env, old, new, &[]);
    let expected = [
        "net x.example.com:443: deny -> allow\n",
        "write .vscode/x: ask -> allow",
        "limits.timeout: 60 -> none",
        "NODE_OPTIONS",
    ];
    assert_output(&run, 1, &expected);
    assert_output(&run, 1, &["write docs: deny -> allow [agent notes]"]);
    assert_output(&run_diff(&test_env, "profile = 'read-only'", "", &[]), 1, &["write .: deny -> allow"]);
    assert_output(&run_diff(&test_env, "", "profile = 'read-only'", &[]), 0, &[]);
    let bound = "secrets.LICENCE = { url = 'https://a.example', via = 'URL' }";
    assert_output(
        &run_diff(&test_env, bound, &bound.replace("LICENCE", "OTHER"), &[]),
        1,
        &["env LICENCE: bound -> allow", "secret OTHER"],
    );
    assert_output(
        &run_diff(&test_env, &format_deny_policy(&["Write(~/.codex/notes)"]), "", &[]),
        1,
        &["~/.codex/notes: deny -> ask [agent codex]"],
    );
    assert_output(&run_diff(&test_env, "", "[agents.codex]", &[]), 0, &[]);
    assert_output(&run_diff(&test_env, "", "[agents.new]\nprofile = 'empty'", &[]), 0, &[]);
}

#[test]
fn rule_text_is_escaped_in_json_and_markdown() {
    let test_env = create_test_env();
    let run = run_diff(&test_env, &format_deny_policy(&["Write(./a`b|<img>)"]), "", &["--markdown"]);
    assert_output(
        &run,
        1,
        &["| all | write `` a`b\\|<img> `` | **deny** by `` Write(./a`b\\|<img>) `` (`old.toml:2`) | **allow**"],
    );
    let report = test_env.run_cli_json(&["diff", "old.toml", "new.toml"]);
    assert_eq!(report["widenings"][0]["target"], "a`b|<img>");
    assert_eq!(
        report["widenings"][0]["old"],
        json!({"verdict": "deny", "rule": "Write(./a`b|<img>)", "source": "old.toml:2"})
    );
}

#[test]
fn many_globs_stay_within_the_step_budget() {
    let test_env = create_test_env();
    let rules: Vec<_> = (0..40).map(|index| format!("Read(*word{index}-*)")).collect();
    let rules: Vec<_> = rules.iter().map(String::as_str).collect();
    assert_output(
        &run_diff(&test_env, &format_deny_policy(&rules), &format_deny_policy(&rules[1..]), &[]),
        1,
        &["word0-"],
    );
    assert_output(&run_diff(&test_env, &format_deny_policy(&rules[1..]), &format_deny_policy(&rules), &[]), 0, &[]);
}

#[test]
fn a_differently_worded_command_deny_is_inconclusive() {
    assert_output(
        &run_diff(
            &create_test_env(),
            &format_deny_policy(&["Bash(env rm *)"]),
            &format_deny_policy(&["Bash(rm *)"]),
            &[],
        ),
        2,
        &["cannot tell: Bash(env rm *)"],
    );
}

#[test]
#[ignore = "slow: exhausts the step budget"]
fn exceeding_the_step_budget_is_inconclusive() {
    let test_env = create_test_env();
    // The product automaton tracks the progress of each pattern, so its state count is exponential.
    let complex_rules = format!("Env(*A{})", "*B".repeat(3));
    let complex_rules: Vec<_> = ('C'..='Z')
        .map(|letter| complex_rules.replace('A', &format!("{letter}{letter}")).replace('B', &letter.to_string()))
        .collect();
    let complex_rules: Vec<_> = complex_rules.iter().map(String::as_str).collect();
    assert_output(
        &run_diff(&test_env, &format_deny_policy(&complex_rules[1..]), &format_deny_policy(&complex_rules), &[]),
        2,
        &["cannot tell", "steps"],
    );
}

#[test]
fn a_commit_is_compared_with_shared_files_and_not_with_personal_ones() {
    let test_env = create_test_env();
    test_env.write_claude_settings(json!({"deny": ["Read(.env)"]}));
    test_env.write_file("service/sandrun.toml", format_deny_policy(&["Write(./keys)"]));
    test_env.commit_all();
    test_env.write_file("sandrun.local.toml", "permissions.allow = ['Net(example.com)']");
    assert_output(&test_env.run_cli(&["diff", "--base", "HEAD"]), 0, &[]);
    test_env.write_file("~/.config/sandrun/policy.toml", format_deny_policy(&["Read(.env)"]));
    test_env.write_claude_settings(json!({"ask": ["Read(.env)"]}));
    test_env.run_setup("rm service/sandrun.toml; git add sandrun.local.toml");
    let expected =
        ["read .env: deny -> ask", "write service/keys: deny -> allow [started in service]", "net example.com"];
    assert_output(&test_env.run_cli(&["diff", "--base", "HEAD"]), 1, &expected);
    assert_output(&test_env.run_cli(&["diff", "--base", "nowhere"]), 125, &["no commit `nowhere`"]);
}

#[test]
fn indirect_widenings_are_reported() {
    let test_env = create_test_env();
    let format_policy =
        |allow: &str, denies: &[&str]| format!("profile = 'empty'\n{}allow = ['{allow}']", format_deny_policy(denies));
    for (allow, dropped, exit_code, expected_text) in [
        ("Net(*.example.com)", "Net(203.0.113.0/24)", 1, "where an allowed name leads there"),
        ("mcp__a__b.c", "mcp__a__b_c", 1, "mcp__a__b.c"),
        ("mcp__a__b(p=./s/*)", "mcp__a__b(p=s/key)", 2, "another spelling"),
    ] {
        assert_output(
            &run_diff(&test_env, &format_policy(allow, &[dropped]), &format_policy(allow, &[]), &[]),
            exit_code,
            &[expected_text],
        );
    }
    for entry in ["import = []", "ignore = ['Read(.env)']", "unprotect = ['~/.ssh']"] {
        assert_output(&run_diff(&test_env, "", entry, &[]), 1, &[entry.split(' ').next().unwrap()]);
    }
    test_env.write_file("sandrun.toml", format_deny_policy(&["Read(./current/**)"]));
    test_env.run_setup("ln -s src current");
    test_env.commit_all();
    assert_output(&test_env.run_cli(&["diff", "--base", "main"]), 0, &[]);
    test_env.run_setup("ln -sfn other current");
    assert_output(&test_env.run_cli(&["diff", "--base", "main"]), 2, &["the symlink current"]);
}
