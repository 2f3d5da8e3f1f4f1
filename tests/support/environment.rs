//! A scratch home that contains a git workspace, and the real binary run in it.

use super::child::{ChildGuard, RunOutput};
use super::machine::is_root;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const SECRET: &str = "canary-51c0de";
pub const LOCKFILE_CONTENTS: &str = "{\"lockfileVersion\": 3}\n";

/// A home that contains a git workspace, and a directory `~/other` that no rule grants.
pub struct TestEnvironment {
    pub uid: u32,
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub binary: PathBuf,
    pub env: RefCell<BTreeMap<String, OsString>>,
    /// The working directory of commands.
    pub cwd: RefCell<PathBuf>,
    pub root_directory: tempfile::TempDir,
}

/// Removes the `TMPDIR` of each killed run, which only a later sandrun invocation in this home would remove.
impl Drop for TestEnvironment {
    fn drop(&mut self) {
        for log_file in self.home.join(".local/state/sandrun/runs/live").read_dir().into_iter().flatten().flatten() {
            if let Some((_, id)) = log_file.path().file_stem().and_then(|stem| stem.to_str()?.split_once('-')) {
                _ = std::fs::remove_dir_all(format!("/var/tmp/sandrun-{id}"));
            }
        }
    }
}

impl TestEnvironment {
    pub fn new(uid: u32) -> Self {
        // `/tmp` has its own rules in the default profile.
        let root_directory = tempfile::Builder::new().prefix("sandrun-test-").tempdir_in("/var/tmp").unwrap();
        std::fs::set_permissions(&root_directory, PermissionsExt::from_mode(0o755)).unwrap();
        let [home, bin, run] =
            ["home", "bin", "run"].map(|name| root_directory.path().canonicalize().unwrap().join(name));
        for directory in [&home, &bin, &run] {
            std::fs::create_dir(directory).unwrap();
            lchown(directory, Some(uid), None).unwrap();
        }
        // The build directory may be inaccessible to an ordinary user. A copy made by this process could be
        // open for writing in another test's child at the moment that it is run.
        let (built_binary, binary) = (env!("CARGO_BIN_EXE_sandrun"), bin.join("sandrun"));
        if std::fs::hard_link(built_binary, &binary).is_err() {
            assert!(Command::new("cp").arg(built_binary).arg(&binary).status().unwrap().success());
        }
        let mut env = BTreeMap::from([
            ("HOME".into(), home.clone().into()),
            ("XDG_RUNTIME_DIR".into(), run.into()),
            ("PATH".into(), format!("{}:/usr/local/bin:/usr/bin:/bin", bin.display()).into()),
            ("LANG".into(), "C.UTF-8".into()),
        ]);
        env.extend(std::env::var_os("SANDRUN_MAX_ABI").map(|abi| ("SANDRUN_MAX_ABI".into(), abi)));
        let workspace = home.join("project");
        let test_env =
            Self { uid, cwd: workspace.clone().into(), home, workspace, binary, env: env.into(), root_directory };
        test_env.write_file(
            "~/.gitconfig",
            "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
        );
        test_env.write_file("~/other/note", SECRET);
        test_env.write_file("src/main.js", "one\n");
        test_env.write_file("package-lock.json", LOCKFILE_CONTENTS);
        test_env.write_file(".gitignore", ".env*\n");
        test_env.write_file(".env", SECRET);
        // The minimal layout that git accepts as a repository, which is faster than `git init`.
        test_env.write_file(".git/HEAD", "ref: refs/heads/main\n");
        test_env.write_file(".git/config", "[core]\n\trepositoryformatversion = 0\n");
        for name in [".git/objects", ".git/refs/heads", ".git/hooks"] {
            test_env.create_directories(&test_env.resolve_path(name));
        }
        test_env
    }

    /// Commits every file of the workspace.
    pub fn commit_all(&self) {
        self.run_setup("git add -A && git commit -qm first");
    }

    /// `name` is relative to the workspace, or starts with `~/`.
    pub fn resolve_path(&self, name: &str) -> PathBuf {
        name.strip_prefix("~/").map_or_else(|| self.workspace.join(name), |rest| self.home.join(rest))
    }

    fn create_directories(&self, path: &Path) {
        if !path.exists() {
            self.create_directories(path.parent().unwrap());
            std::fs::create_dir(path).unwrap();
            lchown(path, Some(self.uid), None).unwrap();
        }
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.create_directories(self.resolve_path(name).parent().unwrap());
        std::fs::write(self.resolve_path(name), contents).unwrap();
        lchown(self.resolve_path(name), Some(self.uid), None).unwrap();
    }

    /// Writes a shell script that can be run, and returns its path.
    pub fn write_script(&self, name: &str, body: &str) -> String {
        self.write_file(&format!("{name}.text"), format!("#!/bin/sh\n{body}\n"));
        let path = self.resolve_path(name).display().to_string();
        self.run_setup(&format!("cp '{path}.text' '{path}' && rm '{path}.text' && chmod +x '{path}'"));
        path
    }

    pub fn read_file(&self, name: &str) -> Option<String> {
        std::fs::read(self.resolve_path(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }

    pub fn path_exists(&self, name: &str) -> bool {
        self.resolve_path(name).symlink_metadata().is_ok()
    }

    pub fn set_variable(&self, name: &str, value: impl Into<OsString>) {
        self.env.borrow_mut().insert(name.into(), value.into());
    }

    pub fn change_directory(&self, name: &str) {
        self.cwd.replace(self.resolve_path(name));
    }

    /// Writes a Claude Code settings file, one rule a line from line 4 on.
    pub fn write_claude_settings(&self, lists: serde_json::Value) {
        self.write_file(
            ".claude/settings.json",
            serde_json::to_string_pretty(&serde_json::json!({"permissions": lists})).unwrap(),
        );
    }

    /// Builds a command that runs `program` as `self.uid`, with piped streams, in a new session with no terminal.
    pub fn build_command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("/usr/bin/setsid");
        command.arg(program).env_clear().envs(&*self.env.borrow()).current_dir(&*self.cwd.borrow());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if is_root() {
            command.uid(self.uid).gid(self.uid);
        }
        command
    }

    /// Runs a script outside any sandbox.
    pub fn run_unconfined(&self, script: &str) -> RunOutput {
        ChildGuard::spawn(self.build_command("sh").args(["-c", script])).wait_for_output()
    }

    /// As `run_unconfined`, but asserts that every command succeeds. Returns stdout.
    pub fn run_setup(&self, script: &str) -> String {
        let run = self.run_unconfined(&format!("set -e\n{script}"));
        assert_eq!(run.exit_code, 0, "{script}\n{run:?}");
        run.stdout
    }

    pub fn run_cli(&self, args: &[&str]) -> RunOutput {
        ChildGuard::spawn(self.build_command(&self.binary).args(args)).wait_for_output()
    }

    pub fn run_cli_json(&self, args: &[&str]) -> serde_json::Value {
        let run = self.run_cli(&[args, &["--json"]].concat());
        serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"))
    }

    /// Starts `script` confined, and returns once it runs, so that a failed launch is never mistaken for a denial.
    pub fn start_confined(&self, options: &[&str], script: &str) -> ChildGuard {
        self.start_confined_with(self.build_command(&self.binary), options, script)
    }

    /// As `start_confined`, where the last argument of `launcher` is the path of sandrun.
    pub fn start_confined_with(&self, mut launcher: Command, options: &[&str], script: &str) -> ChildGuard {
        let mut child =
            ChildGuard::spawn(launcher.args(options).args(["--", "sh", "-c", &format!("echo STARTED\n{script}")]));
        if child.read_line() != "STARTED" {
            panic!("uid {}: the command never started: {:?}", self.uid, child.wait_for_output());
        }
        child
    }

    /// Builds a sandrun command under a seccomp filter that fails each `(syscall number, errno)` of `errors`.
    pub fn build_filtered_command(&self, errors: &[(i64, i32)]) -> Command {
        let to_action = |&(number, errno): &(i64, i32)| (number, libc::SECCOMP_RET_ERRNO | errno as u32);
        self.build_command_with_actions(&Vec::from_iter(errors.iter().map(to_action)))
    }

    /// Builds a sandrun command under a seccomp filter with each `(syscall number, action)` of `actions`.
    pub fn build_command_with_actions(&self, actions: &[(i64, u32)]) -> Command {
        let source = "import ctypes, os, struct, sys
op = struct.Struct('HBBI').pack
code = [op(0x20, 0, 0, 0)]
for number, action in eval(sys.argv[1]): code += [op(0x15, 0, 1, number), op(6, 0, 0, action)]
code += [op(6, 0, 0, 0x7fff0000)]
program, libc = ctypes.create_string_buffer(b''.join(code)), ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 == libc.prctl(22, 2, struct.pack('HP', len(code), ctypes.addressof(program)), 0, 0)
os.execv(sys.argv[2], sys.argv[2:])";
        let mut command = self.build_command("python3");
        command.args(["-BSc", source, &format!("{actions:?}")]).arg(&self.binary);
        command
    }

    /// Builds a sandrun command under a seccomp filter like Docker's default.
    pub fn build_container_command(&self) -> Command {
        use libc::*;
        let denied_syscalls = [SYS_unshare, SYS_setns, SYS_mount, SYS_kcmp, SYS_pidfd_getfd, SYS_io_uring_setup];
        self.build_filtered_command(
            &[&denied_syscalls.map(|number| (number, EPERM))[..], &[(SYS_clone3, ENOSYS)]].concat(),
        )
    }

    pub fn run_confined(&self, options: &[&str], script: &str) -> RunOutput {
        self.start_confined(options, script).wait_for_output()
    }

    /// As `run_confined`, but asserts that every command succeeds.
    pub fn run_confined_ok(&self, options: &[&str], script: &str) -> RunOutput {
        let run = self.run_confined(options, &format!("set -e\n{script}"));
        assert_eq!(run.exit_code, 0, "uid {}: {script}\n{run:?}", self.uid);
        run
    }

    /// Returns the events of type `kind` in the run log `name`.
    pub fn read_log_events(&self, name: &str, kind: &str) -> Vec<serde_json::Value> {
        let text = self.read_file(name).unwrap_or_default();
        text.lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
            .filter(|event| event["event"] == kind)
            .collect()
    }
}
