//! Runs whose terminal is closed.

use crate::approval::wait_for_pending_requests;
use crate::support::pty::TerminalSession;
use crate::support::*;

#[test]
fn closing_the_terminal_denies_the_prompt_and_lets_git_remove_its_lock() {
    // With the trap, the shell neither exits nor passes SIGHUP on to the launcher.
    for (setup, launcher) in [("", "sandrun"), ("trap : HUP;", "sandrun"), ("", "sandrun -- sandrun")] {
        for_each_user(|test_env| {
            test_env.commit_all();
            test_env.write_file("src/main.js", "two\n");
            let mut session = TerminalSession::new(test_env);
            let launcher = launcher.replacen("sandrun", "sandrun --log ../log --ask 'Write(src/**)'", 1);
            session.send_keys(&format!("{setup} {launcher} -- sh -c 'git checkout src; touch continued'\n"));
            session.wait_for_text("then Enter: ");
            assert!(test_env.path_exists(".git/index.lock"));
            session.close_master();
            let end = wait_until("the end event", || test_env.read_log_events("~/log", "end").pop());
            assert_eq!(end["code"], 128 + libc::SIGHUP, "{setup} {launcher}");
            assert_eq!(test_env.read_log_events("~/log", "decision")[1]["by"], "the closing of the terminal");
            assert!(
                !test_env.path_exists(".git/index.lock") && !test_env.path_exists("continued"),
                "{setup} {launcher}"
            );
            assert_eq!(test_env.read_file("src/main.js").unwrap(), "two\n");
        });
    }
}

#[test]
fn a_run_under_nohup_or_disowned_survives_the_terminal_and_its_asks_are_denied() {
    for line in ["nohup RUN", "nohup RUN &", "RUN >out 2>&1 & disown"] {
        for_each_user(|test_env| {
            test_env.write_file("job", "true >src/first; true >src/second; echo x >/dev/tty || touch survived");
            let mut session = TerminalSession::new(test_env);
            let run = "sandrun --log ../log --ask 'Write(src/**)' -- sh job";
            session.send_keys(&format!("{}\n", line.replace("RUN", run)));
            wait_for_pending_requests(test_env, 1);
            session.close_master();
            let end = wait_until("the end event", || test_env.read_log_events("~/log", "end").pop());
            assert_eq!(end["code"], 0, "{line}");
            assert!(
                test_env.path_exists("survived")
                    && !test_env.path_exists("src/first")
                    && !test_env.path_exists("src/second"),
                "{line}"
            );
        });
    }
}

#[test]
fn output_lost_to_a_closed_terminal_fails_the_run() {
    for_each_user(|test_env| {
        let mut session = TerminalSession::new(test_env);
        test_env.write_file("job", "trap '' HUP; (read _ <fifo; echo held; touch written) & true >src/new; wait");
        test_env.run_setup("mkfifo fifo");
        session.send_and_wait("sandrun --log ../log --ask 'Write(src/**)' -- sh job\n", "then Enter: ");
        test_env.run_setup("echo >fifo");
        wait_until("the output", || test_env.path_exists("written").then_some(()));
        session.close_master();
        let end = wait_until("the end event", || test_env.read_log_events("~/log", "end").pop());
        assert!(end["code"] == 1 && end["detail"].as_str().unwrap().contains("to the terminal"), "{end}");
    });
}

#[test]
fn a_reader_that_ignores_sighup_gets_end_of_input_from_a_closed_terminal() {
    for_each_user(|test_env| {
        let mut session = TerminalSession::new(test_env);
        session.send_keys("sandrun -- sh -c 'trap \"\" HUP; echo $((6*7)); read _; touch done'\n");
        session.wait_for_text("42");
        session.close_master();
        wait_until("the end of the read", || test_env.path_exists("done").then_some(()));
    });
}
