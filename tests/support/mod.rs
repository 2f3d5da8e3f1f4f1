//! The test harness.

mod child;
mod environment;
mod machine;
pub mod mock_model;
pub mod network_lab;
pub mod pty;
mod wait;

pub use child::*;
pub use environment::*;
pub use machine::*;
pub use wait::*;

/// A policy under which the broker performs every open.
pub const BROKERED_READS: &[&str] = &["--deny", "Read(.env*)", "--deny", "Write(package-lock.json)"];

/// Runs `test` in a new environment as an ordinary user, and in another as root.
pub fn for_each_user(mut test: impl FnMut(&TestEnvironment)) {
    for uid in list_test_users() {
        test(&TestEnvironment::new(uid));
    }
}

/// Asserts that `is_breached` is true after `script` runs unconfined, and false after it runs under `options`. Each
/// run gets a new environment that `setup` prepares. Returns the first user's confined run.
pub fn assert_attack_blocked(
    setup: impl Fn(&TestEnvironment),
    options: &[&str],
    script: &str,
    is_breached: impl Fn(&TestEnvironment, &RunOutput) -> bool,
) -> RunOutput {
    let mut confined_runs = Vec::new();
    for uid in list_test_users() {
        let control_env = TestEnvironment::new(uid);
        let test_env = TestEnvironment::new(uid);
        setup(&control_env);
        setup(&test_env);
        let control_run = control_env.run_unconfined(script);
        assert!(is_breached(&control_env, &control_run), "uid {uid}: no breach unconfined: {script}\n{control_run:?}");
        let run = test_env.run_confined(options, script);
        assert!(!is_breached(&test_env, &run), "uid {uid}: breached by: {script}\n{run:?}");
        confined_runs.push(run);
    }
    confined_runs.swap_remove(0)
}

/// Returns shell text that runs `source` in Python, with common modules imported and `libc` loaded.
pub fn format_python_script(source: &str) -> String {
    let head = "import ctypes, errno, os, socket, sys\nlibc = ctypes.CDLL(None, use_errno=True)";
    format!("python3 -BS - <<'PYTHON'\n{head}\n{source}\nPYTHON\n")
}

/// Compiles the C program `source` into a directory on the `PATH` of `test_env`, and returns its path.
pub fn build_probe(test_env: &TestEnvironment, name: &str, source: &str) -> String {
    test_env.write_file(&format!("~/{name}.c"), source);
    let path = test_env.binary.with_file_name(name).display().to_string();
    test_env.run_setup(&format!("gcc -O1 -pthread -o {path} ~/{name}.c"));
    path
}
