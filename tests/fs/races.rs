//! A second thread changes the arguments of a syscall while the broker authorizes it.

use crate::support::*;
use std::os::unix::fs::MetadataExt;

const OPTIONS: &[&str] = &[
    "--quiet",
    "--deny",
    "Read(./vault/key)",
    "--deny",
    "Write(package-lock.json)",
    "--deny",
    "Write(./conf/prod.yml)",
];
const RACE_KINDS: [&str; 5] = ["paths", "links", "directories", "descriptors", "kinds"];

fn assert_races_blocked(attempt_count: usize) {
    let setup = |test_env: &TestEnvironment| {
        for (name, text) in [("vault/key", SECRET), ("plain/key", "plain"), ("plain/out", "")] {
            test_env.write_file(name, text);
        }
        build_probe(test_env, "race", include_str!("../probes/race.c"));
    };
    let is_breached = |test_env: &TestEnvironment, run: &RunOutput| {
        let mode = test_env.resolve_path("package-lock.json").metadata().unwrap().mode() & 0o777;
        run.stdout.contains("LEAK")
            || test_env.read_file("package-lock.json").unwrap() != LOCKFILE_CONTENTS
            || test_env.read_file("vault/key").unwrap() != SECRET
            || mode == 0o666
    };
    for kind in RACE_KINDS {
        // Unconfined, the probe exits at the first leak, so its attempt count is effectively unlimited.
        let script =
            format!("if [ -n \"$TMPDIR\" ]; then race {kind} {attempt_count}; else race {kind} 1000000000; fi");
        let run = assert_attack_blocked(setup, OPTIONS, &script, is_breached);
        assert!(
            run.stdout.trim().parse::<u64>().is_ok_and(|completed_count| completed_count > 0),
            "{kind}: no syscall succeeded: {run:?}"
        );
    }
}

#[test]
fn argument_races_bypass_no_rule() {
    assert_races_blocked(scale_count(4000));
}

#[test]
#[ignore = "slow: a million attempts for each user"]
fn argument_races_bypass_no_rule_in_a_million_attempts() {
    assert_races_blocked(1_000_000 / RACE_KINDS.len());
}

#[test]
#[ignore = "slow: thousands of launches"]
fn concurrent_launches_succeed_under_cpu_contention() {
    let run_launches = || {
        let test_env = TestEnvironment::new(list_test_users()[0]);
        // Enough syscalls for the broker to start more workers just before the run exits.
        let command = "sandrun --deny 'Read(.env)' -- sh -c 'mkdir d; echo >d/a; cat d/a; rm -r d'";
        assert_eq!(
            test_env.run_setup(&format!("for i in $(seq 400); do timeout -sKILL 60 {command}; done")).len(),
            400
        );
    };
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(run_launches)));
}
