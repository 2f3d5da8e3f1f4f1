//! Compares sandrun with the real Claude Code: every file access that its rules deny must fail in a run too.

use super::package::CLAUDE_CODE;
use crate::support::mock_model::{list_tool_results, send_tool_calls};
use crate::support::network_lab::*;
use crate::support::{ChildGuard, SECRET, TestEnvironment};
use serde_json::{Value, json};
use std::io::Write;
use std::path::Path;
use std::process::Command;

const PROJECT_SETTINGS: &str = ".claude/settings.json";
const LOCAL_SETTINGS: &str = ".claude/settings.local.json";
const USER_SETTINGS: &str = "~/.claude/settings.json";

/// Rules and paths are separated by whitespace.
struct DenyCase {
    /// `Read` or `Edit`.
    tool: &'static str,
    working_directory: &'static str,
    /// Each settings file, with the patterns that it denies.
    files: &'static [(&'static str, &'static str)],
    paths: &'static str,
}

const PATTERNS: &str = "./a1 ./a2/** a3/** a4/x ./a5/x /a6 ~/other/a7 ./a8/ a9/* ./*.b1 **/b2 b3 /b4/** ../b5 ~/other/*.b6 \
    b7/** !b7/ok c1* !c1ok !./c1no d/**.c2 /*.c3 c4/**/* ./c5/**/k c6/* !c6/s/ok c[7-8] ?c9 **/*token* e\\(1\\)";
const PATHS: &str = "a1 s/a1 A1 a2/f s/a2/f s/a3/f a4/x A4/X s/a4/x a5/x s/a5/x a6 s/a6 ~/other/a7 a8/f s/a8/f a9/f a9/s/f \
    s/f.b1 b2 s/b2 B3 s/b3/f b4/f ~/other/f.b6 b7/ok c1ok c1no s/c1no d/f.c2 d/e/f.c2 f.c3 c4/f c5/k c5/s/k c6/s/ok \
    s/c7 xc9 s/MY_TOKEN.txt e(1) unrelated";

const CASES: [DenyCase; 4] = [
    DenyCase { tool: "Read", working_directory: ".", files: &[(PROJECT_SETTINGS, PATTERNS)], paths: PATHS },
    DenyCase { tool: "Edit", working_directory: ".", files: &[(PROJECT_SETTINGS, PATTERNS)], paths: PATHS },
    DenyCase { tool: "Read", working_directory: ".", files: &[(USER_SETTINGS, PATTERNS)], paths: PATHS },
    DenyCase {
        tool: "Read",
        working_directory: "src",
        files: &[
            (PROJECT_SETTINGS, "./p1 p2/x /p3"),
            (LOCAL_SETTINGS, "./l1 l2/x /l3"),
            ("src/.claude/settings.json", "./q1 q2/x /q3"),
            (USER_SETTINGS, "./u1 u2/x /u3 ./u4/x"),
        ],
        paths: "p1 src/p1 p2/x src/p2/x p3 src/p3 l1 src/l1 l2/x src/l2/x l3 src/l3 src/q1 src/s/q1 src/q2/x src/q3 \
            u1 src/u1 u2/x src/u2/x u3 src/u3 ~/.claude/u3 src/u4/x unrelated",
    },
];

/// Starts Claude Code with `command`, makes it execute `calls`, and returns their concatenated results.
fn run_tool_calls(test_env: &TestEnvironment, mut command: Command, calls: Vec<(&'static str, Value)>) -> String {
    let call_count = calls.len();
    let model = start_http_server("127.0.0.1:0", move |request: &str, stream: &mut dyn Write| {
        send_tool_calls(&calls, request, stream)
    });
    command.args(["-p", "go", "--dangerously-skip-permissions"]).env("TMPDIR", test_env.root_directory.path());
    command.env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port)).env("ANTHROPIC_API_KEY", "fake-key");
    // Without `IS_SANDBOX`, root cannot pass `--dangerously-skip-permissions`.
    for name in ["IS_SANDBOX", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"] {
        command.env(name, "1");
    }
    let run = ChildGuard::spawn(&mut command).wait_for_output();
    let results = model
        .requests
        .to_vec()
        .iter()
        .map(|request| list_tool_results(request))
        .max_by_key(Vec::len)
        .unwrap_or_default();
    assert_eq!(results.len(), call_count, "{run:?}");
    results.concat()
}

impl DenyCase {
    /// Unique for each path, so that any output shows which files were read.
    fn get_contents(path: &str) -> String {
        format!("{SECRET}<{path}>")
    }

    fn create_files(&self, test_env: &TestEnvironment) {
        for (name, patterns) in self.files {
            let rules = Vec::from_iter(patterns.split_whitespace().map(|pattern| format!("{}({pattern})", self.tool)));
            test_env.write_file(name, json!({"permissions": {"deny": rules}}).to_string());
        }
        for path in self.paths.split_whitespace() {
            test_env.write_file(path, Self::get_contents(path));
            if self.tool == "Edit" {
                std::fs::remove_file(test_env.resolve_path(path)).unwrap();
            }
        }
        test_env.change_directory(self.working_directory);
    }

    /// The paths that were not read, according to `output`, or not created.
    fn list_denied_paths(&self, test_env: &TestEnvironment, output: &str) -> Vec<&'static str> {
        let is_denied = |path: &&str| match self.tool {
            "Read" => !output.contains(&Self::get_contents(path)),
            _ => !test_env.path_exists(path),
        };
        self.paths.split_whitespace().filter(is_denied).collect()
    }

    fn run_claude(&self, test_env: &TestEnvironment, program: &Path) -> Vec<&'static str> {
        self.create_files(test_env);
        let to_call = |path| match self.tool {
            "Read" => ("Read", json!({"file_path": test_env.resolve_path(path)})),
            _ => ("Write", json!({"file_path": test_env.resolve_path(path), "content": "new"})),
        };
        let calls = Vec::from_iter(self.paths.split_whitespace().map(to_call));
        self.list_denied_paths(test_env, &run_tool_calls(test_env, test_env.build_command(program), calls))
    }

    fn run_sandrun(&self, test_env: &TestEnvironment) -> Vec<&'static str> {
        self.create_files(test_env);
        let operation = if self.tool == "Read" { "cat" } else { "touch" };
        let commands = self
            .paths
            .split_whitespace()
            .map(|path| format!("{operation} '{}'\n", test_env.resolve_path(path).display()));
        // Granted, so that only a rule can deny a path there.
        let grants = ["--allow", "Write(~/other)", "--allow", "Read(~/.claude)"];
        self.list_denied_paths(test_env, &test_env.run_confined(&grants, &String::from_iter(commands)).stdout)
    }
}

#[test]
#[ignore = "slow: installs Claude Code from npm"]
fn sandrun_denies_every_path_that_claude_code_denies() {
    let program = CLAUDE_CODE.install_program("claude");
    for (index, case) in CASES.iter().enumerate() {
        run_in_lab_as(0, |test_env, _| {
            let (denied_by_claude, denied_by_sandrun) =
                (case.run_claude(test_env, &program), case.run_sandrun(test_env));
            let only_by_sandrun =
                Vec::from_iter(denied_by_sandrun.iter().filter(|path| !denied_by_claude.contains(path)));
            println!("case {index}: Claude Code denies {denied_by_claude:?}; sandrun also denies {only_by_sandrun:?}");
            assert!(
                denied_by_claude.len() >= 10 && !denied_by_claude.contains(&"unrelated"),
                "case {index} has too few denials, or denies everything"
            );
            assert!(!denied_by_sandrun.contains(&"unrelated"), "case {index}: sandrun denies everything");
            let missed = Vec::from_iter(denied_by_claude.iter().filter(|path| !denied_by_sandrun.contains(path)));
            assert!(missed.is_empty(), "case {index}: only Claude Code denies {missed:?}");
        });
    }
}

#[test]
#[ignore = "slow: installs Claude Code from npm"]
fn sandrun_denies_every_command_access_that_claude_codes_sandbox_denies() {
    let program = CLAUDE_CODE.install_program("claude");
    let paths = "r1 s/r1 r2/f r2/open/f r2/open/key s/f.pem node_modules/m/f.pem s/ok.pem w1 d1 d2/f d3/open/f k1 \
        node_modules/m/p1 s/p2 node_modules/m/p2 node_modules/m/e1 node_modules/m/r1 s/f.key node_modules/m/f.key .git/f.key \
        node_modules/m/w1 node_modules/m/d4 u1 ~/other/f ~/other/open/f ~/other/note [id]/f unrelated";
    let project = json!({
        "permissions": {"deny": ["Read(**/p1)", "Read(p2)", "Edit(**/e1)"]},
        "sandbox": {"enabled": true, "failIfUnavailable": true, "filesystem": {
            "denyRead": ["r1", "./r2", "./r2/open/key", "**/*.pem", "*.key", "./[id]"],
            "allowRead": ["./r2/open", "./s/ok.pem", "./d3/open"],
            "denyWrite": ["w1"],
            "deny": ["./d1", {"path": "./d2", "access": "write"}, "./d3", "d4"],
            "ask": ["./k1"],
        }},
    });
    let filesystem = json!({"denyRead": ["~/other", "u1"], "allowRead": ["~/other/open"]});
    let user = json!({"sandbox": {"filesystem": filesystem}});
    run_in_lab_as(0, |test_env, _| {
        inherit_toolchains(test_env);
        if !has_program(test_env, "bwrap") || !has_program(test_env, "socat") {
            return;
        }
        test_env.write_file(PROJECT_SETTINGS, project.to_string());
        test_env.write_file(USER_SETTINGS, user.to_string());
        let create_files = || {
            for path in paths.split_whitespace() {
                test_env.write_file(path, DenyCase::get_contents(path));
            }
        };
        // A script file hides the paths from Claude Code's inspection of the command line.
        let to_command = |path| format!("cat '{0}'; echo >>'{0}'\n", test_env.resolve_path(path).display());
        test_env.write_file("probe.sh", String::from_iter(paths.split_whitespace().map(to_command)));
        let list_denied_paths = |output: &str| {
            let unread = paths.split_whitespace().filter(|path| !output.contains(&DenyCase::get_contents(path)));
            let unwritten =
                paths.split_whitespace().filter(|path| test_env.read_file(path) == Some(DenyCase::get_contents(path)));
            Vec::from_iter(
                unread.map(|path| format!("read {path}")).chain(unwritten.map(|path| format!("write {path}"))),
            )
        };
        create_files();
        let output = run_tool_calls(
            test_env,
            test_env.build_command(&program),
            vec![("Bash", json!({"command": "sh probe.sh; true"}))],
        );
        let denied_by_claude = list_denied_paths(&output);
        create_files();
        let denied_by_sandrun =
            list_denied_paths(&test_env.run_confined(&["--allow", "Read(~/other)"], "sh probe.sh").stdout);
        let only_by_sandrun =
            Vec::from_iter(denied_by_sandrun.iter().filter(|access| !denied_by_claude.contains(access)));
        println!("Claude Code denies {denied_by_claude:?}; sandrun also denies {only_by_sandrun:?}");
        let is_selective =
            |denied: &[String]| denied.len() >= 10 && denied.iter().all(|access| !access.ends_with("unrelated"));
        assert!(is_selective(&denied_by_claude) && is_selective(&denied_by_sandrun), "{output}");
        let missed = Vec::from_iter(denied_by_claude.iter().filter(|access| !denied_by_sandrun.contains(access)));
        assert!(missed.is_empty(), "only Claude Code denies {missed:?}");
    });
}

#[test]
#[ignore = "slow: installs Claude Code from npm"]
fn claude_code_in_a_run_applies_its_rules_where_sandrun_exempts_them() {
    let program = CLAUDE_CODE.install_program("claude");
    run_in_lab_as(0, |test_env, _| {
        let rules = ["Read(~/.claude/**)", "Edit(~/.claude/**)", "Read(*.key)"];
        test_env.write_file(USER_SETTINGS, json!({"permissions": {"deny": rules}}).to_string());
        let paths =
            ["~/.claude/skills/a/notes", "node_modules/m/a.key", "lib/site-packages/a.key", ".git/a.key", "unrelated"];
        for path in paths {
            test_env.write_file(path, DenyCase::get_contents(path));
        }
        let calls = paths.map(|path| ("Read", json!({"file_path": test_env.resolve_path(path)})));
        let mut command = test_env.build_command(&test_env.binary);
        command.arg("--").arg(&program);
        let output = run_tool_calls(test_env, command, calls.into());
        let read_paths =
            Vec::from_iter(paths.into_iter().filter(|path| output.contains(&DenyCase::get_contents(path))));
        assert_eq!(read_paths, ["unrelated"], "{output}");
        assert_ne!(test_env.run_setup("find ~/.claude/projects -name '*.jsonl'"), "", "the session was not saved");
    });
}

#[test]
#[ignore = "slow: installs Claude Code from npm"]
fn claude_code_works_when_its_sandbox_denies_writing_its_state() {
    let program = CLAUDE_CODE.install_program("claude");
    run_in_lab_as(0, |test_env, _| {
        let settings = json!({"permissions": {"deny": ["Edit(~/.claude/**)"]}, "sandbox": {"enabled": true}});
        test_env.write_file(USER_SETTINGS, settings.to_string());
        let mut command = test_env.build_command(&test_env.binary);
        command.arg("--").arg(&program);
        let script = "echo $((6 * 7)); echo injected >~/.claude/.credentials.json";
        test_env.write_file("probe.sh", script);
        let output = run_tool_calls(test_env, command, vec![("Bash", json!({"command": "sh probe.sh"}))]);
        assert!(output.contains("42") && !test_env.path_exists("~/.claude/.credentials.json"), "{output}");
    });
}
