//! `learn`: runs a command, and proposes rules for its denials.

use super::context::{ProcessContext, require_outside_run};
use super::error::OperationError;
use super::options::RunOptions;
use crate::analysis::learn::{PROXY_ENABLING_RULE, RuleProposals, create_policy_patch, propose_rules};
use crate::config::run_paths::RunPaths;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::options::RunMode;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};

pub struct LearnOutcome {
    pub exit_status: i32,
    pub proposals: RuleProposals,
    /// `None` if the policy file lacks none of the proposed rules.
    pub patch: Option<String>,
    /// The original stdout, for the patch. The launcher redirects descriptor 1 to `/dev/null`.
    pub stdout: OwnedFd,
    pub run_paths: RunPaths,
}

/// The command's stdout is redirected to stderr.
pub fn run_and_propose_rules(
    mut options: RunOptions,
    command: Vec<OsString>,
    context: &ProcessContext,
) -> Result<LearnOutcome, OperationError> {
    require_outside_run("`learn`")?;
    if options.policy.kernel_only {
        return Err(OperationError::LearnWithoutBroker);
    }
    let mut descriptors = options.inherit_descriptors()?;
    let stderr = std::io::stderr().as_fd().try_clone_to_owned().context("duplicate stderr")?;
    let stdout = descriptors.replace(libc::STDOUT_FILENO, stderr).map_err(LaunchError::from)?;
    options.policy.allow.push(PROXY_ENABLING_RULE.into());
    let agent = options.policy.agent.clone();

    let run = options.into_prepared_run(command, context.clone(), RunMode::Learn)?;
    let policy = run.policy().expect("require_outside_run excludes a sub-run").clone();
    let run_paths = run.run_paths().clone();
    let exit_status = run.start(descriptors)?;

    let proposals = propose_rules(&policy, &run_paths, &context.env)?;
    let patch = create_policy_patch(&proposals.rules, agent.as_deref(), &run_paths.workspace)?;
    Ok(LearnOutcome { exit_status, proposals, patch, stdout, run_paths })
}
