//! The subcommands that analyze or generate a policy, tested through the binary.

mod check;
mod diff;
mod diff_properties;
mod helpers;
mod init;
mod learn;
mod lock;
mod request_rules;
mod revisions;
