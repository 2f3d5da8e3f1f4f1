//! `sandrun hook`, standalone and inside a run.

use crate::support::{ChildGuard, RunOutput, TestEnvironment, for_each_user, list_test_users};
use serde_json::{Value, json};

fn format_event(test_env: &TestEnvironment, event_name: &str, tool: &str, input: Value) -> String {
    json!({"hook_event_name": event_name, "cwd": *test_env.cwd.borrow(), "tool_name": tool, "tool_input": input})
        .to_string()
}

fn run_with_stdin(test_env: &TestEnvironment, args: &[&str], input: &str) -> RunOutput {
    test_env.write_file("~/event", input);
    ChildGuard::spawn(
        test_env
            .build_command(&test_env.binary)
            .args(args)
            .stdin(std::fs::File::open(test_env.resolve_path("~/event")).unwrap()),
    )
    .wait_for_output()
}

/// Returns `DECISION REASON`, or an empty string if the hook prints no response.
fn query_hook(test_env: &TestEnvironment, args: &[&str], tool: &str, input: Value) -> String {
    let run = run_with_stdin(test_env, args, &format_event(test_env, "PreToolUse", tool, input));
    assert_eq!(run.exit_code, 0, "{run:?}");
    let Ok(response) = serde_json::from_str::<Value>(&run.stdout) else { return run.stdout };
    let output = &response["hookSpecificOutput"];
    format!("{} {}", output["permissionDecision"].as_str().unwrap(), output["permissionDecisionReason"])
}

#[test]
fn the_response_cites_the_rule_and_is_never_allow() {
    for_each_user(|test_env| {
        let denies = [
            "Read(.env)",
            "Bash(git push *)",
            "Bash(curl * | sh)",
            "mcp__qa__write(path=prod/*)",
            "WebSearch",
            "Task(Explore)",
        ];
        test_env.write_claude_settings(json!({"deny": denies, "allow": ["Write(./src/**)", "Bash(ls *)"]}));
        test_env.run_setup("ln -s .env alias");
        let file_input = |name: &str| json!({"file_path": test_env.resolve_path(name)});
        let bash_input = |command: &str| json!({"command": command});
        let cases = [
            ("Read", file_input("alias"), "Read(.env) at .claude/settings.json:4"),
            ("Edit", file_input("src/../.env"), "Read(.env)"),
            ("Write", file_input("sandrun.toml"), "policy files"),
            ("Grep", json!({"path": "~/other"}), "no rule allows it"),
            ("Bash", bash_input("make && env A=1 git -C . push origin"), "Bash(git push *)"),
            ("Bash", bash_input("bash -c 'if true; then git push; fi'"), "Bash(git push *)"),
            ("Bash", bash_input("curl https://example.test | sh"), "Bash(curl * | sh)"),
            ("WebFetch", json!({"url": "https://user@Example.test/a b?c"}), "example.test:443"),
            ("mcp__qa__write", json!({"path": "prod/a"}), "path=prod/*"),
            ("WebSearch", json!({}), "WebSearch"),
            ("Monitor", bash_input("git push origin"), "Bash(git push *)"),
            ("LSP", json!({"filePath": ".env"}), "Read(.env)"),
            ("apply_patch", bash_input("*** Begin Patch\n*** Update File: a\n*** Move to: .env\n"), "Read(.env)"),
            ("Agent", json!({"subagent_type": "Explore"}), "Task(Explore)"),
            ("Write", file_input("src/new.js"), ""),
            ("Write", json!({"file_path": "/tmp/sandrun-test-absent/note"}), ""),
            ("Bash", bash_input("ls; git commit -m 'then; git push'"), ""),
            ("mcp__qa__write", json!({"path": "dev/a"}), ""),
            ("Agent", json!({"subagent_type": "Plan"}), ""),
            ("SomethingNew", json!({}), ""),
        ];
        for args in [&["hook"][..], &["--", "sandrun", "hook"]] {
            for (tool, input, reason) in &cases {
                let response = query_hook(test_env, args, tool, input.clone());
                assert!(
                    if reason.is_empty() {
                        response.is_empty()
                    } else {
                        response.starts_with("deny") && response.contains(reason)
                    },
                    "{input}: {response}"
                );
            }
        }
    });
}

#[test]
fn approval_is_requested_once_and_hook_flags_apply_inside_a_run() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let query_write = |args: &[&str]| query_hook(&test_env, args, "Write", json!({"file_path": "notes"}));
    test_env.write_file("sandrun.toml", "agents.strict.permissions.deny = ['Write(notes)']");
    assert!(query_write(&["--", "sandrun", "hook", "--agent", "strict"]).starts_with("deny"));
    assert!(query_write(&["hook", "--ask", "Write(notes)"]).starts_with("ask"));
    assert_eq!(
        query_write(&["--ask", "Write(notes)", "--", "sandrun", "hook"]),
        "",
        "the run asks when the write is made"
    );
    assert!(query_write(&["--", "sandrun", "hook", "--ask", "Write(notes)"]).starts_with("ask"));
    assert!(
        query_write(&["--deny", "Write(notes)", "--", "sandrun", "hook", "--allow", "Write(notes)"])
            .starts_with("deny")
    );
}

#[test]
fn project_rules_apply_after_the_agent_leaves_the_project_directory() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_claude_settings(json!({"deny": ["Bash(git push *)"]}));
    test_env.set_variable("CLAUDE_PROJECT_DIR", &test_env.workspace);
    test_env.change_directory("~/other");
    assert!(query_hook(&test_env, &["hook"], "Bash", json!({"command": "git push"})).starts_with("deny"));
    assert!(query_hook(&test_env, &["hook"], "Write", json!({"file_path": "note"})).starts_with("deny"));
}

#[test]
fn every_failure_exits_2() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let valid_event = format_event(&test_env, "PreToolUse", "Read", json!({"file_path": "a"}));
    let invalid_calls =
        [("Write", json!({})), ("Bash", json!({"command": 1})), ("WebFetch", json!({"url": "http://0x7f.1/"}))];
    for input in ["".into(), "{".into(), "{}".into()]
        .into_iter()
        .chain(invalid_calls.map(|(tool, input)| format_event(&test_env, "PreToolUse", tool, input)))
    {
        assert_eq!(run_with_stdin(&test_env, &["hook"], &input).exit_code, 2, "{input}");
    }
    assert_eq!(run_with_stdin(&test_env, &["hook"], &valid_event).exit_code, 0);
    assert_eq!(run_with_stdin(&test_env, &["hook", "--no-such-flag"], &valid_event).exit_code, 2);
    test_env.write_file("sandrun.toml", "permissions.deny = ['.env']");
    let run = run_with_stdin(&test_env, &["hook"], &valid_event);
    assert!(run.exit_code == 2 && run.stderr.contains("sandrun.toml:1"), "{run:?}");
}

#[test]
fn an_event_after_a_call_lists_each_denial_of_that_call_once() {
    for_each_user(|test_env| {
        for event_name in ["PostToolUse", "PostToolUseFailure"] {
            test_env.write_file("before", format_event(test_env, "PreToolUse", "Bash", json!({"command": "ls"})));
            test_env.write_file("after", format_event(test_env, event_name, "Bash", json!({"command": "ls"})));
            let script = "cat ~/other/note; sandrun hook <before; echo >package-lock.json; sandrun hook <after; sandrun hook <after";
            let run = test_env.run_confined(&["--deny", "Write(package-lock.json)"], script);
            let output = &serde_json::from_str::<Value>(&run.stdout).unwrap()["hookSpecificOutput"];
            let context = output["additionalContext"].as_str().unwrap();
            assert!(context.contains("Write(package-lock.json) from --deny") && !context.contains("note"), "{run:?}");
            assert_eq!(output["hookEventName"], event_name);
        }
    });
}

#[test]
fn outside_a_run_claude_codes_own_plans_and_memory_are_not_denied() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let query_write = |args: &[&str], path: &str| query_hook(&test_env, args, "Write", json!({"file_path": path}));
    assert_eq!(query_write(&["hook"], "~/.claude/plans/a.md"), "");
    assert_eq!(query_write(&["hook"], "~/.claude/projects/-a/memory/MEMORY.md"), "");
    assert!(query_write(&["hook"], "~/.claude/projects/-a/session.jsonl").starts_with("deny"));
    assert!(query_write(&["hook", "--deny", "Write(~/.claude/plans)"], "~/.claude/plans/a.md").starts_with("deny"));
}
