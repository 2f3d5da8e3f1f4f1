//! Agent presets, the hook and the MCP filter. Only `real` runs the agents' own packages; the others use stub scripts.

mod hook;
mod mcp;
mod mcp_remote;
mod presets;
mod real;
mod settings;
mod state;
mod tool_runs;
