//! Compiles a policy, for the features of one kernel, into Landlock rulesets, a seccomp filter and rule strengths.

mod brokered;
mod candidate;
mod case_folding;
mod compiled;
mod directory_set;
mod error;
mod grant;
mod grantable;
mod host_filter;
mod kernel_features;
mod kernel_only;
mod landlock_ruleset;
mod path_probe;
mod read_access;
pub mod seccomp;
mod strength;

pub use case_folding::is_case_insensitive;
pub use compiled::{EnforcementPlan, PlanOptions};
pub use error::PlanError;
#[cfg(feature = "internals")]
pub use grant::GrantAccess;
pub use grant::LandlockGrant;
pub use kernel_features::*;
pub use path_probe::{build_path_request, open_path_fd};
pub use seccomp::filter::build_filter;
pub use strength::RuleStrength;
