//! A minimal MCP client that reads a server's instructions and tool definitions for the lockfile.

use super::error::ServerError;
use super::message::{ErrorCode, Message, MessageError, PROTOCOL_VERSION_KEY, parse_raw_json};
use super::tool_list::collect_tool_definitions;
use crate::config::lockfile::LockedServer;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

const HANDSHAKE_VERSION: &str = "2025-06-18";
/// The first revision without `initialize`.
const STATELESS_VERSION: &str = "2026-07-28";

/// `launcher` must run the server in a sandbox with a timeout, and terminate the server on SIGTERM.
pub(super) fn query_server_tools(mut launcher: Command) -> Result<LockedServer, ServerError> {
    let mut child = launcher.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(ServerError::Spawn)?;
    let (Some(writer), Some(reader)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(ServerError::Disconnected);
    };
    let mut client = DiscoveryClient { writer, reader: BufReader::new(reader), last_request_id: 0 };
    let server = client.query_server();
    // The reader stays open until the server has exited, so that a final write does not raise SIGPIPE.
    drop(client.writer);
    _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
    let status = child.wait();
    log::debug!("MCP server launcher {} exited: {status:?}", child.id());
    server
}

struct DiscoveryClient<W, R> {
    writer: W,
    reader: R,
    last_request_id: u64,
}

impl<W: Write, R: BufRead> DiscoveryClient<W, R> {
    fn query_server(&mut self) -> Result<LockedServer, ServerError> {
        // Some servers list more tools to a client that declares more capabilities.
        let capabilities = json!({"roots": {"listChanged": true}, "sampling": {}, "elicitation": {}});
        let client_info = json!({"name": "sandrun", "version": env!("CARGO_PKG_VERSION")});
        let params =
            json!({"protocolVersion": HANDSHAKE_VERSION, "capabilities": capabilities, "clientInfo": client_info});
        // `initialize` comes first, because some servers exit at any other first request.
        let (description, metadata) = match self.call_method("initialize", &params) {
            Err(initialize_error @ ServerError::RequestFailed { .. }) => {
                let metadata = json!({
                    PROTOCOL_VERSION_KEY: STATELESS_VERSION,
                    "io.modelcontextprotocol/clientCapabilities": capabilities,
                    "io.modelcontextprotocol/clientInfo": client_info,
                });
                let result = self.call_method("server/discover", &json!({"_meta": metadata}));
                (result.or(Err(initialize_error))?, Some(metadata))
            }
            result => {
                let result = result?;
                self.send_message(&Message::new_request(None, "notifications/initialized", &json!({})))?;
                (result, None)
            }
        };
        let request_page = |mut params: Value| {
            if let Some(metadata) = &metadata {
                params["_meta"] = metadata.clone();
            }
            self.call_method("tools/list", &params)
        };
        let has_tools = !description["capabilities"]["tools"].is_null();
        let tools = if has_tools { collect_tool_definitions(request_page)? } else { BTreeMap::new() };
        Ok(LockedServer { instructions: description["instructions"].clone(), tools })
    }

    fn send_message(&mut self, message: &Message) -> Result<(), ServerError> {
        message.write_to(&mut self.writer).map_err(|_| ServerError::Disconnected)
    }

    /// Sends a request and returns its `result`. Requests from the server are rejected in the meantime.
    fn call_method(&mut self, method: &'static str, params: &Value) -> Result<Value, ServerError> {
        self.last_request_id += 1;
        let request_id = Some(Value::from(self.last_request_id));
        self.send_message(&Message::new_request(request_id.clone(), method, params))?;
        loop {
            match Message::read_from(&mut self.reader).ok_or(ServerError::Disconnected)? {
                Err(error @ MessageError::TooLong) => return Err(error.into()),
                Ok(Message { id: Some(id), method: Some(_), .. }) => {
                    self.send_message(&Message::new_error(id, ErrorCode::MethodNotFound, "method not supported"))?;
                }
                Ok(response) if response.id == request_id => {
                    return parse_raw_json(response.result.as_ref()).ok_or_else(|| ServerError::RequestFailed {
                        method,
                        error: parse_raw_json::<Value>(response.error.as_ref()).unwrap_or_default().to_string(),
                    });
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_requests_and_invalid_lines_do_not_end_discovery() {
        let server_output = r#"startup banner
            {"jsonrpc":"2.0","id":1,"method":"roots/list"}
            {"jsonrpc":"2.0","id":1,"result":{"capabilities":{},"instructions":"text"}}"#;
        let mut client = DiscoveryClient { writer: Vec::new(), reader: server_output.as_bytes(), last_request_id: 0 };
        assert_eq!(client.query_server().unwrap().instructions, "text");
        let sent = String::from_utf8(client.writer).unwrap();
        assert!(sent.contains("-32601") && !sent.contains("tools/list"), "{sent}");
    }
}
