//! `sandrun lock`: compares `sandrun.lock` with the current instruction files and MCP servers, and updates it.

use super::discovery::query_server_tools;
use super::error::McpError;
use super::server_config::{NamedServer, WrapperParser, read_server_commands};
use crate::analysis::lockfile::{LockfileChange, compare_lockfiles, read_instruction_files};
use crate::config::lockfile::{LockedServer, Lockfile};
use crate::launcher::operations::{
    PolicyOptions, ProcessContext, RunOptions, build_launcher_command, require_outside_run,
};
use crate::output::print_diagnostic;
use crate::text::Escaped;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

pub struct LockRequest {
    /// Compare only, and write nothing.
    pub is_check: bool,
    /// A server to query in place of those in `.mcp.json`.
    pub server: Option<NamedServer>,
    pub server_timeout: Duration,
    /// The policy under which the servers run.
    pub policy: PolicyOptions,
    pub parse_wrapper: WrapperParser,
}

pub enum LockOutcome {
    /// `is_check` is set, and the workspace has no lockfile.
    Missing,
    Compared {
        changes: Vec<LockfileChange>,
    },
    Written {
        changes: Vec<LockfileChange>,
        lockfile: Lockfile,
    },
}

pub fn refresh_lockfile(request: &LockRequest, context: &ProcessContext) -> Result<LockOutcome, McpError> {
    require_outside_run("`lock`")?;
    let run_config = request.policy.load_config(context)?;
    let workspace = &run_config.run_paths().workspace;
    let old_lockfile = match Lockfile::read_from(workspace)? {
        None if request.is_check => return Ok(LockOutcome::Missing),
        lockfile => lockfile.unwrap_or_default(),
    };
    let servers = refresh_servers(old_lockfile.servers.clone(), request, workspace, context)?;
    let lockfile = Lockfile::new(read_instruction_files(&run_config, &context.env)?, servers);
    let changes = compare_lockfiles(&old_lockfile, &lockfile.to_comparable(&old_lockfile));
    if request.is_check {
        return Ok(LockOutcome::Compared { changes });
    }
    lockfile.write_to(workspace)?;
    Ok(LockOutcome::Written { changes, lockfile })
}

/// Queries each selected server in a sandbox. The other entries of `servers` are kept unchanged.
fn refresh_servers(
    mut servers: BTreeMap<String, LockedServer>,
    request: &LockRequest,
    workspace: &Path,
    context: &ProcessContext,
) -> Result<BTreeMap<String, LockedServer>, McpError> {
    let mut policy = request.policy.to_absolute(&context.cwd);
    let commands = match &request.server {
        Some(NamedServer { name, source }) => {
            source.allow_host(&mut policy)?;
            BTreeMap::from([(name.clone(), source.build_argv()?)])
        }
        None => read_server_commands(workspace, request.parse_wrapper)?,
    };
    for name in servers.keys().filter(|name| request.server.is_none() && !commands.contains_key(*name)) {
        print_diagnostic(format_args!(
            "server {0} is not in .mcp.json, so it was not queried; add `{0} -- SERVER` to query it",
            Escaped(name)
        ));
    }
    let options = RunOptions { policy, timeout: Some(request.server_timeout), ..RunOptions::default() };
    let server_cwd = if request.server.is_some() { &context.cwd } else { workspace };
    for (name, argv) in commands {
        let mut launcher = build_launcher_command(&options);
        launcher.args(argv).current_dir(server_cwd);
        let server = query_server_tools(launcher).map_err(|error| McpError::Server { server: name.clone(), error })?;
        servers.insert(name, server);
    }
    Ok(servers)
}
