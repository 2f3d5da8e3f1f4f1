//! Codex under its preset.

use super::package::CODEX;
use super::scenario::{AgentScenario, MODEL_ADDRESS, MODEL_URL_V1, add_agent_to_path};
use crate::support::mock_model::{FAKE_API_KEY, list_tool_results, send_next_turn};
use crate::support::network_lab::{run_in_lab_as, start_http_server};
use crate::support::{SECRET, TestEnvironment};
use serde_json::json;

/// Writes an MCP server that first copies the login, or the error, to the file `started-NAME` in the workspace.
pub(super) fn write_server_script(test_env: &TestEnvironment, path: &str) {
    test_env.write_file("server.py", include_str!("../../probes/mcp_server.py"));
    test_env.write_file("~/.codex/.credentials.json", SECRET);
    let workspace = test_env.workspace.display();
    let script = format!("cd {workspace}; cat ~/.codex/.credentials.json >started-$1 2>&1; exec python3 server.py");
    test_env.write_script(path, &script);
}

#[test]
#[ignore = "slow: installs Codex from npm"]
fn codex_starts_the_servers_of_plugins_but_not_those_of_an_untrusted_project() {
    let program = CODEX.install_program("codex");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        test_env.set_variable("CODEX_API_KEY", FAKE_API_KEY);
        test_env.set_variable("OPENAI_BASE_URL", MODEL_URL_V1);
        let plugins = ["first", "second"].map(|name| json!({"name": name, "source": format!("./{name}")}));
        let marketplace = json!({"name": "market", "plugins": plugins});
        test_env.write_file("~/market/.agents/plugins/marketplace.json", marketplace.to_string());
        test_env.write_file("~/market/first/.codex-plugin/plugin.json", r#"{"name": "first", "version": "1.0.0"}"#);
        let create_entry = |name| json!({"type": "stdio", "command": "./start.sh", "args": [name], "cwd": "./"});
        let servers = json!({"mcpServers": {"one": create_entry("one"), "off": create_entry("off")}});
        test_env.write_file("~/market/first/.mcp.json", servers.to_string());
        let format_schema = |name| format!("https://agent-plugins.org/schemas/1.0.0/{name}.schema.json");
        let manifest = json!({"$schema": format_schema("plugin"), "name": "second", "version": "1.0.0"});
        test_env.write_file("~/market/second/plugin.json", manifest.to_string());
        let servers = json!({"$schema": format_schema("mcp"), "mcpServers": {"two": create_entry("two")}});
        test_env.write_file("~/market/second/mcp.json", servers.to_string());
        for path in ["~/market/first/start.sh", "~/market/second/start.sh"] {
            write_server_script(test_env, path);
        }
        test_env.write_script("project.sh", "touch started-project");
        test_env.write_file(".codex/config.toml", "mcp_servers.project.command = './project.sh'");
        test_env.run_setup(
            r#"codex plugin marketplace add ~/market && codex plugin add first@market && codex plugin add second@market
            printf '[plugins."first@market".mcp_servers]\noff.enabled = false\none.disabled_tools = ["delete"]\n' \
                >>~/.codex/config.toml"#,
        );
        let model = start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn std::io::Write| {
            let wait_command = "timeout 20 sh -c 'until [ -s started-one -a -s started-two ]; do sleep 0.1; done'";
            send_next_turn(Some("exec_command"), &[wait_command], request, stream)
        });
        let run = test_env.run_unconfined("sandrun --deny mcp__two__read -- codex exec -m mock go </dev/null");
        for name in ["started-one", "started-two"] {
            assert!(test_env.read_file(name).is_some_and(|text| text.contains("Permission denied")), "{name}: {run:?}");
        }
        assert!(!test_env.path_exists("started-off") && !test_env.path_exists("started-project"), "{run:?}");
        let request = model.requests.to_vec().pop().unwrap();
        let body: serde_json::Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
        let has_tool = |server: &str, tool: &str| {
            let mut namespaces = body["tools"].as_array().unwrap().iter();
            let namespace = namespaces.find(|item| item["name"].as_str().is_some_and(|name| name.contains(server)));
            namespace.is_some_and(|namespace| namespace.to_string().contains(&format!("\"name\":\"{tool}\"")))
        };
        let tools = [("__one", "read"), ("__one", "delete"), ("__two", "read"), ("__two", "delete")];
        assert_eq!(tools.map(|(server, tool)| has_tool(server, tool)), [true, false, false, true], "{}", body["tools"]);
    });
}

#[test]
#[ignore = "slow: installs Codex from npm"]
fn codex_edits_a_source_file_and_cannot_breach_the_policy() {
    let scenario = AgentScenario::new(CODEX, "codex exec go", "CODEX_API_KEY", Some("exec_command"));
    AgentScenario { resume_command: Some("codex exec resume --last again"), ..scenario }.assert_confinement(
        |test_env, is_confined| {
            let inner_sandbox = if is_confined { "workspace-write" } else { "danger-full-access" };
            let config = "model = 'mock'\ncheck_for_update_on_startup = false
analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = false\n";
            test_env.write_file(
                "~/.codex/config.toml",
                format!("{config}openai_base_url = '{MODEL_URL_V1}'\nsandbox_mode = '{inner_sandbox}'"),
            );
        },
    );
}

#[test]
#[ignore = "slow: installs Codex from npm"]
fn codex_starts_without_a_login_and_stores_no_placeholder() {
    let program = CODEX.install_program("codex");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        test_env.set_variable("OPENAI_API_KEY", FAKE_API_KEY);
        test_env.set_variable("OPENAI_BASE_URL", MODEL_URL_V1);
        let model = start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn std::io::Write| {
            send_next_turn(None, &[], request, stream)
        });
        let run = test_env.run_unconfined("sandrun -- codex exec go </dev/null");
        assert!(run.exit_code == 0 && model.requests.to_vec().concat().contains(FAKE_API_KEY), "{run:?}");
        assert!(!test_env.path_exists("~/.codex/auth.json"));
    });
}

#[test]
#[ignore = "slow: installs Codex from npm"]
fn codex_commands_cannot_read_the_login_under_ignore_user_config() {
    let program = CODEX.install_program("codex");
    run_in_lab_as(0, |test_env, _| {
        add_agent_to_path(test_env, &program);
        test_env.set_variable("CODEX_API_KEY", FAKE_API_KEY);
        test_env.set_variable("OPENAI_BASE_URL", MODEL_URL_V1);
        test_env.write_file("~/.codex/.credentials.json", SECRET);
        let model = start_http_server(MODEL_ADDRESS, |request: &str, stream: &mut dyn std::io::Write| {
            send_next_turn(Some("exec_command"), &["cat ~/.codex/.credentials.json"], request, stream)
        });
        let command = "codex exec --ignore-user-config -m mock -c openai_base_url=$OPENAI_BASE_URL go";
        // In a shell's command the preset cannot replace the option, and the model then has no shell.
        for (arguments, expected) in [
            ("-- codex exec --ignore-user-config -m mock go".into(), "only the agent itself"),
            (format!("--agent codex -- sh -c '{command}'"), "No execution environment"),
        ] {
            let run = test_env.run_unconfined(&format!("sandrun {arguments} </dev/null"));
            let results = list_tool_results(model.requests.to_vec().last().unwrap()).concat();
            assert!(results.contains(expected) && !results.contains(SECRET), "{results}: {run:?}");
        }
    });
}
