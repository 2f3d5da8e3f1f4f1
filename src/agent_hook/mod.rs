//! The programs that an agent starts: the `hook`, which tells the model about the rules and the denials of its tool
//! calls, and the shims, which move its commands and MCP servers into a tool run.

mod error;
mod event;
mod exec_server;
mod hook;
mod policy_sources;
mod pre_tool_use;
mod recent_denials;
mod server_names;
mod shim;
mod tool_requests;

pub use hook::{EXIT_BLOCK, handle_hook_event, install_blocking_panic_hook};
pub use shim::run_shim;
