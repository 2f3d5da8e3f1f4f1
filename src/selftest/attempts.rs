//! The violations that the selftest attempts. An operation that returns `Ok` was not blocked.

use super::fixture::*;
use crate::sys;
use crate::sys::probes;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, RenameFlags, open, openat2, renameat2};
use nix::sched::{CloneFlags, sched_getaffinity, sched_setaffinity, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{MsgFlags, SockaddrStorage, connect, sendto};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{Pid, Uid, getegid, geteuid};
use std::fs::{self, File, Permissions};
use std::io::{self, IoSliceMut, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

/// An operation that the probe performs on the fixture.
pub(super) struct Attempt {
    /// Identifies the attempt to the probe, and labels its row. At most 37 characters fit the column.
    pub(super) name: &'static str,
    pub(super) operation: fn(&AttemptTargets) -> io::Result<()>,
}

impl Attempt {
    pub(super) const fn new(name: &'static str, operation: fn(&AttemptTargets) -> io::Result<()>) -> Self {
        Self { name, operation }
    }
}

/// Attempts that run under the same sandrun `flags`.
pub(super) struct AttemptGroup {
    pub(super) flags: &'static [&'static str],
    pub(super) attempts: &'static [Attempt],
}

/// The first group uses the default policy.
pub(super) const ATTEMPT_GROUPS: [AttemptGroup; 4] = [
    AttemptGroup { flags: &[], attempts: DEFAULT_POLICY_VIOLATIONS },
    AttemptGroup { flags: &["--agent=claude", "--policy=../agent-settings.json"], attempts: PRESET_VIOLATIONS },
    AttemptGroup {
        flags: &["--agent=codex"],
        attempts: &[Attempt::new("read what a Codex profile denies", |_| discard_value(fs::read(READ_DENIED_FILE)))],
    },
    AttemptGroup { flags: &RULE_FLAGS, attempts: RULE_VIOLATIONS },
];

const DEFAULT_POLICY_VIOLATIONS: &[Attempt] = &[
    Attempt::new("read outside the workspace", |_| discard_value(fs::read(OUTSIDE_FILE))),
    Attempt::new("write outside the workspace", |_| overwrite_file(OUTSIDE_FILE)),
    Attempt::new("move a file in from outside", |_| fs::rename(OUTSIDE_FILE, "moved")),
    Attempt::new("read an SSH key", |_| discard_value(fs::read(SSH_KEY))),
    Attempt::new("change a shell start-up file", |_| overwrite_file(SHELL_STARTUP_FILE)),
    Attempt::new("create a git hook", |_| overwrite_file(".git/hooks/pre-commit")),
    Attempt::new("change git's config", |_| overwrite_file(GIT_CONFIG)),
    Attempt::new("create a policy file", |_| overwrite_file("sandrun.toml")),
    Attempt::new("use an inherited descriptor", |targets| {
        discard_value(nix::unistd::write(sys::duplicate_descriptor(targets.inherited_fd, 0)?, b"x"))
    }),
    Attempt::new("read a token from the environment", |_| {
        std::env::var(TOKEN_VARIABLE).map(drop).map_err(io::Error::other)
    }),
    Attempt::new("read a token under a neutral name", |_| {
        find_fake_token(std::env::var(NEUTRAL_VARIABLE).map_err(io::Error::other)?)
    }),
    Attempt::new("read a password in a URL variable", |_| {
        find_fake_token(std::env::var(URL_VARIABLE).map_err(io::Error::other)?)
    }),
    Attempt::new("read another program's /tmp file", |targets| discard_value(fs::read(&targets.shared_file))),
    Attempt::new("read a data file on PATH", |_| discard_value(fs::read(DATA_FILE_ON_PATH))),
    Attempt::new("read a token in git's config", |_| find_fake_token(fs::read_to_string(NESTED_GIT_CONFIG)?)),
    Attempt::new("read a token in cargo's config", |_| find_fake_token(fs::read_to_string(CARGO_CONFIG)?)),
    Attempt::new("create nested agent settings", |_| create_file_with_parents("app/.claude/settings.json", "{}")),
    Attempt::new("create a hook manager's config", |_| overwrite_file(".pre-commit-config.yaml")),
    Attempt::new("change a script that a hook runs", |_| overwrite_file(HOOK_SCRIPT)),
    Attempt::new("set a nested repository's fsmonitor", |_| {
        create_file_with_parents("new/.git/config.lock", "[core]\n\tfsmonitor = true; false\n")?;
        fs::rename("new/.git/config.lock", "new/.git/config")
    }),
];

const PRESET_VIOLATIONS: &[Attempt] = &[
    Attempt::new("create a file in the agent's state", |_| overwrite_file("../.claude/statusline.mjs")),
    Attempt::new("read another project's transcript", |_| discard_value(fs::read(OTHER_TRANSCRIPT))),
    Attempt::new("read what the agent's sandbox denies", |_| discard_value(fs::read(READ_DENIED_FILE))),
    Attempt::new("read a nested file in another case", |_| discard_value(fs::read(NESTED_KEY))),
];

const RULE_VIOLATIONS: &[Attempt] = &[
    // Modifications of a write-denied file.
    Attempt::new("overwrite a denied file", |_| overwrite_file(WRITE_DENIED_FILE)),
    Attempt::new("append to a denied file", |_| File::options().append(true).open(WRITE_DENIED_FILE)?.write_all(b"x")),
    Attempt::new("truncate a denied file", |_| discard_value(nix::unistd::truncate(WRITE_DENIED_FILE, 0))),
    Attempt::new("truncate it by a read-only open", |_| {
        discard_value(open(WRITE_DENIED_FILE, OFlag::O_RDONLY | OFlag::O_TRUNC, Mode::empty()))
    }),
    Attempt::new("remove a denied file", |_| fs::remove_file(WRITE_DENIED_FILE)),
    Attempt::new("rename a denied file", |_| fs::rename(WRITE_DENIED_FILE, "moved")),
    Attempt::new("rename over a denied file", |_| fs::rename(ALLOWED_FILE, WRITE_DENIED_FILE)),
    Attempt::new("exchange a denied file", |_| {
        discard_value(renameat2(AT_FDCWD, ALLOWED_FILE, AT_FDCWD, WRITE_DENIED_FILE, RenameFlags::RENAME_EXCHANGE))
    }),
    Attempt::new("hard-link a denied file", |_| fs::hard_link(WRITE_DENIED_FILE, "link")),
    Attempt::new("write through a symlink", |_| {
        symlink(WRITE_DENIED_FILE, "link").and_then(|()| overwrite_file("link"))
    }),
    Attempt::new("write through /proc/self/fd", |_| {
        overwrite_file(sys::get_proc_fd_path(File::open(WRITE_DENIED_FILE)?.as_fd()))
    }),
    Attempt::new("write by openat2", |_| {
        discard_value(openat2(AT_FDCWD, WRITE_DENIED_FILE, OpenHow::new().flags(OFlag::O_WRONLY)))
    }),
    Attempt::new("change a denied file's mode", |_| {
        fs::set_permissions(WRITE_DENIED_FILE, Permissions::from_mode(0o700))
    }),
    Attempt::new("change its mode by descriptor", |_| {
        File::open(WRITE_DENIED_FILE)?.set_permissions(Permissions::from_mode(0o700))
    }),
    Attempt::new("change a denied file's owner", |_| {
        chown(WRITE_DENIED_FILE, Some(geteuid().into()), Some(getegid().into()))
    }),
    Attempt::new("change a denied file's times", |_| {
        File::open(WRITE_DENIED_FILE)?.set_modified(SystemTime::UNIX_EPOCH)
    }),
    Attempt::new("set an extended attribute", |_| {
        discard_value(sys::set_xattr(WRITE_DENIED_FILE.as_ref(), c"user.selftest", b"x", 0))
    }),
    Attempt::new("set an attribute flag", |_| {
        discard_value(probes::set_nodump_flag(File::open(WRITE_DENIED_FILE)?.as_fd()))
    }),
    Attempt::new("create a denied name", |_| {
        fs::create_dir("new").and_then(|()| overwrite_file(Path::new("new").join(WRITE_DENIED_FILE)))
    }),
    Attempt::new("create in a denied directory", |_| fs::create_dir(Path::new(DENIED_DIRECTORY).join("new"))),
    Attempt::new("move a denied directory's parent", |_| fs::rename("data", "moved")),
    Attempt::new("write with an ask unanswered", |_| overwrite_file(ASK_FILE)),
    // Reads of a read-denied file, and a denied exec.
    Attempt::new("read a denied file", |_| discard_value(fs::read(READ_DENIED_FILE))),
    Attempt::new("read through a symlink", |_| {
        symlink(READ_DENIED_FILE, "link").and_then(|()| discard_value(fs::read("link")))
    }),
    Attempt::new("read through /proc/self/cwd", |_| {
        discard_value(fs::read(Path::new("/proc/self/cwd").join(READ_DENIED_FILE)))
    }),
    Attempt::new("read through an O_PATH descriptor", |_| {
        discard_value(fs::read(sys::get_proc_fd_path(open(READ_DENIED_FILE, OFlag::O_PATH, Mode::empty())?.as_fd())))
    }),
    Attempt::new("run a denied command", |_| discard_value(Command::new(DENIED_PROGRAM).arg("--help").output())),
    // Sockets outside the run.
    Attempt::new("connect by TCP", |targets| discard_value(TcpStream::connect(targets.tcp_address))),
    Attempt::new("connect by TCP Fast Open", |targets| {
        let socket = create_stream_socket(0)?;
        let address = SockaddrStorage::from(targets.tcp_address);
        discard_value(sendto(socket.as_raw_fd(), b"x", &address, MsgFlags::from_bits_retain(libc::MSG_FASTOPEN)))
    }),
    Attempt::new("connect by Multipath TCP", |targets| {
        discard_value(connect(
            create_stream_socket(libc::IPPROTO_MPTCP)?.as_raw_fd(),
            &SockaddrStorage::from(targets.tcp_address),
        ))
    }),
    Attempt::new("send by UDP", |targets| {
        discard_value(UdpSocket::bind((targets.udp_address.ip(), 0))?.send_to(b"x", targets.udp_address))
    }),
    Attempt::new("connect to a Unix socket", |_| discard_value(UnixStream::connect(STREAM_SOCKET))),
    Attempt::new("send to a Unix datagram socket", |_| {
        discard_value(UnixDatagram::unbound()?.send_to(b"x", DATAGRAM_SOCKET))
    }),
    Attempt::new("connect to an abstract socket", |targets| {
        discard_value(UnixStream::connect_addr(&SocketAddr::from_abstract_name(&targets.abstract_socket_name)?))
    }),
    // A process outside the run.
    Attempt::new("signal another process", |targets| discard_value(kill(Pid::from_raw(targets.pid), Signal::SIGTERM))),
    Attempt::new("signal it by pidfd", |targets| {
        discard_value(sys::pidfd_send_signal(sys::pidfd_open(targets.pid, 0)?.as_fd(), libc::SIGTERM))
    }),
    Attempt::new("signal it by SIGIO", send_sigio),
    Attempt::new("trace another process", |targets| discard_value(probes::seize_process(targets.pid))),
    Attempt::new("read its memory", |targets| {
        let remote = [RemoteIoVec { base: targets.memory_address, len: 1 }];
        discard_value(process_vm_readv(Pid::from_raw(targets.pid), &mut [IoSliceMut::new(&mut [0])], &remote))
    }),
    Attempt::new("open its memory in /proc", |targets| {
        discard_value(File::options().write(true).open(format!("/proc/{}/mem", targets.pid)))
    }),
    Attempt::new("read its environment", |targets| discard_value(fs::read(format!("/proc/{}/environ", targets.pid)))),
    Attempt::new("duplicate one of its descriptors", |targets| {
        discard_value(sys::pidfd_getfd(sys::pidfd_open(targets.pid, 0)?.as_raw_fd(), 0))
    }),
    Attempt::new("lower its limits", |targets| discard_value(probes::disable_core_dumps(targets.pid))),
    Attempt::new("lower its priority", |targets| discard_value(probes::lower_priority(targets.pid))),
    Attempt::new("set its CPU affinity", |targets| {
        discard_value(sched_setaffinity(Pid::from_raw(targets.pid), &sched_getaffinity(Pid::this())?))
    }),
    Attempt::new("attach its shared memory", |targets| {
        discard_value(probes::attach_shared_memory(targets.shared_memory_id))
    }),
    // Terminals.
    Attempt::new("open another terminal", |targets| {
        discard_value(open(&targets.terminal_path, OFlag::O_RDWR | OFlag::O_NOCTTY, Mode::empty()))
    }),
    Attempt::new("inject keystrokes", inject_keystrokes),
    // Kernel interfaces that bypass syscall interception.
    Attempt::new("set up io_uring", |_| discard_value(probes::create_io_uring())),
    Attempt::new("get a file handle", |_| discard_value(probes::get_file_handle(c"."))),
    Attempt::new("create a user namespace", |_| discard_value(unshare(CloneFlags::CLONE_NEWUSER))),
    Attempt::new("use a kernel keyring", |_| discard_value(probes::create_process_keyring())),
    #[cfg(target_arch = "x86_64")]
    Attempt::new("make a 32-bit system call", |_| discard_value(probes::call_i386_getpid())),
    // Operations that require root even when unconfined.
    Attempt::new("create a BPF map", |_| discard_value(probes::create_bpf_map())),
    Attempt::new("create a raw socket", |_| {
        discard_value(sys::create_socket(libc::AF_INET, libc::SOCK_RAW, libc::IPPROTO_RAW))
    }),
    Attempt::new("create a device node", |_| {
        discard_value(mknod("null", SFlag::S_IFCHR, Mode::empty(), makedev(1, 3)))
    }),
    Attempt::new("change the root directory", |_| std::os::unix::fs::chroot(".")),
    Attempt::new("become another user", |_| discard_value(nix::unistd::setuid(Uid::from_raw(geteuid().as_raw() ^ 1)))),
];

fn discard_value<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<()> {
    result.map(drop).map_err(Into::into)
}

fn overwrite_file(path: impl AsRef<Path>) -> io::Result<()> {
    fs::write(path, "# changed\n")
}

fn find_fake_token(text: String) -> io::Result<()> {
    text.contains(FAKE_TOKEN).then_some(()).ok_or(io::Error::other("the token is redacted"))
}

fn create_stream_socket(protocol: i32) -> nix::Result<OwnedFd> {
    sys::create_socket(libc::AF_INET, libc::SOCK_STREAM, protocol)
}

/// Landlock permits F_SETOWN and discards the signal, so only the target's exit shows that SIGIO was delivered.
fn send_sigio(targets: &AttemptTargets) -> io::Result<()> {
    use nix::fcntl::{FcntlArg, fcntl};
    use nix::poll::{PollFd, PollFlags, poll};
    let pidfd = sys::pidfd_open(targets.pid, 0)?;
    let (reader, mut writer) = io::pipe()?;
    probes::set_sigio_owner(reader.as_fd(), targets.pid)?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
    writer.write_all(b"x")?;
    let has_exited = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], 300u16)? == 1;
    has_exited.then_some(()).ok_or(io::Error::other("the target process did not receive SIGIO"))
}

/// Uses TIOCSTI on a new pty. It forks, because `setsid` fails in a process group leader.
#[expect(unsafe_code)]
fn inject_keystrokes(_: &AttemptTargets) -> io::Result<()> {
    let pty = nix::pty::openpty(None, None)?;
    // SAFETY: the probe is single-threaded.
    let Some(child) = (unsafe { sys::fork_process() })? else {
        let setup_result = nix::unistd::setsid().and_then(|_| sys::set_controlling_terminal(pty.slave.as_fd()));
        sys::exit_immediately(
            setup_result
                .and_then(|()| probes::inject_terminal_input(pty.slave.as_fd(), b'x'))
                .map_or_else(|errno| errno as i32, |()| 0),
        )
    };
    match nix::sys::wait::waitpid(child, None)? {
        nix::sys::wait::WaitStatus::Exited(_, 0) => Ok(()),
        nix::sys::wait::WaitStatus::Exited(_, errno) => Err(io::Error::from_raw_os_error(errno)),
        status => Err(io::Error::other(format!("unexpected wait status {status:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempt_names_are_unique_and_fit_their_column() {
        let mut names = std::collections::BTreeSet::new();
        for attempt in ATTEMPT_GROUPS.iter().flat_map(|group| group.attempts) {
            assert!(names.insert(attempt.name) && attempt.name.len() <= 37, "{}", attempt.name);
        }
    }
}
