//! The operations that the command line and the library invoke, as far as they need the launcher: to start a run,
//! to contact a live one, or to detect that this process is inside one.

mod context;
mod error;
mod inspect;
mod learn;
mod live_runs;
mod options;
mod reexec;
mod request;
mod trust;
mod undo;

pub use context::{InsideRunError, ProcessContext, require_outside_run};
pub use inspect::{check_policy, diagnose_environment, explain_action, list_run_logs, load_run_log};
pub use learn::{LearnOutcome, run_and_propose_rules};
pub use live_runs::{ControlError, LiveRuns};
pub use options::{PolicyOptions, RunOptions, run_command};
pub use reexec::{InternalEntryPoint, build_launcher_command, init_process};
pub use request::request_access;
pub use trust::{revoke_workspace_trust, trust_workspace};
pub use undo::{create_checkpoint, discover_journal_paths, resolve_undo_path};
