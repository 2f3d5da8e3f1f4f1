//! Processes that outlive the command finish their output, and are then terminated and reported.

use crate::support::pty::TerminalSession;
use crate::support::*;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

/// Well below the 10 s that a writer may take, with a margin for a loaded machine.
const MAX_SHUTDOWN_TIME: Duration = Duration::from_secs(7);
/// Prints `exited` once the command is reaped, and writes until it is terminated. On a slow machine a `sleep` can outlast
/// the idle timeout, so `yes` is blocked in a write throughout.
const ENDLESS_WRITER: &str = "yes | sleep 600 &
    (while [ -e /proc/$$ ]; do sleep 0.02; done; echo exited; while :; do echo a line >>log; sleep 0.05; done) &";

#[test]
fn background_writer_finishes_and_the_command_exit_status_is_kept() {
    for_each_user(|test_env| {
        for prefix in ["", "sandrun --"] {
            let run = test_env
                .run_confined(&[], &format!("{prefix} bash -c 'seq 100000 > >(sleep 0.2; gzip >out.gz); exit 3'"));
            assert_eq!((run.exit_code, &*run.stderr), (3, ""));
            assert_eq!(test_env.run_setup("zcat out.gz | wc -l; rm out.gz"), "100000\n");
        }
    });
}

#[test]
fn a_slow_writer_or_a_busy_filter_gets_more_than_the_idle_timeout() {
    let filter = "import sys, time
text, end = sys.stdin.read(), time.monotonic() + 2
while time.monotonic() < end: pass
print(text, end='')";
    // It starts no process between two writes, which can take longer than the idle timeout on a slow machine.
    let writer = "import time
dots = open('dots', 'wb', 0)
if not os.fork():
    for _ in range(8): dots.write(b'.'); time.sleep(0.3)
os._exit(0)";
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_file("filter.py", filter);
    let run = test_env.run_confined_ok(&[], &format_python_script(writer));
    assert_eq!((&*test_env.read_file("dots").unwrap(), &*run.stderr), ("........", ""));
    let run = test_env.run_confined_ok(&[], "bash -c 'echo input > >(python3 -S filter.py >output)'");
    assert_eq!((&*test_env.read_file("output").unwrap(), &*run.stderr), ("input\n", ""));
}

#[test]
fn a_writer_that_is_blocked_by_a_slow_reader_finishes() {
    let source = "import select
if os.fork():
    # The command exits once the pipe is full.
    while select.select([], [1], [], 0)[1]: os.sched_yield()
    open('exited', 'w')
else: os.write(1, bytes(1 << 20))";
    for_each_user(|test_env| {
        test_env.write_file("writer.py", format!("import os\n{source}"));
        // The sleep simulates a slow reader, and exceeds the idle timeout.
        let reader = "until [ -e exited ]; do sleep 0.05; done; sleep 2; wc -c";
        assert_eq!(test_env.run_setup(&format!("sandrun -- python3 -S writer.py | ({reader})")), "1048576\n");
    });
}

#[test]
fn idle_daemon_gets_sigterm_and_is_reported_by_name() {
    let daemon = "import signal, time
signal.signal(signal.SIGTERM, lambda *_: (open('cleaned', 'w'), os._exit(0)))
os.closerange(3, 64); wake_up = os.eventfd(0); libc.prctl(15, b'idle\\x1b[2J\\n')
if os.fork(): os._exit(0)
os.setsid(); print(os.getpid(), flush=True)
while True: os.eventfd_write(wake_up, 1); time.sleep(0.05)";
    for_each_user(|test_env| {
        for prefix in ["", "sandrun --"] {
            let run =
                test_env.run_confined_ok(&[], &format!("rm -f cleaned; {prefix} {}", format_python_script(daemon)));
            let process = format!("idle\\u{{1b}}[2J\\n (pid {}, SIGTERM)", run.stdout.trim());
            assert_eq!(run.stderr, format!("sandrun: ended 1 process that outlived the command: {process}\n"));
            assert!(test_env.path_exists("cleaned"));
        }
    });
}

#[test]
fn processes_that_ignore_sigterm_are_killed() {
    for_each_user(|test_env| {
        let run =
            test_env.run_confined_ok(&[], "trap '' TERM; for i in $(seq 10); do setsid sleep 600 & echo $!; done");
        assert!(run.stderr.contains("ended 10 processes") && run.stderr.ends_with("SIGKILL), and 2 more\n"), "{run:?}");
        assert!(!run.stdout.lines().any(|pid| is_alive(pid.parse().unwrap())));
    });
}

#[test]
fn endless_writer_is_terminated_after_the_maximum_wait_with_a_warning() {
    let started = Instant::now();
    let run = TestEnvironment::new(list_test_users()[0]).run_confined_ok(&[], ENDLESS_WRITER);
    assert!(started.elapsed() >= Duration::from_secs(10) && run.stderr.ends_with("may be incomplete\n"), "{run:?}");
}

#[test]
fn signal_or_cancel_aborts_the_shutdown_wait() {
    for_each_user(|test_env| {
        for (signal, expected_code) in [(Some(Signal::SIGINT), 5), (Some(Signal::SIGTERM), 5), (None, 143)] {
            let mut run = test_env.start_confined(&[], &format!("{ENDLESS_WRITER} echo ready; read go; exit 5"));
            assert_eq!(run.read_line(), "ready");
            let run_id = crate::approval::wait_for_run_id(test_env);
            run.write_line("go");
            assert_eq!(run.read_line(), "exited");
            let started = Instant::now();
            match signal {
                Some(signal) => run.send_signal(signal),
                None => _ = test_env.run_setup(&format!("sandrun cancel {run_id}")),
            }
            assert_eq!(run.wait_for_output().exit_code, expected_code);
            assert!(started.elapsed() < MAX_SHUTDOWN_TIME);
        }
    });
}

#[test]
fn timeout_aborts_the_shutdown_wait_and_fails_the_run_only_if_output_is_truncated() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut run = test_env.start_confined(&["--timeout", "2s"], "echo ready; while :; do echo a line >>log; done &");
    assert_eq!(run.read_line(), "ready");
    let started = Instant::now();
    assert_eq!(run.wait_for_output().exit_code, 124);
    assert!(started.elapsed() < MAX_SHUTDOWN_TIME);
    // SIGKILL comes 2 s after the command's exit, so the timeout always expires before it.
    assert_eq!(test_env.run_confined(&["--timeout", "2s"], "trap '' TERM; sleep 600 &").exit_code, 0);
}

#[test]
fn a_writer_does_not_delay_a_command_that_was_interrupted() {
    for_each_user(|test_env| {
        let mut run = test_env.start_confined(&[], &format!("trap 'exit 6' INT; {ENDLESS_WRITER} echo ready; wait"));
        assert_eq!(run.read_line(), "ready");
        let started = Instant::now();
        run.send_signal(Signal::SIGINT);
        assert_eq!(run.wait_for_output().exit_code, 6);
        assert!(started.elapsed() < MAX_SHUTDOWN_TIME);
    });
}

#[test]
fn ctrl_c_aborts_the_shutdown_wait_whether_or_not_the_command_read_the_terminal() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    for (first_line, keys) in [(":", ""), ("read line", "typed\n")] {
        test_env.write_file("script", format!("echo running; {first_line}\n{ENDLESS_WRITER}"));
        let mut session = TerminalSession::new(&test_env);
        session.send_and_wait("sandrun -- sh script\n", "running");
        session.send_and_wait(keys, "exited");
        let started = Instant::now();
        session.send_and_wait("\x03", "outlived the command");
        assert!(started.elapsed() < MAX_SHUTDOWN_TIME);
    }
}

#[test]
fn a_remaining_process_can_wait_for_an_approval() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let approver = test_env.write_script("~/approver", "sleep 2");
    let run = test_env.run_confined_ok(&["--ask", "Write(guarded)", "--approver", &approver], "echo saved >guarded &");
    assert_eq!(test_env.read_file("guarded").as_deref(), Some("saved\n"), "{run:?}");
}
