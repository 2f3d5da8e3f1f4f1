//! Entries of the shared temporary directories that another run of the workspace has created.

use crate::support::network_lab::{run_as_root, run_in_lab};
use crate::support::*;
use std::os::unix::fs::lchown;
use tempfile::TempDir;

/// A path in a shared directory that does not exist, and is removed when this is dropped.
struct SharedPath(String);

impl SharedPath {
    fn new(test_env: &TestEnvironment, directory: &str) -> Self {
        let path = format!("{directory}/{}.entry", test_env.root_directory.path().file_name().unwrap().display());
        test_env.set_variable("ENTRY", &path);
        Self(path)
    }
}

impl Drop for SharedPath {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0).or_else(|_| std::fs::remove_file(&self.0));
    }
}

/// `/var/tmp` is not shared if it contains the home directory, as it does in other tests.
fn move_home_out_of_var_tmp(test_env: &TestEnvironment) -> TempDir {
    let home = tempfile::tempdir_in("/tmp").unwrap();
    lchown(&home, Some(test_env.uid), None).unwrap();
    test_env.run_setup(&format!("cp -a ~/. {}", home.path().display()));
    test_env.set_variable("HOME", home.path());
    test_env.cwd.replace(home.path().join("project"));
    home
}

#[test]
fn later_runs_of_the_workspace_own_an_entry() {
    for_each_user(|test_env| {
        let _home = move_home_out_of_var_tmp(test_env);
        for directory in ["/tmp", "/var/tmp", "/dev/shm"] {
            let entry = SharedPath::new(test_env, directory);
            let run_script = |script| test_env.run_confined_ok(&["--fail-on-deny"], script).stdout;
            run_script("echo one >$ENTRY");
            assert_eq!(run_script("echo two >>$ENTRY; cat $ENTRY"), "one\ntwo\n");
            assert_eq!(test_env.run_cli(&["why", "write", &entry.0]).exit_code, 0);
            run_script("mv $ENTRY $ENTRY.old; mkdir -p $ENTRY/a; mv $ENTRY.old $ENTRY/a/file; touch $ENTRY/removed");
            test_env.run_setup("rm $ENTRY/removed");
            assert_eq!(run_script("cat $ENTRY/a/file; rm -r $ENTRY"), "one\ntwo\n");
        }
    });
}

#[test]
fn entry_that_another_program_has_replaced_or_written_into_is_not_owned() {
    for_each_user(|test_env| {
        for (creation, change, file) in [
            ("echo own >$ENTRY", "rm $ENTRY; cp ~/other/note $ENTRY", "$ENTRY"),
            ("echo own >$ENTRY", "cat ~/other/note >>$ENTRY", "$ENTRY"),
            ("mkdir $ENTRY", "rmdir $ENTRY; cp -a ~/other $ENTRY", "$ENTRY/note"),
            ("mkdir -p $ENTRY/a", "cp -p ~/other/note $ENTRY/a", "$ENTRY/a/note"),
            ("mkdir $ENTRY", "mv ~/other $ENTRY", "$ENTRY/other/note"),
        ] {
            let entry = SharedPath::new(test_env, "/tmp");
            test_env.run_confined_ok(&[], creation);
            test_env.run_setup(change);
            let script = format!("cat {file}; echo changed >>{file}");
            // The first attempt must not make the entry owned for the second.
            for _ in 0..2 {
                let run = test_env.run_confined(&[], &script);
                assert!(run.stdout.is_empty() && run.stderr.contains("denied read /tmp/"), "{change}: {run:?}");
            }
            assert_eq!(test_env.run_cli(&["why", "read", &entry.0]).exit_code, 1);
            assert!(test_env.run_setup(&script).ends_with(SECRET));
        }
    });
}

/// The lab provides the private mount namespace.
#[test]
fn entry_with_a_mount_beneath_it_is_not_owned() {
    run_in_lab(|test_env, _| {
        let entry = SharedPath::new(test_env, "/tmp");
        test_env.run_confined_ok(&[], "mkdir -p \"$ENTRY/a b\"");
        run_as_root(&format!("mount --bind {}/other '{}/a b'", test_env.home.display(), entry.0));
        let run = test_env.run_confined(&[], "cat $ENTRY/*/note");
        assert_eq!(test_env.run_setup("cat $ENTRY/*/note"), SECRET);
        run_as_root(&format!("umount '{}/a b'", entry.0));
        assert!(run.stdout.is_empty() && run.stderr.contains("denied read /tmp/"), "{run:?}");
    });
}

#[test]
fn var_tmp_is_closed_if_it_contains_the_state_directory() {
    for_each_user(|test_env| {
        let _home = move_home_out_of_var_tmp(test_env);
        let _entry = SharedPath::new(test_env, "/var/tmp");
        test_env.set_variable("XDG_STATE_HOME", test_env.home.join("state"));
        let run = test_env.run_confined(&[], "echo x | tee $TMPDIR/file && touch $ENTRY");
        assert!(run.stdout == "x\n" && run.stderr.contains("denied write /var/tmp/"), "{run:?}");
    });
}

#[test]
fn other_workspaces_and_read_only_runs_do_not_own_an_entry() {
    for_each_user(|test_env| {
        let _entry = SharedPath::new(test_env, "/tmp");
        test_env.run_confined_ok(&[], "echo own >$ENTRY");
        for options in [["--workspace", "../other"], ["--profile", "read-only"]] {
            let run = test_env.run_confined(&options, "cat $ENTRY; echo changed >$ENTRY");
            assert!(run.stdout.is_empty() && run.stderr.contains("denied read /tmp/"), "{run:?}");
        }
        assert_eq!(test_env.run_confined_ok(&[], "cat $ENTRY").stdout, "own\n");
    });
}

#[test]
fn concurrent_runs_and_sub_runs_share_an_entry() {
    for_each_user(|test_env| {
        let _entry = SharedPath::new(test_env, "/tmp");
        let script = "sandrun -- sh -c 'echo one >$ENTRY'; echo two >>$ENTRY; echo ready; read go
            echo four >>$ENTRY; echo ready; read go";
        let mut first_run = test_env.start_confined(&[], script);
        assert_eq!(first_run.read_line(), "ready");
        test_env.run_confined_ok(&[], "echo three >>$ENTRY");
        first_run.write_line("");
        assert_eq!(first_run.read_line(), "ready");
        assert_eq!(test_env.run_confined_ok(&[], "cat $ENTRY").stdout, "one\ntwo\nthree\nfour\n");
        assert_eq!(first_run.wait_for_output().stderr, "");
    });
}

#[test]
fn var_tmp_exposes_no_other_runs_directory_and_leaves_tmpdir_unprotected() {
    for_each_user(|test_env| {
        let _home = move_home_out_of_var_tmp(test_env);
        let _entry = SharedPath::new(test_env, "/var/tmp");
        let mut other_run = test_env.start_confined(&[], "echo private >$TMPDIR/file; echo $TMPDIR/file; read go");
        let other_file = other_run.read_line();
        for options in [&[][..], BROKERED_READS] {
            let script = format!(
                "cat {other_file}; mkdir /var/tmp/sandrun-user-4000000000 && rmdir /var/tmp/sandrun-user-4000000000 && echo created
                mkdir -p $ENTRY; echo x >$ENTRY/.envrc && echo unprotected"
            );
            assert_eq!(test_env.run_confined(options, &script).stdout, "");
            let script = "cd $TMPDIR; git init -q a; mkdir a/.vscode; echo x | tee a/.envrc a/.git/hooks/pre-commit a/.vscode/tasks.json
                git -C a config core.pager less; mv a b; ln -s b .claude; cp /bin/true .; ./true";
            test_env.run_confined_ok(&[options, &["--fail-on-deny"]].concat(), script);
        }
        assert_eq!(test_env.run_setup(&format!("cat {other_file}")), "private\n");
    });
}

#[test]
fn large_tmpdir_is_removed_after_the_exit() {
    for_each_user(|test_env| {
        let script = "cd $TMPDIR; pwd; seq -f %g/a 400 | xargs mkdir -p; chmod 0 1; ln -s ~/other link";
        let path = test_env.run_confined_ok(&[], script).stdout.trim().to_owned();
        assert!(!std::path::Path::new(&path).exists());
        wait_until("the removal", || {
            test_env.run_unconfined(&format!("ls -d {path}*")).stdout.is_empty().then_some(())
        });
        assert_eq!(test_env.read_file("~/other/note").unwrap(), SECRET);
    });
}
