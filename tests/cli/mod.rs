//! Subcommands, the library, the Action and the manual.

mod action;
mod debug_log;
mod help;
mod library;
mod manual;
mod output_errors;
mod packaging;
mod run_log;
mod selftest;
mod stopped_broker;
mod terminal_hangup;
