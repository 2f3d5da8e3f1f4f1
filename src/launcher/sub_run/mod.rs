//! Sub-runs: a `sandrun` inside a run asks the outermost launcher to start its command.
//!
//! A seccomp filter chain can have only one listener, so a sub-run gets its own broker, which enforces both policies.
//! Everything in its request comes from the sandbox: it can only narrow the policy, and no file is read or created on
//! its behalf.

pub mod broker;
pub mod client;
pub(super) mod connection;
pub mod messages;
pub(super) mod server;
