//! Messages from the server: removes denied tools, and text that differs from the lockfile.

use super::context::FilterContext;
use super::pending_requests::ResponseAction;
use crate::launcher::tool_service::{ToolQuery, ToolResponse};
use crate::mcp::message::{ErrorCode, Message, MessageError, RawJson, RawObject, parse_raw_json, to_raw_json};
use crate::policy::tool::{ToolCall, is_same_key};
use serde_json::Value;
use std::io::BufRead;

/// The fields of a `tools/call` result that show whether the call is complete.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CallResult {
    result_type: String,
    request_state: Value,
}

/// Returns at the end of `input`.
pub(super) fn filter_server_stream(context: &FilterContext, mut input: impl BufRead) {
    while let Some(result) = Message::read_from(&mut input) {
        match result {
            Ok(message) => handle_message(context, message),
            // The message's id is unknown, so every pending request fails. Otherwise one would never complete.
            Err(error @ MessageError::TooLong) => {
                for request_id in context.pending_requests.remove_all_requests() {
                    context.send_to_client(&Message::new_error(request_id, ErrorCode::InternalError, &error));
                }
                context.print_warning(error);
            }
            Err(error) => context.print_warning(error),
        }
    }
}

fn handle_message(context: &FilterContext, mut message: Message) {
    if let Some(method) = &message.method {
        if method == "notifications/tools/list_changed" {
            context.lock_verifier.clear_cached_results();
        }
        return context.send_to_client(&message);
    }
    let Some(request_id) = message.id.clone() else { return };
    let filter_result = match context.pending_requests.remove_request(&request_id) {
        None => return log::debug!("dropped an MCP response that matches no pending request"),
        Some(ResponseAction::DeliverInternally(sender)) => return drop(sender.send(message)),
        Some(ResponseAction::FilterInstructions) if message.result.is_some() => filter_instructions,
        Some(ResponseAction::FilterToolList) if message.result.is_some() => filter_tool_list,
        Some(ResponseAction::CompleteCall(authorized)) => {
            let result: CallResult = parse_raw_json(message.result.as_ref()).unwrap_or_default();
            if result.result_type == "input_required" {
                context.continuations.insert_continuation(authorized, result.request_state);
            }
            return context.send_to_client(&message);
        }
        Some(_) => return context.send_to_client(&message),
    };
    match parse_raw_json(message.result.as_ref()).and_then(|result| filter_result(context, result)) {
        Some(result) => message.result = Some(to_raw_json(&result)),
        None => message = Message::new_error(request_id, ErrorCode::InternalError, "cannot filter the server's result"),
    }
    context.send_to_client(&message);
}

fn filter_instructions(context: &FilterContext, mut result: RawObject) -> Option<RawObject> {
    if let Some(instructions) = remove_field(&mut result, "instructions") {
        if context.lock_verifier.accepts_instructions(parse_raw_json(Some(&instructions)).as_ref()) {
            result.insert("instructions".into(), instructions);
        } else {
            context.print_warning("the server's instructions are withheld: they differ from sandrun.lock");
        }
    }
    Some(result)
}

/// Returns `None` if `tools` is not an array, or the launcher is unreachable.
fn filter_tool_list(context: &FilterContext, mut result: RawObject) -> Option<RawObject> {
    let mut definitions: Vec<Value> = parse_raw_json(remove_field(&mut result, "tools").as_ref())?;
    definitions.retain(|definition| definition["name"].is_string());
    let names = definitions.iter().filter_map(|definition| definition["name"].as_str());
    let calls: Vec<_> = names
        .map(|name| ToolCall { server: context.server_name.clone(), tool: name.into(), arguments: None })
        .collect();
    let ToolResponse::Visibility(visibility) =
        context.authority.send_query(ToolQuery::CheckVisibility(calls.clone()))?
    else {
        return None;
    };

    let mut visible_tools = Vec::new();
    for ((definition, call), is_visible) in definitions.into_iter().zip(calls).zip(visibility) {
        if is_visible && context.verify_listed_tool(&call.tool, definition.clone()) {
            visible_tools.push(definition);
        }
    }
    result.insert("tools".into(), to_raw_json(&visible_tools));
    Some(result)
}

/// Removes and returns `key`. Also removes the keys that a case-insensitive decoder would read as `key`.
fn remove_field(fields: &mut RawObject, key: &str) -> Option<RawJson> {
    let value = fields.remove(key);
    fields.retain(|other_key, _| !is_same_key(other_key, key));
    value
}
