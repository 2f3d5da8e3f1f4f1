//! Errors from parsing the parts of a rule or a limit.

use crate::policy::http::path::UrlPathError;

/// The messages omit the rule's text and source, which the configuration loader adds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("`..` cannot follow a wildcard")]
    ParentAfterWildcard,
    #[error("`.` and `..` cannot be escaped or come from a variable")]
    EscapedDotComponent,
    #[error("a backslash has nothing after it")]
    TrailingBackslash,
    #[error("a [...] class takes plain ASCII characters and ranges only, such as [a-z0-9]")]
    UnsupportedCharacterClass,
    #[error(r"a `[` is not closed; write \[ for the character itself")]
    UnclosedCharacterClass,
    #[error("{0}")]
    InvalidGlob(globset::ErrorKind),

    #[error("the command is empty")]
    EmptyCommand,

    #[error("`{0}` is not a host name or address")]
    InvalidHost(String),
    #[error("`{0}` is not a host name or address; write an international name in its xn-- form")]
    NonAsciiHost(String),
    #[error("`{0}` is not a port from 1 to 65535")]
    InvalidPort(String),
    #[error("a host is not a URL; write Net({authority})")]
    UrlAsHost { authority: String },
    #[error("write a range of addresses as CIDR: 10.0.0.0/8")]
    WildcardAddress,

    #[error("`{0}` is not an HTTP method; write one in upper case, or READ, WRITE or *")]
    InvalidMethod(String),
    #[error(transparent)]
    InvalidUrlPath(#[from] UrlPathError),
    #[error("`{0}` is not a ref pattern; write a full name, such as refs/heads/agent/*")]
    InvalidRefPattern(String),

    #[error("write mcp__SERVER or mcp__SERVER__TOOL")]
    InvalidToolName,
    #[error("write mcp__{tool_name}(ARGUMENT=PATTERN)")]
    InvalidToolArgument { tool_name: String },
    #[error("argument name `{0}` cannot contain `*`; an argument is named in full")]
    WildcardArgumentName(String),
    #[error("a rule matches one argument; write one rule for each, or `\\,` for a literal comma")]
    MultipleArguments,
    #[error("write the value without quotes, or with a backslash before the first")]
    QuotedArgumentValue,

    #[error("`{0}` is not a duration; write a number above 0 and a unit, such as 500ms, 30s or 10m")]
    InvalidDuration(String),
    #[error("`{0}` is not a size; write a number above 0 and a unit, such as 512MB or 2GiB")]
    InvalidSize(String),
}
