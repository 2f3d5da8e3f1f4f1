//! Imports the restrictions in Codex's configuration, which the preset would lose by disabling Codex's sandbox.

mod config;
mod filesystem;
mod importer;
mod layers;
mod plugins;
mod servers;
mod stdio_server;

pub use layers::{import_codex_config, list_user_config_paths, read_config_files};
pub use servers::{is_trusted_in_files, list_stdio_servers};
pub use stdio_server::{ServerOrigin, StdioServer};
