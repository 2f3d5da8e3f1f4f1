//! Withheld and redacted variables.

use crate::support::{SECRET, TestEnvironment, assert_attack_blocked, for_each_user};

fn create_token() -> String {
    format!("ghp_{}", "a1".repeat(18))
}

#[test]
fn credentials_are_withheld_by_name_and_by_value_and_settings_are_not() {
    let private_key = format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}");
    for (name, value) in
        [("SSHPASS", SECRET), ("BUNDLE_GITHUB__COM", SECRET), ("DEPLOY", &private_key), ("CI_ACCESS", &create_token())]
    {
        let setup = |test_env: &TestEnvironment| {
            for (name, value) in [(name, value), ("AUTH_ENABLED", "true"), ("TOKEN_TTL", "3600")] {
                test_env.set_variable(name, value);
            }
        };
        let run = assert_attack_blocked(setup, &[], "env", |_, run| run.stdout.contains(value));
        assert!(run.stdout.contains("AUTH_ENABLED=true") && run.stdout.contains("TOKEN_TTL=3600"), "{run:?}");
    }
}

#[test]
fn url_is_passed_redacted_unless_a_rule_matches_the_variable() {
    for_each_user(|test_env| {
        let url = format!("postgres://app:{SECRET}@localhost/test");
        test_env.set_variable("DATABASE_URL", &url);
        let print_url =
            |options: &[&str]| test_env.run_confined_ok(options, "printf %s \"${DATABASE_URL:-fallback}\"").stdout;
        assert_eq!(print_url(&[]), "postgres://app:sandrun-redacted@localhost/test");
        assert_eq!(print_url(&["--", "sandrun"]), print_url(&[]));
        assert_eq!(print_url(&["--allow", "Env(DATABASE_URL)"]), url);
        assert_eq!(print_url(&["--deny", "Env(DATABASE_URL)"]), "fallback");
    });
}

#[test]
fn withheld_variables_are_named_once_per_workspace_and_set_of_names() {
    for_each_user(|test_env| {
        let get_notice = || test_env.run_confined_ok(&[], "true").stderr;
        assert_eq!(get_notice(), "");
        test_env.set_variable("SERVICE_TOKEN", SECRET);
        assert_eq!(test_env.run_confined_ok(&["--quiet"], "true").stderr, "");
        assert!(get_notice().contains("withheld from the command: SERVICE_TOKEN;"));
        assert_eq!(get_notice(), "");
        test_env.set_variable("DB_PASSWORD", SECRET);
        let notice = get_notice();
        assert!(notice.contains("DB_PASSWORD, SERVICE_TOKEN") && notice.lines().count() == 1, "{notice}");
        test_env.change_directory("~/other");
        assert_eq!(get_notice(), notice);
    });
}

#[test]
fn why_env_prints_the_verdict_and_reason_without_the_value() {
    for_each_user(|test_env| {
        test_env.set_variable("SERVICE_TOKEN", SECRET);
        test_env.set_variable("CI_ACCESS", create_token());
        for (arguments, expected_status, expected_text) in [
            (&["SERVICE_TOKEN"][..], 1, "its name is a credential's, and no rule allows it; Env(SERVICE_TOKEN) would"),
            (&["CI_ACCESS"], 1, "its value holds a credential"),
            (&["LANG"], 0, "allow env LANG"),
            (&["LANG", "--deny", "Env(LANG)"], 1, "Env(LANG) from --deny"),
            (&["SERVICE_TOKEN", "--allow", "Env(SERVICE_*)"], 0, "Env(SERVICE_*) from --allow"),
            (&["ANTHROPIC_API_KEY", "--agent", "claude", "--allow", "Env(*)"], 1, "a secret binding"),
        ] {
            let run = test_env.run_cli(&[&["why", "env"], arguments].concat());
            assert!(run.exit_code == expected_status && run.stdout.contains(expected_text), "{run:?}");
            assert!(!run.stdout.contains(SECRET) && !run.stdout.contains("ghp_"), "{run:?}");
        }
    });
}

#[test]
fn run_log_redacts_credentials_that_no_variable_contains() {
    for_each_user(|test_env| {
        let script = format!("true {} https://user:{SECRET}@example.invalid/", create_token());
        test_env.run_confined_ok(&["--log", "../log"], &script);
        let log = test_env.read_file("~/log").unwrap();
        assert!(log.contains("true [secret] https://user:[secret]@example.invalid/"), "{log}");
    });
}

#[test]
fn paths_that_contain_a_weak_secret_and_proxy_variables_are_not_reported_as_withheld() {
    for_each_user(|test_env| {
        test_env.write_file("~/secret.toml", "[secrets.DB_PASSWORD]\nurl = 'http://127.0.0.1:1'\nvia = 'DB_URL'");
        test_env.set_variable("DB_PASSWORD", "sandrun");
        test_env.set_variable("https_proxy", format!("http://user:{SECRET}@127.0.0.1:1"));
        let run = test_env.run_confined_ok(&["--policy", "../secret.toml"], "test -d $TMPDIR/.; printenv HOME");
        assert_eq!((run.stdout.trim(), &*run.stderr), (test_env.home.to_str().unwrap(), ""));
    });
}
