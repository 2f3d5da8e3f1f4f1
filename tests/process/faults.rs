//! Fault injection: SIGKILL, high load, and exhausted descriptors or disk space.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sandrun::internals::sys::procfs::{ThreadStatus, list_thread_ids};

const LOAD_PROBE: &str = include_str!("../probes/load.c");
const WRITER_COUNT: usize = 3;

#[test]
fn sigkill_of_the_broker_or_the_launcher_ends_the_run_without_a_breach() {
    let script = format!(
        "exec 2>/dev/null; echo $PPID
        for index in $(seq {WRITER_COUNT}); do setsid sh -c 'echo $$ >>pids; while :; do
            printf %01000d 0 >draft$0 && mv draft$0 saved$0
            echo x >package-lock.json; chmod 0 package-lock.json; cat .env
        done' $index & done; wait"
    );
    let mut random = fastrand::Rng::with_seed(7);
    for_each_user(|test_env| {
        let read_saved_files =
            || (1..=WRITER_COUNT).map(|index| test_env.read_file(&format!("saved{index}"))).collect::<Option<Vec<_>>>();
        for round in 0..scale_count(20).max(2) {
            let mut run = test_env.start_confined(&[BROKERED_READS, &["--quiet"]].concat(), &script);
            let broker_pid = run.read_line().parse().unwrap();
            wait_until("every writer to save its file", read_saved_files);
            // The delay varies the syscall that the kill interrupts.
            std::thread::sleep(std::time::Duration::from_micros(random.u64(0..40_000)));
            let target_pid = if round % 2 == 0 { broker_pid } else { run.0.id() as i32 };
            kill(Pid::from_raw(target_pid), Signal::SIGKILL).unwrap();
            assert_eq!(run.wait_for_output().stdout, "");

            let writer_pids: Vec<u32> =
                test_env.read_file("pids").unwrap().lines().map(|pid| pid.parse().unwrap()).collect();
            assert_eq!(writer_pids.len(), WRITER_COUNT);
            wait_until("every writer to exit", || (!writer_pids.iter().copied().any(is_alive)).then_some(()));
            assert!(read_saved_files().unwrap().iter().all(|contents| contents.len() == 1000));
            assert_eq!(
                test_env.run_setup("cat package-lock.json; stat -c %a package-lock.json; rm pids saved*"),
                format!("{LOCKFILE_CONTENTS}644\n")
            );
        }
        test_env.run_cli(&["ps"]);
        let stale_files = test_env.run_setup("ls ~/.local/state/sandrun/runs/live $XDG_RUNTIME_DIR/sandrun");
        assert!(!stale_files.contains("jsonl") && !stale_files.contains("control"), "{stale_files}");
    });
}

#[derive(Debug)]
struct ResourceUsage {
    anonymous_bytes: u64,
    descriptor_count: usize,
    thread_count: usize,
}

fn read_resource_usage(pid: i32) -> ResourceUsage {
    ResourceUsage {
        anonymous_bytes: ThreadStatus::read(pid).unwrap().anonymous_bytes.unwrap(),
        descriptor_count: std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        thread_count: list_thread_ids(pid).len(),
    }
}

/// Asserts that `load_script` succeeds, and that neither the broker nor the launcher grows beyond its warmed-up size.
fn assert_no_leak_under_load(load_script: &str) {
    for_each_user(|test_env| {
        build_probe(test_env, "load", LOAD_PROBE);
        let mut run = test_env.start_confined(
            BROKERED_READS,
            &format!(
                "ulimit -n $(ulimit -Hn); echo $PPID; load 4 4 500; echo $?; read go; {load_script}; echo $?; read go"
            ),
        );
        let pids = [run.read_line().parse().unwrap(), run.0.id() as i32];
        assert_eq!(run.read_line(), "0");
        let baselines = pids.map(read_resource_usage);
        run.write_line("go");
        assert_eq!(run.read_line(), "0");
        for (baseline, usage) in baselines.into_iter().zip(pids.map(read_resource_usage)) {
            assert!(
                usage.anonymous_bytes < baseline.anonymous_bytes + (2 << 20)
                    && usage.descriptor_count <= baseline.descriptor_count + 4
                    && usage.thread_count <= 64,
                "{baseline:?} grew to {usage:?}"
            );
        }
    });
}

#[test]
fn concurrent_opens_by_500_processes_and_1000_threads_leak_nothing() {
    assert_no_leak_under_load(&format!("load {} 1 20 && load 1 {} 20", scale_count(500), scale_count(1000)));
}

#[test]
#[ignore = "slow: a million intercepted syscalls"]
fn a_million_intercepted_syscalls_leak_nothing() {
    assert_no_leak_under_load("load 2 2 250000");
}

#[test]
fn a_low_descriptor_limit_causes_errors_and_no_hang() {
    for_each_user(|test_env| {
        build_probe(test_env, "load", LOAD_PROBE);
        for limit in [5, 8, 12, 16, 20, 24, 32, 64] {
            let run = test_env.run_unconfined(&format!(
                "ulimit -n {limit}; sandrun --deny 'Read(.env)' -- sh -c 'load 8 1 50; cat .env; echo ended'"
            ));
            assert!(!run.stdout.contains(SECRET) && !run.stderr.contains("panicked"), "{limit}: {run:?}");
            assert!(run.stdout == "ended\n" || limit < 64 && matches!(run.exit_code, 125..=127), "{limit}: {run:?}");
        }
        let source = "fds = []\ntry:\n  while True: fds.append(os.open('src/main.js', 0))\nexcept OSError as e: print(errno.errorcode[e.errno])";
        assert_eq!(
            test_env.run_confined_ok(BROKERED_READS, &format!("ulimit -n 30\n{}", format_python_script(source))).stdout,
            "EMFILE\n"
        );
    });
}

#[test]
fn run_continues_if_stderr_is_closed_full_or_a_broken_pipe() {
    for_each_user(|test_env| {
        let command = "sandrun --deny 'Read(.env)' -- sh -c 'exec 2>/dev/null; cat .env >output; echo done >>output'";
        // Descriptor 4 is the write end of a pipe that has no reader.
        let setup = "rm -f output fifo; mkfifo fifo; exec 3<>fifo 4>fifo 3<&-";
        for redirection in ["2>&-", "2>/dev/full", "2>&4"] {
            test_env.run_setup(&format!("{setup}; {command} {redirection}"));
            assert_eq!(test_env.read_file("output").unwrap(), "done\n", "{redirection}");
        }
    });
}

#[test]
fn full_disk_returns_enospc_and_rules_stay_enforced() {
    if !is_root()
        || !std::process::Command::new("unshare").args(["-m", "true"]).status().is_ok_and(|status| status.success())
    {
        return report_skip("mounting a small tmpfs needs root and a mount namespace");
    }
    let test_env = TestEnvironment::new(0);
    test_env.write_file("~/fill", "mkdir ~/small; mount -t tmpfs -o size=256k,nr_inodes=64 none ~/small; cd ~/small; mkdir w; cd w
        echo kept >lock; export XDG_STATE_HOME=~/small/state
        sandrun --deny 'Write(lock)' -- sh -c 'cat /dev/zero >big; for i in $(seq 80); do true >f$i; true >../r$i; done; echo x >lock; echo ended'
        sandrun --deny 'Write(lock)' -- sh -c 'echo x >lock'; echo status $?; cat lock");
    let run = test_env.run_unconfined("unshare -m sh ~/fill");
    assert_eq!(run.stdout, "ended\nstatus 125\nkept\n", "{run:?}");
    assert!(
        run.stderr.contains("cannot create a run log") && run.stderr.matches("No space left").count() > 2,
        "{run:?}"
    );
}
