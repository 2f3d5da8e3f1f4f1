//! git's configuration format and repository layout, and a client that runs git without executing repository code.

pub mod client;
pub mod config;
pub mod config_redaction;
pub mod config_validation;
pub mod index;
pub mod index_stat;
pub mod repository;
pub mod subcommand;
pub mod user_config;
