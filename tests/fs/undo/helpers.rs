//! Snapshots of a tree, and shorthands for the subcommands.

use crate::support::*;
use sandrun::internals::sys::get_xattr;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct FileSnapshot {
    mode: u32,
    contents: Option<Vec<u8>>,
    modification_time: Option<(i64, i64)>,
    attribute: Option<Vec<u8>>,
}

pub type TreeSnapshot = BTreeMap<PathBuf, FileSnapshot>;

/// Includes the git directory, apart from its objects.
pub fn take_snapshot(root: &Path) -> TreeSnapshot {
    let mut snapshot = TreeSnapshot::new();
    let mut pending_paths = vec![root.to_owned()];
    while let Some(path) = pending_paths.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_dir() && !path.ends_with(".git/objects") {
            pending_paths.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        }
        let target = path.read_link().ok().map(|target| target.into_os_string().into_encoded_bytes());
        let file = FileSnapshot {
            mode: metadata.mode(),
            contents: if metadata.is_file() { std::fs::read(&path).ok() } else { target },
            modification_time: metadata.is_file().then(|| (metadata.mtime(), metadata.mtime_nsec())),
            attribute: get_xattr(&path, c"user.key").ok().filter(|_| !metadata.is_symlink()),
        };
        snapshot.insert(path, file);
    }
    snapshot
}

#[track_caller]
pub fn assert_tree(root: &Path, expected: &TreeSnapshot, description: &str) {
    let actual = take_snapshot(root);
    if let Some(path) = actual.keys().chain(expected.keys()).find(|path| actual.get(*path) != expected.get(*path)) {
        let [actual, expected] =
            [&actual, expected].map(|snapshot| format!("{:.300}", format!("{:?}", snapshot.get(path))));
        panic!("{description}: {path:?} is\n{actual}, expected\n{expected}");
    }
}

/// Runs sandrun with the words of `arguments`.
#[track_caller]
pub fn run_expecting(test_env: &TestEnvironment, arguments: &str, exit_code: i32) -> RunOutput {
    let run = test_env.run_cli(&Vec::from_iter(arguments.split(' ')));
    assert_eq!(run.exit_code, exit_code, "uid {}: {arguments}: {run:?}", test_env.uid);
    run
}

/// Asserts that `script` changes the workspace, and that `undo` then restores it.
#[track_caller]
pub fn assert_undone(test_env: &TestEnvironment, options: &[&str], script: &str) {
    let original = take_snapshot(&test_env.workspace);
    test_env.run_confined_ok(options, script);
    assert!(take_snapshot(&test_env.workspace) != original, "no change: {script}");
    run_expecting(test_env, "undo", 0);
    assert_tree(&test_env.workspace, &original, script);
}

/// Each change of the last run, as `STATUS PATH`.
pub fn list_changes(test_env: &TestEnvironment) -> Vec<String> {
    let changes = test_env.run_cli_json(&["changes"]);
    let format_change =
        |change: &serde_json::Value| ["status", "path"].map(|key| change[key].as_str().unwrap()).join(" ");
    changes.as_array().unwrap().iter().map(format_change).collect()
}

/// The directories that have a journal.
pub fn list_run_directories(test_env: &TestEnvironment) -> Vec<PathBuf> {
    let list_paths = |path: PathBuf| path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let entries = list_paths(test_env.home.join(".local/state/sandrun/undo")).flat_map(list_paths);
    entries.filter(|path| path.join("journal").exists()).collect()
}

pub fn write_user_policy(test_env: &TestEnvironment, text: &str) {
    test_env.write_file("~/.config/sandrun/policy.toml", text);
}

/// Starts `script`, and returns when it has finished. The run stays live, and continues with `remainder` after a line.
pub fn start_and_pause(test_env: &TestEnvironment, script: &str, remainder: &str) -> ChildGuard {
    let mut run = test_env.start_confined(&[], &format!("set -e\n{script}\necho paused\nread line\n{remainder}"));
    assert_eq!(run.read_line(), "paused");
    run
}

pub fn resume_and_wait(mut run: ChildGuard) {
    run.write_line("");
    let output = run.wait_for_output();
    assert_eq!(output.exit_code, 0, "{output:?}");
}
