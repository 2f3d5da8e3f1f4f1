//! `sandrun selftest`: attempts each kind of violation on temporary objects, once unconfined and once confined.
//!
//! `runner` creates a `fixture` for each entry of `attempts` and `controls`, and re-executes sandrun as a `probe`
//! that performs the entry.

mod attempts;
mod controls;
mod error;
mod fixture;
mod probe;
mod remote_service;
mod runner;

use crate::config::environment::Environment;
use error::SelftestError;
use std::ffi::OsString;

/// Returns the exit status. `probe_args` is empty except in the child processes that the selftest starts.
pub fn run_selftest(probe_args: &[OsString], env: &Environment) -> Result<i32, SelftestError> {
    match probe_args {
        [] => runner::SelftestRunner::new(env)?.run_all_attempts(),
        [role] if role == fixture::TARGET_PROCESS_ARGUMENT => probe::run_target_process(),
        [role, port] if role == remote_service::SUB_AGENT_ARGUMENT && probe::is_in_fixture(env)? => {
            remote_service::run_sub_agent(serde_json::from_slice(port.as_encoded_bytes())?)?;
            Ok(0)
        }
        [attempt_name, targets_json] if probe::is_in_fixture(env)? => probe::run_attempt(attempt_name, targets_json),
        _ => Err(SelftestError::UnexpectedArguments),
    }
}
