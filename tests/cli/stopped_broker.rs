//! The launcher enforces timeouts, cancellation and limits while the broker is stopped.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Starts a command that survives SIGTERM and reports it, and stops its broker.
fn start_with_stopped_broker(test_env: &TestEnvironment, options: &[&str], launcher: &str) -> StoppedRun {
    test_env.write_file("job", "trap 'echo terminated' TERM; echo $PPID; echo $$; while :; do read _; done");
    let mut run =
        test_env.start_confined(&[options, &["--log", "../log"]].concat(), &format!("exec {launcher} sh job"));
    let broker = Pid::from_raw(run.read_line().parse().unwrap());
    let command_pid = run.read_line().parse().unwrap();
    kill(broker, Signal::SIGSTOP).unwrap();
    StoppedRun { run, broker, command_pid }
}

struct StoppedRun {
    run: ChildGuard,
    broker: Pid,
    command_pid: u32,
}

impl StoppedRun {
    /// Stops the broker again during the grace period, so that only the launcher can end the run.
    fn stop_broker_and_wait(mut self) -> RunOutput {
        assert_eq!(self.run.read_line(), "terminated");
        kill(self.broker, Signal::SIGSTOP).unwrap();
        wait_until("the end of the command", || (!is_alive(self.command_pid)).then_some(()));
        let run = self.run.wait_for_output();
        assert!(!is_alive(self.broker.as_raw() as u32));
        run
    }
}

#[test]
fn the_timeout_is_enforced_with_a_stopped_broker() {
    let timeout = format!("--timeout={}s", scale_count(2));
    for_each_user(|test_env| {
        let run = start_with_stopped_broker(test_env, &[&timeout], "").stop_broker_and_wait();
        assert!(run.exit_code == 124 && run.stderr.contains("ended by the timeout"), "{run:?}");
        assert_eq!(test_env.read_log_events("~/log", "end")[0]["outcome"], "timeout");

        let run = start_with_stopped_broker(test_env, &[], &format!("sandrun {timeout} --")).stop_broker_and_wait();
        assert!(run.exit_code == 124 && run.stderr.contains("ended by the timeout"), "sub-run: {run:?}");
    });
}

#[test]
fn cancel_terminates_a_run_with_a_stopped_broker() {
    for_each_user(|test_env| {
        let stopped = start_with_stopped_broker(test_env, &[], "");
        assert_eq!(
            test_env
                .run_cli(&["cancel", test_env.read_log_events("~/log", "start")[0]["run"].as_str().unwrap()])
                .exit_code,
            0
        );
        assert_eq!(stopped.stop_broker_and_wait().exit_code, 143);
        assert_eq!(test_env.read_log_events("~/log", "end")[0]["outcome"], "cancelled");
    });
}

#[test]
fn a_cpu_limit_is_enforced_with_a_stopped_broker() {
    for_each_user(|test_env| {
        test_env.write_file("sandrun.toml", "[limits]\ncpu = '500ms'");
        let mut run = test_env.start_confined(&[], "echo $PPID; read _; while :; do :; done");
        kill(Pid::from_raw(run.read_line().parse().unwrap()), Signal::SIGSTOP).unwrap();
        run.write_line("");
        let run = run.wait_for_output();
        assert!(run.exit_code == 124 && run.stderr.contains("limits.cpu"), "{run:?}");
    });
}
