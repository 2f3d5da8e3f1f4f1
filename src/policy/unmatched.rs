//! The treatment of hosts and access requests that no rule matches.

use serde::{Deserialize, Serialize};
use std::str::FromStr;

/// The value of `unmatched`: the verdict on a host, a local port or a `sandrun request` that no rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unmatched {
    /// Ask the approver, the terminal or `sandrun pending`, as an ask rule does.
    Ask,
    /// Deny without asking.
    Deny,
}

#[derive(Debug, thiserror::Error)]
#[error("expected `ask` or `deny`")]
pub struct InvalidUnmatched;

impl FromStr for Unmatched {
    type Err = InvalidUnmatched;

    fn from_str(text: &str) -> Result<Self, InvalidUnmatched> {
        match text.trim() {
            "ask" => Ok(Self::Ask),
            "deny" => Ok(Self::Deny),
            _ => Err(InvalidUnmatched),
        }
    }
}

/// Who is asked about an unmatched request in one run, from the most restrictive mode to the most permissive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnmatchedMode {
    Deny,
    /// Only the user, and never an approver.
    Terminal,
    Ask,
}
