//! Runs an MCP server in a sandbox, behind the filter.

use super::authority::PolicyAuthority;
use super::error::McpError;
use super::expansion::expand_variables;
use super::filter::McpFilter;
use super::server_config::NamedServer;
use crate::broker::descriptors::CommandDescriptors;
use crate::config::environment::Environment;
use crate::config::lockfile::Lockfile;
use crate::launcher::RunMode;
use crate::launcher::operations::{ProcessContext, RunOptions};
use crate::launcher::tool_run::client::{ToolCallRequest, run_tool_call};
use crate::policy::tool::is_same_key;
use crate::policy::{Policy, RuleSubject, Verdict};
use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// Returns the exit status of the run.
pub fn run_filtered_server(
    server: &NamedServer,
    mut options: RunOptions,
    context: ProcessContext,
) -> Result<i32, McpError> {
    let server_name = &*server.name;
    server.source.allow_host(&mut options.policy)?;
    let mut descriptors = options.inherit_descriptors()?;
    let mut run = options.into_prepared_run(server.source.build_argv()?, context, RunMode::McpFilter)?;
    if let Some(policy) = run.policy() {
        check_server_name_spelling(policy, server_name)?;
    }
    let lockfile = Lockfile::read_from(&run.run_paths().workspace)?;
    let locked_server = lockfile.and_then(|mut lockfile| lockfile.servers.remove(server_name));
    let (filter, drain_handle) = McpFilter::new(server_name, locked_server, &mut descriptors)?;
    if run.is_sub_run() {
        filter.start_threads(PolicyAuthority::for_sub_run(run.run_paths()));
    } else {
        run.add_service(filter.into_service());
    }
    let exit_status = run.start(descriptors);
    drain_handle.wait_until_drained();
    Ok(exit_status?)
}

/// Runs the server in an agent's tool run, under the lockfile of `workspace`. Returns its exit status.
pub fn run_filtered_call(
    server_name: &str,
    workspace: &Path,
    request: ToolCallRequest,
    mut descriptors: CommandDescriptors,
) -> Result<i32, McpError> {
    let locked_server = Lockfile::read_from(workspace)?.and_then(|mut lockfile| lockfile.servers.remove(server_name));
    let (filter, drain_handle) = McpFilter::new(server_name, locked_server, &mut descriptors)?;
    filter.start_threads(PolicyAuthority::AgentRun);
    let exit_status = run_tool_call(request, descriptors);
    drain_handle.wait_until_drained();
    Ok(exit_status?)
}

/// Replaces this process with `argv`, after expanding the variables in it.
pub fn execute_expanded_command(argv: &[String], env: &Environment) -> Result<Infallible, McpError> {
    let argv = argv.iter().map(|argument| expand_variables(argument, env)).collect::<Result<Vec<_>, _>>()?;
    let mut argv = argv.into_iter();
    Err(McpError::StartServer(Command::new(argv.next().unwrap_or_default()).args(argv).exec()))
}

/// Rejects a deny or ask rule whose server differs from `server_name` only in spelling, because it would never match.
fn check_server_name_spelling(policy: &Policy, server_name: &str) -> Result<(), McpError> {
    for rule in policy.rules().iter().filter(|rule| rule.verdict != Verdict::Allow) {
        if let RuleSubject::Mcp(pattern) = &rule.subject
            && pattern.server != server_name
            && is_same_key(&pattern.server, server_name)
        {
            return Err(McpError::ServerNameMismatch { rule: rule.to_citation(), server: server_name.into() });
        }
    }
    Ok(())
}
