//! The run log: one JSON Lines file per run in the state directory, copied to the `--log` file.

pub mod debug_log;
pub mod format;
pub mod line_writer;
mod paths;
mod redact;
pub mod store;
pub mod writer;
