//! The response to `PostToolUse` and `PostToolUseFailure`.

use super::event::HookEventName;
use crate::text::truncate_middle;
use serde_json::{Value, json};

const MAX_DENIAL_LENGTH: usize = 600;

/// Returns `None` if there are no denial `lines`.
pub(super) fn build_denial_response(event_name: HookEventName, lines: Vec<String>) -> Option<Value> {
    let lines =
        Vec::from_iter(lines.into_iter().map(|line| format!("sandrun: {}", truncate_middle(line, MAX_DENIAL_LENGTH))));
    let context = format!(
        "The sandbox reported this since the last tool call. A retry will fail the same way.\n{}",
        lines.join("\n")
    );
    (!lines.is_empty())
        .then(|| json!({"hookSpecificOutput": {"hookEventName": event_name, "additionalContext": context}}))
}
