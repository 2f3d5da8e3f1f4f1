//! Presents a remote MCP server, which speaks streamable HTTP, as a stdio server.
//!
//! The bridge runs in the sandbox in place of a local server. So the same filter applies to it, its connections are
//! subject to the policy, and it has only the placeholder of a bound secret.

mod bridge;
mod endpoint;
mod error;
mod headers;
mod transport;

pub use bridge::run_bridge;
pub use endpoint::{BRIDGE_SUBCOMMAND, RemoteServer};
pub use error::RemoteError;
