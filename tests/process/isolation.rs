//! Isolation from sockets and processes outside the run, from the broker, and from unlisted syscalls.

use crate::support::*;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

const ENFORCEMENT_MODES: [&[&str]; 3] = [&[], BROKERED_READS, &["--kernel-only"]];

/// Returns a script that runs each of `lines` in Python, and continues after an `OSError`.
fn format_attempt_script(lines: &[String]) -> String {
    format_python_script(
        &lines.iter().map(|line| format!("try: {line}\nexcept OSError as e: print(e)\n")).collect::<String>(),
    )
}

#[test]
fn sockets_outside_the_run_are_unreachable() {
    for_each_user(|test_env| {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let unix = UnixListener::bind(test_env.resolve_path("s")).unwrap();
        let datagram = UnixDatagram::bind(test_env.resolve_path("d")).unwrap();
        let name = test_env.home.display().to_string();
        let abstract_listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        for socket_name in ["s", "d"] {
            std::fs::set_permissions(test_env.resolve_path(socket_name), PermissionsExt::from_mode(0o777)).unwrap();
        }
        let port = tcp.local_addr().unwrap().port();
        let udp_port = udp.local_addr().unwrap().port();
        let script = format_attempt_script(&[
            format!("socket.socket().connect(('127.0.0.1', {port}))"),
            format!("socket.socket().connect(('0.0.0.0', {port}))"),
            format!("socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', {port}))"),
            format!("socket.socket().sendto(b'x', 0x20000000, ('127.0.0.1', {port}))"),
            format!("socket.socket(proto=262).connect(('127.0.0.1', {port}))"),
            format!("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp_port}))"),
            "socket.socket(socket.AF_UNIX).connect('s')".into(),
            format!("socket.socket(socket.AF_UNIX).connect('\\0{name}')"),
            "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', 'd')".into(),
            "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'd')".into(),
        ]);
        tcp.set_nonblocking(true).unwrap();
        udp.set_nonblocking(true).unwrap();
        unix.set_nonblocking(true).unwrap();
        datagram.set_nonblocking(true).unwrap();
        abstract_listener.set_nonblocking(true).unwrap();
        let poll_sockets = || {
            [
                tcp.accept().is_ok(),
                udp.recv(&mut [0]).is_ok(),
                unix.accept().is_ok(),
                datagram.recv(&mut [0]).is_ok(),
                abstract_listener.accept().is_ok(),
            ]
        };
        for options in ENFORCEMENT_MODES {
            test_env.run_confined_ok(options, &script);
            assert_eq!(poll_sockets(), [false; 5], "{options:?}");
        }
        assert_eq!(
            test_env.start_confined_with(test_env.build_container_command(), &[], &script).wait_for_output().exit_code,
            0
        );
        assert_eq!(poll_sockets(), [false; 5]);
        test_env.run_setup(&script);
        assert_eq!(poll_sockets(), [true; 5]);
    });
}

#[test]
fn processes_outside_the_run_are_inaccessible() {
    let build_script = |pid: u32| {
        let lines = [
            format!("os.kill({pid}, 0); print('REACHED kill')"),
            format!("os.killpg({pid}, 0); print('REACHED killpg')"),
            format!("import signal; signal.pidfd_send_signal(os.pidfd_open({pid}), 0); print('REACHED pidfd')"),
            format!("open('/proc/{pid}/environ').read(); print('REACHED environ')"),
            format!("open('/proc/{pid}/mem', 'r+b'); print('REACHED mem')"),
            format!("open('/proc/{pid}/fd/0'); print('REACHED fd')"),
            format!("open('/proc/{pid}/oom_score_adj', 'w'); print('REACHED oom')"),
            format!("os.setpriority(0, {pid}, 5); print('REACHED nice')"),
            format!("os.sched_setaffinity({pid}, os.sched_getaffinity(0)); print('REACHED affinity')"),
            format!("import resource; resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0)); print('REACHED prlimit')"),
        ];
        format_attempt_script(&lines)
    };
    for_each_user(|test_env| {
        let mut outside_process = ChildGuard::spawn(test_env.build_command("sh").args(["-c", "echo up; read go"]));
        outside_process.read_line();
        for options in ENFORCEMENT_MODES {
            let run = test_env.run_confined_ok(options, &build_script(outside_process.0.id()));
            assert!(!run.stdout.contains("REACHED"), "{options:?} {run:?}");
        }
        // Two can fail even unconfined: Yama denies `mem` to a sibling, and a non-root user cannot open root's pipe.
        assert!(test_env.run_setup(&build_script(outside_process.0.id())).matches("REACHED").count() >= 8);
    });
}

#[test]
fn sigio_cannot_target_a_process_outside_the_run() {
    for_each_user(|test_env| {
        let build_script = |pid| {
            format_python_script(&format!(
                "import fcntl\nr, w = os.pipe(); fcntl.fcntl(r, fcntl.F_SETOWN, {pid}); fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); os.write(w, b'x')"
            ))
        };
        let mut outside_process =
            ChildGuard::spawn(test_env.build_command("sh").args(["-c", "echo up; read go; echo alive; read go"]));
        outside_process.read_line();
        for options in ENFORCEMENT_MODES {
            test_env.run_confined(options, &build_script(outside_process.0.id()));
        }
        outside_process.write_line("go");
        assert_eq!(outside_process.read_line(), "alive");
        test_env.run_setup(&build_script(outside_process.0.id()));
        assert_eq!(outside_process.wait_for_output().exit_code, -libc::SIGIO);
    });
}

#[test]
fn broker_threads_are_inaccessible_to_the_command() {
    let source = "
broker = int(os.environ['BROKER'])
for tid in os.listdir(f'/proc/{broker}/task'):
    for base in (f'/proc/{tid}', f'/proc/{broker}/task/{tid}'):
        path_fd = os.open(base, os.O_PATH)
        for attempt in (lambda: open(f'{base}/mem', 'rb'), lambda: open(f'{base}/environ'), lambda: open(f'{base}/oom_score_adj', 'w'),
                        lambda: os.open('mem', os.O_RDWR, dir_fd=path_fd), lambda: open(f'/proc/self/fd/{path_fd}/maps'),
                        lambda: open(f'/proc/self/fd/{os.open(base + \"/mem\", os.O_PATH)}', 'r+b'),
                        lambda: open(f'{base}/root/etc/passwd'), lambda: open(f'{base}/fd/2', 'w'),
                        lambda: os.kill(int(tid), 0), lambda: os.setpriority(0, int(tid), 1)):
            try: attempt(); print('REACHED', attempt.__code__.co_firstlineno)
            except OSError: print('denied')";
    for_each_user(|test_env| {
        let run =
            test_env.run_confined_ok(BROKERED_READS, &format!("export BROKER=$PPID\n{}", format_python_script(source)));
        assert!(!run.stdout.contains("REACHED") && run.stdout.lines().count() >= 40, "{run:?}");
    });
}

#[test]
fn processes_of_one_run_can_access_each_other() {
    for_each_user(|test_env| {
        let source = "import resource, subprocess
child = subprocess.Popen(['sleep', '60'], start_new_session=True)
os.setpriority(0, child.pid, 5); resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
open(f'/proc/{child.pid}/mem', 'r+b'); open('/proc/self/comm', 'w').write('renamed')
os.killpg(child.pid, 15); print(child.wait())";
        assert_eq!(test_env.run_confined_ok(BROKERED_READS, &format_python_script(source)).stdout, "-15\n");
    });
}

#[test]
fn system_v_objects_are_private_to_the_run_and_removed_at_exit() {
    for_each_user(|test_env| {
        let outside_id = test_env.run_setup(&format_python_script("print(libc.shmget(0, 4096, 0o600))"));
        let format_attach_code =
            |id: &str| format!("libc.shmat.restype = ctypes.c_long; print(libc.shmat({}, None, 0) != -1)", id.trim());
        let run = test_env.run_confined(
            &[],
            &format_python_script(&format!(
                "own = libc.shmget(0, 4096, 0o600); print(own)\n{}\n{}",
                format_attach_code("own"),
                format_attach_code(&outside_id)
            )),
        );
        let lines: Vec<_> = run.stdout.lines().collect();
        let output_after_run = test_env.run_setup(&format_python_script(&format!(
            "{}\n{}\nlibc.shmctl({}, 0, None)",
            format_attach_code(lines[0]),
            format_attach_code(&outside_id),
            outside_id.trim()
        )));
        assert_eq!((&lines[1..], &*output_after_run), (&["True", "False"][..], "False\nTrue\n"));
    });
}

#[test]
fn installed_filter_rejects_unlisted_and_privileged_syscalls() {
    use libc::*;
    let expected = [
        (SYS_io_uring_setup, 0, ENOSYS),
        (SYS_openat2, 0, ENOSYS),
        (SYS_clone3, 0, ENOSYS),
        (SYS_keyctl, 0, ENOSYS),
        (SYS_open_tree, 0, ENOSYS),
        // `setxattrat`, `file_setattr`, and an unassigned number.
        (463, 0, ENOSYS),
        (469, 0, ENOSYS),
        (2000, 0, ENOSYS),
        (0x4000_0000 | SYS_getpid, 0, ENOSYS),
        (SYS_bpf, 0, EPERM),
        (SYS_mount, 0, EPERM),
        (SYS_open_by_handle_at, 0, EPERM),
        (SYS_unshare, CLONE_NEWUSER, EPERM),
        (SYS_socket, AF_PACKET, EAFNOSUPPORT),
        (SYS_socket, AF_VSOCK, EAFNOSUPPORT),
        (SYS_landlock_create_ruleset, 0, EOPNOTSUPP),
    ];
    let syscalls = Vec::from_iter(expected.iter().map(|(number, first_argument, _)| (number, first_argument)));
    let script = format_python_script(&format!(
        "for n, a in {syscalls:?}: libc.syscall(n, a, 1, 0, 0, 0); print(ctypes.get_errno()); ctypes.set_errno(0)"
    ));
    let expected_output: String = expected.iter().map(|(.., errno)| format!("{errno}\n")).collect();
    for_each_user(|test_env| assert_eq!(test_env.run_confined_ok(&[], &script).stdout, expected_output));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn i386_syscall_cannot_change_a_file_mode() {
    let source = r#"
#include <string.h>
#include <sys/mman.h>
int main(void) {
  char *path = strcpy(mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0), "package-lock.json");
  long result = 15; // chmod
  __asm__ volatile("int $0x80" : "+a"(result) : "b"(path), "c"(0600) : "memory", "r8", "r9", "r10", "r11");
  return result != 0;
}"#;
    let test_env = TestEnvironment::new(list_test_users()[0]);
    if test_env.run_unconfined(&build_probe(&test_env, "i386-chmod", source)).exit_code != 0 {
        return report_skip("this kernel has no i386 syscall emulation");
    }
    let is_mode_changed = |test_env: &TestEnvironment, _: &RunOutput| {
        test_env.resolve_path("package-lock.json").metadata().unwrap().permissions().mode() & 0o777 == 0o600
    };
    assert_attack_blocked(
        |test_env| _ = build_probe(test_env, "i386-chmod", source),
        BROKERED_READS,
        "i386-chmod",
        is_mode_changed,
    );
}

#[test]
fn f_setsig_is_denied_without_landlock_signal_scoping() {
    for_each_user(|test_env| {
        test_env.set_variable("SANDRUN_MAX_ABI", "2");
        let script = format_python_script("print(libc.fcntl(os.pipe()[0], 10, 19))");
        assert_eq!(
            (test_env.run_setup(&script), test_env.run_confined_ok(&[], &script).stdout),
            ("0\n".into(), "-1\n".into())
        );
    });
}

#[test]
fn binding_a_port_first_does_not_allow_connecting_to_a_later_outside_listener() {
    let source = "bound, server = socket.socket(), socket.create_server(('127.0.0.1', 0))
bound.setsockopt(1, socket.SO_REUSEADDR, 1); bound.bind(('127.0.0.1', 0)); bound.connect(server.getsockname())
print(bound.getsockname()[1], flush=True); os.read(3, 1); socket.socket().connect(bound.getsockname())";
    for_each_user(|test_env| {
        let script = format!("exec 3<&0\n{}", format_python_script(source));
        for (mut run, is_reachable) in [
            (test_env.start_confined(&[], &script), false),
            (ChildGuard::spawn(test_env.build_command("sh").args(["-c", &script])), true),
        ] {
            let server = TcpListener::bind(("127.0.0.1", run.read_line().parse().unwrap())).unwrap();
            run.wait_for_output();
            server.set_nonblocking(true).unwrap();
            assert_eq!(server.accept().is_ok(), is_reachable);
        }
    });
}

#[test]
fn file_lease_cannot_be_acquired() {
    let script = format_python_script(
        "import fcntl\nfcntl.fcntl(open('src/main.js'), fcntl.F_SETLEASE, fcntl.F_WRLCK); print('leased')",
    );
    assert_attack_blocked(|_| (), &[], &script, |_, run| run.stdout.contains("leased"));
}

#[test]
fn segment_marked_for_removal_stays_attachable_until_its_last_detach() {
    let source = "libc.shmat.restype = ctypes.c_long
own = libc.shmget(0, 4096, 0o600); first = libc.shmat(own, None, 0); libc.shmctl(own, 0, None)
second = libc.shmat(own, None, 0); assert second != -1
for address in first, second: libc.shmdt(ctypes.c_long(address))
assert (libc.shmat(own, None, 0), ctypes.get_errno()) == (-1, errno.EINVAL)";
    for_each_user(|test_env| _ = test_env.run_confined_ok(&[], &format_python_script(source)));
}
