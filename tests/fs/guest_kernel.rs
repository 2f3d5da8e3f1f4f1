//! Tests that need a filesystem that `scripts/test-vm` provides.

use crate::support::*;

#[test]
fn grants_survive_inode_changes_on_9p() {
    let Some(mount) = std::env::var_os("SANDRUN_TEST_9P_DIR") else {
        return report_guest_only("SANDRUN_TEST_9P_DIR names no 9p mount");
    };
    for options in [&[][..], BROKERED_READS, &["--kernel-only"]] {
        let (test_env, mount_directory) =
            (TestEnvironment::new(nix::unistd::geteuid().into()), tempfile::tempdir_in(&mount).unwrap());
        test_env.set_variable("TOP", mount_directory.path());
        test_env.run_setup("cd $TOP; mkdir open shut; echo old | tee open/file shut/file");
        let allow = format!("--allow=Write({}/open)", mount_directory.path().display());
        let script = "cd $TOP; cat open/file shut/file; echo new | tee open/file shut/file >/dev/null";
        let run = test_env.run_confined(&[options, &[&allow]].concat(), script);
        assert_eq!(
            (&*run.stdout, &*test_env.run_setup("cat $TOP/open/file $TOP/shut/file")),
            ("old\n", "new\nold\n"),
            "{run:?}"
        );
    }
}
