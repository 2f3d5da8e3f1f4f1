//! Messages from the client: authorizes tool calls, and forwards everything else.

use super::context::FilterContext;
use super::continuations::AuthorizedCall;
use super::pending_requests::ResponseAction;
use super::tool_call::{ParsedToolCall, parse_tool_call};
use crate::launcher::tool_service::{ToolQuery, ToolResponse};
use crate::mcp::error::ServerError;
use crate::mcp::message::{ErrorCode, Message, PROTOCOL_VERSION_KEY, parse_raw_json};
use crate::mcp::tool_list::collect_tool_definitions;
use crate::policy::tool::{ToolCall, is_same_key};
use crate::text::Escaped;
use serde_json::{Value, json};
use std::io::BufRead;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// Starts the text of the result of a blocked call.
const BLOCKED_PREFIX: &str = "BLOCKED_SIDE_EFFECT";
/// Limits the threads that wait for an approval or a tool listing.
const MAX_DEFERRED_CALLS: usize = 64;
const TOOL_LIST_TIMEOUT: Duration = Duration::from_secs(60);

/// A valid `tools/call` that has not been forwarded or blocked yet.
struct PendingCall {
    request_id: Value,
    call: ToolCall,
    /// Counts the client's calls from 1, for `limits.tool_calls`.
    sequence_number: u64,
    /// Zero, unless this is the retry of an authorized call.
    round_count: u32,
    metadata: Option<Value>,
    message: Message,
}

/// Whether `authorize_call` may block its thread.
#[derive(Clone, Copy, PartialEq)]
enum WaitMode {
    NonBlocking,
    Blocking,
}

struct ClientHandler<'a> {
    context: &'a FilterContext,
    call_count: AtomicU64,
    internal_request_count: AtomicU64,
    deferred_call_count: AtomicUsize,
}

/// Returns at the end of `input`, after every deferred call has completed.
pub(super) fn filter_client_stream(context: &FilterContext, mut input: impl BufRead) {
    let handler = ClientHandler {
        context,
        call_count: AtomicU64::new(0),
        internal_request_count: AtomicU64::new(0),
        deferred_call_count: AtomicUsize::new(0),
    };
    std::thread::scope(|scope| {
        while let Some(result) = Message::read_from(&mut input) {
            let call = match result {
                Ok(message) => handler.handle_message(message),
                Err(error) => {
                    context.send_to_client(&Message::new_error(Value::Null, ErrorCode::ParseError, error));
                    continue;
                }
            };
            let Some(call) = call.and_then(|call| handler.authorize_call(call, WaitMode::NonBlocking)) else {
                continue;
            };
            if handler.deferred_call_count.load(Relaxed) >= MAX_DEFERRED_CALLS {
                handler.block_call(&call, &format!("the limit of {MAX_DEFERRED_CALLS} waiting calls is reached"));
                continue;
            }
            // A deferred call gets its own thread, so that it delays no other message.
            handler.deferred_call_count.fetch_add(1, Relaxed);
            scope.spawn(|| {
                handler.authorize_call(call, WaitMode::Blocking);
                handler.deferred_call_count.fetch_sub(1, Relaxed);
            });
        }
    });
    context.close_server_stdin();
}

impl ClientHandler<'_> {
    /// Returns a valid tool call. Forwards or rejects any other message.
    fn handle_message(&self, mut message: Message) -> Option<PendingCall> {
        let context = self.context;
        let method = message.method.clone().unwrap_or_default();
        let is_tool_call = is_same_key(method.trim(), "tools/call");
        let Some(request_id) = message.id.clone().filter(|_| message.method.is_some()) else {
            if method == "notifications/cancelled" {
                let params: Value = parse_raw_json(message.params.as_ref()).unwrap_or_default();
                context.pending_requests.remove_request(&params["requestId"]);
            }
            if is_tool_call {
                context.print_warning("dropped a tools/call without an `id`");
            } else {
                context.send_to_server(&message);
            }
            return None;
        };
        let parsed_call = match is_tool_call.then(|| parse_tool_call(&context.server_name, &mut message)).transpose() {
            Ok(parsed_call) => parsed_call,
            Err(error) => {
                context.send_to_client(&Message::new_error(request_id, ErrorCode::InvalidParams, error));
                return None;
            }
        };
        let response_action = match &*method {
            "initialize" | "server/discover" => ResponseAction::FilterInstructions,
            _ if is_same_key(method.trim(), "tools/list") => ResponseAction::FilterToolList,
            _ => ResponseAction::Forward,
        };
        if let Err(error) = context.pending_requests.register_client_request(&request_id, response_action) {
            context.send_to_client(&Message::new_error(request_id, ErrorCode::InvalidRequest, error));
            return None;
        }
        let Some(ParsedToolCall { call, metadata, request_state }) = parsed_call else {
            context.send_to_server(&message);
            return None;
        };
        let (sequence_number, round_count) =
            match request_state.and_then(|state| context.continuations.take_continuation(&call, &state)) {
                Some(original) => (original.sequence_number, original.round_count + 1),
                None => (self.call_count.fetch_add(1, Relaxed) + 1, 0),
            };
        Some(PendingCall { request_id, call, sequence_number, round_count, metadata, message })
    }

    /// Forwards or blocks `pending_call`. With `WaitMode::NonBlocking`, returns it if the decision requires a wait.
    fn authorize_call(&self, pending_call: PendingCall, wait_mode: WaitMode) -> Option<PendingCall> {
        let context = self.context;
        let tool = &pending_call.call.tool;
        if context.lock_verifier.needs_tool_listing(tool) {
            if wait_mode == WaitMode::NonBlocking {
                return Some(pending_call);
            }
            self.verify_server_tools(pending_call.metadata.clone());
        }
        // A withheld tool raises no approval request, but a deny rule or the call limit takes precedence over it.
        let is_withheld = context.lock_verifier.is_tool_withheld(tool);
        let is_retry = pending_call.round_count > 0;
        let query = ToolQuery::Authorize {
            call: pending_call.call.clone(),
            call_number: pending_call.sequence_number,
            waits_for_approval: wait_mode == WaitMode::Blocking && !is_withheld && !is_retry,
        };
        match context.authority.send_query(query) {
            Some(ToolResponse::Allowed | ToolResponse::NeedsApproval) if is_withheld => self.block_call(
                &pending_call,
                "the tool's definition differs from sandrun.lock; review it with `sandrun lock --check`",
            ),
            Some(ToolResponse::NeedsApproval) if !is_retry => return Some(pending_call),
            Some(ToolResponse::Allowed | ToolResponse::NeedsApproval) => self.forward_call(pending_call),
            Some(ToolResponse::Denied(reason)) => self.block_call(&pending_call, &reason),
            Some(ToolResponse::LimitExceeded(limit)) => {
                self.block_call(&pending_call, &format!("{limit} is exceeded, and the server is terminated"));
                context.authority.send_query(ToolQuery::TerminateRun);
            }
            _ => self.block_call(&pending_call, "the launcher did not respond to the policy query"),
        }
        None
    }

    fn forward_call(&self, pending_call: PendingCall) {
        let PendingCall { request_id, call, sequence_number, round_count, message, .. } = pending_call;
        let action = ResponseAction::CompleteCall(AuthorizedCall { call, sequence_number, round_count });
        // The client can have cancelled the request during a wait.
        if self.context.pending_requests.replace_action(&request_id, action) {
            self.context.send_to_server(&message);
        }
    }

    /// Responds with a tool result and not a JSON-RPC error, because clients show only results to the model.
    fn block_call(&self, pending_call: &PendingCall, reason: &str) {
        let text =
            format!("{BLOCKED_PREFIX}: {} was not called: {reason}", Escaped(pending_call.call.to_qualified_name()));
        if self.context.pending_requests.remove_request(&pending_call.request_id).is_some() {
            let mut result = json!({"content": [{"type": "text", "text": text}], "isError": true});
            if pending_call.metadata.as_ref().is_some_and(|metadata| metadata[PROTOCOL_VERSION_KEY].is_string()) {
                result["resultType"] = "complete".into();
            }
            self.context.send_to_client(&Message::new_result(pending_call.request_id.clone(), &result));
        }
    }

    /// Lists and verifies the server's tools, for a client that calls a tool without listing it first.
    fn verify_server_tools(&self, mut metadata: Option<Value>) {
        let context = self.context;
        if let Some(fields) = metadata.as_mut().and_then(Value::as_object_mut) {
            fields.remove("progressToken");
        }
        let request_page = |mut params: Value| {
            let request_id = json!(format!("sandrun-{}", self.internal_request_count.fetch_add(1, Relaxed)));
            if let Some(metadata) = &metadata {
                params["_meta"] = metadata.clone();
            }
            let receiver = context.pending_requests.register_internal_request(&request_id);
            context.send_to_server(&Message::new_request(Some(request_id), "tools/list", &params));
            let response = receiver.recv_timeout(TOOL_LIST_TIMEOUT).map_err(|_| ServerError::NoToolList)?;
            parse_raw_json(response.result.as_ref()).ok_or(ServerError::NoToolList)
        };
        match collect_tool_definitions(request_page) {
            Ok(tools) => {
                for (name, definition) in tools {
                    context.verify_listed_tool(&name, definition);
                }
            }
            Err(error) => context.print_warning(error),
        }
    }
}
