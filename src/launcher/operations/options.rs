//! The options of a run as plain data. The command line and the library both produce them.

use super::context::{ProcessContext, require_outside_run};
use crate::broker::descriptors::CommandDescriptors;
use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::config::load::load_run_config;
use crate::config::options::LoadOptions;
use crate::config::revision::apply_policy_from;
use crate::config::run_config::RunConfig;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::options::{LauncherOptions, RunMode, RunRequest};
use crate::launcher::prepare::{PreparedRun, prepare_run};
use crate::policy::Unmatched;
use crate::protocol::channel::Channel;
use crate::run_log::debug_log::is_debug_log_fd;
use crate::sys;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::Path;
use std::time::Duration;

/// Each field is the policy flag of the same name. Paths are `OsString` because serde rejects a non-UTF-8 `PathBuf`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PolicyOptions {
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// `--policy`.
    pub policy_files: Vec<OsString>,
    pub policy_from: Option<String>,
    /// The `NAME=VALUE` assignments of `--var`.
    pub variables: Vec<String>,
    pub profile: Option<String>,
    pub agent: Option<String>,
    pub workspace: Option<OsString>,
    pub kernel_only: bool,
    pub kernel_reads: bool,
    pub unmatched: Option<Unmatched>,
    pub strict: bool,
}

impl PolicyOptions {
    pub fn workspace(&self) -> Option<&Path> {
        self.workspace.as_deref().map(Path::new)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Resolves relative paths against `cwd`, for a launcher that starts in another directory.
    pub fn to_absolute(&self, cwd: &Path) -> Self {
        let resolve_path = |path: &OsString| cwd.join(path).into_os_string();
        Self {
            policy_files: self.policy_files.iter().map(resolve_path).collect(),
            workspace: self.workspace.as_ref().map(resolve_path),
            ..self.clone()
        }
    }

    /// Reads the files that `policy_files` and `policy_from` name.
    pub fn build_load_options(&self, context: &ProcessContext) -> Result<LoadOptions, ConfigError> {
        let mut options = LoadOptions {
            allow: self.allow.clone(),
            ask: self.ask.clone(),
            deny: self.deny.clone(),
            vars: self.variables.clone(),
            profile: self.profile.clone(),
            agent: self.agent.clone(),
            kernel_reads: self.kernel_reads,
            unmatched: self.unmatched,
            ..LoadOptions::default()
        };
        for path in &self.policy_files {
            options.add_policy_file(&context.cwd, path.as_ref())?;
        }
        let Some(revision) = &self.policy_from else { return Ok(options) };
        require_outside_run("--policy-from")
            .map_err(|error| ConfigError::from_kind(ConfigErrorKind::InvalidOption, error))?;
        let run_paths = context.discover_run_paths(self.workspace())?;
        apply_policy_from(options, revision, &run_paths, self.workspace.is_some(), &context.env)
    }

    pub fn load_config(&self, context: &ProcessContext) -> Result<RunConfig, ConfigError> {
        let options = self.build_load_options(context)?;
        load_run_config(&options, context.discover_run_paths(self.workspace())?, &context.env, &context.env)
    }
}

/// The flags of `sandrun -- COMMAND`, without the command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunOptions {
    pub policy: PolicyOptions,
    pub timeout: Option<Duration>,
    /// `--wait`.
    pub approval_timeout: Option<Duration>,
    pub approver: Option<OsString>,
    /// An inherited socket to the program that answers approval requests through the library.
    pub approval_socket_fd: Option<RawFd>,
    pub on_end: Option<OsString>,
    /// `--log`.
    pub log_path: Option<OsString>,
    /// `--keep-fd`.
    pub kept_fds: Vec<RawFd>,
    pub quiet: bool,
    pub fail_on_deny: bool,
    pub undo_on_failure: bool,
}

impl RunOptions {
    /// Call it before this process opens a descriptor, which could take the number of a closed one in `kept_fds`.
    pub fn inherit_descriptors(&self) -> Result<CommandDescriptors, LaunchError> {
        // The caller did not pass the logger's descriptor, so it counts as closed.
        if let Some(fd) = self.kept_fds.iter().find(|fd| is_debug_log_fd(**fd)) {
            return Err(Errno::EBADF).context(format_args!("keep descriptor {fd}"));
        }
        Ok(CommandDescriptors::inherit(&self.kept_fds)?)
    }

    pub fn into_prepared_run(
        self,
        command: Vec<OsString>,
        context: ProcessContext,
        mode: RunMode,
    ) -> Result<PreparedRun, LaunchError> {
        let approval_socket = self.approval_socket_fd.map(|fd| sys::duplicate_descriptor(fd, 3));
        let approval_socket = approval_socket.transpose().context("duplicate the approval socket")?;
        let load_options = LoadOptions {
            timeout: self.timeout,
            needs_journal: self.undo_on_failure,
            ..self.policy.build_load_options(&context)?
        };
        prepare_run(RunRequest {
            command,
            cwd: context.cwd,
            env: context.env,
            load_options,
            workspace: self.policy.workspace.map(Into::into),
            kernel_only: self.policy.kernel_only,
            strict: self.policy.strict,
            mode,
            options: LauncherOptions {
                wait: self.approval_timeout,
                approver: self.approver,
                asks_to: approval_socket.map(|socket| Channel::from(socket).into()),
                on_end: self.on_end,
                log: self.log_path.map(Into::into),
                quiet: self.quiet,
                fail_on_deny: self.fail_on_deny,
                undo_on_failure: self.undo_on_failure,
            },
        })
    }
}

/// Runs `command` confined, and returns sandrun's exit status. The process must be single-threaded.
pub fn run_command(options: RunOptions, command: Vec<OsString>, context: ProcessContext) -> Result<i32, LaunchError> {
    let descriptors = options.inherit_descriptors()?;
    options.into_prepared_run(command, context, RunMode::Command)?.start(descriptors)
}
