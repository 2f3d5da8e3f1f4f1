//! The start of a sub-run's broker: a new process of this program, which loads the sub-run's policy before it
//! confines itself.

use crate::broker::config::{BrokerConfig, BrokerSettings};
use crate::broker::descriptors::{CommandDescriptors, release_stdio};
use crate::broker::main::run_broker;
use crate::broker::start_error::EXIT_FAILED;
use crate::config::diagnostics::DiagnosticKind;
use crate::config::environment::Environment;
use crate::config::load::load_run_config;
use crate::config::run_config::RunConfig;
use crate::config::run_paths::RunPaths;
use crate::launcher::agent_state::narrow_run_directory;
use crate::launcher::error::{IoContext, LaunchError};
use crate::launcher::proxy_host::install_run_authority;
use crate::launcher::run_files::open_names_lock;
use crate::launcher::sub_run::messages::{SubBrokerConfig, SubRunRequest};
use crate::launcher::temp_directory::restrict_git_copies;
use crate::launcher::tool_run::install::install_shims;
use crate::plan::{EnforcementPlan, PlanOptions, build_filter, open_path_fd};
use crate::policy::{Layer, normalize_path};
use crate::protocol::channel::Channel;
use crate::protocol::messages::{BrokerMessage, InheritedConfig};
use crate::run_log::debug_log::register_secret_values;
use crate::sys;
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// The first argument that makes this program the broker of a sub-run.
pub const SUB_RUN_BROKER_FLAG: &str = "--broker-of-a-sub-run";

/// The main function of a sub-run's broker. `env` is inherited from the launcher. Returns only on failure.
pub fn run_sub_run_broker(env: &Environment) -> i32 {
    let Ok(channel) = sys::duplicate_descriptor(libc::STDIN_FILENO, 3).map(Channel::from) else { return EXIT_FAILED };
    release_stdio();
    match load_broker_config(&channel, env) {
        Ok(config) => run_broker(config, channel),
        Err(error) => _ = channel.send(&BrokerMessage::Failed { code: EXIT_FAILED, message: error.to_string() }, &[]),
    }
    EXIT_FAILED
}

fn load_broker_config(channel: &Channel, env: &Environment) -> Result<BrokerConfig, LaunchError> {
    let (SubBrokerConfig { parent_config, request, tool_policy, kernel, credential_hosts, cgroup_procs_path }, fds) =
        channel.receive().context("read the sub-run's configuration")?;
    let is_tool_run = tool_policy.is_some();
    let run_paths =
        if is_tool_run { parent_config.run_paths } else { derive_run_paths(&request, parent_config.run_paths)? };
    // `open_path_fd` follows no symlink: one in /proc could lead into another mount namespace.
    open_path_fd(&run_paths.cwd).and_then(nix::unistd::fchdir).context("enter the working directory")?;
    umask(Mode::from_bits_truncate(request.umask));
    let load_options = request.options.into_load_options(&parent_config.load_options, &parent_config.policy_files);
    let run_config = load_run_config(&load_options, run_paths, env, &request.environment)?;
    register_secret_values(&run_config.read_secret_values(&request.environment).redacted_values);
    let mut run_config = match tool_policy {
        Some(policy) => run_config.with_policy(policy),
        None => {
            send_warnings(&run_config, channel);
            let run_config = run_config.with_outer_policy(parent_config.policy);
            prepare_temp_directory(&run_config)?;
            run_config
        }
    };
    let run_paths = run_config.run_paths();
    // The agent's state is inside TMPDIR, from which Landlock cannot exclude it.
    let plan_options = PlanOptions { force_read_interception: is_tool_run, ..PlanOptions::new(kernel, true) };
    let plan = EnforcementPlan::compile(run_config.policy(), run_paths, plan_options)?;
    let config = InheritedConfig {
        load_options,
        policy_files: run_config.policy_files().to_vec(),
        policy: run_config.policy().clone(),
        run_paths: run_paths.clone(),
        tool_config: run_config.share_tool_config(),
    };
    channel.send(&BrokerMessage::ConfigLoaded(config.into()), &[]).context("reach the launcher")?;
    // A tool run has the TMPDIR of its agent, and so its CA.
    if !is_tool_run && !run_config.policy().list_terminated_hosts().is_empty() {
        install_run_authority(&mut run_config, &[env], |reply_channel| {
            channel.send(&BrokerMessage::AuthorityRequested, &[reply_channel])
        })
        .context("create the sub-run's CA")?;
    }
    Ok(BrokerConfig {
        descriptors: duplicate_descriptors(&request.descriptor_numbers, &fds)?,
        names_lock: open_names_lock(run_config.run_paths())?,
        filter: build_filter(&plan),
        settings: BrokerSettings::new(
            run_config,
            plan,
            request.command,
            credential_hosts,
            cgroup_procs_path.map(Into::into),
        ),
        pty: None,
        signal_mask: SigSet::empty(),
        run_log: None,
    })
}

fn prepare_temp_directory(run_config: &RunConfig) -> Result<(), LaunchError> {
    restrict_git_copies(&run_config.run_paths().tmp, &run_config.create_git_copies()).context("copy the git config")?;
    narrow_run_directory(run_config).context("narrow the agent's state directory")?;
    install_shims(run_config).context("create the shims of the agent's tools")
}

/// Validates the two paths that the sandbox supplies. All others are the parent's.
fn derive_run_paths(request: &SubRunRequest, parent_paths: RunPaths) -> Result<RunPaths, LaunchError> {
    let cwd = normalize_path(request.cwd.as_ref());
    let temp_directory = normalize_path(request.temp_directory.as_ref());
    if temp_directory.parent() != Some(&parent_paths.tmp) {
        return Err(LaunchError::SubRunTempDirectory(temp_directory));
    }
    if !cwd.is_absolute() {
        return Err(LaunchError::SubRunWorkingDirectory(cwd));
    }
    let has_private_cache = parent_paths.cache.starts_with(&parent_paths.tmp);
    let cache = if has_private_cache { temp_directory.join("cache") } else { parent_paths.cache.clone() };
    Ok(RunPaths { cwd, tmp: temp_directory, cache, ..parent_paths })
}

/// Sends only the warnings that the sub-run's own flags can cause. The outer run has printed those about files.
fn send_warnings(run_config: &RunConfig, channel: &Channel) {
    for diagnostic in run_config.diagnostics() {
        let is_new =
            diagnostic.location().is_some_and(|source| matches!(source.layer, Layer::CommandLine | Layer::BuiltIn));
        if diagnostic.kind == DiagnosticKind::Warning && is_new {
            _ = channel.send(&BrokerMessage::Notice(format!("warning: {diagnostic}")), &[]);
        }
    }
}

/// Requires stdin, stdout and stderr, because the command would otherwise inherit the launcher's.
fn duplicate_descriptors(numbers: &[RawFd], fds: &[OwnedFd]) -> Result<CommandDescriptors, LaunchError> {
    let pairs: Vec<_> = numbers.iter().copied().zip(fds.iter().map(AsRawFd::as_raw_fd)).collect();
    if let Some(missing_number) = (0..3).find(|required| pairs.iter().all(|(number, _)| number != required)) {
        return Err(LaunchError::SubRunStdio(missing_number));
    }
    Ok(CommandDescriptors::duplicate(&pairs)?)
}
