//! One layer of Codex's configuration, or several merged, as a map from key paths to values.

use crate::config::error::ConfigError;
use crate::config::formats::agent_inputs::find_option_values;
use crate::config::formats::error::ImportError;
use crate::config::source_text::{LineIndex, RuleEntry, decode_text};
use crate::policy::{Layer, RuleSource};
use std::collections::BTreeMap;
use toml::de::{DeTable, DeValue};

/// A longer chain of `extends` is reported as a cycle.
const MAX_PROFILE_DEPTH: usize = 32;

#[derive(Clone, Debug)]
pub(super) enum ConfigValue {
    Text(String),
    Boolean(bool),
    List(Vec<String>),
    /// A table header, so that an empty table counts as defined.
    Table,
    Other,
}

#[derive(Clone, Debug)]
pub(super) struct ConfigSetting {
    pub value: ConfigValue,
    pub source: RuleSource,
}

#[derive(Clone, Default)]
pub(super) struct CodexConfig(BTreeMap<Vec<String>, ConfigSetting>);

impl CodexConfig {
    pub fn parse(bytes: &[u8], line_index: &LineIndex) -> Result<Self, ConfigError> {
        let text = decode_text(bytes, line_index)?;
        let table = DeTable::parse(&text).map_err(|error| {
            let source = line_index.get_source(error.span().map_or(0, |span| span.start));
            let reason = error.message().replace('\n', "; ");
            ImportError::Syntax { format: "TOML", reason }.into_config_error(&source)
        })?;
        let mut config = Self::default();
        config.add_table(&[], table.get_ref(), line_index);
        Ok(config)
    }

    fn add_table(&mut self, prefix: &[String], table: &DeTable, line_index: &LineIndex) {
        for (key, value) in table {
            let path = [prefix, &[key.get_ref().to_string()]].concat();
            let value = match value.get_ref() {
                DeValue::String(text) => ConfigValue::Text(text.trim().into()),
                DeValue::Boolean(value) => ConfigValue::Boolean(*value),
                DeValue::Array(items) => {
                    let texts = items.iter().map(|item| Some(item.get_ref().as_str()?.trim().into()));
                    texts.collect::<Option<_>>().map_or(ConfigValue::Other, ConfigValue::List)
                }
                DeValue::Table(inner) => {
                    self.add_table(&path, inner, line_index);
                    ConfigValue::Table
                }
                _ => ConfigValue::Other,
            };
            self.0.insert(path, ConfigSetting { value, source: line_index.get_source(key.span().start) });
        }
    }

    /// Parses the `-c`, `--sandbox` and `--permission-profile` options in `arguments`.
    pub fn from_arguments(arguments: &[String]) -> Self {
        let line_index = LineIndex::without_line_numbers(RuleSource::new(Layer::CommandLine, "the arguments of codex"));
        let mut assignments: Vec<String> =
            find_option_values(arguments, &["-c", "--config"], false).into_iter().map(String::from).collect();
        for (key, names) in
            [("sandbox_mode", ["-s", "--sandbox"]), ("default_permissions", ["-P", "--permission-profile"])]
        {
            assignments
                .extend(find_option_values(arguments, &names, false).iter().map(|value| format!("{key}={value}")));
        }
        let mode_flags = ["--dangerously-bypass-approvals-and-sandbox", "--yolo", "--full-auto"];
        if arguments.iter().take_while(|word| *word != "--").any(|word| mode_flags.contains(&word.as_str())) {
            assignments.push("sandbox_mode=workspace-write".into());
        }
        let mut config = Self::default();
        for (key, value) in assignments.iter().filter_map(|assignment| assignment.split_once('=')) {
            // Codex splits the key at dots, and takes a value that is not valid TOML as a string.
            let quote_text = |text: &str| serde_json::Value::from(text.trim().trim_matches(['"', '\''])).to_string();
            let key = Vec::from_iter(key.split('.').map(quote_text)).join(".");
            let parse_value = |value: &str| Self::parse(format!("{key}={value}").as_bytes(), &line_index);
            config.0.extend(parse_value(value).or_else(|_| parse_value(&quote_text(value))).unwrap_or_default().0);
        }
        config
    }

    /// Copies the settings of `overlay` that `is_included` accepts, replacing those with the same key path.
    pub fn merge_settings(&mut self, overlay: &Self, is_included: impl Fn(&[String]) -> bool) {
        let settings = overlay.0.iter().filter(|(path, _)| is_included(path));
        self.0.extend(settings.map(|(path, setting)| (path.clone(), setting.clone())));
    }

    /// Applies the table under `profiles` that `profile` selects, as older releases of Codex do.
    /// Arguments take precedence.
    pub fn apply_legacy_profile(&mut self) -> Result<(), ConfigError> {
        if let Some(name) = self.get_text(&["profile"])? {
            let mut profile = self.get_table(&["profiles", &name.text]);
            profile
                .0
                .retain(|path, _| self.0.get(path).is_none_or(|setting| setting.source.layer != Layer::CommandLine));
            self.0.extend(profile.0);
        }
        Ok(())
    }

    pub fn get_setting(&self, path: &[&str]) -> Option<&ConfigSetting> {
        self.0.get(&Vec::from_iter(path.iter().map(|key| key.to_string())))
    }

    pub fn get_text(&self, path: &[&str]) -> Result<Option<RuleEntry>, ConfigError> {
        match self.get_setting(path) {
            None => Ok(None),
            Some(ConfigSetting { value: ConfigValue::Text(text), source }) => {
                Ok(Some(RuleEntry { text: text.clone(), source: source.clone() }))
            }
            Some(other) => Err(ImportError::InvalidValue { key: path.join("."), expected: "a string" }
                .into_config_error(&other.source)),
        }
    }

    pub fn get_list(&self, path: &[&str]) -> Result<Option<Vec<RuleEntry>>, ConfigError> {
        match self.get_setting(path) {
            None => Ok(None),
            Some(ConfigSetting { value: ConfigValue::List(texts), source }) => {
                Ok(Some(texts.iter().map(|text| RuleEntry { text: text.clone(), source: source.clone() }).collect()))
            }
            Some(other) => Err(ImportError::InvalidValue { key: path.join("."), expected: "a list of strings" }
                .into_config_error(&other.source)),
        }
    }

    /// The name and position of the setting at `path`, if it equals `expected`.
    pub fn find_boolean(&self, path: &[&str], expected: bool) -> Option<RuleEntry> {
        let setting = self
            .get_setting(path)
            .filter(|setting| matches!(setting.value, ConfigValue::Boolean(value) if value == expected))?;
        Some(RuleEntry { text: format!("{} = {expected}", path.join(".")), source: setting.source.clone() })
    }

    /// The settings beneath `prefix`, with relative key paths.
    pub fn get_table(&self, prefix: &[&str]) -> Self {
        let descendants =
            self.0.iter().filter(|(path, _)| path.len() > prefix.len() && path[..prefix.len()] == *prefix);
        Self(descendants.map(|(path, setting)| (path[prefix.len()..].to_vec(), setting.clone())).collect())
    }

    /// The settings other than table headers.
    pub fn iter_values(&self) -> impl Iterator<Item = (&[String], &ConfigSetting)> {
        let values = self.0.iter().filter(|(_, setting)| !matches!(setting.value, ConfigValue::Table));
        values.map(|(path, setting)| (path.as_slice(), setting))
    }

    /// The profile called `name`, merged over those that it extends.
    pub fn resolve_profile(&self, name: &RuleEntry, depth: usize) -> Result<Self, ConfigError> {
        let workspace_access = match name.text.as_str() {
            ":read-only" => "read",
            ":workspace" | ":danger-full-access" => "write",
            _ if depth > MAX_PROFILE_DEPTH => {
                return Err(ImportError::ProfileCycle(name.text.clone()).into_config_error(&name.source));
            }
            _ if self.get_setting(&["permissions", &name.text]).is_none() => {
                return Err(ImportError::UnknownProfile(name.text.clone()).into_config_error(&name.source));
            }
            _ => {
                let own_settings = self.get_table(&["permissions", &name.text]);
                let parent =
                    own_settings.get_text(&["extends"])?.map(|parent| self.resolve_profile(&parent, depth + 1));
                let mut profile = parent.transpose()?.unwrap_or_default();
                profile.0.extend(own_settings.0);
                return Ok(profile);
            }
        };
        let text = format!("[filesystem]\n':root' = 'read'\n':workspace_roots'.'.' = '{workspace_access}'");
        let mut profile = Self::parse(text.as_bytes(), &LineIndex::without_line_numbers(name.source.clone()))?;
        for setting in profile.0.values_mut() {
            setting.source = name.source.clone();
        }
        Ok(profile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_arguments(line: &str) -> CodexConfig {
        CodexConfig::from_arguments(&Vec::from_iter(line.split(' ').map(String::from)))
    }

    #[test]
    fn arguments_accept_toml_values_and_bare_strings() {
        let config = parse_arguments("-c a.b=false -c c=text --sandbox read-only");
        assert!(config.find_boolean(&["a", "b"], false).is_some());
        assert_eq!(config.get_text(&["c"]).unwrap().unwrap().text, "text");
        assert_eq!(config.get_text(&["sandbox_mode"]).unwrap().unwrap().text, "read-only");
    }

    #[test]
    fn profile_overrides_the_profile_that_it_extends() {
        let config = parse_arguments("-P a -c permissions.a.extends=:read-only -c permissions.a.filesystem.:root=deny");
        let profile = config.resolve_profile(&config.get_text(&["default_permissions"]).unwrap().unwrap(), 0).unwrap();
        let get_access = |path: &[&str]| profile.get_text(path).unwrap().unwrap().text;
        assert_eq!(get_access(&["filesystem", ":root"]), "deny");
        assert_eq!(get_access(&["filesystem", ":workspace_roots", "."]), "read");
    }
}
