//! Pagination of `tools/list`.

use super::error::ServerError;
use crate::config::lockfile::normalize_tool_definition;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const MAX_PAGE_COUNT: usize = 1000;

/// Returns the normalized definitions by tool name. `request_page` sends `tools/list` with the given `params`, and
/// returns the `result`.
pub(super) fn collect_tool_definitions(
    mut request_page: impl FnMut(Value) -> Result<Value, ServerError>,
) -> Result<BTreeMap<String, Value>, ServerError> {
    let mut tools = BTreeMap::new();
    let mut params = json!({});
    for _ in 0..MAX_PAGE_COUNT {
        let page = request_page(params)?;
        for tool in page["tools"].as_array().ok_or(ServerError::ToolsNotAnArray)? {
            let name = tool["name"].as_str().ok_or(ServerError::UnnamedTool)?;
            let previous = tools.insert(name.to_owned(), normalize_tool_definition(tool.clone()));
            if previous.is_some_and(|previous| previous != tools[name]) {
                return Err(ServerError::ConflictingDefinitions { tool: name.into() });
            }
        }
        match &page["nextCursor"] {
            Value::Null => return Ok(tools),
            cursor => params = json!({"cursor": cursor}),
        }
    }
    Err(ServerError::TooManyPages { limit: MAX_PAGE_COUNT })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_two_pages(first_tool: Value, second_tool: Value) -> Result<BTreeMap<String, Value>, ServerError> {
        collect_tool_definitions(|params| match params["cursor"].as_str() {
            None => Ok(json!({"tools": [first_tool], "nextCursor": "2"})),
            Some(_) => Ok(json!({"tools": [second_tool]})),
        })
    }

    #[test]
    fn a_tool_may_repeat_only_with_the_same_definition() {
        let tools = collect_two_pages(json!({"name": "a", "_meta": {}}), json!({"name": "a"})).unwrap();
        assert_eq!(tools, [("a".into(), json!({"name": "a", "_meta": {}}))].into());
        let result = collect_two_pages(json!({"name": "a"}), json!({"name": "a", "description": "b"}));
        assert!(matches!(result, Err(ServerError::ConflictingDefinitions { .. })));
    }

    #[test]
    fn endless_pagination_is_an_error() {
        let result = collect_tool_definitions(|_| Ok(json!({"tools": [], "nextCursor": "next"})));
        assert!(matches!(result, Err(ServerError::TooManyPages { .. })));
    }
}
