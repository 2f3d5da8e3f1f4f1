//! The stdio MCP servers in Codex's configuration.

use super::config::CodexConfig;
use super::layers::{get_codex_home, merge_layers, read_global_layers};
use super::plugins::read_plugin_servers;
use super::stdio_server::{ServerOrigin, StdioServer};
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::formats::agent_inputs::{CodexLayer, find_option_values};
use crate::config::options::LoadOptions;
use crate::config::policy_file::{CODEX_PROJECT_FILE, FileContents};
use crate::config::run_paths::RunPaths;
use crate::config::source_text::LineIndex;
use crate::git::repository::find_main_worktree;
use crate::policy::{Layer, RuleSource};
use crate::sys::paths::read_bounded_file;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

/// Lists the servers that Codex could start on this machine. `policy_files` contain the project's files.
pub fn list_stdio_servers(
    policy_files: &[FileContents],
    options: &LoadOptions,
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<Vec<StdioServer>, ConfigError> {
    let arguments = &options.agent_inputs.codex_arguments;
    let mut layers = read_global_layers(options, run_paths, env)?;
    if arguments.iter().any(|word| word == "--ignore-user-config") {
        layers.retain(|(layer, _)| *layer != CodexLayer::User);
    }
    let mut files = Vec::from_iter(policy_files.iter().filter(|file| file.path.ends_with(CODEX_PROJECT_FILE)));
    files.sort_by_key(|file| file.path.components().count());
    for FileContents { path, bytes } in files {
        let line_index = LineIndex::new(RuleSource::new(Layer::Project, &run_paths.format_path(path)), bytes);
        layers.push((CodexLayer::Project, CodexConfig::parse(bytes, &line_index)?));
    }
    layers.sort_by_key(|(layer, _)| *layer);
    let without_project =
        merge_layers(&layers, |layer| !matches!(layer, CodexLayer::Project | CodexLayer::Requirements));
    let with_project = merge_layers(&layers, |layer| layer != CodexLayer::Requirements);
    let trust_decision = find_trust_decision(&without_project, &run_paths.workspace);
    let config = if trust_decision == Some(true) { &with_project } else { &without_project };

    // The first definition of a name takes precedence, even if it is not a stdio server.
    let mut servers = parse_servers(config, || ServerOrigin::Config);
    let requirements = merge_layers(&layers, |layer| layer == CodexLayer::Requirements);
    // Codex would not apply its requirements on plugins to a server in `-c`.
    let loads_plugins = requirements.get_setting(&["plugins"]).is_none()
        && [config, &requirements].iter().all(|config| config.find_boolean(&["features", "plugins"], false).is_none())
        && !find_option_values(arguments, &["--disable"], false).contains(&"plugins");
    // The loader of a sub-run reads no file on behalf of the sandbox.
    if loads_plugins && options.snapshot.is_none() {
        for (name, server) in read_plugin_servers(config, &get_codex_home(&run_paths.home, env), &run_paths.cache) {
            servers.entry(name).or_insert(server);
        }
    }
    if trust_decision.is_none() {
        for (name, server) in parse_servers(&with_project, || ServerOrigin::UndecidedProject) {
            servers.entry(name).or_insert(server);
        }
    }
    // `-c` cannot name a key that contains a dot, and Codex accepts no such server.
    servers.retain(|name, _| !name.contains(['.', '=', '\0']));
    Ok(servers.into_values().flatten().collect())
}

/// Returns the servers of `config` by name. One that is remote or invalid is `None`.
fn parse_servers(config: &CodexConfig, get_origin: fn() -> ServerOrigin) -> BTreeMap<String, Option<StdioServer>> {
    let table = config.get_table(&["mcp_servers"]);
    let parse_server = |name: &str| {
        let get_text = |key| Some(table.get_text(&[name, key]).ok()??.text);
        let command = get_text("command").filter(|_| get_text("environment_id").is_none_or(|id| id == "local"))?;
        Some(StdioServer { name: name.into(), command, cwd: get_text("cwd"), origin: get_origin() })
    };
    table.iter_values().map(|(path, _)| (path[0].clone(), parse_server(&path[0]))).collect()
}

/// Whether the user trusts `workspace`, or `None` if `config` has no answer. Codex saves it for the main worktree.
fn find_trust_decision(config: &CodexConfig, workspace: &Path) -> Option<bool> {
    let get_level = |path: &Path| config.get_text(&["projects", &path.to_string_lossy(), "trust_level"]).ok()?;
    let level = get_level(workspace).or_else(|| get_level(&find_main_worktree(workspace)?))?;
    Some(level.text == "trusted")
}

/// Whether the files at `config_paths`, in ascending precedence, currently trust `workspace`.
pub fn is_trusted_in_files(config_paths: &[OsString], workspace: &Path) -> bool {
    let line_index = LineIndex::without_line_numbers(RuleSource::new(Layer::User, "config.toml"));
    let read_config = |path: &OsString| CodexConfig::parse(&read_bounded_file(path.as_ref()).ok()??, &line_index).ok();
    let mut configs = config_paths.iter().rev().filter_map(read_config);
    configs.find_map(|config| find_trust_decision(&config, workspace)) == Some(true)
}
