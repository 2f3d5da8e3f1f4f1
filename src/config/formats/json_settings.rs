//! Parses the JSON settings of Claude Code, OwlCoda and srt.

use super::error::ImportError;
use super::sandbox_block::{read_sandbox_block, read_srt_settings};
use super::settings_reader::{ROOT_NAME, SettingsReader};
use crate::config::diagnostics::{Diagnostic, DiagnosticKind, suggest_spelling};
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::{LockKind, PolicyDocument};
use crate::config::error::ConfigError;
use crate::config::source_text::LineIndex;
use crate::policy::Layer;
use crate::policy::Verdict::{Allow, Ask, Deny};
use jsonc_parser::ast::{ObjectProp, Value};
use jsonc_parser::{CollectOptions, ParseOptions};
use std::path::Path;

/// JSON, with comments and trailing commas as the only extensions.
pub const PARSE_OPTIONS: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// For a `--policy` file, `dialect` is only the default, and the top-level keys can select another.
pub fn parse_json_settings(
    text: &str,
    line_index: &LineIndex,
    dialect: Dialect,
) -> Result<PolicyDocument, ConfigError> {
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &PARSE_OPTIONS).map_err(|error| {
        let source = line_index.get_source(error.range().start);
        ImportError::Syntax { format: "JSON", reason: error.kind().to_string() }.into_config_error(&source)
    })?;
    let mut reader = SettingsReader::new(line_index, dialect);
    let Some(root) = parsed.value else { return Ok(reader.into_document()) };
    if line_index.file().layer == Layer::CommandLine {
        reader.document_mut().dialect = detect_dialect(&reader, &root)?;
    }
    match reader.document().dialect {
        Dialect::Srt => read_srt_settings(&mut reader, &root)?,
        _ => read_agent_settings(&mut reader, &root)?,
    }
    Ok(reader.into_document())
}

/// Identifies a `--policy` file by its top-level keys, so that an unrelated file never loads as an empty policy.
fn detect_dialect(reader: &SettingsReader, root: &Value) -> Result<Dialect, ConfigError> {
    let PolicyDocument { source, dialect, .. } = reader.document();
    let create_format_error = || ImportError::UnrecognizedFormat.into_config_error(source);
    let object = root.as_object().ok_or_else(create_format_error)?;
    let find_property = |keys: &[&str]| keys.iter().find_map(|key| object.get(key));
    match (find_property(&["permissions", "sandbox"]), find_property(&["filesystem", "network"])) {
        (Some(_), Some(misplaced)) => {
            let error = ImportError::MisplacedKey { key: misplaced.name.as_str().into(), parent: "sandbox" };
            Err(reader.locate_error(misplaced, error))
        }
        (None, Some(_)) => Ok(Dialect::Srt),
        (Some(_), None) => Ok(*dialect),
        (None, None) if object.properties.is_empty() || has_settings_name(&source.file) => Ok(*dialect),
        (None, None) => {
            reject_misspelt_keys(reader, root)?;
            Err(create_format_error())
        }
    }
}

/// Whether the name of `file` alone identifies it as an agent's settings, which need not hold any rule.
fn has_settings_name(file: &str) -> bool {
    let name = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
    let in_agent_directory = Path::new(file).parent().is_some_and(|parent| {
        [".claude", ".owlcoda", "claude-code"].iter().any(|directory| parent.ends_with(directory))
    });
    in_agent_directory && name.contains("settings")
}

fn read_agent_settings(reader: &mut SettingsReader, root: &Value) -> Result<(), ConfigError> {
    reject_misspelt_keys(reader, root)?;
    for (key, parent) in [("deny", "permissions"), ("ask", "permissions"), ("filesystem", "sandbox")] {
        if let Some(value @ (Value::Array(_) | Value::Object(_))) = reader.find_value(root, &[key])? {
            let error = reader.locate_error(value, ImportError::MisplacedKey { key: key.into(), parent });
            reader.document_mut().diagnostics.push(Diagnostic::from_error(DiagnosticKind::Warning, error));
        }
    }
    for verdict in [Deny, Ask, Allow] {
        let entries = reader.read_strings(root, &["permissions", verdict.name()], verdict)?;
        reader.document_mut().add_list(ListKind::Permissions, verdict, entries);
    }
    let directories = reader.read_strings(root, &["permissions", "additionalDirectories"], Allow)?;
    let grants = directories.iter().map(|path| reader.create_path_rule("Write", path, Allow)).collect();
    reader.document_mut().add_list(ListKind::Directories, Allow, grants);
    if reader.is_managed() {
        reader.read_lock(root, &["allowManagedPermissionRulesOnly"], true, LockKind::ManagedPermissionRules)?;
        if let Some(helper @ Value::Object(_)) = reader.find_value(root, &["policyHelper"])? {
            reader.add_unsupported_key(helper, "policyHelper".into());
        }
    }
    match reader.find_value(root, &["sandbox"])? {
        Some(block) => read_sandbox_block(reader, block),
        None => Ok(()),
    }
}

/// Unknown keys belong to the agent and are ignored, but a misspelt key of a rule list would silently drop a deny.
fn reject_misspelt_keys(reader: &SettingsReader, root: &Value) -> Result<(), ConfigError> {
    let permissions = match reader.find_value(root, &["permissions"])? {
        Some(value) => reader.get_properties(value, "permissions")?,
        None => &[],
    };
    check_key_spelling(reader, reader.get_properties(root, ROOT_NAME)?, &["permissions", "sandbox"])?;
    check_key_spelling(reader, permissions, &["deny", "ask"])
}

fn check_key_spelling(
    reader: &SettingsReader,
    properties: &[ObjectProp],
    known_keys: &[&'static str],
) -> Result<(), ConfigError> {
    for property in properties.iter().filter(|property| matches!(property.value, Value::Array(_) | Value::Object(_))) {
        let key = property.name.as_str();
        if let Some(suggestion) = suggest_spelling(key.trim(), known_keys.iter().copied())
            && suggestion != key
        {
            return Err(reader.locate_error(property, ImportError::MisspeltKey { key: key.into(), suggestion }));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::error::ConfigErrorKind;
    use crate::policy::RuleSource;

    fn parse_policy_file(text: &str) -> Result<PolicyDocument, ConfigError> {
        let line_index = LineIndex::new(RuleSource::new(Layer::CommandLine, "a.json"), text.as_bytes());
        parse_json_settings(text, &line_index, Dialect::Claude)
    }

    #[test]
    fn top_level_keys_select_the_dialect() {
        assert_eq!(parse_policy_file(r#"{"network": {}}"#).unwrap().dialect, Dialect::Srt);
        assert_eq!(parse_policy_file(r#"{"sandbox": {}, /* comment */}"#).unwrap().dialect, Dialect::Claude);
    }

    #[test]
    fn each_failure_has_its_own_error_kind() {
        for (text, expected) in [
            ("{permissions: {}}", ConfigErrorKind::Syntax),
            (r#"{"permissions": {"deny": [], "deny": []}}"#, ConfigErrorKind::Syntax),
            (r#"{"name": "app"}"#, ConfigErrorKind::UnsupportedFormat),
            (r#"{"permissions": {"denny": []}}"#, ConfigErrorKind::UnknownKey),
            (r#"{"permissions": {"deny": [1]}}"#, ConfigErrorKind::InvalidRule),
            (r#"{"sandbox": {"enabled": "yes"}}"#, ConfigErrorKind::InvalidValue),
        ] {
            assert_eq!(parse_policy_file(text).unwrap_err().kind(), expected, "{text}");
        }
    }

    #[test]
    fn malformed_allow_is_skipped() {
        let document = parse_policy_file(r#"{"permissions": {"allow": [1, "Read(a)"]}}"#).unwrap();
        assert_eq!((document.main.lists[0].entries.len(), document.diagnostics.len()), (1, 1));
    }
}
