//! The broker has a seccomp filter of its own, and no copy of the launcher's secrets.

use crate::support::*;
use nix::sys::signal::Signal;
use sandrun::internals::sys::procfs::list_thread_ids;
use std::os::unix::fs::FileExt;

const BOUND_SECRET: &str = "made-up-bound-value-0f3a9c71d2e4b865";
const PROXY_PASSWORD: &str = "made-up-proxy-password-7be20c94a1d3";
const WITHHELD_TOKEN: &str = "made-up-withheld-token-5c8d1e6f20ab";
const SECRET_POLICY: &str = "[secrets.MY_TOKEN]\nurl = 'https://api.example.com'\nvia = 'MY_URL'";
/// Prints the pids of the broker and of the command, and waits for the end of stdin.
const PRINT_PIDS: &str = "echo $PPID; echo $$; read line || true";

fn read_pid(run: &mut ChildGuard) -> i32 {
    run.read_line().parse().unwrap()
}

/// `None` if the thread `tid` has exited.
fn count_seccomp_filters(tid: i32) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{tid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"))?.trim().parse().ok()
}

/// Whether a readable mapping of `pid` contains the second half of `value`. `free` overwrites the start of a block.
fn has_value_in_memory(pid: i32, value: &str) -> bool {
    let finder = memchr::memmem::Finder::new(&value[value.len() / 2..]);
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let mappings = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    mappings.lines().any(|mapping| {
        let (range, attributes) = mapping.split_once(' ').unwrap();
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        if !attributes.starts_with('r') {
            return false;
        }
        let mut contents = vec![0; (end - start) as usize];
        let result = memory.read_exact_at(&mut contents, start);
        assert!(result.is_ok() || !attributes.starts_with("rw"), "cannot read {mapping}: {result:?}");
        finder.find(&contents).is_some()
    })
}

#[test]
fn every_broker_thread_has_one_filter_that_the_command_does_not_inherit() {
    for_each_user(|test_env| {
        for (options, prefix) in [(&[][..], ""), (&["--kernel-only"], ""), (&[], "sandrun --")] {
            // The writes start more workers.
            let script = format!("{prefix} sh -c 'for n in $(seq 20); do : >$TMPDIR/$n; done; {PRINT_PIDS}'");
            let mut run = test_env.start_confined(options, &format!("exec {script}"));
            let broker_pid = read_pid(&mut run);
            let command_pid = read_pid(&mut run);
            let expected = count_seccomp_filters(run.0.id() as i32).unwrap() + 1;
            let counts = Vec::from_iter(list_thread_ids(broker_pid).into_iter().filter_map(count_seccomp_filters));
            assert!(!counts.is_empty() && counts.iter().all(|count| *count == expected), "{options:?}: {counts:?}");
            // The command's one filter is its own.
            assert_eq!(count_seccomp_filters(command_pid), Some(expected), "{options:?} {prefix}");
            assert_eq!(run.wait_for_output().exit_code, 0);
        }
    });
}

#[test]
fn secrets_are_in_the_memory_of_the_launcher_and_not_of_a_broker() {
    if !is_root() {
        return report_skip("reading the memory of the broker needs root");
    }
    let proxy_url = format!("http://user:{PROXY_PASSWORD}@proxy.invalid:3128");
    for (name, value, secret) in [("MY_TOKEN", BOUND_SECRET, BOUND_SECRET), ("https_proxy", &proxy_url, PROXY_PASSWORD)]
    {
        let test_env = TestEnvironment::new(0);
        test_env.write_file("~/policy.toml", SECRET_POLICY);
        test_env.set_variable(name, value);
        test_env.set_variable("OTHER_API_KEY", WITHHELD_TOKEN);
        let script = format!("echo $PPID; sandrun -- sh -c '{PRINT_PIDS}'");
        let mut run = test_env.start_confined(&["--policy", "../policy.toml"], &script);
        let broker_pid = read_pid(&mut run);
        let sub_run_broker_pid = read_pid(&mut run);
        for value in [secret, WITHHELD_TOKEN] {
            assert!(has_value_in_memory(run.0.id() as i32, value), "the scan does not find {value} in the launcher");
            assert!(!has_value_in_memory(broker_pid, value), "{value} is in the broker");
            assert!(!has_value_in_memory(sub_run_broker_pid, value), "{value} is in the sub-run's broker");
        }
        assert_eq!(run.wait_for_output().exit_code, 0);
    }
}

#[test]
fn reexecuted_broker_passes_on_the_same_descriptors_and_signal_state() {
    let script = "mkdir -p \"$(printf 'non-utf8-\\377')\"; cd non-utf8-*; echo kept >file
        sandrun --quiet --workspace . --policy ~/policy.toml --keep-fd 7 -- \
            sh -c 'cat <&7; ls /proc/$$/fd; exec grep -E \"^Sig(Blk|Ign)\" /proc/self/status' 7<file";
    for_each_user(|test_env| {
        test_env.write_file("~/policy.toml", SECRET_POLICY);
        let expected = test_env.run_setup(script);
        assert!(expected.starts_with("kept\n"), "{expected}");
        test_env.set_variable("MY_TOKEN", BOUND_SECRET);
        assert_eq!(test_env.run_setup(script), expected);
    });
}

#[test]
fn reexecuted_broker_completes_the_run_log_if_the_launcher_is_killed() {
    for_each_user(|test_env| {
        test_env.write_file("~/policy.toml", SECRET_POLICY);
        test_env.set_variable("MY_TOKEN", BOUND_SECRET);
        let options = ["--policy", "../policy.toml", "--log", "../run.jsonl"];
        let mut run = test_env.start_confined(&options, ": >created; echo ready; read line");
        assert_eq!(run.read_line(), "ready");
        run.send_signal(Signal::SIGKILL);
        let end_event = wait_until("the end event", || test_env.read_log_events("~/run.jsonl", "end").pop());
        assert_eq!((&end_event["outcome"], &end_event["changed"][0]), (&"lost".into(), &"created".into()));
    });
}
