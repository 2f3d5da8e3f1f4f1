//! Restricted environments: containers, kernels without Landlock, root, and read-only home directories.

use crate::support::*;

#[test]
fn path_rules_and_loopback_servers_work_under_a_container_filter() {
    let server_script = format_python_script(
        "for family, address in ((socket.AF_INET, ('127.0.0.1', 0)), (socket.AF_UNIX, 's')):
    server = socket.socket(family); server.bind(address); server.listen()
    client = socket.socket(family); client.connect(server.getsockname()); client.send(b'hi'); client.close()
    accepted = server.accept()[0]; print(accepted.recv(9), accepted.recv(9))",
    );
    for_each_user(|test_env| {
        let script =
            format!("(umask 077; echo x >new); stat -c %a new; cat .env; echo x >package-lock.json\n{server_script}");
        let run =
            test_env.start_confined_with(test_env.build_container_command(), BROKERED_READS, &script).wait_for_output();
        assert_eq!(
            (&*run.stdout, &*test_env.read_file("package-lock.json").unwrap()),
            ("600\nb'hi' b''\nb'hi' b''\n", LOCKFILE_CONTENTS),
            "{run:?}"
        );
    });
}

#[test]
fn launch_fails_without_landlock() {
    for_each_user(|test_env| {
        let run = ChildGuard::spawn(
            test_env
                .build_filtered_command(&[(libc::SYS_landlock_create_ruleset, libc::ENOSYS)])
                .args(["--", "touch", "ran"]),
        )
        .wait_for_output();
        assert!(run.exit_code == 125 && run.stderr.contains("Landlock") && !test_env.path_exists("ran"), "{run:?}");
    });
}

#[test]
fn root_can_write_in_a_workspace_owned_by_another_user() {
    if !is_root() {
        return report_skip("acting on another user's files needs uid 0");
    }
    let mut test_env = TestEnvironment::new(NOBODY);
    test_env.run_setup("chmod -R go-rwx ~");
    test_env.uid = 0;
    let run = test_env.run_confined(BROKERED_READS, "echo two >src/main.js; echo x >new; chown --reference=src new; chmod 640 src/main.js; cat .env; echo x >package-lock.json");
    assert_eq!((&*run.stdout, &*test_env.read_file("package-lock.json").unwrap()), ("", LOCKFILE_CONTENTS), "{run:?}");
    assert_eq!(
        test_env.run_setup("cat src/main.js; stat -c '%u %a' new src/main.js"),
        format!("two\n{NOBODY} 644\n{NOBODY} 640\n")
    );
}

#[test]
fn run_needs_no_runtime_directory_or_writable_home() {
    for_each_user(|test_env| {
        test_env.env.borrow_mut().remove("XDG_RUNTIME_DIR");
        for home_setup in ["true", "chmod -R u+w ~; rm -rf ~/.local ~/.cache; chmod a-w ~"] {
            test_env.run_setup(home_setup);
            let run = test_env.start_confined(
                BROKERED_READS,
                "read go; echo x >$XDG_CACHE_HOME.probe || mkdir -p $XDG_CACHE_HOME; echo y >n; cat .env n",
            );
            let is_this_run = |entry: &serde_json::Value| entry["pid"] == run.0.id();
            wait_until("the run to be listed", || {
                test_env.run_cli_json(&["ps"]).as_array().unwrap().iter().any(is_this_run).then_some(())
            });
            assert_eq!(run.wait_for_output().stdout, "y\n");
        }
        test_env.run_setup("chmod u+w ~");
    });
}

#[test]
fn inherited_seccomp_listener_fails_the_launch_and_suggests_kernel_only() {
    let source = format!(
        "import struct, subprocess
code = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
libc.prctl(38, 1, 0, 0, 0); assert libc.syscall({}, 1, 8, struct.pack('HP', 1, ctypes.addressof(code))) >= 0
for args in (['--', 'echo', 'ran'], ['doctor'], ['--kernel-only', '--', 'echo', 'alone']): print(subprocess.call(['sandrun', *args]), flush=True)",
        libc::SYS_seccomp
    );
    for_each_user(|test_env| {
        let run = test_env.run_unconfined(&format_python_script(&source));
        assert!(
            run.stdout.starts_with("125\n")
                && run.stdout.ends_with("1\nalone\n0\n")
                && run.stdout.contains("--kernel-only"),
            "{run:?}"
        );
        assert!(run.stderr.lines().next().unwrap().contains("--kernel-only"), "{run:?}");
    });
}
