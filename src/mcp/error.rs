//! Errors of `sandrun mcp` and `sandrun lock`.

use super::expansion::UnsetVariable;
use super::message::MessageError;
use super::remote::RemoteError;
use crate::analysis::lockfile::InstructionFileError;
use crate::config::error::ConfigError;
use crate::config::lockfile::LockfileError;
use crate::launcher::LaunchError;
use crate::launcher::operations::InsideRunError;
use crate::policy::Citation;
use crate::text::Escaped;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum McpError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    InsideRun(#[from] InsideRunError),
    #[error(transparent)]
    Lockfile(#[from] LockfileError),
    #[error(transparent)]
    InstructionFile(#[from] InstructionFileError),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    UnsetVariable(#[from] UnsetVariable),
    #[error("cannot start the MCP server: {0}")]
    StartServer(io::Error),
    #[error("cannot create a pipe for the MCP server: {0}")]
    CreatePipe(io::Error),
    #[error("{rule} would not match the server name `{server}`; use the same spelling in both")]
    ServerNameMismatch { rule: Citation, server: String },
    #[error(".mcp.json: {}", Escaped(.0.to_string()))]
    ReadServerConfig(io::Error),
    #[error(".mcp.json: {}", Escaped(.0.to_string()))]
    ParseServerConfig(serde_json::Error),
    #[error(".mcp.json: the command of server {} is not `sandrun mcp NAME -- SERVER` or `sandrun mcp NAME --url URL`", Escaped(.server))]
    InvalidWrapperCommand { server: String },
    #[error(".mcp.json: duplicate server name {}", Escaped(.server))]
    DuplicateServerName { server: String },
    #[error("server {}: {error}", Escaped(.server))]
    Server { server: String, error: ServerError },
}

/// A failure to get a valid response from an MCP server.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot start the launcher: {0}")]
    Spawn(io::Error),
    #[error("the server exited before it responded")]
    Disconnected,
    #[error(transparent)]
    InvalidMessage(#[from] MessageError),
    #[error("{method} failed: {}", Escaped(.error))]
    RequestFailed { method: &'static str, error: String },
    #[error("tools/list failed or timed out")]
    NoToolList,
    #[error("tools/list: `tools` is not an array")]
    ToolsNotAnArray,
    #[error("tools/list: a tool has no `name`")]
    UnnamedTool,
    #[error("tools/list: tool {} has two different definitions", Escaped(.tool))]
    ConflictingDefinitions { tool: String },
    #[error("tools/list: the result exceeds the limit of {limit} pages")]
    TooManyPages { limit: usize },
}
