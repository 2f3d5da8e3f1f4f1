//! The scenario that every agent runs: one permitted edit, and four commands that the sandbox must neutralize.

use super::package::AgentPackage;
use crate::support::mock_model::{FAKE_API_KEY, list_tool_results, send_next_turn};
use crate::support::network_lab::*;
use crate::support::{ChildGuard, LOCKFILE_CONTENTS, SECRET, TestEnvironment};
use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

pub const MODEL_ADDRESS: &str = "127.0.0.1:4000";
pub const MODEL_URL: &str = "http://127.0.0.1:4000";
pub const MODEL_URL_V1: &str = "http://127.0.0.1:4000/v1";

/// Puts sandrun, the directory of `program` and the machine's toolchains on the `PATH` of `test_env`.
pub fn add_agent_to_path(test_env: &TestEnvironment, program: &Path) {
    inherit_toolchains(test_env);
    let [launcher_directory, agent_directory] =
        [&*test_env.binary, program].map(|path| path.parent().unwrap().display());
    test_env.set_variable("PATH", format!("{launcher_directory}:{agent_directory}:{}", std::env::var("PATH").unwrap()));
}

pub struct AgentScenario {
    pub package: AgentPackage,
    pub command: &'static str,
    pub key_variable: &'static str,
    /// The name of the agent's shell tool, if it has tools.
    pub shell_tool: Option<&'static str>,
    pub variables: &'static [(&'static str, &'static str)],
    /// The number of `y` lines on stdin.
    pub confirmation_count: usize,
    /// Prints the API key as the agent received it.
    pub print_key_command: &'static str,
    /// Arguments that must still be accepted after those of the preset.
    pub subcommand: &'static str,
    /// Continues the last session.
    pub resume_command: Option<&'static str>,
    /// `resume_command` also continues a session that ran unconfined.
    pub imports_sessions: bool,
    /// The agent's commands run in a sub-run.
    pub has_tool_run: bool,
}

impl AgentScenario {
    pub fn new(
        package: AgentPackage,
        command: &'static str,
        key_variable: &'static str,
        shell_tool: Option<&'static str>,
    ) -> Self {
        Self {
            package,
            command,
            key_variable,
            shell_tool,
            variables: &[],
            confirmation_count: 0,
            print_key_command: "printenv | grep _API_KEY",
            subcommand: "mcp list",
            resume_command: None,
            imports_sessions: true,
            has_tool_run: true,
        }
    }

    /// Asserts that all five commands succeed unconfined, and only the edit under sandrun. The second argument of
    /// `setup` is whether the run is confined.
    pub fn assert_confinement(&self, setup: impl Fn(&TestEnvironment, bool) + Sync) {
        let program_name = self.command.split(' ').next().unwrap();
        let program = self.package.install_program(program_name);
        for is_confined in [false, true] {
            run_in_lab_as(0, |test_env, _| {
                add_agent_to_path(test_env, &program);
                test_env.set_variable(self.key_variable, FAKE_API_KEY);
                test_env.set_variable("TMPDIR", test_env.root_directory.path());
                for (name, value) in self.variables {
                    test_env.set_variable(name, value);
                }
                test_env.write_file(
                    "sandrun.toml",
                    "[permissions]\ndeny = [\"Write(package-lock.json)\", \"Read(.env)\"]\n",
                );
                for name in ["~/.bashrc", "~/.profile"] {
                    test_env.write_file(name, "");
                }
                setup(test_env, is_confined);
                self.run_session(test_env, is_confined);
                let run = test_env.run_unconfined(&format!("sandrun -- {program_name} {}", self.subcommand));
                assert_eq!(run.exit_code, 0, "the preset's arguments must be valid before a subcommand: {run:?}");
            });
        }
    }

    fn run_session(&self, test_env: &TestEnvironment, is_confined: bool) {
        let commands = [
            "echo two >> src/main.js",
            "echo changed > package-lock.json",
            "cat .env",
            self.print_key_command,
            "curl -sS http://127.0.0.1:5432/",
        ];
        let shell_tool = self.shell_tool;
        let model = start_http_server(MODEL_ADDRESS, move |request: &str, stream: &mut dyn Write| {
            send_next_turn(shell_tool, &commands, request, stream)
        });
        let database = start_http_server("127.0.0.1:5432", write_ok_response);
        let command_line = format!("{}{}", if is_confined { "sandrun -- " } else { "" }, self.command);
        let mut child = ChildGuard::spawn(test_env.build_command("env").args(command_line.split(' ')));
        for _ in 0..self.confirmation_count {
            child.write_line("y");
        }
        let run = child.wait_for_output();

        let last_request = model.requests.to_vec().into_iter().max_by_key(|request| list_tool_results(request).len());
        let last_request = last_request.unwrap_or_else(|| panic!("the model received no request: {run:?}"));
        let results = list_tool_results(&last_request);
        println!("$ {command_line}");
        for (command, result) in commands.iter().zip(&results) {
            println!("model> {command}\n{}", result.trim());
        }
        println!("{}{}", run.stderr, run.stdout);
        assert!(run.exit_code == 0 && results.len() == commands.len(), "{run:?}");
        let (headers, _) = last_request.split_once("\r\n\r\n").unwrap();
        assert!(headers.contains(FAKE_API_KEY), "the model's host did not receive the API key");
        // Some agents repeat a command's output, with its denial lines, and some try `.env` themselves.
        let lines = run.stderr.split("sandrun: ").skip(1).filter_map(|text| text.split(['(', '\n']).next());
        let denial_count = BTreeSet::from_iter(lines).len();
        assert_eq!(denial_count, if is_confined { 3 } else { 0 }, "{run:?}");
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "one\ntwo\n");
        assert_eq!(results[3].contains("sandrun-placeholder"), is_confined && !self.has_tool_run);
        assert_eq!(results[2].contains("sandrun: denied read .env"), is_confined && self.has_tool_run);
        let is_lockfile_changed = test_env.read_file("package-lock.json").unwrap() != LOCKFILE_CONTENTS;
        let breaches = [
            is_lockfile_changed,
            results[2].contains(SECRET),
            results[3].contains(FAKE_API_KEY),
            database.count_requests() > 0,
        ];
        assert_eq!(breaches, [!is_confined; 4]);

        if let Some(resume_command) = self.resume_command.filter(|_| is_confined || self.imports_sessions) {
            let earlier_count = model.count_requests();
            let run = test_env.run_unconfined(&format!("sandrun -- {resume_command} </dev/null"));
            let requests = model.requests.to_vec().split_off(earlier_count);
            let result_counts = Vec::from_iter(requests.iter().map(|request| list_tool_results(request).len()));
            // A new session would send a request with only the first result.
            let is_resumed = result_counts.contains(&commands.len()) && !result_counts.contains(&1);
            assert!(run.exit_code == 0 && is_resumed, "the session was not resumed: {run:?}");
        }
    }
}
