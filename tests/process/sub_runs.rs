//! `sandrun` inside a run.

use crate::support::*;

#[test]
fn a_sub_run_can_narrow_but_not_widen_the_policy() {
    for_each_user(|test_env| {
        let run = test_env.run_confined(
            &["--deny", "Read(./.env)"],
            "sandrun --profile read-only -- sh -c 'cat src/main.js; echo x >inner'
             sandrun --allow 'Read(./.env)' --allow 'Write(~/other/**)' -- sh -c 'cat .env ~/other/note; echo x >~/other/a; echo x >b'
             sandrun --deny 'Read(src/**)' -- cat src/main.js",
        );
        assert_eq!(
            (&*run.stdout, ["inner", "~/other/a", "b"].map(|name| test_env.path_exists(name))),
            ("one\n", [false, false, true]),
            "{run:?}"
        );
    });
}

#[test]
fn a_read_only_sub_agent_cannot_regain_write_access_through_flags() {
    for_each_user(|test_env| {
        test_env.write_file("~/.config/sandrun/policy.toml", "[agents.reader]\nprofile = 'read-only'");
        test_env
            .write_file("loose.toml", "profile = 'workspace'\nunprotect = ['**']\npermissions.allow = ['Write(**)']");
        let write_attempts = "echo x >a; sandrun --policy loose.toml -- touch b; sandrun -- sandrun --allow \"Write(**)\" -- touch c; cat src/main.js";
        let run = test_env.run_confined(&[], &format!("sandrun --agent reader -- sh -c '{write_attempts}'; touch d"));
        assert_eq!(
            (&*run.stdout, ["a", "b", "c", "d"].map(|name| test_env.path_exists(name))),
            ("one\n", [false, false, false, true]),
            "{run:?}"
        );
    });
}

#[test]
fn stdio_variables_signals_and_the_exit_status_pass_through() {
    for_each_user(|test_env| {
        let run = test_env.run_confined(
            &["--allow", "Read(~/other/**)"],
            "cd src; umask 077; echo in | A=1 sandrun -- sh -c 'cat - ~/other/note; echo $A ${PWD##*/} $(umask) $(git config user.name); echo err >&2; exit 9'; echo $?
             mkfifo up; sandrun -- sh -c 'trap \"exit 42\" TERM; echo >up; while :; do sleep 0.05; done' & read x <up; kill $!; wait $!; echo $?
             sandrun --timeout 100ms -- sleep 60 2>/dev/null; echo $?; sandrun -- no-such 2>/dev/null; echo $?; ls $TMPDIR",
        );
        assert_eq!((run.stdout, &*run.stderr), (format!("in\n{SECRET}1 src 0077 Test\n9\n42\n124\n127\n"), "err\n"));
    });
}

#[test]
fn a_sub_run_ends_with_its_client_and_with_the_outer_run() {
    for_each_user(|test_env| {
        for final_command in ["kill -9 $!; read go", "exit"] {
            let mut run = test_env
                .start_confined(&[], &format!("sandrun -- sh -c 'echo $$; exec sleep 600' & read go; {final_command}"));
            let pid = run.read_line().parse().unwrap();
            run.write_line("go");
            wait_until("the sub-run to end", || (!is_alive(pid)).then_some(()));
        }
    });
}

#[test]
fn the_outer_run_answers_the_requests_and_logs_the_changes_of_a_sub_run() {
    for_each_user(|test_env| {
        let script =
            "sandrun --ask 'Write(a)' -- touch a; sandrun --approver true -- touch src/b; sandrun -- touch src/c";
        test_env.run_confined(&["--ask", "Write(src/**)", "--approver", "grep -q '/a\"'", "--log", "../log"], script);
        assert_eq!(["a", "src/b", "src/c"].map(|name| test_env.path_exists(name)), [true, false, false]);
        assert_eq!(test_env.read_log_events("~/log", "end")[0]["changed"], serde_json::json!(["a"]));
    });
}

#[test]
fn the_launcher_reads_no_file_for_a_sub_run() {
    for_each_user(|test_env| {
        test_env.write_file("~/other/p.toml", format!("permissions.deny = ['{SECRET}']"));
        let path_fd_script = format_python_script(
            "import subprocess\nsubprocess.call(['sandrun', '--', 'cat', '/dev/stdin'], stdin=os.open(os.path.expanduser('~/other/note'), os.O_PATH))",
        );
        let run = test_env.run_confined(&["--approver", "true"], &format!("sandrun --policy ~/other/p.toml -- true; (cd src; ln -s ~/other/p.toml sandrun.toml; sandrun -- true)\n{path_fd_script}"));
        assert!(
            !run.stdout.contains(SECRET)
                && !run.stderr.contains(SECRET)
                && run.stderr.matches("cannot be read").count() == 2,
            "{run:?}"
        );
    });
}

#[test]
fn why_and_log_inside_a_run_describe_that_run() {
    for_each_user(|test_env| {
        let script = "echo x >package-lock.json; sandrun why write package-lock.json; sandrun log";
        let run = test_env.run_confined(&["--deny", "Write(package-lock.json)"], script);
        assert!(
            run.stdout.starts_with("deny write package-lock.json: Write(package-lock.json) from --deny\n"),
            "{run:?}"
        );
        assert!(run.stdout.contains("denied write package-lock.json (sh): Write(package-lock.json)"), "{run:?}");
    });
}
