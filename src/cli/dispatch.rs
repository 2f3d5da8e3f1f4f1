//! Maps the parsed command line to its handler.

use super::args::{Cli, CliCommand};
use super::printing::{ExitResult, print_json};
use super::{agent, authoring, check, inspect, live, manual, review, undo};
use crate::launcher::Answer;
use crate::launcher::control::runtime_rules::RuleChange;
use crate::launcher::operations::{ProcessContext, run_command};

pub(super) fn dispatch_cli(cli: Cli) -> ExitResult {
    let context = ProcessContext::from_current_process()?;
    match cli.subcommand {
        Some(subcommand) => dispatch_subcommand(subcommand, context),
        None => Ok(run_command(cli.run.flags.into(), cli.run.command, context)?),
    }
}

fn dispatch_subcommand(subcommand: CliCommand, context: ProcessContext) -> ExitResult {
    match subcommand {
        CliCommand::Init(args) => authoring::run_init(&args, &context),
        CliCommand::Learn(args) => authoring::run_learn(args, &context),
        CliCommand::Trust(args) => authoring::run_trust(&args, &context),
        CliCommand::Schema => print_json(&crate::config::formats::native::generate_schema()).map(|()| 0),
        CliCommand::Check(args) => check::run_check(args, &context),
        CliCommand::Why(args) => inspect::run_why(args, &context),
        CliCommand::Log(args) => inspect::run_log(&args, &context),
        CliCommand::Changes(args) => undo::run_changes(&args, &context),
        CliCommand::Undo(args) => undo::run_undo(args, &context),
        CliCommand::Checkpoint(args) => undo::run_checkpoint(&args, &context),
        CliCommand::Doctor => inspect::run_doctor(&context),
        CliCommand::Selftest { probe_args } => Ok(crate::selftest::run_selftest(&probe_args, &context.env)?),
        CliCommand::Diff(args) => review::run_diff(&args, &context),
        CliCommand::Lock(args) => review::run_lock(args, &context),
        CliCommand::Mcp(args) => agent::run_mcp(args, context),
        CliCommand::McpBridge(args) => Ok(crate::mcp::remote::run_bridge(&args.into(), &context.env).map(|()| 0)?),
        CliCommand::McpExec { argv } => match crate::mcp::execute_expanded_command(&argv, &context.env)? {},
        CliCommand::Hook(args) => agent::run_hook(args, &context),
        CliCommand::Ps(format) => live::run_ps(format, &context),
        CliCommand::Pending(format) => live::run_pending(format, &context),
        CliCommand::Approve { id, save: true, .. } => live::send_answer(&id, Answer::Always, &context),
        CliCommand::Approve { id, rule: true, .. } => live::send_answer(&id, Answer::Rule, &context),
        CliCommand::Approve { id, path: true, .. } => live::send_answer(&id, Answer::Target, &context),
        CliCommand::Approve { id, .. } => live::send_answer(&id, Answer::Once, &context),
        CliCommand::Reject { id, rule: true } => live::send_answer(&id, Answer::Never, &context),
        CliCommand::Reject { id, rule: false } => live::send_answer(&id, Answer::No, &context),
        CliCommand::Cancel { run } => live::cancel_run(&run, &context),
        CliCommand::Grant(args) => live::send_grant(args, &context),
        CliCommand::Request { rule, reason } => live::run_request(rule, reason),
        CliCommand::Forbid(args) => live::send_runtime_rule(RuleChange::Forbid, args, &context),
        CliCommand::Revoke(args) => live::send_runtime_rule(RuleChange::Revoke, args, &context),
        CliCommand::Completions { shell } => manual::print_completions(shell),
        CliCommand::Man { directory } => manual::write_man_pages(&directory),
        CliCommand::Help => manual::print_full_help(),
    }
}
