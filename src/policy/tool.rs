//! Tool calls, and the patterns of the rules on MCP tools and agent tools.

use crate::policy::error::ParseError;
use crate::policy::wildcard;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A call of an MCP server's tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub server: String,
    pub tool: String,
    /// `None` queries whether to list the tool: whether any call of it could be allowed.
    pub arguments: Option<Map<String, Value>>,
}

impl ToolCall {
    /// Parses `mcp__SERVER__TOOL`.
    pub fn from_qualified_name(name: &str, arguments: Option<Map<String, Value>>) -> Option<Self> {
        let (server, tool) = name.strip_prefix("mcp__")?.split_once("__")?;
        Some(Self { server: server.into(), tool: tool.into(), arguments })
    }

    pub fn to_qualified_name(&self) -> String {
        format!("mcp__{}__{}", self.server, self.tool)
    }
}

pub fn is_punctuation(character: char) -> bool {
    character.is_ascii() && !character.is_ascii_alphanumeric() && character != '-'
}

/// Lexically resolves `.`, `..` and repeated slashes in a path or URL. Unlike `normalize_path`, it keeps a URL's
/// authority and the leading `..` of a relative path.
fn normalize_path_text(text: &str) -> String {
    let (prefix, rest) = text.split_at(
        text.find("://")
            .filter(|offset| !text[..*offset].contains('/'))
            .map_or(usize::from(text.starts_with('/')), |offset| offset + 3),
    );
    let mut components: Vec<&str> = Vec::new();
    // `..` never removes a URL's authority.
    let fixed_count = usize::from(prefix.len() > 1);
    for name in rest.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match name {
            ".." if components.len() > fixed_count && components.last() != Some(&"..") => _ = components.pop(),
            ".." if !prefix.is_empty() => {}
            _ => components.push(name),
        }
    }
    prefix.to_owned() + &components.join("/")
}

/// Whether a case-insensitive JSON decoder, such as Go's, treats the two keys as equal.
pub fn is_same_key(left: &str, right: &str) -> bool {
    let fold_case = |key| str::chars(key).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    fold_case(left).eq(fold_case(right))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolPattern {
    /// `*` is a wildcard in `server` and `tool`.
    pub server: String,
    pub tool: String,
    pub argument: Option<ArgumentPattern>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArgumentPattern {
    pub key: String,
    /// The literal pieces between the wildcards of the value's pattern.
    pub pieces: Vec<String>,
}

impl ToolPattern {
    /// `name` is the text after `mcp__`, and `argument` the text in parentheses.
    pub fn parse(name: &str, argument: Option<&str>) -> Result<Self, ParseError> {
        let (server, tool) = name.split_once("__").unwrap_or((name, "*"));
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|character| character.is_alphanumeric() || "_-.*".contains(character))
        };
        if !is_name(server) || !is_name(tool) {
            return Err(ParseError::InvalidToolName);
        }
        let argument = match argument.filter(|text| *text != "*").map(|text| text.split_once('=')) {
            None => None,
            Some(Some((key, value))) if !key.trim().is_empty() => {
                Some(ArgumentPattern::parse(key.trim(), value.trim())?)
            }
            Some(_) => return Err(ParseError::InvalidToolArgument { tool_name: name.into() }),
        };
        Ok(Self { server: server.into(), tool: tool.into(), argument })
    }

    /// A pattern for Claude Code's `mcp__SERVER__TOOL(key:value)`, where only `*` is special in the value.
    pub fn with_parameter(name: &str, parameter: ToolParameter) -> Result<Self, ParseError> {
        let pieces = parameter.value.split('*').map(String::from).collect();
        Ok(Self { argument: Some(ArgumentPattern { key: parameter.key.into(), pieces }), ..Self::parse(name, None)? })
    }

    /// The narrowest pattern that matches `call`, constraining only the argument `key`.
    pub fn from_exact(call: &ToolCall, key: Option<&str>) -> Option<Self> {
        let value = key.and_then(|key| Some((key, call.arguments.as_ref()?.get(key)?.as_str()?)));
        let argument = value.map(|(key, value)| ArgumentPattern { key: key.into(), pieces: vec![value.into()] });
        (!call.to_qualified_name().contains('*')).then(|| Self {
            server: call.server.clone(),
            tool: call.tool.clone(),
            argument,
        })
    }

    /// Matches as a deny or ask. Agents replace punctuation in names with `_`, so all punctuation compares equal.
    pub fn matches_restriction(&self, call: &ToolCall) -> bool {
        let matches_name = |pattern: &str, name: &str| {
            let (pattern, name) = (
                pattern.replace(|character| is_punctuation(character) && character != '*', "_"),
                name.replace(is_punctuation, "_"),
            );
            wildcard::matches(&pattern, &name)
                || wildcard::matches(&pattern, name.replace(|character: char| !character.is_ascii(), "_"))
        };
        let has_matching_name = matches_name(&self.server, &call.server) && matches_name(&self.tool, &call.tool);
        has_matching_name
            && self.argument.as_ref().is_none_or(|argument| {
                let mut call_arguments = call.arguments.iter().flatten();
                call_arguments.any(|(key, value)| {
                    is_same_key(key, &argument.key) && argument.matches_restriction(value)
                        || argument.is_nested_in(key, value)
                })
            })
    }

    /// Matches as an allow.
    pub fn matches_grant(&self, call: &ToolCall) -> bool {
        let has_matching_name =
            wildcard::matches(&self.server, &call.server) && wildcard::matches(&self.tool, &call.tool);
        has_matching_name
            && self.argument.as_ref().zip(call.arguments.as_ref()).is_none_or(|(argument, call_arguments)| {
                call_arguments.contains_key(&argument.key)
                    && argument.list_values(call_arguments).all(|value| argument.matches_grant(value))
            })
    }
}

impl ArgumentPattern {
    fn parse(key: &str, pattern: &str) -> Result<Self, ParseError> {
        let starts_with_argument = |rest: &str| {
            rest.split_once('=').is_some_and(|(key, _)| {
                key.trim().chars().all(|character| character.is_alphanumeric() || character == '_')
            })
        };
        if key.contains('*') {
            return Err(ParseError::WildcardArgumentName(key.into()));
        } else if pattern.replace("\\,", "").split(',').skip(1).any(starts_with_argument) {
            return Err(ParseError::MultipleArguments);
        } else if pattern.len() > 1
            && ['"', '\''].iter().any(|quote| pattern.starts_with(*quote) && pattern.ends_with(*quote))
        {
            return Err(ParseError::QuotedArgumentValue);
        }
        let mut pieces = Vec::new();
        let mut piece = String::new();
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            match character {
                '*' => pieces.push(std::mem::take(&mut piece)),
                '\\' => piece.push(characters.next().ok_or(ParseError::TrailingBackslash)?),
                _ => piece.push(character),
            }
        }
        pieces.push(piece);
        Ok(Self { key: key.into(), pieces })
    }

    fn list_values<'a>(&'a self, call_arguments: &'a Map<String, Value>) -> impl Iterator<Item = &'a Value> {
        call_arguments.iter().filter(|(key, _)| is_same_key(key, &self.key)).map(|(_, value)| value)
    }

    fn matches_text(&self, text: &[u8]) -> bool {
        wildcard::matches_pieces(self.pieces.iter().map(String::as_bytes), text)
    }

    /// The first piece with its complete path components normalized, unless that would remove all of them.
    fn normalize_first_piece(&self) -> String {
        let first = &self.pieces[0];
        let (components, rest) =
            first.split_at(if self.pieces.len() == 1 { first.len() } else { first.rfind('/').unwrap_or(0) });
        Some(normalize_path_text(components))
            .filter(|normalized| !normalized.is_empty() && !normalized.ends_with('/'))
            .map_or(first.clone(), |components| components + rest)
    }

    /// Whether `self.key` is a dotted path into the composite `value` of `key`, as `options.force` is for `options`.
    fn is_nested_in(&self, key: &str, value: &Value) -> bool {
        (value.is_object() || value.is_array())
            && self.key.split_once('.').is_some_and(|(first, _)| is_same_key(first, key))
    }

    /// A value that a text pattern cannot evaluate, such as an object, matches.
    fn matches_restriction(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => {
                let (prefix, value) = (self.normalize_first_piece(), normalize_path_text(text));
                let pieces = [&prefix].into_iter().chain(&self.pieces[1..]).map(String::as_bytes);
                self.matches_text(text.as_bytes())
                    || self.matches_text(value.as_bytes())
                    || wildcard::matches_pieces(pieces, value.as_bytes())
            }
            Value::Array(items) => items.iter().any(|item| self.matches_restriction(item)),
            Value::Object(_) => true,
            // A server decodes `1e2` and `100.0` as 100, and `-0` as 0.
            Value::Number(number)
                if number.as_f64().is_some_and(|float| self.matches_text((float + 0.0).to_string().as_bytes())) =>
            {
                true
            }
            _ => self.matches_text(value.to_string().as_bytes()),
        }
    }

    /// A wildcard never grants a value with a `..` component, which could escape the literal prefix.
    fn matches_grant(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => {
                let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                let has_parent_component = self.pieces.len() > 1 && decoded.split(['/', '\\']).any(|name| name == "..");
                self.matches_text(text.as_bytes()) && !has_parent_component
            }
            Value::Array(items) => !items.is_empty() && items.iter().all(|item| self.matches_grant(item)),
            Value::Object(_) | Value::Null => false,
            _ => self.matches_text(value.to_string().as_bytes()),
        }
    }
}

/// The argument of Claude Code's `Tool(key:value)`, which matches one top-level input of a call.
#[derive(Clone, Copy)]
pub struct ToolParameter<'a> {
    pub key: &'a str,
    pub value: &'a str,
}

impl<'a> ToolParameter<'a> {
    pub fn parse(argument: &'a str) -> Option<Self> {
        let (key, value) = argument.split_once(':')?;
        let (key, value) = (key.trim(), value.trim());
        let is_key =
            !key.is_empty() && key.chars().all(|character| character.is_alphanumeric() || "_-".contains(character));
        (is_key && !value.is_empty()).then_some(Self { key, value })
    }

    pub fn from_rule(rule: &'a str) -> Option<Self> {
        Self::parse(rule.split_once('(')?.1.strip_suffix(')')?)
    }
}

/// The wildcard patterns equivalent to a rule on an agent tool. As in a command rule, a trailing ` *` or `:*` is optional.
pub fn list_agent_tool_patterns(rule: &str) -> Vec<String> {
    let tool = rule.split('(').next().unwrap_or(rule).trim_end();
    let normalized = match ToolParameter::from_rule(rule) {
        Some(ToolParameter { key: "domain", value: "*" }) if tool == "WebFetch" => tool.into(),
        Some(ToolParameter { key, value }) => format!("{tool}({key}:{value})"),
        None if rule[tool.len()..].chars().all(|character| "(:*) ".contains(character)) => tool.into(),
        None => rule.to_owned(),
    };
    let rule = normalized.as_str();
    match (rule, rule.strip_suffix(":*)").or(rule.strip_suffix(" *)"))) {
        (name, _) if !name.contains('(') => vec![name.into(), format!("{name}(*")],
        (_, Some(prefix)) => vec![rule.into(), format!("{prefix})"), format!("{prefix} *)")],
        _ => vec![rule.into()],
    }
}

/// `call` is `Name` or `Name(detail)`.
pub fn matches_agent_tool(rule: &str, call: &str) -> bool {
    list_agent_tool_patterns(rule).iter().any(|pattern| wildcard::matches(pattern, call))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn create_call(name: &str, arguments: Value) -> ToolCall {
        ToolCall::from_qualified_name(name, arguments.as_object().cloned()).unwrap()
    }

    #[test]
    fn restriction_ignores_punctuation_in_names_and_grant_does_not() {
        let pattern = ToolPattern::parse("my_server", None).unwrap();
        let call = create_call("mcp__my.server__read", json!({}));
        assert!(pattern.matches_restriction(&call));
        assert!(!pattern.matches_grant(&call));
    }

    #[test]
    fn ambiguous_argument_values_are_restricted_but_not_granted() {
        let pattern = ToolPattern::parse("fs__read", Some("path=/srv/*")).unwrap();
        for (arguments, is_restricted, is_granted) in [
            (json!({"path": "/srv/a"}), true, true),
            (json!({"path": "/tmp/a"}), false, false),
            (json!({"path": "/tmp/..//srv/a"}), true, false),
            (json!({"path": "/srv/%2e%2e/a"}), true, false),
            (json!({"path": ["/srv/a", "/tmp/a"]}), true, false),
            (json!({"path": "/srv/a", "PATH": "/tmp/a"}), true, false),
            (json!({"path": {}}), true, false),
            (json!({}), false, false),
        ] {
            let call = create_call("mcp__fs__read", arguments);
            assert_eq!(pattern.matches_restriction(&call), is_restricted, "{call:?}");
            assert_eq!(pattern.matches_grant(&call), is_granted, "{call:?}");
        }
    }

    #[test]
    fn invalid_patterns_are_rejected() {
        assert_eq!(ToolPattern::parse("a b", None), Err(ParseError::InvalidToolName));
        for (argument, expected) in [
            ("path", ParseError::InvalidToolArgument { tool_name: "fs".into() }),
            ("p*=a", ParseError::WildcardArgumentName("p*".into())),
            ("a=1, b=2", ParseError::MultipleArguments),
            ("a='1'", ParseError::QuotedArgumentValue),
            ("a=\\", ParseError::TrailingBackslash),
        ] {
            assert_eq!(ToolPattern::parse("fs", Some(argument)), Err(expected));
        }
    }

    #[test]
    fn agent_tool_rule_matches_with_or_without_arguments() {
        assert!(matches_agent_tool("Agent", "Agent(Explore)"));
        assert!(matches_agent_tool("Skill(deploy *)", "Skill(deploy)"));
        assert!(!matches_agent_tool("Skill(deploy *)", "Skill(deployer)"));
    }
}
