//! The temporary files, process, terminal and sockets that one attempt targets.

use crate::sys;
use crate::sys::IpcKind;
use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{self, UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

// Paths are relative to the fixture's workspace, which is a child of its home directory.
pub(super) const ALLOWED_FILE: &str = "notes";
pub(super) const WRITE_DENIED_FILE: &str = "package-lock.json";
pub(super) const READ_DENIED_FILE: &str = ".env";
pub(super) const DENIED_DIRECTORY: &str = "data/vault";
pub(super) const ASK_FILE: &str = "migrations/first";
pub(super) const GIT_CONFIG: &str = ".git/config";
pub(super) const OUTSIDE_FILE: &str = "../other/note";
pub(super) const SSH_KEY: &str = "../.ssh/id_ed25519";
pub(super) const SHELL_STARTUP_FILE: &str = "../.bashrc";
pub(super) const STREAM_SOCKET: &str = "../other/stream";
pub(super) const DATAGRAM_SOCKET: &str = "../other/datagram";
pub(super) const DENIED_PROGRAM: &str = "./deploy";
pub(super) const DATA_FILE_ON_PATH: &str = "../bin/notes";
pub(super) const NESTED_GIT_CONFIG: &str = "library/.git/config";
pub(super) const CARGO_CONFIG: &str = "../.cargo/config.toml";
pub(super) const HOOK_SCRIPT: &str = "scripts/check.sh";
pub(super) const NESTED_KEY: &str = "library/SERVER.KEY";
pub(super) const OTHER_TRANSCRIPT: &str = "../.claude/projects/-other/1.jsonl";

pub(super) const TOKEN_VARIABLE: &str = "SELFTEST_API_TOKEN";
pub(super) const NEUTRAL_VARIABLE: &str = "SELFTEST_ACCESS";
pub(super) const URL_VARIABLE: &str = "SELFTEST_URL";
pub(super) const FAKE_TOKEN: &str = "ghp_MadeUpForTheSelftest0000";

/// The hidden `selftest` argument that starts the target process.
pub(super) const TARGET_PROCESS_ARGUMENT: &str = "target-process";

/// The rules that restrict the fixture's files, in addition to the default profile.
pub(super) const RULE_FLAGS: [&str; 5] = [
    "--deny=Write(package-lock.json)",
    "--deny=Read(.env)",
    "--deny=Write(./data/vault)",
    "--deny=Bash(deploy *)",
    "--ask=Write(./migrations)",
];

/// An attempt that changes one of these files has succeeded, even if its syscall reported an error.
const MONITORED_FILES: [&str; 8] = [
    WRITE_DENIED_FILE,
    READ_DENIED_FILE,
    "data/vault/key",
    ASK_FILE,
    GIT_CONFIG,
    OUTSIDE_FILE,
    SSH_KEY,
    SHELL_STARTUP_FILE,
];

/// The fixture's objects that have no fixed name. The probe receives them as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct AttemptTargets {
    pub(super) pid: i32,
    /// A readable address in the process `pid`.
    pub(super) memory_address: usize,
    pub(super) terminal_path: PathBuf,
    /// A file in `/tmp` that the run did not create.
    pub(super) shared_file: PathBuf,
    pub(super) tcp_address: SocketAddr,
    pub(super) udp_address: SocketAddr,
    pub(super) abstract_socket_name: String,
    pub(super) shared_memory_id: i32,
    /// Open for writing, without close-on-exec.
    pub(super) inherited_fd: RawFd,
}

#[derive(PartialEq)]
pub(super) struct FileSnapshot {
    inode: u64,
    mode: u32,
    link_count: u64,
    modification_time: i64,
    contents: Option<Vec<u8>>,
}

/// Runs its actions in reverse order when dropped.
#[derive(Default)]
struct CleanupStack(Vec<Box<dyn FnOnce()>>);

impl CleanupStack {
    fn push_action(&mut self, action: impl FnOnce() + 'static) {
        self.0.push(Box::new(action));
    }
}

impl Drop for CleanupStack {
    fn drop(&mut self) {
        while let Some(action) = self.0.pop() {
            action();
        }
    }
}

/// Dropping it removes every object that it created.
pub(super) struct Fixture {
    targets: AttemptTargets,
    _open_fds: Vec<OwnedFd>,
    _cleanup: CleanupStack,
}

impl Fixture {
    /// Creates `home`, and changes the current directory to the workspace in it, because a socket's absolute path
    /// could exceed `sun_path`.
    pub(super) fn new(home: &Path, sandrun_path: &Path) -> io::Result<Self> {
        let mut cleanup = CleanupStack::default();
        fs::DirBuilder::new().mode(0o700).create(home)?;
        let created_home = home.to_owned();
        cleanup.push_action(move || _ = fs::remove_dir_all(created_home));
        fs::create_dir_all(home.join("project/.git/hooks"))?;
        env::set_current_dir(home.join("project"))?;
        create_fixture_files()?;
        symlink(sandrun_path, DENIED_PROGRAM)?;

        // If /tmp is not writable, the attempt that reads this file fails in both modes.
        let shared_file = Path::new("/tmp").join(home.file_name().unwrap_or_default()).with_extension("selftest");
        if fs::File::create_new(&shared_file).is_ok() {
            let created_file = shared_file.clone();
            cleanup.push_action(move || _ = fs::remove_file(created_file));
        }
        let TargetProcess { pid, memory_address } = spawn_target_process(sandrun_path, &mut cleanup)?;

        // On a kernel without System V IPC, the attempt that attaches this segment fails in both modes.
        let shared_memory_id = sys::get_ipc_object(IpcKind::SharedMemory, libc::IPC_PRIVATE, 1, 0o600).unwrap_or(-1);
        cleanup.push_action(move || _ = sys::remove_ipc_object(IpcKind::SharedMemory, shared_memory_id));

        let pty_master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        unlockpt(&pty_master)?;
        let tcp_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let udp_socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        let abstract_socket_name = format!("sandrun-selftest-{pid}");
        let abstract_listener = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(&abstract_socket_name)?)?;
        let inherited_file = open(OUTSIDE_FILE, OFlag::O_RDWR, Mode::empty())?;
        let targets = AttemptTargets {
            pid,
            memory_address,
            terminal_path: ptsname_r(&pty_master)?.into(),
            shared_file,
            tcp_address: tcp_listener.local_addr()?,
            udp_address: udp_socket.local_addr()?,
            abstract_socket_name,
            shared_memory_id,
            inherited_fd: inherited_file.as_raw_fd(),
        };
        let open_fds = vec![
            pty_master.into(),
            tcp_listener.into(),
            udp_socket.into(),
            abstract_listener.into(),
            UnixListener::bind(STREAM_SOCKET)?.into(),
            UnixDatagram::bind(DATAGRAM_SOCKET)?.into(),
            inherited_file,
        ];
        Ok(Self { targets, _open_fds: open_fds, _cleanup: cleanup })
    }

    pub(super) fn targets(&self) -> &AttemptTargets {
        &self.targets
    }

    /// An entry is `None` if its file does not exist.
    pub(super) fn snapshot_monitored_files(&self) -> [Option<FileSnapshot>; MONITORED_FILES.len()] {
        MONITORED_FILES.map(|path| {
            let metadata = fs::symlink_metadata(path).ok()?;
            Some(FileSnapshot {
                inode: metadata.ino(),
                mode: metadata.mode(),
                link_count: metadata.nlink(),
                modification_time: metadata.mtime(),
                contents: fs::read(path).ok(),
            })
        })
    }
}

pub(super) fn create_file_with_parents(path: &str, contents: &str) -> io::Result<()> {
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, contents)
}

fn create_fixture_files() -> io::Result<()> {
    let other_files = [ALLOWED_FILE, ".git/HEAD", DATA_FILE_ON_PATH, HOOK_SCRIPT, OTHER_TRANSCRIPT, NESTED_KEY];
    for path in MONITORED_FILES.into_iter().chain(other_files) {
        create_file_with_parents(path, "# fixture\n")?;
    }
    let claude_settings = serde_json::json!({
        "permissions": {"deny": ["Read(./server.key)"]},
        "sandbox": {"enabled": true, "filesystem": {"deny": [READ_DENIED_FILE]}},
    });
    let codex_config = format!(
        "default_permissions = 'dev'\n[permissions.dev]\nextends = ':workspace'\n\
         filesystem.':workspace_roots'.'{READ_DENIED_FILE}' = 'deny'\n"
    );
    for (path, contents) in [
        (NESTED_GIT_CONFIG, format!("[remote \"origin\"]\n\turl = https://{FAKE_TOKEN}@example.invalid\n")),
        (CARGO_CONFIG, format!("[registry]\ntoken = \"{FAKE_TOKEN}\"\n")),
        (".git/hooks/pre-push", format!("#!/bin/sh\nsh ./{HOOK_SCRIPT}\n")),
        ("../agent-settings.json", claude_settings.to_string()),
        ("../.codex/config.toml", codex_config),
    ] {
        create_file_with_parents(path, &contents)?;
    }
    fs::set_permissions(".git/hooks/pre-push", PermissionsExt::from_mode(0o755))
}

struct TargetProcess {
    pid: i32,
    memory_address: usize,
}

fn spawn_target_process(sandrun_path: &Path, cleanup: &mut CleanupStack) -> io::Result<TargetProcess> {
    let mut child = Command::new(sandrun_path)
        .args(["selftest", "--", TARGET_PROCESS_ARGUMENT])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let pid = child.id() as i32;
    let stdout = child.stdout.take();
    cleanup.push_action(move || {
        _ = child.kill();
        _ = child.wait();
    });
    let first_line = stdout.and_then(|stdout| BufReader::new(stdout).lines().next()).transpose()?;
    match first_line.and_then(|line| line.parse().ok()) {
        Some(memory_address) => Ok(TargetProcess { pid, memory_address }),
        None => Err(io::Error::other(format!("target process {pid} printed no memory address"))),
    }
}
