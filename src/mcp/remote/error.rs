//! Errors of a remote MCP server and its transport.

use crate::mcp::expansion::UnsetVariable;
use crate::mcp::message::MessageError;
use crate::policy::url::UrlError;
use crate::text::Escaped;
use http::StatusCode;
use std::error::Error;

pub(super) type BoxError = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("--url: {0}")]
    InvalidUrl(#[from] UrlError),
    #[error("--url must start with http:// or https://, and have no user name or password; use --header")]
    UnsupportedUrl,
    /// The text can contain a token, so only its position is given.
    #[error("--header number {0} is not of the form `NAME: VALUE`")]
    InvalidHeader(usize),
    #[error(transparent)]
    UnsetVariable(#[from] UnsetVariable),
    #[error("cannot start the bridge to the remote server: {0}")]
    Start(std::io::Error),
    #[error("the request to the remote server failed: {}", Escaped(format_error_chain(&**.0)))]
    Transport(BoxError),
    #[error("the remote server responded with status {status}: {}", Escaped(.body))]
    Status { status: StatusCode, body: String },
    #[error("the remote server responded with status 401; pass a token with --header, and bind it under [secrets]")]
    Unauthorized,
    #[error("the remote server has ended the session")]
    SessionExpired,
    #[error("the remote server closed the stream before it responded")]
    NoResponse,
    #[error(transparent)]
    InvalidMessage(#[from] MessageError),
}

impl RemoteError {
    pub(super) fn from_transport(error: impl Into<BoxError>) -> Self {
        Self::Transport(error.into())
    }
}

fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    Vec::from_iter(std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string)).join(": ")
}
