//! Typed lookups in a JSON settings file, and the document that is built from them.

use super::error::ImportError;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::dialect::Dialect;
use crate::config::document::{Lock, LockKind, PolicyDocument};
use crate::config::error::ConfigError;
use crate::config::source_text::{LineIndex, RuleEntry};
use crate::policy::{Layer, Verdict};
use jsonc_parser::ast::{ObjectProp, Value};
use jsonc_parser::common::Ranged;

/// The name of the top-level object in error messages.
pub(super) const ROOT_NAME: &str = "the file";

/// In every method, `keys` is a path of nested object keys beneath `parent`.
pub(super) struct SettingsReader<'a> {
    line_index: &'a LineIndex,
    document: PolicyDocument,
}

impl<'a> SettingsReader<'a> {
    pub fn new(line_index: &'a LineIndex, dialect: Dialect) -> Self {
        Self { line_index, document: PolicyDocument::new(line_index.file().clone(), dialect) }
    }

    pub fn document(&self) -> &PolicyDocument {
        &self.document
    }

    pub fn document_mut(&mut self) -> &mut PolicyDocument {
        &mut self.document
    }

    pub fn into_document(self) -> PolicyDocument {
        self.document
    }

    pub fn is_managed(&self) -> bool {
        self.document.source.layer == Layer::Managed
    }

    /// Attaches the line of `node` to `error`.
    pub fn locate_error(&self, node: &impl Ranged, error: ImportError) -> ConfigError {
        error.into_config_error(&self.line_index.get_source(node.start()))
    }

    pub fn create_entry(&self, node: &impl Ranged, text: impl Into<String>) -> RuleEntry {
        RuleEntry { text: text.into(), source: self.line_index.get_source(node.start()) }
    }

    /// Reports that the grant `entry` is not imported.
    pub fn skip_entry(&mut self, entry: &RuleEntry, reason: &str) {
        let message = format!("{}: {reason}", entry.text);
        self.document.diagnostics.push(Diagnostic::new(DiagnosticKind::Skipped, &entry.source, message));
    }

    pub fn add_unsupported_key(&mut self, node: &impl Ranged, key: String) {
        let entry = self.create_entry(node, key);
        self.document.imported.unsupported.push(entry);
    }

    /// Handles a malformed `node` in a list of `verdict`. An allow is skipped, because that only grants less. For a
    /// deny or an ask, returns `error`.
    pub fn reject_node(&mut self, node: &Value, error: ImportError, verdict: Verdict) -> Result<(), ConfigError> {
        let error = self.locate_error(node, error);
        if verdict != Verdict::Allow {
            return Err(error);
        }
        self.document.diagnostics.push(Diagnostic::from_error(DiagnosticKind::Skipped, error));
        Ok(())
    }

    /// Null counts as an empty object. `name` identifies `value` in the error.
    pub fn get_properties<'v>(&self, value: &'v Value<'v>, name: &str) -> Result<&'v [ObjectProp<'v>], ConfigError> {
        match value {
            Value::Object(object) => Ok(&object.properties),
            Value::NullKeyword(_) => Ok(&[]),
            _ => Err(self.locate_error(value, ImportError::ExpectedObject(name.into()))),
        }
    }

    /// A duplicate key is an error, because using only one of its values could drop a deny.
    pub fn find_value<'v>(&self, parent: &'v Value<'v>, keys: &[&str]) -> Result<Option<&'v Value<'v>>, ConfigError> {
        let (mut value, mut name) = (parent, ROOT_NAME);
        for key in keys {
            let mut matches =
                self.get_properties(value, name)?.iter().filter(|property| property.name.as_str() == *key);
            let Some(property) = matches.next() else { return Ok(None) };
            if let Some(duplicate) = matches.next() {
                return Err(self.locate_error(duplicate, ImportError::DuplicateKey((*key).into())));
            }
            (value, name) = (&property.value, key);
        }
        Ok(Some(value))
    }

    pub fn read_boolean(&self, parent: &Value, keys: &[&str]) -> Result<Option<bool>, ConfigError> {
        match self.find_value(parent, keys)? {
            None | Some(Value::NullKeyword(_)) => Ok(None),
            Some(Value::BooleanLit(literal)) => Ok(Some(literal.value)),
            Some(value) => {
                let error = ImportError::InvalidValue { key: keys.join("."), expected: "true or false" };
                Err(self.locate_error(value, error))
            }
        }
    }

    /// Records a lock of `kind` if the boolean at `keys` equals `locked_value`.
    pub fn read_lock(
        &mut self,
        parent: &Value,
        keys: &[&str],
        locked_value: bool,
        kind: LockKind,
    ) -> Result<(), ConfigError> {
        if let Some(value) = self.find_value(parent, keys)?
            && self.read_boolean(parent, keys)? == Some(locked_value)
        {
            let setting = self.create_entry(value, *keys.last().unwrap_or(&""));
            self.document.imported.locks.push(Lock { kind, setting });
        }
        Ok(())
    }

    pub fn read_array<'v>(
        &mut self,
        parent: &'v Value<'v>,
        keys: &[&str],
        verdict: Verdict,
    ) -> Result<&'v [Value<'v>], ConfigError> {
        match self.find_value(parent, keys)? {
            None | Some(Value::NullKeyword(_)) => Ok(&[]),
            Some(Value::Array(array)) => Ok(&array.elements),
            Some(value) => {
                let error = ImportError::InvalidValue { key: keys.join("."), expected: "a list, in square brackets" };
                self.reject_node(value, error, verdict)?;
                Ok(&[])
            }
        }
    }

    pub fn read_strings(
        &mut self,
        parent: &Value,
        keys: &[&str],
        verdict: Verdict,
    ) -> Result<Vec<RuleEntry>, ConfigError> {
        let mut entries = Vec::new();
        for element in self.read_array(parent, keys, verdict)? {
            if let Value::StringLit(text) = element {
                entries.push(self.create_entry(element, text.value.trim()));
                continue;
            }
            let get_field = |name| Some(&*element.as_object()?.get_string(name)?.value);
            let error = match get_field("tool").zip(get_field("path")) {
                Some((tool, path)) => ImportError::RuleAsObject { tool: tool.into(), path: path.into() },
                None if keys[0] == "permissions" => ImportError::RuleNotString,
                None => ImportError::InvalidListEntry(keys.join(".")),
            };
            self.reject_node(element, error, verdict)?;
        }
        Ok(entries)
    }

    /// Converts a path of a `sandbox` block, where one leading slash is the root, to the text of a rule.
    /// Trust records and `ignore` entries hold that text, so it must stay stable.
    pub fn create_path_rule(&self, tool: &str, path: &RuleEntry, verdict: Verdict) -> RuleEntry {
        let text = &path.text;
        let is_anchored =
            text == "." || text == "~" || ["./", "../", "~/"].iter().any(|prefix| text.starts_with(prefix));
        let prefix = match text.chars().next() {
            Some('/') if text.starts_with("//") => "",
            Some('/') => "/",
            Some('!') => "./",
            Some(_) if self.document.dialect == Dialect::Srt && !is_anchored => "./",
            _ if verdict == Verdict::Allow && !text.contains(['/', '~', '\\']) => "./",
            _ => "",
        };
        RuleEntry { text: format!("{tool}({prefix}{text})"), source: path.source.clone() }
    }
}
