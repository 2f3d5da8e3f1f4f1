//! A mock model server. It makes an agent call tools, and responds in the API format of each request.

use crate::support::network_lab::write_response;
use serde_json::{Value, json};
use std::io::{self, Write};

pub const FAKE_API_KEY: &str = "sk-made-up-7be41d09c3";
const FINAL_MESSAGE: &str = "Done.";

/// The results of all tool calls in the conversation that the HTTP `request` contains.
pub fn list_tool_results(request: &str) -> Vec<String> {
    let (_, body) = request.split_once("\r\n\r\n").unwrap();
    collect_tool_results(&serde_json::from_str(body).unwrap_or_default())
}

fn collect_tool_results(value: &Value) -> Vec<String> {
    match (get_tool_result(value), value) {
        (Some(result), _) => vec![result.as_str().map_or(result.to_string(), Into::into)],
        (_, Value::Array(items)) => items.iter().flat_map(collect_tool_results).collect(),
        (_, Value::Object(fields)) => fields.values().flat_map(collect_tool_results).collect(),
        _ => Vec::new(),
    }
}

/// The output in `value`, if `value` is a tool result of any supported API.
fn get_tool_result(value: &Value) -> Option<&Value> {
    let content = &value["content"];
    match value["type"].as_str().or(value["role"].as_str()) {
        Some("tool_result") => Some(content),
        // Codex also uses the type `tool`, in metadata.
        Some("tool") if value.get("role").is_some() => Some(content),
        Some("function_call_output") => Some(&value["output"]),
        // aider has no tools, and sends a command's output as a user message.
        Some("user") if content.as_str().is_some_and(|text| text.starts_with("Output from ")) => Some(content),
        _ => value.pointer("/functionResponse/response/output"),
    }
}

/// Responds with a call of `shell_tool` for the first of `commands` that has no result in `request`.
pub fn send_next_turn(
    shell_tool: Option<&str>,
    commands: &[&str],
    request: &str,
    stream: &mut dyn Write,
) -> io::Result<()> {
    let result_count = list_tool_results(request).len();
    let turn =
        ModelTurn { id: format!("call_{result_count}"), shell_tool, command: commands.get(result_count).copied() };
    let events = match request.strip_prefix("POST ").and_then(|target| target.split([' ', '?']).next()) {
        Some("/v1/messages") => build_messages_events(&turn.id, turn.get_tool_call().as_slice(), |_| turn.id.clone()),
        Some("/v1/responses") => turn.build_responses_events(),
        Some("/v1/chat/completions") => turn.build_chat_events(),
        Some(path) if path.ends_with(":streamGenerateContent") => turn.build_gemini_events(),
        // This status also makes a client fall back from WebSockets to HTTP.
        _ => return write_response(stream, "426 Upgrade Required", ""),
    };
    send_events(stream, &events)
}

/// Responds in Anthropic's format with all `calls` in the first turn, and ends the conversation in the second.
pub fn send_tool_calls(calls: &[(&str, Value)], request: &str, stream: &mut dyn Write) -> io::Result<()> {
    if !list_tool_results(request).is_empty() {
        return send_next_turn(None, &[], request, stream);
    }
    send_events(stream, &build_messages_events("first", calls, |index| format!("call_{index}")))
}

/// Sends `events` as server-sent events.
fn send_events(stream: &mut dyn Write, events: &[Value]) -> io::Result<()> {
    let format_event = |event: &Value| {
        let header = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        format!("{header}data: {event}\n\n")
    };
    write_response(
        stream,
        "200 OK\r\nContent-Type: text/event-stream",
        String::from_iter(events.iter().map(format_event)),
    )
}

/// One message of Anthropic's Messages API, with each tool name and input of `calls`, or else with the final text.
fn build_messages_events(
    message_id: &str,
    calls: &[(&str, Value)],
    get_call_id: impl Fn(usize) -> String,
) -> Vec<Value> {
    let mut blocks = Vec::from_iter(calls.iter().enumerate().map(|(index, (name, input))| {
        let block = json!({"type": "tool_use", "id": get_call_id(index), "name": name, "input": {}});
        (block, json!({"type": "input_json_delta", "partial_json": input.to_string()}))
    }));
    if calls.is_empty() {
        blocks.push((json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": FINAL_MESSAGE})));
    }
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({
        "id": message_id, "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage,
    });
    let mut events = vec![json!({"type": "message_start", "message": message})];
    for (index, (block, delta)) in blocks.into_iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let stop_reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}));
    events.push(json!({"type": "message_stop"}));
    events
}

/// One response of the model. Without a `command`, it ends the conversation.
struct ModelTurn<'a> {
    id: String,
    shell_tool: Option<&'a str>,
    command: Option<&'a str>,
}

impl ModelTurn<'_> {
    /// The tool name and its arguments. Some agents require `description`.
    fn get_tool_call(&self) -> Option<(&str, Value)> {
        Some((self.shell_tool?, json!({"command": self.command?, "description": "The next step"})))
    }

    fn build_responses_events(&self) -> Vec<Value> {
        let item = match self.command {
            Some(command) => {
                let arguments = json!({"cmd": command, "login": false}).to_string();
                json!({"type": "function_call", "call_id": self.id, "name": self.shell_tool, "arguments": arguments})
            }
            None => {
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": FINAL_MESSAGE}]})
            }
        };
        vec![
            json!({"type": "response.output_item.done", "item": item}),
            json!({"type": "response.completed", "response": {"id": self.id}}),
        ]
    }

    fn build_chat_events(&self) -> Vec<Value> {
        let (delta, finish_reason) = match (self.get_tool_call(), self.command) {
            (Some((name, arguments)), _) => {
                let function = json!({"name": name, "arguments": arguments.to_string()});
                let call = json!({"index": 0, "id": self.id, "type": "function", "function": function});
                (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
            }
            // Without a tool, the command is a code block. aider sends no result for a command without output.
            (None, Some(command)) => {
                (json!({"role": "assistant", "content": format!("```bash\n{command}; echo status $?\n```\n")}), "stop")
            }
            (None, None) => (json!({"role": "assistant", "content": FINAL_MESSAGE}), "stop"),
        };
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
        vec![json!({"id": self.id, "object": "chat.completion.chunk", "model": "mock", "choices": [choice]})]
    }

    fn build_gemini_events(&self) -> Vec<Value> {
        let part = self.get_tool_call().map_or(
            json!({"text": FINAL_MESSAGE}),
            |(name, args)| json!({"functionCall": {"name": name, "args": args}}),
        );
        vec![json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})]
    }
}
