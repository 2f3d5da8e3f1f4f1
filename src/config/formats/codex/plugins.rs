//! The MCP servers of Codex's installed plugins. Codex has no key that moves one to another environment, but a server
//! of the same name in its configuration replaces it.

use super::config::{CodexConfig, ConfigValue};
use super::stdio_server::{ServerOrigin, StdioServer};
use crate::config::preset::tool_config::PLUGIN_DATA_VARIABLE;
use crate::sys::paths::read_bounded_file;
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use toml_edit::{Array, InlineTable};

const MANIFEST_PATHS: [&str; 3] =
    [".codex-plugin/plugin.json", ".claude-plugin/plugin.json", ".cursor-plugin/plugin.json"];
/// The prefix of `$schema` in a manifest of the Agent Plugins format.
const AGENT_PLUGINS_SCHEMA: &str = "https://agent-plugins.org/schemas/";

/// Only these keys are copied, because Codex rejects an unknown key in `-c`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ServerEntry {
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    env_vars: Vec<String>,
    cwd: Option<String>,
    environment_id: Option<String>,
    enabled: Option<bool>,
    enabled_tools: Option<Vec<String>>,
    disabled_tools: Option<Vec<String>>,
    startup_timeout_sec: Option<f64>,
    tool_timeout_sec: Option<f64>,
    default_tools_approval_mode: Option<String>,
    tools: BTreeMap<String, ToolEntry>,
}

#[derive(Deserialize)]
struct ToolEntry {
    approval_mode: Option<String>,
}

/// Returns the servers of the plugins that `config` enables, by name. A remote or disabled server is `None`.
pub(super) fn read_plugin_servers(
    config: &CodexConfig,
    codex_home: &Path,
    cache_directory: &Path,
) -> BTreeMap<String, Option<StdioServer>> {
    let plugins = config.get_table(&["plugins"]);
    let mut servers = BTreeMap::new();
    for id in BTreeSet::from_iter(plugins.iter_values().map(|(path, _)| &path[0])) {
        let Some((plugin_name, marketplace)) = id.rsplit_once('@') else { continue };
        let is_file_name = |name: &str| Path::new(name).file_name() == Some(name.as_ref());
        let is_enabled = plugins.find_boolean(&[id, "enabled"], false).is_none();
        if !is_enabled || !is_file_name(plugin_name) || !is_file_name(marketplace) {
            continue;
        }
        let Some(root) = find_active_version(&codex_home.join("plugins/cache").join(marketplace).join(plugin_name))
        else {
            continue;
        };
        for (name, entry) in read_entries(&root, &cache_directory.join("codex-plugins").join(id)) {
            let server = entry.into_server(&name, &root, &plugins.get_table(&[id, "mcp_servers", &name]));
            servers.entry(name).or_insert(server);
        }
    }
    servers
}

/// Returns the subdirectory `local`, or else the one with the highest version.
fn find_active_version(plugin_directory: &Path) -> Option<PathBuf> {
    let entries = plugin_directory.read_dir().ok()?.flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()));
    let active_entry = directories.max_by_key(|entry| {
        let version = entry.file_name().to_string_lossy().into_owned();
        let release = version.split(['-', '+']).next().unwrap_or_default();
        let numbers = Vec::from_iter(release.split('.').map(|number| number.parse::<u64>().ok()));
        (version == "local", numbers, !version.contains('-'), version)
    });
    Some(active_entry?.path())
}

/// Codex skips a file or an entry that is invalid.
fn read_entries(root: &Path, data_directory: &Path) -> Vec<(String, ServerEntry)> {
    let read_json = |path: &str| serde_json::from_slice::<Value>(&read_bounded_file(&root.join(path)).ok()??).ok();
    let is_agent_plugin = read_json("plugin.json")
        .is_some_and(|manifest| manifest["$schema"].as_str().is_some_and(|url| url.starts_with(AGENT_PLUGINS_SCHEMA)));
    let document = if is_agent_plugin {
        read_json("mcp.json")
    } else {
        MANIFEST_PATHS.into_iter().find_map(read_json).and_then(|manifest| match manifest.get("mcpServers") {
            Some(Value::String(path)) => read_json(path),
            Some(servers @ Value::Object(_)) => Some(servers.clone()),
            _ => read_json(".mcp.json"),
        })
    };
    let document = document.unwrap_or_default();
    let values = document.get("mcpServers").unwrap_or(&document).as_object().into_iter().flatten();
    let mut entries =
        Vec::from_iter(values.filter_map(|(name, value)| Some((name.clone(), ServerEntry::deserialize(value).ok()?))));
    if is_agent_plugin {
        entries.iter_mut().for_each(|(_, entry)| entry.expand_directories(root, data_directory));
    }
    entries
}

impl ServerEntry {
    /// Applies the variables and the defaults of the Agent Plugins format.
    fn expand_directories(&mut self, root: &Path, data_directory: &Path) {
        let variables = [("PLUGIN_ROOT", root), (PLUGIN_DATA_VARIABLE, data_directory)]
            .map(|(name, path)| (name.to_owned(), path.to_string_lossy().into_owned()));
        self.cwd.get_or_insert_default();
        for text in self.args.iter_mut().chain(self.env.values_mut()).chain(&mut self.cwd) {
            for (name, value) in &variables {
                *text = text.replace(&format!("${{{name}}}"), value);
            }
        }
        self.env.extend(variables);
        if let Some(command) = self.command.as_mut().filter(|command| command.starts_with("./")) {
            *command = root.join(&command).to_string_lossy().into();
        }
    }

    /// `user_settings` is the server's table under `plugins` in Codex's configuration.
    fn into_server(mut self, name: &str, root: &Path, user_settings: &CodexConfig) -> Option<StdioServer> {
        for (path, setting) in user_settings.iter_values() {
            match (Vec::from_iter(path.iter().map(String::as_str)).as_slice(), setting.value.clone()) {
                (["enabled"], ConfigValue::Boolean(value)) => self.enabled = Some(value),
                (["enabled_tools"], ConfigValue::List(tools)) => self.enabled_tools = Some(tools),
                (["disabled_tools"], ConfigValue::List(tools)) => self.disabled_tools = Some(tools),
                (["default_tools_approval_mode"], ConfigValue::Text(mode)) => {
                    self.default_tools_approval_mode = Some(mode)
                }
                (["tools", tool, "approval_mode"], ConfigValue::Text(mode)) => {
                    self.tools.insert(tool.to_string(), ToolEntry { approval_mode: Some(mode) });
                }
                _ => {}
            }
        }
        if self.enabled == Some(false) || self.environment_id.is_some_and(|id| id != "local") {
            return None;
        }
        let convert_list = |items: Vec<String>| toml_edit::Value::from(Array::from_iter(items));
        let tools = self.tools.into_iter().filter_map(|(tool, entry)| {
            Some((tool, InlineTable::from_iter([("approval_mode", entry.approval_mode?)])))
        });
        let settings = [
            ("args", Some(convert_list(self.args))),
            ("env", Some(InlineTable::from_iter(self.env).into())),
            ("env_vars", Some(convert_list(self.env_vars))),
            ("enabled_tools", self.enabled_tools.map(convert_list)),
            ("disabled_tools", self.disabled_tools.map(convert_list)),
            ("startup_timeout_sec", self.startup_timeout_sec.map(Into::into)),
            ("tool_timeout_sec", self.tool_timeout_sec.map(Into::into)),
            ("default_tools_approval_mode", self.default_tools_approval_mode.map(Into::into)),
            ("tools", Some(InlineTable::from_iter(tools).into())),
        ];
        Some(StdioServer {
            name: name.into(),
            command: self.command?,
            cwd: self.cwd.map(|cwd| root.join(cwd).to_string_lossy().into()),
            origin: ServerOrigin::Plugin(settings.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()),
        })
    }
}
