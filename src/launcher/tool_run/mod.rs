//! Tool runs: the sub-runs in which an agent's commands, MCP servers and hooks run, without its login and state.
//!
//! A tool run starts with the first call, and lasts as long as the agent's run. Its command is a `spawner`, which
//! starts one process for each call. So a call loads no policy, and all calls share their servers, background jobs and
//! approvals. The agent starts a shim, which is the `client` of one call.

pub(super) mod call_table;
pub mod client;
pub(super) mod install;
pub mod messages;
pub(super) mod service;
pub mod spawner;
