//! The seccomp filters of systemd's hardening settings, simulated.

use crate::support::*;
use libc::*;

const KILL: u32 = SECCOMP_RET_KILL_PROCESS;
/// `SystemCallFilter=@system-service` kills on these.
const DEBUG_SYSCALLS: [(i64, u32); 2] = [(SYS_pidfd_getfd, KILL), (SYS_ptrace, KILL)];

fn run_under_filter(test_env: &TestEnvironment, actions: &[(i64, u32)], args: &[&str]) -> RunOutput {
    ChildGuard::spawn(test_env.build_command_with_actions(actions).args(args)).wait_for_output()
}

#[test]
fn run_works_under_a_filter_that_kills_on_debugging_syscalls() {
    // Python installs a signal handler without SA_RESTART, for which the broker would trace it.
    let script = format_python_script(
        "server = socket.create_server(('127.0.0.1', 0)); socket.create_connection(server.getsockname()).send(b'hi')
print(server.accept()[0].recv(9))",
    );
    for_each_user(|test_env| {
        let launcher = test_env.build_command_with_actions(&DEBUG_SYSCALLS);
        let run = test_env.start_confined_with(launcher, &[], &format!("cat ~/other/note; {script}")).wait_for_output();
        assert_eq!((run.exit_code, &*run.stdout), (0, "b'hi'\n"), "{run:?}");
        let doctor = run_under_filter(test_env, &DEBUG_SYSCALLS, &["doctor"]);
        assert!(doctor.exit_code == 0 && doctor.stdout.contains("SystemCallFilter=ptrace"), "{doctor:?}");
    });
}

#[test]
fn kernel_only_run_needs_none_of_the_brokers_syscalls() {
    let actions = [&[(SYS_process_vm_readv, KILL), (SYS_process_vm_writev, KILL)][..], &DEBUG_SYSCALLS].concat();
    for_each_user(|test_env| {
        let run = run_under_filter(test_env, &actions, &["--kernel-only", "--", "cat", "src/main.js", "../other/note"]);
        assert_eq!((run.exit_code, &*run.stdout), (1, "one\n"), "{run:?}");
    });
}

#[test]
fn launch_and_doctor_name_the_setting_that_blocks_a_required_syscall() {
    let sandbox_syscalls =
        [SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self, SYS_seccomp];
    let sandbox_setting = "SystemCallFilter=landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp";
    let return_errno = |errno: i32| SECCOMP_RET_ERRNO | errno as u32;
    for_each_user(|test_env| {
        for (actions, expected) in [
            (&sandbox_syscalls.map(|number| (number, KILL))[..], sandbox_setting),
            (&sandbox_syscalls.map(|number| (number, return_errno(EPERM))), sandbox_setting),
            (&[(SYS_openat2, return_errno(ENOSYS))], "RestrictSUIDSGID=no"),
            (&[(SYS_process_vm_readv, KILL)], "SystemCallFilter=process_vm_readv"),
        ] {
            let actions = [actions, &DEBUG_SYSCALLS].concat();
            let run = run_under_filter(test_env, &actions, &["--", "touch", "ran"]);
            assert!(run.exit_code == 125 && run.stderr.contains(expected) && !test_env.path_exists("ran"), "{run:?}");
            let doctor = run_under_filter(test_env, &actions, &["doctor"]);
            assert!(doctor.exit_code == 1 && doctor.stdout.contains(expected), "{doctor:?}");
        }
    });
}
