//! Finds the commands and paths in the settings files of hook managers and agents.

use super::collector::ReferenceCollector;
use super::scope::ShellScope;
use super::scripts::{follow_argv, follow_command};
use crate::config::builtin::StringList;
use crate::policy::command::shell_lexer::join_words;
use crate::policy::wildcard;
use serde_json::Value;
use std::path::Path;

const MAX_NAME_LENGTH: usize = 48;
const MAX_PREFIX_LENGTH: usize = 256;

/// A value in a settings file.
pub(super) struct SettingsField<'a> {
    /// The dotted path of `value`, without array indexes.
    key: String,
    value: &'a Value,
    /// The object that contains `value`.
    parent: &'a Value,
}

impl<'a> SettingsField<'a> {
    pub fn matches_key(&self, patterns: StringList) -> bool {
        patterns.iter().any(|pattern| wildcard::matches(pattern, &self.key))
    }

    pub fn list_strings(&self) -> Vec<&'a str> {
        list_strings(self.value)
    }
}

fn list_strings(value: &Value) -> Vec<&str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

/// Parses `text` as TOML, JSON or YAML, by the extension of `path`.
/// Returns `None` on a syntax error, in which case the tool does not use the file either.
pub(super) fn parse_settings(path: &Path, text: &str) -> Option<Value> {
    let parse_json =
        || jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default()).ok()?.value.map(convert_json);
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("toml") => toml::from_str(text).ok(),
        Some("json" | "jsonc") => parse_json(),
        _ => parse_json().or_else(|| serde_saphyr::from_str(text).ok()),
    }
}

/// Converts strings, arrays and objects. Other scalars cannot name a file, and become null.
fn convert_json(value: jsonc_parser::ast::Value) -> Value {
    use jsonc_parser::ast::Value as Node;
    match value {
        Node::StringLit(string) => string.value.into(),
        Node::Array(array) => array.elements.into_iter().map(convert_json).collect(),
        Node::Object(object) => object
            .properties
            .into_iter()
            .map(|property| (property.name.into_string(), convert_json(property.value)))
            .collect(),
        _ => Value::Null,
    }
}

/// Whether `text` contains the last component of any of `patterns`. This is much faster than parsing it.
pub(super) fn may_contain_key<'a>(text: &str, mut patterns: impl Iterator<Item = &'a &'static str>) -> bool {
    patterns.any(|pattern| text.contains(pattern.rsplit(['.', '*']).find(|part| !part.is_empty()).unwrap_or_default()))
}

pub(super) fn list_fields(document: &Value) -> Vec<SettingsField<'_>> {
    let mut fields = Vec::new();
    let mut pending = vec![(String::new(), document)];
    while let Some((prefix, parent)) = pending.pop() {
        pending.extend(parent.as_array().into_iter().flatten().map(|item| (prefix.clone(), item)));
        for (name, value) in parent.as_object().into_iter().flatten() {
            // Each descendant copies the key. Patterns match a long name only by a wildcard, so its start suffices.
            let name = &name[..name.floor_char_boundary(MAX_NAME_LENGTH)];
            let prefix = &prefix[..prefix.floor_char_boundary(MAX_PREFIX_LENGTH)];
            pending.push((format!("{prefix}{name}."), value));
            fields.push(SettingsField { key: format!("{prefix}{name}"), value, parent });
        }
    }
    fields
}

/// An array is a list of shell commands under `command_keys`, and one command's words under `argv_keys`.
pub(super) fn follow_field(
    collector: &mut ReferenceCollector,
    field: &SettingsField,
    command_keys: StringList,
    argv_keys: StringList,
    scope: &ShellScope,
) {
    let is_argv = field.matches_key(argv_keys);
    if !is_argv && !field.matches_key(command_keys) || !collector.count_step(scope) {
        return;
    }
    let mut scope = scope.clone();
    if let Some(directory) = field.parent["root"].as_str().or(field.parent["cwd"].as_str()) {
        let directories = collector.expand_paths(directory, &scope.root.clone(), &mut scope);
        scope.working_directory = directories.into_iter().next().unwrap_or(scope.working_directory);
    }
    let arguments = list_strings(&field.parent["args"]);
    let words = Vec::from_iter(field.list_strings().into_iter().chain(arguments.iter().copied()).map(String::from));
    if is_argv && field.value.is_array() || field.parent["args"].is_array() {
        follow_argv(collector, &words, &mut scope);
    }
    if !is_argv || field.value.is_string() {
        let quoted_arguments = join_words(arguments);
        for command in field.list_strings() {
            if !collector.count_step(&scope) {
                return;
            }
            follow_command(collector, &format!("{} {quoted_arguments}", command.trim_end()), &scope);
        }
    }
}
