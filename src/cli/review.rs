//! `sandrun diff` and `sandrun lock`.

use super::args::{Cli, CliCommand, DiffArgs, LockArgs};
use super::printing::{ExitResult, print_json, print_lines};
use crate::analysis::diff::{diff_against_revision, diff_policy_files};
use crate::config::policy_file::LOCK_FILE;
use crate::launcher::operations::ProcessContext;
use crate::mcp::{LockOutcome, LockRequest, NamedServer, ServerSource, WrapperCommandLine, refresh_lockfile};
use crate::output::{print_diagnostic, print_line};
use clap::Parser;
use std::ffi::OsString;

pub(super) fn run_diff(args: &DiffArgs, context: &ProcessContext) -> ExitResult {
    let run_paths = context.discover_run_paths(args.workspace.as_deref())?;
    let diff = match (&args.base, &args.old, &args.new) {
        (Some(base), ..) => diff_against_revision(base, &args.var, &run_paths, &context.env)?,
        (None, Some(old), Some(new)) => diff_policy_files(old, new, &args.var, &run_paths, &context.env)?,
        _ => unreachable!("clap requires --base or two files"),
    };
    if args.format.json {
        print_json(&diff.to_json())?;
    } else {
        print_line(if args.markdown { diff.to_markdown() } else { diff.to_text() });
    }
    Ok(match (diff.has_widenings(), diff.is_inconclusive()) {
        (true, _) => 1,
        (false, true) => 2,
        (false, false) => 0,
    })
}

pub(super) fn run_lock(args: LockArgs, context: &ProcessContext) -> ExitResult {
    let request = LockRequest {
        is_check: args.check,
        server: args.name.map(|name| NamedServer { name, source: args.server.into() }),
        server_timeout: args.timeout,
        policy: args.policy.into(),
        parse_wrapper: parse_wrapper_command_line,
    };
    match refresh_lockfile(&request, context)? {
        LockOutcome::Missing => {
            print_diagnostic(format_args!("there is no {LOCK_FILE}; run `sandrun lock`, and commit it"));
            Ok(1)
        }
        LockOutcome::Compared { changes } if changes.is_empty() => {
            print_line(format_args!("{LOCK_FILE} is up to date."));
            Ok(0)
        }
        LockOutcome::Compared { changes } => {
            for change in changes {
                print_line(change.summary);
                print_lines(change.hunks.iter().map(|hunk| format!("  {hunk}")));
            }
            print_line("If these changes are right, run `sandrun lock`.");
            Ok(1)
        }
        LockOutcome::Written { changes, lockfile } => {
            print_lines(changes.into_iter().map(|change| change.summary));
            let file_count = lockfile.files.len();
            print_line(format_args!("{LOCK_FILE} records {file_count} files and {} servers.", lockfile.servers.len()));
            Ok(0)
        }
    }
}

fn parse_wrapper_command_line(argv: &[OsString]) -> Option<WrapperCommandLine> {
    let cli = Cli::try_parse_from(argv).ok()?;
    match cli.subcommand {
        None => Some(WrapperCommandLine { server_name: None, source: ServerSource::Command(cli.run.command) }),
        Some(CliCommand::Mcp(args)) => {
            Some(WrapperCommandLine { server_name: Some(args.name), source: args.server.into() })
        }
        Some(_) => None,
    }
}
