//! `sandrun learn`: turns the denials of one run into allow rules (`proposals`), and those into a `patch`.

mod patch;
mod path_filter;
mod proposals;

pub use patch::{add_allow_rule, create_policy_patch};
pub use path_filter::{is_shared_directory, list_executed_directories};
pub use proposals::{PROXY_ENABLING_RULE, RuleProposals, propose_rules};
