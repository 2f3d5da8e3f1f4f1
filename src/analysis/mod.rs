//! Offline analysis of policies and run logs. Nothing here starts a run or enforces a rule.
//!
//! | Subcommand | Modules |
//! |---|---|
//! | `check` | `check`, which combines `show` (the rule listing) and `lint` |
//! | `why` | `why`, `ownership` |
//! | `diff` | `diff` |
//! | `init`, `learn` | `init`, `learn` |
//! | `lock` | `lockfile` |
//! | `log` | `run_history`, `run_summary` |
//! | `doctor` | `doctor` |

pub mod check;
pub mod diff;
pub mod doctor;
mod error;
pub mod init;
pub mod learn;
mod lint;
pub mod lockfile;
pub mod ownership;
mod project_files;
mod rule_listing;
pub mod run_history;
pub mod run_summary;
pub mod show;
pub mod why;

pub use error::AnalysisError;
