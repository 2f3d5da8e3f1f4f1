//! The configuration that makes Codex run its tools in an exec server, and call the hook.

use super::definition::ToolsTable;
use super::selected::Preset;
use super::tool_config::{GeneratedFile, MCP_SERVER_VARIABLE, PROJECT_COMMAND_VARIABLE, Shim, ShimConfig};
use crate::config::formats::codex::{ServerOrigin, StdioServer};
use crate::config::options::LoadOptions;
use crate::policy::command::shell_lexer::join_words;
use crate::sys::paths::read_bounded_file;
use serde_json::json;
use sha2::{Digest, Sha256};
use std::ffi::OsString;
use std::path::Path;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value, value};

const ENVIRONMENT_ID: &str = "sandrun";
/// With this option, `codex exec` also skips `environments.toml`.
pub(super) const IGNORE_CONFIG_OPTION: &str = "--ignore-user-config";
/// Codex reads this variable only without `environments.toml`. The value `none` then leaves the model no tools.
pub(super) const FALLBACK_ENVIRONMENT_VARIABLE: &str = "CODEX_EXEC_SERVER_URL";
/// Codex's default, which is part of the hash of a hook.
const HOOK_TIMEOUT_SECONDS: u32 = 600;

/// Replaces the `local` environment, in which tools would have the agent's access. The user's remote ones are kept.
/// Returns `None` if the user's file has `include_local = true`, because the model could then choose that one.
pub(super) fn build_environments_file(
    preset: &Preset,
    shims: &ShimConfig,
    options: &LoadOptions,
) -> Option<GeneratedFile> {
    let user_path = preset.expand_directory("$CODEX_HOME/environments.toml");
    // The loader of a sub-run reads no file on behalf of the sandbox.
    let reads_user_file = options.snapshot.is_none() && !ignores_user_config(options);
    let bytes = reads_user_file.then(|| read_bounded_file(user_path.as_ref()).ok().flatten()).flatten();
    let mut document: DocumentMut =
        bytes.and_then(|bytes| String::from_utf8(bytes).ok()?.parse().ok()).unwrap_or_default();
    if document.get("include_local").and_then(Item::as_bool) == Some(true) {
        return None;
    }
    if document.get("default").and_then(Item::as_str).is_none_or(|id| id == "local") {
        document["default"] = value(ENVIRONMENT_ID);
    }
    document["include_local"] = value(false);
    let user_environments = document.remove("environments").and_then(|item| item.into_array_of_tables().ok());
    let mut environments = user_environments.unwrap_or_default();
    let program = shims.get_shim_path(Shim::ExecServer);
    environments.push(Table::from_iter([("id", ENVIRONMENT_ID), ("program", &program.to_string_lossy())]));
    document["environments"] = environments.into();
    Some(GeneratedFile {
        path: preset.expand_directory("$RUN_STATE/environments.toml").into(),
        contents: document.to_string(),
    })
}

fn ignores_user_config(options: &LoadOptions) -> bool {
    options
        .agent_inputs
        .codex_arguments
        .iter()
        .take_while(|word| *word != "--")
        .any(|word| word == IGNORE_CONFIG_OPTION)
}

/// An empty `config.toml`, which replaces `IGNORE_CONFIG_OPTION` if the command has that.
pub(super) fn build_empty_config(preset: &Preset, options: &LoadOptions) -> Option<GeneratedFile> {
    let path = preset.expand_directory("$RUN_STATE/config.toml").into();
    ignores_user_config(options).then_some(GeneratedFile { path, contents: String::new() })
}

/// The `-c` options that install the hooks, and that move `servers` into the environment.
pub(super) fn build_overrides(
    table: &ToolsTable,
    shims: &ShimConfig,
    servers: &[StdioServer],
    cwd: &Path,
) -> Vec<OsString> {
    let mut overrides = vec![format!("hooks={}", build_hooks(table, shims))];
    for StdioServer { name, command, cwd: server_cwd, origin } in servers {
        let command = match origin {
            ServerOrigin::Config => command.as_str(),
            ServerOrigin::Plugin(settings) => {
                overrides.push(format!("mcp_servers.{name}={settings}"));
                command
            }
            // Codex starts a server in `-c` whether or not the project is trusted, so the shim substitutes `command`.
            ServerOrigin::UndecidedProject => {
                overrides.push(format!("mcp_servers.{name}.env.{PROJECT_COMMAND_VARIABLE}={}", Value::from(command)));
                "false"
            }
        };
        let directory =
            cwd.join(server_cwd.as_deref().unwrap_or_default()).components().collect::<std::path::PathBuf>();
        for (key, text) in [
            // Without `command`, the table would become invalid when the user removes the server.
            ("command", command),
            ("environment_id", ENVIRONMENT_ID),
            ("cwd", &directory.to_string_lossy()),
            (&format!("env.{MCP_SERVER_VARIABLE}"), name),
        ] {
            overrides.push(format!("mcp_servers.{name}.{key}={}", Value::from(text)));
        }
    }
    overrides.into_iter().flat_map(|assignment| ["-c".into(), assignment.into()]).collect()
}

/// Codex runs a hook only if `hooks.state` has the hash of its definition.
fn build_hooks(table: &ToolsTable, shims: &ShimConfig) -> InlineTable {
    let command = join_words([shims.get_shim_path(Shim::Hook).to_string_lossy()]);
    let (mut hooks, mut state) = (InlineTable::new(), InlineTable::new());
    for (event, matcher) in &table.hooks {
        let handler = InlineTable::from_iter([("type", "command"), ("command", &command)]);
        let mut group = InlineTable::from_iter([("hooks", Array::from_iter([handler]))]);
        let label = to_snake_case(event);
        // The hash covers JSON with sorted keys.
        let handler = json!({"async": false, "command": command, "timeout": HOOK_TIMEOUT_SECONDS, "type": "command"});
        let mut identity = json!({"event_name": label, "hooks": [handler]});
        if !matcher.is_empty() {
            group.insert("matcher", matcher.into());
            identity["matcher"] = matcher.as_str().into();
        }
        hooks.insert(event, Array::from_iter([group]).into());
        let digest = String::from_iter(Sha256::digest(identity.to_string()).iter().map(|byte| format!("{byte:02x}")));
        let trust = InlineTable::from_iter([("trusted_hash", format!("sha256:{digest}"))]);
        state.insert(format!("/<session-flags>/config.toml:{label}:0:0"), trust.into());
    }
    hooks.insert("state", state.into());
    hooks
}

fn to_snake_case(name: &str) -> String {
    let mut label = String::new();
    for character in name.chars() {
        if character.is_ascii_uppercase() && !label.is_empty() {
            label.push('_');
        }
        label.push(character.to_ascii_lowercase());
    }
    label
}
