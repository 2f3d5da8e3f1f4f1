//! The control socket, through which commands outside the sandbox inspect and change a live run.

pub(super) mod grants;
pub(super) mod local_policy;
pub mod runtime_rules;
pub(super) mod server;
pub mod socket;
