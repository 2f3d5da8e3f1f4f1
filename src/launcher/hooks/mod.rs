//! The user's shell commands that run outside the sandbox: `--approver` and `--on-end`.

pub mod end_hook;
pub mod host_command;
