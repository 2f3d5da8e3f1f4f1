//! The knowledge about particular tools, which is in `policies/ecosystems`.
//!
//! A launch only grants the installed paths and sets the variables. Configuration files are matched when a read is
//! about to be denied, and state directories are populated when a tool's program is executed.

pub(super) mod installed;
pub mod served_files;
pub mod table;
pub mod templates;
pub mod variables;
