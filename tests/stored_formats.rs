//! Files that release 0.1.0 wrote or accepted open unchanged. They are in `tests/fixtures/0.1.0`, and are never
//! regenerated: a new format version gets a new directory.

use crate::support::*;
use serde_json::Value;

const POLICY: &str = include_str!("fixtures/0.1.0/policy.toml");
const TRUST_FILE: &str = include_str!("fixtures/0.1.0/trust.json");
const RUN_LOG: &str = include_str!("fixtures/0.1.0/run.jsonl");
const LOCKFILE: &str = include_str!("fixtures/0.1.0/lock.json");

fn create_test_env() -> TestEnvironment {
    TestEnvironment::new(list_test_users()[0])
}

/// Returns the first word that `sandrun why` prints for `question`.
fn get_verdict(test_env: &TestEnvironment, question: &str) -> String {
    let run = test_env.run_cli(&Vec::from_iter(["why"].into_iter().chain(question.split(' '))));
    run.stdout.split(' ').next().unwrap().to_owned()
}

/// The file is named after the first 128 bits of the SHA-256 of the workspace's path.
fn get_trust_file_name(test_env: &TestEnvironment) -> String {
    format!("~/.local/state/sandrun/trust/{}.json", &test_env.run_setup("printf %s $PWD | sha256sum")[..32])
}

#[test]
fn policy_keeps_its_verdicts_and_limits() {
    let test_env = create_test_env();
    test_env.write_file("sandrun.toml", POLICY);
    assert_eq!(test_env.run_cli(&["trust"]).exit_code, 0);
    for (question, expected) in [
        ("read app/.env.local", "deny"),
        ("read .env.example", "allow"),
        ("write package-lock.json", "ask"),
        ("write .vscode/tasks.json", "allow"),
        ("write ../other/note", "allow"),
        ("net registry.example.com", "allow"),
        ("net api.example.com:443", "allow"),
        ("net review.example.com", "deny"),
        ("--agent reviewer net review.example.com", "allow"),
        ("--agent reviewer write src/main.js", "deny"),
    ] {
        assert_eq!(get_verdict(&test_env, question), expected, "{question}");
    }
    let run = test_env.run_confined_ok(&["--strict", "--log", "../log"], "echo $GREETING");
    assert_eq!(run.stdout, "hello\n");
    let expected_start: Value = serde_json::from_str(RUN_LOG.lines().next().unwrap()).unwrap();
    let actual_start = &test_env.read_log_events("~/log", "start")[0];
    for key in ["version", "limits", "profiles", "rules"] {
        assert_eq!(actual_start[key], expected_start[key], "{key}");
    }
}

#[test]
fn trust_file_still_enables_the_grants_and_is_written_identically() {
    let test_env = create_test_env();
    test_env.write_file("sandrun.toml", POLICY);
    assert_eq!(get_verdict(&test_env, "net registry.example.com"), "deny");
    let name = get_trust_file_name(&test_env);
    let expected = TRUST_FILE.replace("/home/user", test_env.home.to_str().unwrap());
    test_env.write_file(&name, &expected);
    test_env.run_setup("chmod -R go= ~/.local/state/sandrun");
    assert_eq!(get_verdict(&test_env, "net registry.example.com"), "allow");
    test_env.run_setup("sandrun trust --revoke; sandrun trust");
    assert_eq!(test_env.read_file(&name).unwrap(), expected);
}

#[test]
fn run_log_is_printed_completely() {
    let test_env = create_test_env();
    test_env.write_file("~/.local/state/sandrun/runs/1799308904308000-78c37bea8b.jsonl", RUN_LOG);
    let run = test_env.run_cli(&["log", "78c37bea8b"]);
    assert_eq!((run.exit_code, run.stdout.lines().count()), (0, 12), "{run:?}");
    for expected in
        ["denied read .env (cat): Read(.env) (sandrun.toml:13)", "approved write AGENTS.md", "exited with 3"]
    {
        assert!(run.stdout.contains(expected), "{expected}: {run:?}");
    }
}

#[test]
fn new_run_log_has_every_field_of_the_released_one() {
    let test_env = create_test_env();
    test_env.run_confined(&["--deny", "Read(.env)", "--log", "../log"], "cat .env");
    for line in RUN_LOG.lines() {
        let expected: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        let actual = &test_env.read_log_events("~/log", expected["event"].as_str().unwrap())[0];
        assert!(expected.keys().all(|key| actual.get(key).is_some()), "{line}\n{actual}");
    }
}

#[test]
fn lockfile_verifies_detects_a_change_and_is_rewritten_with_only_metadata_added() {
    let test_env = create_test_env();
    test_env.write_file("AGENTS.md", "hi\n");
    test_env.write_file("server.py", include_str!("probes/mcp_server.py"));
    test_env.write_file(".mcp.json", r#"{"mcpServers": {"demo": {"command": "python3", "args": ["server.py"]}}}"#);
    test_env.write_file("sandrun.lock", LOCKFILE);
    test_env.run_setup("sandrun lock --check; rm sandrun.lock; sandrun lock");
    assert_eq!(test_env.read_file("sandrun.lock").unwrap().replace("          \"_meta\": {},\n", ""), LOCKFILE);
    test_env.write_file("AGENTS.md", "changed\n");
    assert_eq!(test_env.run_cli(&["lock", "--check"]).exit_code, 1);
}
