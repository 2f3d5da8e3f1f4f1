//! Compares a server's instructions and tool definitions with its entry in `sandrun.lock`.

use crate::config::lockfile::{LockedServer, normalize_tool_definition};
use crate::sync::lock;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::sync::Mutex;

#[derive(Debug, PartialEq)]
pub(super) enum ToolVerification {
    Accepted,
    NewMismatch,
    /// The previous listing of the tool also differed.
    RepeatedMismatch,
}

pub(super) struct LockVerifier {
    /// `None` if the lockfile has no entry for the server. Everything is then accepted.
    locked_server: Option<LockedServer>,
    /// Whether the latest definition of each listed tool matches `locked_server`.
    matches_by_tool: Mutex<FxHashMap<String, bool>>,
}

impl LockVerifier {
    pub(super) fn new(locked_server: Option<LockedServer>) -> Self {
        Self { locked_server, matches_by_tool: Mutex::default() }
    }

    /// Compares `definition` with the lockfile, and caches the result for `is_tool_withheld`.
    pub(super) fn verify_tool(&self, name: &str, definition: Value) -> ToolVerification {
        let Some(locked_server) = &self.locked_server else { return ToolVerification::Accepted };
        let mut definition = normalize_tool_definition(definition);
        locked_server.remove_unlocked_fields(name, &mut definition);
        let is_match = locked_server.tools.get(name) == Some(&definition);
        match lock(&self.matches_by_tool).insert(name.into(), is_match) {
            _ if is_match => ToolVerification::Accepted,
            Some(false) => ToolVerification::RepeatedMismatch,
            _ => ToolVerification::NewMismatch,
        }
    }

    /// Whether `name` is in the lockfile and the server has not listed it yet.
    pub(super) fn needs_tool_listing(&self, name: &str) -> bool {
        self.locked_server.as_ref().is_some_and(|server| server.tools.contains_key(name))
            && !lock(&self.matches_by_tool).contains_key(name)
    }

    pub(super) fn is_tool_withheld(&self, name: &str) -> bool {
        self.locked_server.is_some() && lock(&self.matches_by_tool).get(name) != Some(&true)
    }

    /// `instructions` is `None` if the server's value cannot be parsed.
    pub(super) fn accepts_instructions(&self, instructions: Option<&Value>) -> bool {
        self.locked_server.as_ref().is_none_or(|server| instructions == Some(&server.instructions))
    }

    pub(super) fn clear_cached_results(&self) {
        lock(&self.matches_by_tool).clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_locked_tool_is_withheld_until_its_current_definition_matches() {
        let tools = [("read".into(), json!({"name": "read"}))].into();
        let verifier = LockVerifier::new(Some(LockedServer { instructions: Value::Null, tools }));
        assert!(verifier.needs_tool_listing("read") && verifier.is_tool_withheld("read"));
        assert!(!verifier.needs_tool_listing("unknown") && verifier.is_tool_withheld("unknown"));

        assert_eq!(verifier.verify_tool("read", json!({"name": "read", "_meta": 1})), ToolVerification::Accepted);
        assert!(!verifier.is_tool_withheld("read"));
        verifier.clear_cached_results();
        assert!(verifier.is_tool_withheld("read"));

        for expected in [ToolVerification::NewMismatch, ToolVerification::RepeatedMismatch] {
            assert_eq!(verifier.verify_tool("read", json!({"name": "read", "description": "new"})), expected);
        }
    }

    #[test]
    fn metadata_is_compared_if_the_lockfile_records_it() {
        let tools = [("read".into(), normalize_tool_definition(json!({"name": "read"})))].into();
        let verifier = LockVerifier::new(Some(LockedServer { instructions: Value::Null, tools }));
        assert_eq!(verifier.verify_tool("read", json!({"name": "read"})), ToolVerification::Accepted);
        assert_eq!(
            verifier.verify_tool("read", json!({"name": "read", "_meta": {"a": 1}})),
            ToolVerification::NewMismatch
        );
    }

    #[test]
    fn an_unlocked_server_is_not_restricted() {
        let verifier = LockVerifier::new(None);
        assert!(!verifier.is_tool_withheld("read") && verifier.accepts_instructions(Some(&json!("text"))));
    }
}
