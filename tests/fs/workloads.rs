//! Ordinary programs behave as they do unconfined when the broker performs every open.

use crate::support::*;

/// Shell text that runs `source` in Python, with helpers that synchronise with a blocked `open`.
fn format_fifo_script(source: &str) -> String {
    let helpers = format!(
        "import glob, signal, threading, time
def wait_for_open(pid):
    while not any(open(path).read().startswith('{} ') for path in list_other_threads(pid)): time.sleep(0.01)
def list_other_threads(pid):
    return set(glob.glob(f'/proc/{{pid}}/task/*/syscall')) - {{f'/proc/{{pid}}/task/{{pid}}/syscall'}}
def open_writer_after_two_signals(path):
    reader, writer = os.pipe(); os.set_blocking(writer, False); signal.set_wakeup_fd(writer)
    return lambda: (os.read(reader, 1), os.read(reader, 1), os.open(path, os.O_WRONLY))",
        libc::SYS_openat
    );
    format_python_script(&format!("{helpers}\n{source}"))
}

#[test]
fn pipes_process_substitution_and_fifos_succeed() {
    for_each_user(|test_env| {
        let run = test_env.run_confined_ok(
            BROKERED_READS,
            "bash -c 'cat <(echo a)'; echo b | cat /dev/stdin; bash -c 'cat /dev/stdin <<<c'; mkfifo p; echo d >p & cat p
             (umask 077; : >m); stat -c %a m; cat /proc/self/comm; f=$(mktemp); echo e >$f; mv $f moved; cat moved",
        );
        assert_eq!((&*run.stdout, &*run.stderr), ("a\nb\nc\nd\n600\ncat\ne\n", ""));
    });
}

#[test]
fn inherited_streams_reopen_with_at_most_their_access_mode() {
    for_each_user(|test_env| {
        for options in ["", "--deny 'Read(.env)'"] {
            test_env.run_setup(&format!("sandrun {options} -- sh -c 'cat /dev/stdin >/dev/stdout; echo x >/dev/stdin; echo more >>/dev/stdout' <~/other/note >~/out 2>/dev/null"));
            assert_eq!(
                (test_env.read_file("~/out").unwrap(), test_env.read_file("~/other/note").unwrap()),
                (format!("{SECRET}more\n"), SECRET.into())
            );
            assert_eq!(test_env.run_unconfined(&format!("sandrun {options} -- cat /dev/stderr 2>>~/out")).stdout, "");
        }
    });
}

#[test]
fn blocked_fifo_open_delays_no_other_syscall_and_is_interruptible() {
    let source = "os.mkfifo('p')
for _ in range(40): threading.Thread(target=lambda: libc.open(b'p', 0), daemon=True).start()
print(open('src/main.js').read().strip(), flush=True)
os.mkfifo('q')
if not os.fork():
    signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.3, 0.3)
    print(libc.open(b'q', 0), errno.errorcode[ctypes.get_errno()], flush=True)
    signal.siginterrupt(signal.SIGALRM, False)
    open_writer = open_writer_after_two_signals('q')
    if not os.fork(): open_writer(); os._exit(0)
    print(libc.open(b'q', 0) >= 0, flush=True); os._exit(0)
os.wait(); os._exit(0)";
    for_each_user(|test_env| {
        assert_eq!(
            test_env.run_confined_ok(BROKERED_READS, &format_fifo_script(source)).stdout,
            "one\n-1 EINTR\nTrue\n"
        )
    });
}

#[test]
fn signal_to_a_threaded_process_interrupts_or_restarts_one_blocked_syscall() {
    let source = "os.mkfifo('p'); os.mkfifo('q')
other = threading.Thread(target=lambda: print(libc.open(b'q', 0) >= 0)); other.start()
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.3, 0.3)
print(libc.open(b'p', 0), errno.errorcode[ctypes.get_errno()])
signal.siginterrupt(signal.SIGALRM, False)
threading.Thread(target=open_writer_after_two_signals('p'), daemon=True).start()
print(libc.open(b'p', 0) >= 0); signal.setitimer(0, 0)
os.open('q', os.O_WRONLY); other.join()";
    for_each_user(|test_env| {
        assert_eq!(
            test_env.run_confined_ok(BROKERED_READS, &format_fifo_script(source)).stdout,
            "-1 EINTR\nTrue\nTrue\n"
        )
    });
}

#[test]
fn sigstop_stops_a_process_with_a_thread_blocked_on_a_fifo() {
    let source = "os.mkfifo('p')
if not (child := os.fork()):
    threading.Thread(target=lambda: os._exit(libc.open(b'p', 0) < 0)).start(); time.sleep(600)
wait_for_open(child); os.kill(child, signal.SIGSTOP); signal.alarm(60)
assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
os.kill(child, signal.SIGCONT); os.open('p', os.O_WRONLY); assert os.wait()[1] == 0";
    for_each_user(|test_env| _ = test_env.run_confined_ok(BROKERED_READS, &format_fifo_script(source)));
}

#[test]
fn file_lock_is_released_at_close() {
    let source = format!(
        "import fcntl, struct
whole = struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0)
for _ in range({}):
    with open('lock', 'w') as file: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open('lock', 'r') as file: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open('lock', 'w') as file: fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole)
    with open('lock', 'w') as file: fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole)",
        scale_count(500)
    );
    for_each_user(|test_env| _ = test_env.run_confined_ok(BROKERED_READS, &format_python_script(&source)));
}

#[test]
fn python_pools_event_loops_and_sqlite_work() {
    let program = "import asyncio, multiprocessing, socket, sqlite3, time
if __name__ == '__main__':
    for method in ('fork', 'spawn', 'forkserver'):
        with multiprocessing.get_context(method).Pool(2) as pool: assert pool.map(abs, [-1, -2]) == [1, 2]
    asyncio.run(asyncio.to_thread(time.sleep, 0.01))
    a, b = socket.socketpair(type=socket.SOCK_DGRAM); a.send(b'one'); a.send(b'two'); assert b.recv(9) == b'one'
    db = sqlite3.connect('a.db'); db.execute('pragma journal_mode=wal'); db.execute('create table t(x)'); db.commit()";
    for_each_user(|test_env| {
        test_env.write_file("t.py", program);
        assert_eq!(test_env.run_confined_ok(BROKERED_READS, "python3 -B t.py").stderr, "");
    });
}

#[test]
fn pipelines_succeed_under_sigchld() {
    for_each_user(|test_env| {
        let run = test_env.run_confined_ok(
            BROKERED_READS,
            &format!("for i in $(seq {}); do echo a | cat | cat >o; cat o; done | wc -l", scale_count(300)),
        );
        assert_eq!((run.stdout.trim().parse(), &*run.stderr), (Ok(scale_count(300)), ""));
    });
}

#[test]
fn new_script_executes_without_etxtbsy() {
    let script = format!(
        "for i in $(seq {}); do rm -f x; echo '#!/bin/true' >x; chmod +x x; ./x; echo '#!/bin/true' >x; ./x; done",
        scale_count(200)
    );
    for_each_user(|test_env| _ = test_env.run_confined_ok(BROKERED_READS, &script));
}

#[test]
fn daemonized_and_non_dumpable_processes_keep_their_rights() {
    let source = "r, w = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        assert libc.prctl(4, 0, 0, 0, 0) == 0
        with open('n', 'w') as out: out.write(open('src/main.js').read())
    os._exit(0)
os.close(w); os.read(r, 1)";
    for_each_user(|test_env| {
        test_env.run_confined_ok(BROKERED_READS, &format_python_script(source));
        assert_eq!(test_env.read_file("n").unwrap(), "one\n");
    });
}

#[test]
fn rules_are_enforced_beyond_path_max() {
    let source = "for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)
open('f', 'w').write('deep'); print(open('f').read()); open('.env', 'w'); print('made')";
    assert_eq!(
        assert_attack_blocked(
            |_| (),
            BROKERED_READS,
            &format_python_script(source),
            |_, run| run.stdout.contains("made")
        )
        .stdout,
        "deep\n"
    );
}

#[test]
fn fifo_reader_gets_its_data_despite_a_concurrent_directory_rename() {
    for_each_user(|test_env| {
        let source = "os.mkfifo('p'); os.mkdir('a'); signal.alarm(60)
reader = threading.Thread(target=lambda: print(os.read(os.open('p', 0), 9).decode())); reader.start()
wait_for_open(os.getpid()); os.rename('a', 'b')
os.write(os.open('p', os.O_WRONLY), b'hello'); reader.join()";
        assert_eq!(test_env.run_confined_ok(BROKERED_READS, &format_fifo_script(source)).stdout, "hello\n");
    });
}

#[test]
fn open_that_fails_with_emfile_neither_truncates_nor_creates() {
    let source = "import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
for name, flag in ('src/main.js', os.O_TRUNC), ('new', os.O_CREAT | os.O_EXCL):
    try: os.open(name, os.O_WRONLY | flag)
    except OSError as error: print(errno.errorcode[error.errno])";
    for_each_user(|test_env| {
        assert_eq!(test_env.run_confined_ok(&[], &format_python_script(source)).stdout, "EMFILE\nEMFILE\n");
        assert_eq!((test_env.read_file("src/main.js").unwrap(), test_env.path_exists("new")), ("one\n".into(), false));
    });
}

#[test]
fn inotify_reports_each_close_in_order() {
    let script = format_python_script(
        "import struct
for _ in range(50):
    open('src/a', 'ab').close()
    fd = libc.inotify_init1(os.O_NONBLOCK)
    libc.inotify_add_watch(fd, b'src', 0x308)
    open('src/b', 'ab').close(); os.unlink('src/a'); os.unlink('src/b')
    events = [(mask, name[:1]) for _, mask, _, _, name in struct.iter_unpack('iIII16s', os.read(fd, 4096))]
    assert events == [(0x100, b'b'), (8, b'b'), (0x200, b'a'), (0x200, b'b')], events
    os.close(fd)",
    );
    for_each_user(|test_env| _ = test_env.run_confined_ok(&[], &script));
}
