//! Policy files below the workspace's top level.

use crate::support::*;

const POLICY: &str = "include = ['gpu']\n[permissions]\nallow = ['Read(~/other)']\ndeny = ['Write(./pinned)']\n";

#[test]
fn file_in_the_working_directory_restricts_and_names_the_entries_that_have_no_effect() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_file("packages/a/sandrun.toml", POLICY);
    test_env.change_directory("packages/a");
    let script = "cat ~/other/note; echo x >pinned";
    let run = test_env.run_confined(&[], script);
    assert!(run.stdout.is_empty() && !test_env.path_exists("packages/a/pinned"), "{run:?}");
    let check = test_env.run_cli(&["check"]);
    for output in [run.stderr, check.stdout + &check.stderr] {
        for expected in ["packages/a/sandrun.toml: ", "`allow Read(~/other)`, `include gpu`", "--workspace"] {
            assert!(output.contains(expected), "{output}");
        }
    }
    test_env.run_setup("sandrun trust --workspace . </dev/null");
    let run = test_env.run_confined(&["--workspace", "."], script);
    assert!(run.stdout == SECRET && !run.stderr.contains("warning"), "{run:?}");
}

#[test]
fn file_with_only_restrictions_causes_no_warning() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env
        .write_file("src/sandrun.toml", "permissions = { deny = ['Read(~/a)'], allow = ['Bash(ls)', 'Write(./a)'] }");
    test_env.change_directory("src");
    assert_eq!(test_env.run_confined_ok(&[], "true").stderr, "");
    assert!(test_env.run_confined_ok(&["--profile", "empty"], "true").stderr.contains("`allow Write(./a)`"));
}

#[test]
fn check_names_a_file_that_a_run_from_the_top_level_does_not_read() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_file("packages/a/sandrun.toml", POLICY);
    let check = test_env.run_cli(&["check"]);
    assert!(check.stdout.contains("packages/a/sandrun.toml: it applies only to runs that start in"), "{check:?}");
}
