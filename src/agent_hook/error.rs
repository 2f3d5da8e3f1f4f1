//! Failures of the hook and of the shims. Each one blocks the tool call.

use crate::config::error::ConfigError;
use crate::launcher::LaunchError;
use crate::mcp::McpError;
use crate::policy::UrlError;
use crate::text::Escaped;
use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error("cannot read the hook event: {0}")]
    ReadEvent(io::Error),
    #[error("the hook event exceeds the limit of {} MiB", .limit_bytes >> 20)]
    EventTooLarge { limit_bytes: u64 },
    #[error("invalid hook event: {}", Escaped(.0.to_string()))]
    InvalidEvent(serde_json::Error),
    #[error("invalid hook event: `cwd` must be an absolute path, got {}", Escaped(.0))]
    RelativeCwd(PathBuf),
    #[error("`tool_input` of {} has no string `{key}`", Escaped(.tool_name))]
    MissingInput { tool_name: String, key: &'static str },
    #[error("the path has {length} bytes, and the limit is {}", libc::PATH_MAX)]
    PathTooLong { length: usize },
    #[error("cannot determine the host of the WebFetch `url`: {0}")]
    InvalidUrl(#[from] UrlError),
    #[error("invalid hook event: `tool_name` is missing")]
    MissingToolName,
    #[error("the MCP server belongs to a project that is not trusted in Codex")]
    UntrustedProject,
    #[error(transparent)]
    Mcp(#[from] McpError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
}
