//! Debug logging through `SANDRUN_DEBUG`.

use crate::support::{SECRET, TestEnvironment, list_test_users};

fn create_test_env(filter: &str) -> TestEnvironment {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.set_variable("SANDRUN_DEBUG", filter);
    test_env
}

#[test]
fn each_record_has_the_process_id_and_the_module() {
    let run = create_test_env("1").run_cli(&["--", "echo", "output"]);
    assert_eq!((run.exit_code, &*run.stdout), (0, "output\n"), "{run:?}");
    assert!(run.stderr.contains("started by process"), "{run:?}");
    for line in run.stderr.lines() {
        let prefix = line.strip_prefix('[').and_then(|rest| rest.split_once("] ")?.0.split_once(' '));
        let (pid, module) = prefix.unwrap_or_else(|| panic!("record without a prefix: {line}"));
        assert!(pid.parse::<u32>().is_ok() && module.starts_with("sandrun::"), "{line}");
    }
}

#[test]
fn a_disabled_or_unmatched_filter_prints_nothing() {
    for filter in ["", "0", "sandrun::selftest=debug"] {
        assert_eq!(create_test_env(filter).run_cli(&["--", "true"]).stderr, "", "SANDRUN_DEBUG={filter}");
    }
}

#[test]
fn the_command_does_not_inherit_the_log_descriptor() {
    let list_descriptors = |filter| create_test_env(filter).run_cli(&["--", "ls", "/proc/self/fd"]).stdout;
    assert_eq!(list_descriptors("1"), list_descriptors("0"));
    for fd in ["3", "255"] {
        let run = create_test_env("1").run_cli(&["--keep-fd", fd, "--", "true"]);
        assert_eq!(run.exit_code, 125, "descriptor {fd} was not inherited: {run:?}");
    }
}

#[test]
fn credential_values_are_redacted() {
    let test_env = create_test_env("1");
    test_env.set_variable("SERVICE_TOKEN", SECRET);
    test_env.write_file(&format!("{SECRET}/file"), "");
    test_env.change_directory(SECRET);
    let run = test_env.run_cli(&["--quiet", "--", "cat", "file"]);
    assert!(run.stderr.contains("/project/sandrun-redacted") && !run.stderr.contains(SECRET), "{run:?}");
}
