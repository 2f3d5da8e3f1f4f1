//! `sandrun mcp` and `sandrun hook`.

use super::args::{McpArgs, PolicyArgs};
use super::printing::ExitResult;
use crate::agent_hook::handle_hook_event;
use crate::launcher::operations::ProcessContext;
use crate::mcp::{NamedServer, run_filtered_server};
use crate::output::print_line;

pub(super) fn run_mcp(args: McpArgs, context: ProcessContext) -> ExitResult {
    let server = NamedServer { name: args.name, source: args.server.into() };
    Ok(run_filtered_server(&server, args.flags.into(), context)?)
}

pub(super) fn run_hook(args: PolicyArgs, context: &ProcessContext) -> ExitResult {
    if let Some(response) = handle_hook_event(std::io::stdin().lock(), &args.into(), context)? {
        print_line(response);
    }
    Ok(0)
}
