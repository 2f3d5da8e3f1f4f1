//! Parses and canonicalizes the `params` of `tools/call`.

use crate::mcp::message::{Message, RawObject, parse_raw_json, to_raw_json};
use crate::policy::tool::{ToolCall, is_same_key};
use serde_json::Value;

const MAX_TOOL_NAME_BYTES: usize = 256;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum ToolCallError {
    #[error("tools/call: `params` must be an object")]
    ParamsNotAnObject,
    #[error("tools/call: the keys `name` and `arguments` must be in lower case")]
    AmbiguousKey,
    #[error("tools/call: `name` must be a string")]
    MissingName,
    #[error("tools/call: `name` must have 1 to {MAX_TOOL_NAME_BYTES} bytes, without padding or control characters")]
    InvalidName,
    #[error("tools/call: `arguments` must be an object")]
    ArgumentsNotAnObject,
    #[error("tools/call: an argument is nested too deeply, or is not valid Unicode")]
    InvalidArgument,
}

pub(super) struct ParsedToolCall {
    pub(super) call: ToolCall,
    /// The request's `_meta`. A server can also require it in the filter's own `tools/list`.
    pub(super) metadata: Option<Value>,
    /// Set if the call is a retry after `input_required`. It is null if the retry has no `requestState`.
    pub(super) request_state: Option<Value>,
}

/// Also rewrites `message.params` without duplicate keys, so that the server reads the values that were evaluated.
pub(super) fn parse_tool_call(server_name: &str, message: &mut Message) -> Result<ParsedToolCall, ToolCallError> {
    let mut params: RawObject = parse_raw_json(message.params.as_ref()).ok_or(ToolCallError::ParamsNotAnObject)?;
    let is_ambiguous = |key: &String| ["name", "arguments"].iter().any(|known| key != known && is_same_key(key, known));
    if params.keys().any(is_ambiguous) {
        return Err(ToolCallError::AmbiguousKey);
    }
    let tool: String = parse_raw_json(params.get("name")).ok_or(ToolCallError::MissingName)?;
    if tool.is_empty() || tool.len() > MAX_TOOL_NAME_BYTES || tool.trim() != tool || tool.contains(char::is_control) {
        return Err(ToolCallError::InvalidName);
    }
    let raw_arguments: Option<RawObject> = match params.get("arguments") {
        Some(json) => parse_raw_json(Some(json)).ok_or(ToolCallError::ArgumentsNotAnObject)?,
        None => None,
    };
    let mut arguments = serde_json::Map::new();
    if let Some(raw_arguments) = raw_arguments {
        for (key, json) in &raw_arguments {
            arguments.insert(key.clone(), parse_raw_json(Some(json)).ok_or(ToolCallError::InvalidArgument)?);
        }
        params.insert("arguments".into(), to_raw_json(&raw_arguments));
    }
    message.params = Some(to_raw_json(&params));
    let call = ToolCall { server: server_name.into(), tool, arguments: Some(arguments) };
    let request_state =
        parse_raw_json(params.get("requestState")).or(params.get("inputResponses").map(|_| Value::Null));
    Ok(ParsedToolCall { call, metadata: parse_raw_json(params.get("_meta")), request_state })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the `params` that the server would receive.
    fn canonicalize_params(params: &str) -> Result<String, ToolCallError> {
        let line = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
        let mut message = Message::read_from(&mut line.as_bytes()).unwrap().unwrap();
        parse_tool_call("qa", &mut message)?;
        Ok(message.params.unwrap().get().into())
    }

    #[test]
    fn duplicate_keys_are_reduced_to_the_evaluated_value() {
        let params = canonicalize_params(r#"{"name":"delete","name":"read","arguments":{"a":1,"a":2}}"#);
        assert_eq!(params.unwrap(), r#"{"arguments":{"a":2},"name":"read"}"#);
    }

    #[test]
    fn ambiguous_or_invalid_params_are_rejected() {
        for (params, expected) in [
            ("[]", ToolCallError::ParamsNotAnObject),
            (r#"{"name":"read","Name":"delete"}"#, ToolCallError::AmbiguousKey),
            (r#"{"name":["read"]}"#, ToolCallError::MissingName),
            (r#"{"name":"read "}"#, ToolCallError::InvalidName),
            (r#"{"name":"read","arguments":[]}"#, ToolCallError::ArgumentsNotAnObject),
            (r#"{"name":"read","arguments":{"a":"\ud800"}}"#, ToolCallError::InvalidArgument),
        ] {
            assert_eq!(canonicalize_params(params), Err(expected), "{params}");
        }
    }
}
