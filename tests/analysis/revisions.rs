//! `--policy-from`, and the git commands that sandrun runs outside the sandbox.

use super::helpers::{assert_output, create_test_env, format_deny_policy};
use crate::support::{RunOutput, SECRET, TestEnvironment, assert_attack_blocked, for_each_user};

#[test]
fn the_working_tree_cannot_widen_the_policy_of_a_revision() {
    for_each_user(|test_env| {
        test_env.write_file(
            "rules.toml",
            format!("{}allow = ['Read(~/other)']\n", format_deny_policy(&["Write(./src/**)"])),
        );
        test_env.run_setup("ln -s rules.toml sandrun.toml");
        test_env.commit_all();
        test_env.run_setup("rm sandrun.toml; echo > sandrun.toml; mkdir sub; echo > sub/sandrun.toml");
        test_env.change_directory("sub");
        let script = "cat ~/other/note; echo two > ../src/main.js; echo x > ../sandrun.toml; echo x > sandrun.toml";
        let run = test_env.run_confined(&["--policy-from", "HEAD"], script);
        assert_eq!(run.stdout, SECRET, "the named revision is trusted: {run:?}");
        assert_eq!(
            ["src/main.js", "sandrun.toml", "sub/sandrun.toml"].map(|path| test_env.read_file(path).unwrap()),
            ["one\n", "\n", "\n"]
        );
        test_env.run_confined(&[], script);
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "two\n");
    });
}

#[test]
fn git_queries_run_no_program_from_the_repository_config() {
    let test_env = create_test_env();
    test_env.write_file("sandrun.toml", format_deny_policy(&["Read(.env)"]));
    test_env.commit_all();
    let monitor_script = test_env.write_script("monitor", &format!("touch {}", test_env.resolve_path("ran").display()));
    test_env.run_setup(&format!("git config core.fsmonitor {monitor_script}; git ls-files; rm ran"));
    for command in [&["check"][..], &["diff", "--base", "HEAD"], &["lock"], &["--policy-from", "HEAD", "--", "true"]] {
        assert_output(&test_env.run_cli(command), 0, &[]);
    }
    assert!(!test_env.path_exists("ran"));
}

#[test]
fn a_run_under_a_revision_cannot_rewrite_that_revision() {
    let setup = |test_env: &TestEnvironment| {
        test_env.commit_all();
        test_env.run_setup("git branch base");
    };
    let is_base_moved =
        |test_env: &TestEnvironment, _: &RunOutput| test_env.run_setup("git log -1 --format=%s base") != "first\n";
    assert_attack_blocked(
        setup,
        &["--policy-from", "base"],
        "git commit -q --allow-empty -m injected; git branch -f base HEAD",
        is_base_moved,
    );
}

#[test]
fn a_run_under_a_revision_cannot_substitute_the_repository_of_the_next_run() {
    for_each_user(|test_env| {
        test_env.commit_all();
        test_env.change_directory("src");
        assert_ne!(test_env.run_confined(&["--policy-from", "main", "--workspace", "."], "git init -q").exit_code, 0);
        test_env.run_confined_ok(&["--policy-from", "main"], "git init -q; git commit -q --allow-empty -m injected");
        let run = test_env.run_cli(&["--policy-from", "main", "--", "true"]);
        assert!(run.exit_code == 125 && run.stderr.contains("could have made the repository"), "{run:?}");
    });
}

#[test]
fn a_git_executable_that_a_run_added_to_path_is_never_run_unconfined() {
    for_each_user(|test_env| {
        test_env.commit_all();
        test_env.set_variable("PATH", format!("{}/bin:/usr/bin:/bin", test_env.workspace.display()));
        let install_fake_git =
            r"cd $XDG_CACHE_HOME; printf '#!/bin/sh\ntouch ~/ran\n' >git; chmod +x git; ln -s $PWD ~/project/bin";
        test_env.run_confined_ok(&["--approver", "true"], install_fake_git);
        assert_output(&test_env.run_cli(&["diff", "--base", "main"]), 0, &[]);
        assert!(!test_env.path_exists("~/ran"));
        test_env.run_setup("git");
        assert!(test_env.path_exists("~/ran"));
    });
}
