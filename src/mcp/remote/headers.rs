//! The request headers in which MCP revision 2026-07-28 repeats parts of a message.

use crate::mcp::message::PROTOCOL_VERSION_KEY;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use rustc_hash::FxHashMap;
use serde_json::Value;

pub(super) const PROTOCOL_VERSION_HEADER: &str = "mcp-protocol-version";
const BASE64_PREFIX: &str = "=?base64?";

/// The `inputSchema` of each tool that the server has listed, by name.
#[derive(Default)]
pub(super) struct ToolSchemas(FxHashMap<String, Value>);

impl ToolSchemas {
    pub(super) fn record_tool_list(&mut self, result: &Value) {
        for tool in result["tools"].as_array().into_iter().flatten() {
            if let Some(name) = tool["name"].as_str() {
                self.0.insert(name.into(), tool["inputSchema"].clone());
            }
        }
    }

    /// Returns no header for a request of an earlier revision.
    pub(super) fn derive_headers(&self, method: &str, params: &Value) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let version = &params["_meta"][PROTOCOL_VERSION_KEY];
        if !version.is_string() {
            return headers;
        }
        insert_header(&mut headers, PROTOCOL_VERSION_HEADER, version);
        insert_header(&mut headers, "mcp-method", &method.into());
        let name_key = match method {
            "resources/read" => "uri",
            _ if method.starts_with("tasks/") => "taskId",
            _ => "name",
        };
        insert_header(&mut headers, "mcp-name", &params[name_key]);
        if let Some(schema) = params["name"].as_str().and_then(|name| self.0.get(name))
            && method == "tools/call"
        {
            insert_argument_headers(&mut headers, schema, &params["arguments"]);
        }
        headers
    }
}

/// Inserts a header for each property of `arguments` whose schema has `x-mcp-header`.
fn insert_argument_headers(headers: &mut HeaderMap, schema: &Value, arguments: &Value) {
    for (key, property_schema) in schema["properties"].as_object().into_iter().flatten() {
        if let Some(name) = property_schema["x-mcp-header"].as_str() {
            insert_header(headers, &format!("mcp-param-{name}"), &arguments[key]);
        }
        insert_argument_headers(headers, property_schema, &arguments[key]);
    }
}

/// Does nothing unless `value` is a string, a number or a boolean.
fn insert_header(headers: &mut HeaderMap, name: &str, value: &Value) {
    let text = match value {
        Value::String(text) => encode_header_value(text),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return,
    };
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(text)) {
        _ = headers.try_insert(name, value);
    }
}

fn encode_header_value(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.trim() == text
        && !text.starts_with(BASE64_PREFIX)
        && text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
    if is_plain { text.into() } else { format!("{BASE64_PREFIX}{}?=", BASE64_STANDARD.encode(text)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn declared_arguments_become_headers_and_stay_text() {
        let properties =
            json!({"region": {"x-mcp-header": "Region"}, "page": {"properties": {"size": {"x-mcp-header": "Size"}}}});
        let mut schemas = ToolSchemas::default();
        schemas.record_tool_list(&json!({"tools": [{"name": "find", "inputSchema": {"properties": properties}}]}));
        let mut params = json!({"name": "find", "arguments": {"region": "a\r\nb", "page": {"size": 5}}});
        assert!(schemas.derive_headers("tools/call", &params).is_empty());

        params["_meta"] = json!({PROTOCOL_VERSION_KEY: "2026-07-28"});
        let headers = schemas.derive_headers("tools/call", &params);
        let names = ["mcp-method", "mcp-name", "mcp-param-region", "mcp-param-size"];
        assert_eq!(names.map(|name| &headers[name]), ["tools/call", "find", "=?base64?YQ0KYg==?=", "5"]);
    }
}
