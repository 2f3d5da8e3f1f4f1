//! The operations that a policy decides on.

use crate::policy::command::invocation::Invocation;
use crate::policy::host::Endpoint;
use crate::policy::http::request::{HttpRequest, RefUpdate};
use crate::policy::path::component::CaseMode;
use crate::policy::rights::Rights;
use crate::policy::tool::ToolCall;
use std::path::Path;

#[derive(Clone, Copy, Debug)]
pub struct PathRequest<'a> {
    /// Exactly one of `READ`, `WRITE` and `CONNECT`.
    pub right: Rights,
    /// Absolute, without `.` or `..`.
    pub path: &'a Path,
    pub is_dir: bool,
    /// The run created the directory entry, or is about to.
    pub is_created_by_run: bool,
    /// The file is not world-readable.
    pub is_private: bool,
    /// The path is a Unix socket on which the run listens.
    pub is_own_socket: bool,
    pub case: CaseMode,
}

impl<'a> PathRequest<'a> {
    pub fn new(right: Rights, path: &'a Path, is_dir: bool) -> Self {
        Self {
            right,
            path,
            is_dir,
            is_created_by_run: false,
            is_private: false,
            is_own_socket: false,
            case: CaseMode::Exact,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Path(PathRequest<'a>),
    /// Execute a program.
    Run(&'a Invocation),
    /// Connect to an endpoint.
    Net(&'a Endpoint),
    /// As `Net`, for a loopback endpoint on which the run listens.
    OwnEndpoint(&'a Endpoint),
    /// Send an HTTP request on a connection that `Net` has allowed.
    Http(&'a HttpRequest),
    /// As `Http`, for one ref of a git push.
    GitPush(&'a RefUpdate),
    /// Accept connections from other hosts on this port.
    Listen(u16),
    /// Inherit an environment variable.
    Env {
        name: &'a [u8],
        /// The variable is classified as a credential, and is denied by default.
        is_credential: bool,
    },
    /// Call an MCP tool.
    Tool(&'a ToolCall),
    /// Call a tool that is built into the agent, written as `Name` or `Name(detail)`.
    AgentTool(&'a str),
}

impl Request<'_> {
    /// Whether the request is a connect to a socket on which the run listens.
    pub(super) fn is_own_socket(self) -> bool {
        match self {
            Self::Path(request) => request.is_own_socket && request.right == Rights::CONNECT,
            Self::OwnEndpoint(endpoint) => endpoint.host.is_loopback(),
            _ => false,
        }
    }
}
