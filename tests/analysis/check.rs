//! `sandrun check`: the rule listing and the lints.

use super::helpers::{assert_output, create_test_env, format_deny_policy};
use crate::support::{SECRET, TestEnvironment, list_test_users};
use serde_json::json;

#[test]
fn the_listing_is_identical_for_any_user_and_checkout_and_contains_no_secret() {
    let listings = [list_test_users()[0], list_test_users()[list_test_users().len() - 1]].map(|uid| {
        let test_env = TestEnvironment::new(uid);
        test_env.set_variable("SERVICE_TOKEN", SECRET);
        let rules = [".env".into(), format!("{}/notes", test_env.home.display()), format!("./{SECRET}")]
            .map(|path| format!("Read({path})"));
        test_env.write_file(
            "sandrun.toml",
            format!("limits.memory = '1GiB'\n{}", format_deny_policy(&rules.each_ref().map(String::as_str))),
        );
        test_env.write_file("~/extra.toml", "permissions.allow = ['Env(SERVICE_TOKEN)']");
        let options = ["check", "--show", "--policy", "../extra.toml"];
        [test_env.run_cli(&options).stdout, test_env.run_cli_json(&options).to_string()]
    });
    assert_eq!(listings[0], listings[1]);
    for listing in &listings[0] {
        assert!(
            ["Read(.env)", "sandrun.toml:3", "kernel+broker", "Read(/usr)"].iter().all(|text| listing.contains(text)),
            "{listing}"
        );
        assert!(!listing.contains(SECRET) && !listing.contains("/var/tmp/sandrun-test-"), "{listing}");
    }
}

#[test]
fn each_lint_fires_on_its_mistake_and_none_on_a_correct_policy() {
    let test_env = create_test_env();
    test_env.commit_all();
    for (lists, warning) in [
        (json!({"allow": ["Write(./infra/dev/**)"], "deny": ["Write(./infra/**)"]}), "shadowed by Write(./infra/**)"),
        (json!({"allow": ["Bash(git push origin *)"], "deny": ["Bash(git push *)"]}), "shadowed by Bash(git push *)"),
        (json!({"ask": ["mcp__a__b(c=d)"], "deny": ["mcp__a"]}), "shadowed by mcp__a"),
        (json!({"deny": ["Write(./a/b/**)", "Write(a/b)"]}), "is a duplicate of Write(./a/b/**)"),
        (json!({"deny": ["Read(!.env.example)", "Read(.env*)"]}), "can never match: a negation"),
        (json!({"deny": ["Write(./src/main.js/)"]}), "can never match: a trailing slash"),
        (json!({"deny": ["Bash(cd *)"]}), "can never match: `cd`"),
        (
            json!({"alow": []}),
            "settings.json:3: unknown key `alow` under `permissions` has no effect; did you mean `allow`?",
        ),
        (json!({"deny": ["Read(/etc/passwd)"]}), "write Read(//etc/passwd)"),
        (json!({"deny": ["Read(main.js)"]}), "src/main.js, which git tracks"),
        (json!({"deny": ["Read(./node_modules/**)"]}), "Node cannot load"),
        (json!({"deny": ["Write(.git/**)"]}), "git cannot stage"),
    ] {
        test_env.write_claude_settings(lists);
        assert_output(&test_env.run_cli(&["check"]), 0, &["warning: ", warning]);
    }
    let denies =
        ["Read(.env*)", "Read(!.env.example)", "Write(./src/generated/**)", "Write(/src/*.lock)", "Bash(git push *)"];
    test_env.write_claude_settings(
        json!({"deny": denies, "allow": ["Write(./src/**)", "Bash(git *)", "Read(.env*)"], "defaultMode": "plan"}),
    );
    let run = test_env.run_cli(&["check"]);
    assert!(run.exit_code == 0 && !run.stdout.contains("warning"), "{}", run.stdout);
}

#[test]
fn usage_lints_report_always_approved_asks_and_unmatched_rules() {
    let test_env = create_test_env();
    test_env.write_file(
        "sandrun.toml",
        format!(
            "{}ask = ['Write(./notes)']",
            format_deny_policy(&["Write(./unused)", "Write(./used)", "Read(~/other)"])
        ),
    );
    let run = || test_env.run_confined(&["--approver", "true"], "echo > notes; echo > used");
    run();
    assert!(!test_env.run_cli(&["check"]).stdout.contains("warning"));
    for _ in 0..19 {
        run();
    }
    let check = test_env.run_cli(&["check"]);
    assert_output(
        &check,
        0,
        &["Write(./notes) was always approved, 20 times", "Write(./unused) never matched in the 20"],
    );
    assert_eq!(
        check.stdout.matches("warning").count(),
        2,
        "run logs have no denials that only Landlock enforces: {}",
        check.stdout
    );
}

#[test]
fn an_unanchored_ask_is_listed_once_when_an_outside_root_is_granted() {
    let test_env = create_test_env();
    let arguments = ["check", "--ask", "Write(AGENTS.md)", "--allow", "Write(~/other)"];
    for flags in [&[][..], &["--show"], &["--json"]] {
        let run = test_env.run_cli(&[&arguments[..], flags].concat());
        assert_eq!(run.stdout.matches("Write(AGENTS.md)").count(), 1, "{flags:?}: {run:?}");
    }
}
