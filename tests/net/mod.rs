//! Network rules and secrets.

mod clients;
mod git_hosting;
mod host_secrets;
mod hosts;
mod http_rules;
mod loopback;
mod secrets;
mod udp;
