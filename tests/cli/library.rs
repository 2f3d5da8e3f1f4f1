//! The library: decisions and errors in this process, and confined commands through the example program.

use crate::support::*;
use sandrun::{Action, ConfigErrorKind, Error, Sandbox, Verdict};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const EXAMPLE_NAME: &str = "read_only_sub_agent";

static EXAMPLE_PATH: LazyLock<PathBuf> = LazyLock::new(build_example);

/// `cargo test` builds the examples, but `cargo test --test integration` does not.
fn build_example() -> PathBuf {
    let example_path = Path::new(env!("CARGO_BIN_EXE_sandrun")).with_file_name("examples").join(EXAMPLE_NAME);
    let mut find = Command::new("find");
    find.args(["src", "examples", "policies", "-type", "f", "-newer"]).arg(&example_path);
    let newer_sources = find.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    // The guest of scripts/test-vm has no cargo, and its copies of the sources have new timestamps.
    if example_path.exists() && (newer_sources.stdout.is_empty() || is_emulated()) {
        return example_path;
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--offline", "--example", EXAMPLE_NAME]).current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    // Cargo sets these for a test process. Build scripts that track them would otherwise run again.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    assert!(cargo.status().unwrap().success(), "cannot build the example {EXAMPLE_NAME}");
    example_path
}

fn run_example(test_env: &TestEnvironment, tasks: &[&str]) -> RunOutput {
    // The test user may lack access to the build directory.
    let program = test_env.binary.with_file_name(EXAMPLE_NAME);
    assert!(Command::new("cp").arg(&*EXAMPLE_PATH).arg(&program).status().unwrap().success());
    ChildGuard::spawn(test_env.build_command(program).args(tasks)).wait_for_output()
}

#[test]
fn a_multithreaded_program_decides_spawns_and_answers_approval_requests() {
    for_each_user(|test_env| {
        test_env.write_file("db/schema.sql", "tables");
        test_env.write_file("db/dump.sql", SECRET);
        let run = run_example(test_env, &["cat src/main.js", "cat .env", "cat db/*.sql", "echo started; touch new"]);
        let mut lines: Vec<_> = run.stdout.lines().collect();
        lines.sort_unstable();
        let expected = [
            r#"cat .env: exit status: 1, """#,
            r#"cat db/*.sql: exit status: 1, "tables""#,
            r#"cat src/main.js: exit status: 0, "one\n""#,
            "deny .env: Read(.env*) from --deny",
            r#"echo started; touch new: exit status: 1, "started\n""#,
        ];
        assert_eq!((lines, run.exit_code, test_env.path_exists("new")), (expected.into(), 0, false), "{run:?}");
    });
}

#[test]
fn debug_logging_starts_in_the_launcher_and_not_in_the_host_program() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.set_variable("SANDRUN_DEBUG", "1");
    assert_eq!(run_example(&test_env, &[]).stderr, "");
    assert!(run_example(&test_env, &["true"]).stderr.contains("started by process"));
}

#[test]
fn load_errors_can_be_matched_by_variant_and_kind() {
    let directory = tempfile::tempdir().unwrap();
    let error = Sandbox::builder(directory.path().join("missing")).load().unwrap_err();
    assert!(
        matches!(&error, Error::Directory { error, .. } if error.kind() == std::io::ErrorKind::NotFound),
        "{error:?}"
    );

    let builder = Sandbox::builder(directory.path());
    for (builder, expected_kind) in [
        (builder.clone().deny("./.env"), ConfigErrorKind::InvalidRule),
        (builder.clone().profile("missing"), ConfigErrorKind::UnknownName),
        (builder.clone().policy("missing.toml"), ConfigErrorKind::UnreadableFile),
    ] {
        let error = builder.load().unwrap_err();
        assert!(matches!(error, Error::Policy { kind, line: None, .. } if kind == expected_kind), "{error:?}");
    }

    std::fs::write(directory.path().join("sandrun.toml"), "\npermissions.deny = ['./.env']").unwrap();
    let error = builder.load().unwrap_err();
    assert!(
        matches!(&error, Error::Policy { file: Some(file), line: Some(2), .. } if file == "sandrun.toml"),
        "{error:?}"
    );
    assert!(error.to_string().starts_with("sandrun.toml:2: ") && error.to_string().contains("Read(./.env)"), "{error}");
}

#[test]
fn invalid_actions_and_a_missing_init_call_have_their_own_variants() {
    let directory = tempfile::tempdir().unwrap();
    let sandbox = Sandbox::builder(directory.path()).deny("Bash(git push *)").load().unwrap();
    assert_eq!(sandbox.decide(Action::Run("true; git push")).unwrap().verdict, Verdict::Deny);
    assert!(matches!(sandbox.decide(Action::Run("echo 'a")), Err(Error::InvalidCommandLine { .. })));
    assert!(matches!(sandbox.decide(Action::Net("https://example.test")), Err(Error::InvalidEndpoint { .. })));
    assert!(matches!(sandbox.command("true"), Err(Error::NotInitialized)));
}
