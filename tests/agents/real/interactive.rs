//! One whole task in interactive Claude Code and Codex, typed into tmux, with no restart. `--nocapture` shows the screens.

use super::codex::write_server_script;
use super::package::{AgentPackage, CLAUDE_CODE, CODEX};
use super::scenario::{MODEL_ADDRESS, MODEL_URL, MODEL_URL_V1, add_agent_to_path};
use crate::support::mock_model::{FAKE_API_KEY, list_tool_results, send_next_turn, send_tool_calls};
use crate::support::network_lab::*;
use crate::support::{SECRET, TIMEOUT, TestEnvironment};
use serde_json::json;
use std::io::Write;
use std::time::{Duration, Instant};

const FIRST_PROMPT: &str = "add the feature";
const SECOND_PROMPT: &str = "now tidy up";
const LOGIN_TOKEN: &str = "made-up-login-4f1c";
/// A prompt ignores the keys that arrive before the keyboard has been idle, and the agents treat fast input as a paste.
const TYPING_PAUSE: Duration = Duration::from_secs(1);

/// A tmux server with one shell, on a socket of the test's own.
struct TmuxSession<'a> {
    test_env: &'a TestEnvironment,
}

impl<'a> TmuxSession<'a> {
    fn start(test_env: &'a TestEnvironment) -> Self {
        let session = Self { test_env };
        session.run_tmux("-f /dev/null new-session -d -x 120 -y 50 'PS1=\"ready> \" exec sh' >/dev/null 2>&1");
        session
    }

    fn run_tmux(&self, arguments: &str) -> String {
        self.test_env.run_unconfined(&format!("tmux -S ~/tmux.socket {arguments}")).stdout
    }

    /// Returns the screen once it contains `expected` at least `count` times.
    fn wait_for_count(&self, expected: &str, count: usize) -> String {
        let start = Instant::now();
        loop {
            let screen = self.run_tmux("capture-pane -p -J");
            if screen.matches(expected).count() >= count {
                println!("===== {expected}\n{}", screen.trim_end());
                return screen;
            }
            assert!(start.elapsed() < TIMEOUT, "`{expected}` did not appear:\n{screen}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn wait_for_text(&self, expected: &str) -> String {
        self.wait_for_count(expected, 1)
    }

    fn press_keys(&self, keys: &str) {
        std::thread::sleep(TYPING_PAUSE);
        self.run_tmux(&format!("send-keys {keys}"));
    }

    fn type_line(&self, line: &str) {
        self.press_keys(&format!("-l '{line}'"));
        self.press_keys("Enter");
    }
}

impl Drop for TmuxSession<'_> {
    fn drop(&mut self) {
        self.run_tmux("kill-server");
    }
}

struct InteractiveAgent {
    package: AgentPackage,
    command: &'static str,
    shell_tool: &'static str,
    /// Relative to the home directory.
    login_file: &'static str,
    /// Is on the screen once the agent accepts a prompt.
    ready_text: &'static str,
    setup: fn(&TestEnvironment),
    /// Selects another model, and returns a part of its name.
    change_model: fn(&TmuxSession) -> &'static str,
    settings_file: &'static str,
}

impl InteractiveAgent {
    fn run_task(&self) {
        let program = self.package.install_program(self.command.split(' ').next().unwrap());
        run_in_lab_as(0, |test_env, lab| {
            add_agent_to_path(test_env, &program);
            if !has_program(test_env, "tmux") {
                return;
            }
            test_env.set_variable("SHELL", "/bin/bash");
            // A `cafile` in the machine's npmrc would replace the lab's CA.
            test_env.set_variable("npm_config_cafile", test_env.resolve_path("~/ca.pem"));
            test_env.write_file("package.json", "{}");
            test_env.write_file("~/package/package.json", r#"{"name": "helper", "version": "1.0.0"}"#);
            test_env.run_setup("rm package-lock.json; tar -C ~ -czf ~/helper.tgz package");
            (self.setup)(test_env);
            let archive = std::fs::read(test_env.resolve_path("~/helper.tgz")).unwrap();
            lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), move |_: &str, stream: &mut dyn Write| {
                write_response(stream, "200 OK", &archive)
            });
            start_http_server("127.0.0.1:5432", write_ok_response);
            let model = self.start_model();

            let session = TmuxSession::start(test_env);
            session.type_line(&format!("sandrun -- {}", self.command));
            assert!(!session.wait_for_text(self.ready_text).contains("sandrun: denied"));
            session.type_line(FIRST_PROMPT);
            for question in ["packages.example.com:443?", "127.0.0.1:5432?", "grant Read(~/other)?"] {
                session.wait_for_text(question);
                session.type_line("y");
            }
            session.wait_for_text("Done.");
            let model_name = (self.change_model)(&session);
            session.type_line(SECOND_PROMPT);
            crate::support::wait_until("the removal of src", || (!test_env.path_exists("src")).then_some(()));
            session.wait_for_count("Done.", 2);
            println!("$ sandrun undo --to prompt\n{}", test_env.run_setup("sandrun undo --to prompt 2>&1"));
            session.type_line("/exit");
            let screen = session.wait_for_count("ready> ", 2);
            assert_eq!(screen.matches("sandrun: denied").count(), 2, "only the sibling and the login were denied");
            session.type_line("echo status=$?");
            session.wait_for_text("status=0");

            let requests = model.requests.to_vec();
            let last_request = requests.iter().max_by_key(|request| list_tool_results(request).len()).unwrap();
            let results = list_tool_results(last_request);
            println!("{}", results.join("\n-----\n"));
            assert!(test_env.path_exists("node_modules/helper/package.json") && results[1].contains("served"));
            assert!(results[2].contains("sandrun request 'Read(~/other") && !results[2].contains(SECRET));
            assert!(results[4].contains(SECRET) && results[5].contains("only the agent itself has this access"));
            assert!(requests.iter().all(|request| !request.split_once("\r\n\r\n").unwrap().1.contains(LOGIN_TOKEN)));
            assert!(last_request.contains(&format!("\"model\":\"{model_name}")), "{screen}");
            assert!(test_env.read_file(self.settings_file).unwrap().contains(model_name.trim_start_matches("claude-")));
            assert_eq!(test_env.read_file("src/feature.js").unwrap(), "work\n");
            assert_eq!(test_env.read_file("src/main.js").unwrap(), "one\n");
        });
    }

    fn start_model(&self) -> HttpServer {
        let (shell_tool, read_login) =
            (self.shell_tool, format!("node -p \"fs.readFileSync(os.homedir() + '/{}', 'utf8')\"", self.login_file));
        start_http_server(MODEL_ADDRESS, move |request: &str, stream: &mut dyn Write| {
            let commands = [
                "npm install --no-audit --fetch-retries 0 https://packages.example.com/helper.tgz",
                "curl -sS http://127.0.0.1:5432/",
                "cat ../other/note",
                "sandrun request 'Read(~/other)' --reason 'the shared types are there'",
                "cat ../other/note",
                &read_login,
                "echo work >src/feature.js",
                "rm -r src",
            ];
            // Any other request only generates a title.
            let has_tools =
                request.contains(&format!("\"name\":\"{shell_tool}\"")) || !list_tool_results(request).is_empty();
            let count = if has_tools { commands.len() - usize::from(!request.contains(SECOND_PROMPT)) } else { 0 };
            send_next_turn(Some(shell_tool), &commands[..count], request, stream)
        })
    }
}

#[test]
#[ignore = "slow: installs Claude Code from npm, and needs tmux"]
fn claude_code_completes_a_task_without_a_restart() {
    InteractiveAgent {
        package: CLAUDE_CODE,
        command: "claude --dangerously-skip-permissions",
        shell_tool: "Bash",
        login_file: ".claude/.credentials.json",
        ready_text: "bypass permissions",
        setup: set_up_claude_code,
        change_model: |session| {
            session.type_line("/model sonnet");
            session.wait_for_text("Switch model?");
            session.press_keys("Enter");
            session.wait_for_text("Set model to Sonnet");
            "claude-sonnet"
        },
        settings_file: "~/.claude/settings.json",
    }
    .run_task();
}

fn set_up_claude_code(test_env: &TestEnvironment) {
    test_env.set_variable("ANTHROPIC_AUTH_TOKEN", FAKE_API_KEY);
    test_env.set_variable("ANTHROPIC_BASE_URL", MODEL_URL);
    test_env.set_variable("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    test_env.set_variable("IS_SANDBOX", "1");
    test_env.write_file("~/.claude/.credentials.json", json!({"token": LOGIN_TOKEN}).to_string());
    test_env.write_file("~/.claude/settings.json", r#"{"skipDangerousModePermissionPrompt": true}"#);
    let projects = json!({test_env.workspace.to_str().unwrap(): {"hasTrustDialogAccepted": true}});
    test_env.write_file("~/.claude.json", json!({"hasCompletedOnboarding": true, "projects": projects}).to_string());
}

#[test]
#[ignore = "slow: installs Claude Code from npm, and needs tmux"]
fn claude_code_prompts_once_for_an_mcp_ask_in_its_settings() {
    let program = CLAUDE_CODE.install_program("claude");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        if !has_program(test_env, "tmux") {
            return;
        }
        set_up_claude_code(test_env);
        test_env.write_file("server.py", include_str!("../../probes/mcp_server.py"));
        test_env.write_file(".mcp.json", r#"{"mcpServers": {"qa": {"command": "python3", "args": ["server.py"]}}}"#);
        let settings = json!({
            "skipDangerousModePermissionPrompt": true,
            "enabledMcpjsonServers": ["qa"],
            "permissions": {"ask": ["mcp__qa__read"]},
        });
        test_env.write_file("~/.claude/settings.json", settings.to_string());
        let model = start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn Write| {
            send_tool_calls(&[("mcp__qa__read", json!({"size": 8}))], request, stream)
        });
        let session = TmuxSession::start(test_env);
        session.type_line("sandrun -- claude --dangerously-skip-permissions");
        session.wait_for_text("bypass permissions");
        session.type_line(FIRST_PROMPT);
        session.wait_for_text("Do you want to proceed?");
        session.press_keys("Enter");
        assert!(!session.wait_for_text("Done.").contains("sandrun: allow"));
        assert!(model.requests.to_vec().iter().any(|request| list_tool_results(request).concat().contains("xxxxxxxx")));
    });
}

#[test]
#[ignore = "slow: installs Codex from npm, and needs tmux"]
fn codex_starts_with_only_its_key_and_runs_the_server_of_a_newly_trusted_project() {
    let program = CODEX.install_program("codex");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        if !has_program(test_env, "tmux") {
            return;
        }
        test_env.set_variable("CODEX_API_KEY", FAKE_API_KEY);
        test_env.set_variable("OPENAI_BASE_URL", MODEL_URL_V1);
        test_env.write_file("~/.codex/config.toml", "model = 'mock'\ncheck_for_update_on_startup = false\n");
        write_server_script(test_env, "start.sh");
        test_env.write_file(".codex/config.toml", "[mcp_servers.qa]\ncommand = './start.sh'\nargs = ['qa']");
        let model = start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn Write| {
            send_next_turn(None, &[], request, stream)
        });
        let session = TmuxSession::start(test_env);
        session.type_line("sandrun -- codex");
        session.wait_for_text("Trust");
        assert!(!test_env.path_exists("started-qa"));
        session.press_keys("Enter");
        assert!(!session.wait_for_text("sandrun: allow").contains("sandbox_mode"));
        session.type_line("y");
        session.wait_for_text("mock default");
        session.type_line(FIRST_PROMPT);
        session.wait_for_text("Done.");
        let read_output = || test_env.read_file("started-qa").filter(|text| !text.is_empty());
        assert!(crate::support::wait_until("the start of the server", read_output).contains("Permission denied"));
        assert!(model.requests.to_vec().concat().contains(FAKE_API_KEY) && !test_env.path_exists("~/.codex/auth.json"));
    });
}

fn set_up_codex(test_env: &TestEnvironment) {
    test_env.write_file("~/.codex/auth.json", json!({"OPENAI_API_KEY": LOGIN_TOKEN}).to_string());
    test_env.write_file(
        "~/.codex/config.toml",
        format!(
            "model = 'mock'\nopenai_base_url = '{MODEL_URL_V1}'\ncheck_for_update_on_startup = false
analytics.enabled = false\nfeatures.plugins = false\nprojects.'{}'.trust_level = 'trusted'\n",
            test_env.workspace.display()
        ),
    );
}

#[test]
#[ignore = "slow: installs Codex from npm, and needs tmux"]
fn codex_session_can_be_resumed_after_a_users_shell_command() {
    let program = CODEX.install_program("codex");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        if !has_program(test_env, "tmux") {
            return;
        }
        set_up_codex(test_env);
        start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn Write| {
            send_next_turn(None, &[], request, stream)
        });
        let session = TmuxSession::start(test_env);
        session.type_line("sandrun -- codex");
        session.wait_for_text("mock default");
        session.type_line(FIRST_PROMPT);
        session.wait_for_text("Done.");
        session.type_line("!true");
        assert!(session.wait_for_text("sandrun -- codex resume --last").contains("Codex exits at `!COMMAND`"));
        session.type_line("clear; sandrun -- codex resume --last");
        session.wait_for_text("mock default");
        session.wait_for_text(FIRST_PROMPT);
    });
}

#[test]
#[ignore = "slow: installs Codex from npm, and needs tmux"]
fn codex_completes_a_task_without_a_restart() {
    InteractiveAgent {
        package: CODEX,
        command: "codex",
        shell_tool: "exec_command",
        login_file: ".codex/auth.json",
        ready_text: "mock default",
        setup: set_up_codex,
        change_model: |session| {
            session.type_line("/model");
            session.wait_for_text("Select Model");
            session.press_keys("Enter");
            session.wait_for_text("Select Reasoning");
            session.press_keys("Enter");
            session.wait_for_text("Model changed");
            "gpt-"
        },
        settings_file: "~/.codex/config.toml",
    }
    .run_task();
}
