//! The run log, and the outcome that it records for each way in which a run ends.

use crate::approval::{wait_for_pending_requests, wait_for_run_id};
use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sandrun::internals::run_log::store;
use serde_json::json;

#[test]
fn the_log_records_the_policy_denials_approvals_and_changed_paths() {
    for_each_user(|test_env| {
        let options =
            ["--deny", "Write(package-lock.json)", "--ask", "Write(src/**)", "--approver", "true", "--log", "log"];
        test_env.run_confined(
            &options,
            "echo x >made; echo x >package-lock.json; echo x >src/a; echo x >$TMPDIR/t; echo forged >>log",
        );
        let start = &test_env.read_log_events("log", "start")[0];
        assert_eq!(
            (&start["version"], &start["rules"]["deny"]),
            (&json!(1), &json!([{"rule": "Write(package-lock.json)", "source": "--deny"}]))
        );
        let decisions = test_env.read_log_events("log", "decision");
        assert_eq!(
            Vec::from_iter(decisions.iter().map(|event| event["verdict"].as_str().unwrap())),
            ["deny", "ask", "allow", "deny"]
        );
        assert!(
            decisions[0]["target"] == test_env.resolve_path("package-lock.json").to_str().unwrap()
                && decisions[0]["pid"].is_u64()
        );
        let end = &test_env.read_log_events("log", "end")[0];
        assert_eq!((&end["outcome"], &end["changed"]), (&json!("exited"), &json!(["made", "src/a"])));
        let log_output = test_env.run_cli(&["log"]).stdout;
        for expected_text in
            ["denied write package-lock.json (sh)", "approved write src/a", "answered by the approver", "\n  made\n"]
        {
            assert!(log_output.contains(expected_text), "{log_output}");
        }
        assert_eq!(test_env.run_setup("cd ~/.local/state/sandrun; stat -c %a . runs/*.jsonl"), "700\n600\n");
    });
}

#[test]
fn every_end_cause_has_its_outcome_and_runs_the_end_hook() {
    for_each_user(|test_env| {
        for (end_cause, outcome) in [
            ("exit", "exited"),
            ("signal", "signaled"),
            ("timeout", "timeout"),
            ("cancel", "cancelled"),
            ("launcher", "lost"),
            ("broker", "lost"),
            ("both", "lost"),
        ] {
            let hook = format!(
                "echo $SANDRUN_OUTCOME >$HOME/hook.tmp; cat >>$HOME/hook.tmp; mv $HOME/hook.tmp $HOME/{end_cause}"
            );
            let options = [
                "--ask",
                "Write(src/**)",
                "--wait",
                "10m",
                "--on-end",
                &hook,
                "--timeout",
                if end_cause == "timeout" { "1s" } else { "10m" },
            ];
            let mut run = test_env.start_confined(
                &options,
                "echo $PPID $TMPDIR; touch $TMPDIR/t; echo two >src/main.js & read go; exit 0",
            );
            let line = run.read_line();
            let (broker_pid, temp_directory) = line.split_once(' ').unwrap();
            let broker_pid = Pid::from_raw(broker_pid.parse().unwrap());
            let launcher_pid = Pid::from_raw(run.0.id() as i32);
            if end_cause != "timeout" {
                wait_for_pending_requests(test_env, 1);
            }
            match end_cause {
                "exit" => run.write_line("go"),
                "signal" => run.send_signal(Signal::SIGTERM),
                "cancel" => assert_eq!(test_env.run_cli(&["cancel", &wait_for_run_id(test_env)]).exit_code, 0),
                "launcher" => run.send_signal(Signal::SIGKILL),
                "broker" => kill(broker_pid, Signal::SIGKILL).unwrap(),
                "both" => {
                    for (pid, signal) in [
                        (launcher_pid, Signal::SIGSTOP),
                        (broker_pid, Signal::SIGKILL),
                        (launcher_pid, Signal::SIGKILL),
                    ] {
                        kill(pid, signal).unwrap();
                    }
                }
                _ => {}
            }
            let hook_output = wait_until("the hook", || test_env.read_file(&format!("~/{end_cause}")));
            assert!(hook_output.starts_with(&format!("{outcome}\n{{")), "{end_cause}: {hook_output}");
            run.wait_for_output();
            wait_until("the broker to end", || (!is_alive(broker_pid.as_raw() as u32)).then_some(()));
            let log_events = test_env.run_cli_json(&["log"]);
            let outcomes = Vec::from_iter(
                log_events
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|event| event["event"] == "end")
                    .map(|event| &event["outcome"]),
            );
            assert_eq!(outcomes, [outcome], "{end_cause}");
            assert_eq!(
                (
                    test_env.run_cli_json(&["ps"]),
                    test_env.run_cli_json(&["pending"]),
                    test_env.read_file("src/main.js").unwrap()
                ),
                (json!([]), json!([]), "one\n".into())
            );
            assert!(!std::path::Path::new(temp_directory).exists(), "{end_cause}");
        }
    });
}

#[test]
fn the_log_contains_no_secret_value() {
    for_each_user(|test_env| {
        test_env.set_variable("SERVICE_TOKEN", SECRET);
        let options = ["--allow", "Env(SERVICE_TOKEN)", "--deny", "Bash(ls *)", "--log", "../log"];
        test_env
            .run_confined(&options, &format!(": {SECRET}; ls $SERVICE_TOKEN; touch ~/$SERVICE_TOKEN $SERVICE_TOKEN"));
        let log_text = test_env.run_setup("cat ~/log ~/.local/state/sandrun/runs/*.jsonl");
        assert!(!log_text.contains(SECRET) && log_text.matches("[secret]").count() >= 8, "{log_text}");
    });
}

#[test]
fn many_denials_leave_a_bounded_log_and_bounded_stderr() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let count = crate::support::scale_count(6000).max(1500);
    let run = test_env.run_confined_ok(
        &["--log", "../log"],
        &format_python_script(&format!(
            "for n in range({count}): libc.mkdir(b'../other' + b'/../other' * 9 + b'/%0250d' % n, 0)"
        )),
    );
    assert!(run.stderr.lines().count() <= 201 && run.stderr.contains("not shown"), "{}", run.stderr.len());
    assert!(test_env.read_file("~/log").unwrap().len() < 3 << 20);
    let end = &test_env.read_log_events("~/log", "end")[0];
    assert_eq!(
        (&end["refusals"], &end["truncated"]),
        (&json!(count), &json!(test_env.read_log_events("~/log", "decision").len() < count))
    );
}

#[test]
fn logs_beyond_the_age_and_count_limits_are_pruned() {
    let test_env = TestEnvironment::new(nix::unistd::geteuid().as_raw());
    let run_paths = sandrun::internals::config::run_paths::RunPaths::discover(
        &test_env.workspace,
        None,
        &test_env.env.borrow().iter().collect(),
    )
    .unwrap();
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let create_log = |age: std::time::Duration, id: &str| {
        test_env.write_file(&format!("~/.local/state/sandrun/runs/{:016}-{id}.jsonl", (now - age).as_micros()), "")
    };
    create_log(store::MAX_LOG_AGE * 2, "old");
    create_log(store::MAX_LOG_AGE / 2, "kept");
    store::prune_logs(&run_paths);
    assert_eq!(Vec::from_iter(store::list_logs(&run_paths).into_iter().map(|log| log.run_id)), ["kept"]);
    for index in 0..store::MAX_LOG_COUNT {
        create_log(std::time::Duration::from_secs(index as u64), &index.to_string());
    }
    store::prune_logs(&run_paths);
    assert!(
        store::list_logs(&run_paths).len() == store::MAX_LOG_COUNT
            && store::list_logs(&run_paths).iter().all(|log| log.run_id != "kept")
    );
}

#[test]
fn a_log_of_format_version_1_is_readable() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_file(
        "~/.local/state/sandrun/runs/1798880000000000-0123456789.jsonl",
        include_str!("../fixtures/record-1.jsonl"),
    );
    let log_output = test_env.run_cli(&["log", "0123"]).stdout;
    assert_eq!(log_output.lines().count(), 9, "{log_output}");
    assert!(
        log_output.contains("denied write package-lock.json (npm)")
            && log_output.contains("forbid Write(./b)")
            && log_output.contains("exited with 2"),
        "{log_output}"
    );
}

#[test]
fn a_symlink_at_the_log_path_is_not_followed() {
    for_each_user(|test_env| {
        test_env.run_confined_ok(&[], "ln -s ~/other/note log");
        assert_eq!(
            (test_env.run_cli(&["--log", "log", "--", "true"]).exit_code, test_env.read_file("~/other/note").unwrap()),
            (125, SECRET.into())
        );
    });
}

#[test]
fn a_quoted_or_truncated_secret_is_redacted() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let secret = "made'up-0123456789-secret";
    test_env.set_variable("MY_TOKEN", secret);
    let cases = [(0, 0), (975, 3000), (3000, 985)];
    for argument in cases.map(|(prefix_length, suffix_length)| {
        format!("{}{secret}{}", "a".repeat(prefix_length), "b".repeat(suffix_length))
    }) {
        assert_eq!(test_env.run_cli(&["--log", "../log", "--", "true", &argument]).exit_code, 0);
    }
    let start_events = test_env.read_log_events("~/log", "start");
    assert_eq!(start_events.len(), cases.len());
    for command in start_events.iter().map(|start| start["command"].as_str().unwrap()) {
        assert!(command.contains("[secret]") && !command.contains("made") && !command.contains("9-sec"), "{command}");
    }
}

#[test]
fn a_secret_inside_another_secret_or_a_pattern_is_redacted() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    for (name, value) in [("A_TOKEN", "abcdef"), ("B_TOKEN", "abcdefTAIL"), ("C_TOKEN", "made*up[val]ue")] {
        test_env.set_variable(name, value);
    }
    test_env.run_confined(&["--log", "../log"], "echo abcdefTAIL >~/other/'made*up[val]ue'");
    let log = test_env.read_file("~/log").unwrap();
    let denials = test_env.read_log_events("~/log", "decision");
    assert!(denials[0]["advice"].as_str().unwrap().contains("[secret]"), "{log}");
    assert!(!log.contains("TAIL") && !log.contains("val]ue"), "{log}");
}

#[test]
fn an_untrusted_symlink_is_not_followed_through_an_alias_of_the_workspace() {
    for_each_user(|test_env| {
        test_env.run_setup("ln -s project ~/link; ln -s ~/other/note log");
        assert_eq!(
            test_env.run_cli(&["--log", test_env.resolve_path("~/link/log").to_str().unwrap(), "--", "true"]).exit_code,
            125
        );
        assert_eq!(test_env.read_file("~/other/note").unwrap(), SECRET);
        assert_eq!(
            test_env
                .run_cli(&["--log", test_env.resolve_path("~/link/fresh").to_str().unwrap(), "--", "true"])
                .exit_code,
            0
        );
        test_env.run_confined_ok(
            &["--allow", "Write(~/other)"],
            "mkfifo pipe; ln -s note ~/other/log; ln -s .. ~/other/up",
        );
        for log in ["pipe", "../other/log", "../other/up/.gitconfig"] {
            assert_eq!(
                test_env.run_cli(&["--allow", "Write(~/other)", "--log", log, "--", "true"]).exit_code,
                125,
                "{log}"
            );
        }
    });
}

#[test]
fn the_end_hook_runs_and_sigterm_works_while_the_stderr_pipe_is_full() {
    for_each_user(|test_env| {
        let mut run = test_env.start_confined(&["--timeout", "300ms", "--on-end", "touch ~/ended"], "exec yes >&2");
        wait_until("the end hook", || test_env.path_exists("~/ended").then_some(()));
        run.send_signal(nix::sys::signal::Signal::SIGTERM);
        wait_until("the launcher's end", || run.0.try_wait().unwrap());
    });
}
