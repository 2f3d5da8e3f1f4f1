//! Resolution of a tracee's paths to descriptors, and the identity and ownership of the resulting files.

pub mod file_id;
pub mod locator;
pub mod ownership;
pub mod resolved;
pub mod resolver;
