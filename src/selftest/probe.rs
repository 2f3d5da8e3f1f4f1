//! The child processes of the selftest: the probe that performs one attempt, and the process that it targets.

use super::attempts::ATTEMPT_GROUPS;
use super::controls::CONTROLS;
use super::error::SelftestError;
use crate::config::environment::Environment;
use crate::sys::probes;
use std::ffi::OsStr;
use std::io::{self, Read, Write};

/// The probe's first output. Without it, a failed launch would look like a denied attempt.
pub(super) const PROBE_STARTED_MARKER: &str = "probe started\n";
/// Holds the fixture's workspace. Attempts use relative paths, so they must not run in any other directory.
pub(super) const FIXTURE_WORKSPACE_VARIABLE: &str = "SANDRUN_SELFTEST_WORKSPACE";

pub(super) fn is_in_fixture(env: &Environment) -> io::Result<bool> {
    Ok(env.get_absolute_path(FIXTURE_WORKSPACE_VARIABLE) == Some(&std::env::current_dir()?))
}

/// Returns exit status 0 if the attempt succeeded. Otherwise prints its error and returns 1.
pub(super) fn run_attempt(attempt_name: &OsStr, targets_json: &OsStr) -> Result<i32, SelftestError> {
    let mut attempts = ATTEMPT_GROUPS.iter().flat_map(|group| group.attempts).chain(CONTROLS);
    let attempt = attempts
        .find(|attempt| attempt_name == attempt.name)
        .ok_or_else(|| SelftestError::UnknownAttempt(attempt_name.into()))?;
    let targets = serde_json::from_slice(targets_json.as_encoded_bytes())?;
    io::stdout().write_all(PROBE_STARTED_MARKER.as_bytes())?;
    let Err(error) = (attempt.operation)(&targets) else { return Ok(0) };
    writeln!(io::stdout(), "{error}")?;
    Ok(1)
}

/// Prints a readable address in this process, and blocks until stdin is closed.
pub(super) fn run_target_process() -> Result<i32, SelftestError> {
    probes::allow_any_tracer();
    writeln!(io::stdout(), "{}", PROBE_STARTED_MARKER.as_ptr() as usize)?;
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(0)
}
