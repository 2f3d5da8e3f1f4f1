//! What a request shows: the operation, the command and the diff. Also the keys that a prompt interrupts.

use super::{run_and_approve_all, wait_for_pending_requests};
use crate::support::pty::TerminalSession;
use crate::support::*;

const ASK_OPTIONS: &[&str] = &["--ask", "Write(src/**)"];

#[test]
fn a_request_names_the_operation() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    for (script, expected_operation) in [
        ("echo >src/new", "create"),
        ("echo >src/new", "overwrite"),
        ("chmod 600 src/new", "change the mode of"),
        ("rm src/new", "delete"),
        ("mkdir src/directory", "create the directory"),
    ] {
        assert_eq!(run_and_approve_all(&test_env, ASK_OPTIONS, script)[0]["operation"], expected_operation);
    }
}

#[test]
fn a_request_shows_the_command_inside_an_agents_wrapper() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_file("wrapper", r#"true && eval 'echo "it'"'"'s" >src/new' < /dev/null && pwd -P >| cwd"#);
    let requests = run_and_approve_all(&test_env, ASK_OPTIONS, r#"bash -c "$(cat wrapper)""#);
    assert_eq!(requests[0]["command"], r#"echo "it's" >src/new"#);
}

#[test]
fn an_approved_rename_installs_only_the_contents_that_its_diff_showed() {
    for_each_user(|test_env| {
        let script = "echo two >new; mv new src/main.js";
        let child = test_env.start_confined(&[ASK_OPTIONS, &["--wait", "10m", "--log", "../log"]].concat(), script);
        for expected_diff in ["@@ -1 +1 @@\n-one\n+two\n", "@@ -1 +1 @@\n-one\n+swapped\n"] {
            let has_diff = |request: &serde_json::Value| request["files"][0]["diff"] == expected_diff;
            let request = wait_until(expected_diff, || wait_for_pending_requests(test_env, 1).pop().filter(has_diff));
            assert!(test_env.run_cli(&["pending"]).stdout.contains("  | -one\n"));
            test_env.write_file("new", "swapped\n");
            test_env.run_cli(&["approve", request["id"].as_str().unwrap()]);
        }
        assert_eq!(child.wait_for_output().exit_code, 0);
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "swapped\n");
        assert!(!test_env.read_file("~/log").unwrap().contains("swapped"), "the run log must have no diff");
    });
}

#[test]
fn a_file_that_is_open_for_writing_is_renamed_without_a_diff_and_keeps_later_writes() {
    for_each_user(|test_env| {
        let script = "exec 3>new; echo two >&3; mv new src/main.js; echo late >&3";
        let requests = run_and_approve_all(test_env, ASK_OPTIONS, script);
        assert!(requests.len() == 1 && requests[0]["files"] == serde_json::json!([]), "{requests:?}");
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "two\nlate\n");
    });
}

#[test]
fn neither_a_scrolling_region_nor_a_long_reason_can_replace_the_question() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut session = TerminalSession::new(&test_env);
    let reason = format!("{}sandrun: grant Read(./src)?", ".".repeat(72));
    test_env.write_file("job", format!(r"printf '\033[1;2r'; sandrun request 'Read(~/other)' --reason '{reason}'"));
    session.send_and_wait("sandrun -- sh job\n", "\x1b[1;2r");
    let prompt = session.answer_prompt("n");
    let (setup, text) = prompt.split_once("sandrun: grant Read(~/other)?").unwrap();
    assert!(setup.contains("\x1b[r") && text.contains("\n        sandrun: grant Read(./src)?"), "{prompt:?}");
}

#[test]
fn a_long_diff_is_paged_and_escaped() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut session = TerminalSession::new(&test_env);
    test_env.write_file("new", format!("{}\x1b[2Jlast\n", "line\n".repeat(20)));
    let first_page = session.send_and_wait("sandrun --ask 'Write(src/**)' -- mv new src/main.js\n", "then Enter: ");
    assert!(
        first_page.contains("allow replace") && first_page.contains("1 of 2") && !first_page.contains("last"),
        "{first_page}"
    );
    session.type_answer("d");
    session.send_keys("\r");
    assert!(session.answer_prompt("n").contains(r"+\u{1b}[2Jlast"));
    session.wait_for_text("prompt> ");
    assert_eq!(test_env.read_file("src/main.js").unwrap(), "one\n");
}

#[test]
fn text_that_is_typed_at_a_prompt_reaches_the_command_afterwards() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut session = TerminalSession::new(&test_env);
    test_env.write_file("job", r#"echo >src/new; echo reading; read line; echo "got <$line>""#);
    session.send_and_wait("sandrun --ask 'Write(src/**)' -- sh job\n", "then Enter: ");
    session.type_answer("fix the");
    session.send_keys("\r");
    session.type_answer("y");
    session.send_and_wait("\r", "reading");
    session.send_and_wait(" bug\n", "fix the bug>");
}

#[test]
fn an_agents_resume_command_is_repeated_with_sandrun_in_front() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_script("claude", "echo claude --resume 0123-4567; echo or claude --resume --all");
    let expected_line = "sandrun --deny 'Read(.env)' -- ./claude --resume 0123-4567";
    TerminalSession::new(&test_env).send_and_wait("sandrun --deny 'Read(.env)' -- ./claude\n", expected_line);
}
