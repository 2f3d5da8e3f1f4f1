//! `sandrun diff`: compares two policies by the requests that they allow.
//!
//! `revisions` reads the two sets of policy files, `comparison` loads them for each agent, `widening` searches for
//! requests whose verdict becomes less strict, and `report` formats the resulting `change`s.

mod change;
mod comparison;
mod masks;
mod report;
mod revisions;
pub mod widening;

pub use revisions::{diff_against_revision, diff_policy_files};
