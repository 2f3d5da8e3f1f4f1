//! What the caller specifies about a run.

use crate::config::environment::Environment;
use crate::config::options::LoadOptions;
use crate::protocol::channel::Channel;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The subcommand that starts a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunMode {
    Command,
    /// `sandrun mcp`, which enforces MCP rules.
    McpFilter,
    /// `sandrun learn`, which must see every denied read.
    Learn,
}

/// Everything that the caller specifies about a run.
pub struct RunRequest {
    pub command: Vec<OsString>,
    pub cwd: PathBuf,
    /// The launcher's own environment, before any variable is withheld.
    pub env: Environment,
    /// The policy flags. `prepare_run` adds what `command` and `options` imply.
    pub load_options: LoadOptions,
    pub workspace: Option<PathBuf>,
    pub kernel_only: bool,
    pub strict: bool,
    pub mode: RunMode,
    pub options: LauncherOptions,
}

/// The options that are not part of the policy. Each field holds the command-line flag of the same name.
#[derive(Clone, Debug, Default)]
pub struct LauncherOptions {
    /// The timeout of an approval request.
    pub wait: Option<Duration>,
    /// A shell command that answers approval requests.
    pub approver: Option<OsString>,
    /// A channel to the program that started this run through the library and answers its approval requests.
    pub asks_to: Option<Arc<Channel>>,
    /// A shell command that runs after the run has ended.
    pub on_end: Option<OsString>,
    /// A file that receives a copy of the run log.
    pub log: Option<PathBuf>,
    pub quiet: bool,
    pub fail_on_deny: bool,
    pub undo_on_failure: bool,
}

impl LauncherOptions {
    /// Whether a program answers approval requests, instead of the user.
    pub(super) fn has_approver(&self) -> bool {
        self.approver.is_some() || self.asks_to.is_some()
    }
}
