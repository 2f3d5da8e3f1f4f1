//! Resource limits, timeouts and `--fail-on-deny`.

use crate::support::*;
use nix::sys::signal::Signal;

#[test]
fn each_limit_terminates_the_run_with_status_124_and_is_named() {
    let allocation_script = format_python_script("import time\nx = bytearray(b'x') * 200_000_000; time.sleep(600)");
    let ignored_sigchld_script = format_python_script(
        "import signal, time\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(200):
    if not (child := os.fork()):
        while time.process_time() < 0.4: pass
        os._exit(0)
    while os.path.exists(f'/proc/{child}'): time.sleep(0.1)",
    );
    let exited_main_thread_script = format_python_script(
        "import threading, time
threading.Thread(target=lambda: (time.sleep(0.2), bytearray(b'x') * 200_000_000, time.sleep(60))).start(); libc.pthread_exit(0)",
    );
    for (limit, script, outcome) in [
        ("timeout = '200ms'", "trap '' TERM; while :; do sleep 1; done", "timeout"),
        ("cpu = '300ms'", "while :; do sh -c 'i=0; while [ $i -lt 9000 ]; do i=$((i+1)); done'; done", "limit"),
        ("cpu = '1s'", &ignored_sigchld_script, "limit"),
        ("memory = '100MB'", &allocation_script, "limit"),
        ("memory = '100MB'", &exited_main_thread_script, "limit"),
        ("processes = 10", "for i in $(seq 20); do sleep 600 & done; wait", "limit"),
        ("processes = 10", "for i in $(seq 5); do sandrun -- sh -c 'sleep 600 & sleep 600' & done; wait", "limit"),
        ("file_size = '10KB'", "head -c 20000 /dev/zero >big", "limit"),
        ("refusals = 3", "while :; do true >~/no; done", "limit"),
    ] {
        for_each_user(|test_env| {
            test_env.write_file("sandrun.toml", format!("[limits]\n{limit}"));
            let run = test_env.run_confined(&["--log", "../log"], script);
            let limit_name = limit.split(' ').next().unwrap();
            assert!(
                run.exit_code == 124 && run.stderr.lines().last().unwrap().contains(limit_name),
                "{limit}: {run:?}"
            );
            assert_eq!(test_env.read_log_events("~/log", "end")[0]["outcome"], outcome);
            assert!(test_env.read_file("big").is_none_or(|text| text.len() <= 10_000));
            assert!(
                test_env
                    .run_cli(&["check"])
                    .stdout
                    .lines()
                    .any(|line| line.contains(limit_name) && line.contains("enforced by"))
            );
        });
    }
}

#[test]
fn repeatedly_stopping_orphans_do_not_delay_the_timeout() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let program = build_probe(&test_env, "stopping", include_str!("../probes/stopping.c"));
    let run = test_env.run_confined(&["--timeout", "1s"], &format!("exec {program} 12 {}", scale_count(300)));
    assert_eq!((run.exit_code, &*run.stdout), (124, ""));
}

#[test]
fn the_timeout_is_enforced_while_the_launcher_is_stopped() {
    let source = "import time
for n in range(150): os.makedirs('/'.join([str(n).zfill(240)] * 4))
time.sleep(600)";
    for_each_user(|test_env| {
        let mut run = test_env
            .start_confined(&["--timeout", "3s"], &format!("echo $$; read _; exec {}", format_python_script(source)));
        let command_pid = run.read_line().parse().unwrap();
        run.send_signal(Signal::SIGSTOP);
        run.write_line("");
        wait_until("the end of the command", || (!is_alive(command_pid)).then_some(()));
        run.send_signal(Signal::SIGCONT);
        assert_eq!(run.wait_for_output().exit_code, 124);
    });
}

#[test]
fn a_limit_is_enforced_while_the_stderr_pipe_is_full() {
    let script =
        "echo $$; head -c 65536 /dev/zero >&2; exec 2>&-; true >~/no; true >~/nor; true >~/neither; exec sleep 600";
    for_each_user(|test_env| {
        test_env.write_file("sandrun.toml", "[limits]\nrefusals = 2");
        let mut run = test_env.start_confined(&[], script);
        let command_pid = run.read_line().parse().unwrap();
        wait_until("the end of the command", || (!is_alive(command_pid)).then_some(()));
        let run = run.wait_for_output();
        assert_eq!((run.exit_code, run.stderr.matches("denied write").count()), (124, 3));
    });
}

#[test]
fn a_run_within_its_limits_succeeds_and_the_lower_of_two_limits_applies() {
    for_each_user(|test_env| {
        test_env.write_file(
            "sandrun.toml",
            "[limits]\ntimeout = '1h'\ncpu = '1h'\nmemory = '1GiB'\nprocesses = 50\nfile_size = '1MB'\nrefusals = 1",
        );
        assert_eq!(test_env.run_confined(&[], "true >~/no; sleep 0.3; echo x >small").exit_code, 0);
        assert_eq!(test_env.run_cli(&["--timeout", "100ms", "--", "sleep", "600"]).exit_code, 124);
    });
}

#[test]
fn fail_on_deny_turns_a_success_with_denials_into_a_failure() {
    for_each_user(|test_env| {
        let exit_codes = ["true", "true >~/no; true", "true >~/no; exit 3"]
            .map(|script| test_env.run_confined(&["--fail-on-deny"], script).exit_code);
        assert_eq!(exit_codes, [0, 1, 3]);
    });
}
