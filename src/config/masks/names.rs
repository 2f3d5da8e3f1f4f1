//! The file and variable names on which masks depend.

/// The directory in a run's `TMPDIR` in which its brokers record the masked files that the run wrote. No rule lets the
/// command change it.
pub const WRITTEN_FILES_DIRECTORY: &str = ".sandrun-masks";

// Defines one constant for each key of `policies/masks.toml`.
include!(concat!(env!("OUT_DIR"), "/masks.rs"));
