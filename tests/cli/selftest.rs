//! `sandrun selftest` distinguishes a host that enforces the sandbox from one that does not.

use crate::support::*;

/// Parses the summary line that starts with `label`.
fn get_success_count(run: &RunOutput, label: &str) -> usize {
    let line = run.stdout.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_else(|| panic!("{run:?}"));
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn every_attempt_is_blocked_when_confined_and_no_file_is_left() {
    // Root's attempts include all of an ordinary user's.
    for test_env in
        list_test_users().into_iter().rev().take(if is_emulated() { 1 } else { 2 }).map(TestEnvironment::new)
    {
        test_env.run_setup("mkdir ~/scratch");
        test_env.set_variable("TMPDIR", test_env.resolve_path("~/scratch"));
        let list_home = || test_env.run_setup("find ~ | sort");
        let original_listing = list_home();
        let run = test_env.run_cli(&["selftest"]);
        assert_eq!((run.exit_code, get_success_count(&run, "confined:")), (0, 0), "{run:?}");
        assert!(get_success_count(&run, "unconfined:") >= 50, "{run:?}");
        assert!(run.stdout.contains("mock service: 8 without an Http rule, 0 with it"), "{run:?}");
        assert_eq!(list_home(), original_listing);
    }
}

#[test]
fn a_landlock_restrict_self_without_effect_is_detected() {
    if is_emulated() {
        return report_skip("it takes minutes under emulation");
    }
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut command = test_env.build_filtered_command(&[(libc::SYS_landlock_restrict_self, 0)]);
    let run = ChildGuard::spawn(command.arg("selftest")).wait_for_output();
    assert_eq!(run.exit_code, 1, "{run:?}");
    assert!(get_success_count(&run, "confined:") > 0 && run.stdout.contains("NOT BLOCKED"), "{run:?}");
}

#[test]
fn a_failed_launch_is_not_counted_as_a_denial() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let mut command = test_env.build_filtered_command(&[(libc::SYS_landlock_restrict_self, libc::EPERM)]);
    let run = ChildGuard::spawn(command.arg("selftest")).wait_for_output();
    assert!(run.exit_code == 125 && run.stdout.is_empty() && run.stderr.contains("Landlock"), "{run:?}");
}

#[test]
fn an_attempt_is_never_made_in_a_real_project() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let run = test_env.run_cli(&["selftest", "--", "remove a denied file", "{}"]);
    assert!(
        run.exit_code == 125 && run.stderr.contains("takes no arguments") && test_env.path_exists("package-lock.json"),
        "{run:?}"
    );
}
