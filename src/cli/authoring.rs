//! `sandrun init`, `learn` and `trust`.

use super::args::{InitArgs, RunArgs, TrustArgs};
use super::printing::{ExitResult, print_lines};
use crate::analysis::init::{POLICY_FILE_NAME, create_policy_file, generate_policy};
use crate::launcher::operations::{
    LearnOutcome, ProcessContext, revoke_workspace_trust, run_and_propose_rules, trust_workspace,
};
use crate::output::{BlockingWriter, get_stdout_error, print_diagnostic, print_line, record_stdout_result};
use crate::text::Escaped;
use std::io::Write;

pub(super) fn run_init(args: &InitArgs, context: &ProcessContext) -> ExitResult {
    let run_paths = context.discover_run_paths(args.workspace.as_deref())?;
    let policy = if args.print { generate_policy(&run_paths) } else { create_policy_file(&run_paths)? };
    print_line(policy.text.trim_end());
    if !args.print {
        let trust_hint = if policy.needs_trust { ", and `sandrun trust` to allow the registries" } else { "" };
        print_diagnostic(format_args!("wrote {POLICY_FILE_NAME}; review it, then run `sandrun check`{trust_hint}"));
    }
    Ok(0)
}

pub(super) fn run_learn(args: RunArgs, context: &ProcessContext) -> ExitResult {
    let LearnOutcome { exit_status, proposals, patch, stdout, run_paths } =
        run_and_propose_rules(args.flags.into(), args.command, context)?;
    for denial in &proposals.skipped_denials {
        print_diagnostic(format_args!("not proposed: {denial}"));
    }
    match patch {
        None if proposals.rules.is_empty() => print_diagnostic("there is no rule to propose"),
        None => print_diagnostic("the policy has those rules already; run `sandrun trust`"),
        Some(patch) => {
            record_stdout_result(BlockingWriter(stdout).write_all(patch.as_bytes()));
            if get_stdout_error().is_none() {
                let is_in_workspace = run_paths.cwd == run_paths.workspace;
                let location =
                    if is_in_workspace { String::new() } else { format!(" in {}", Escaped(&run_paths.workspace)) };
                print_diagnostic(format_args!(
                    "nothing was changed; to accept the patch, pass it to `git apply`{location} and run `sandrun trust`"
                ));
            }
        }
    }
    Ok(exit_status)
}

pub(super) fn run_trust(args: &TrustArgs, context: &ProcessContext) -> ExitResult {
    if args.revoke {
        let workspace = revoke_workspace_trust(args.workspace.as_deref(), context)?;
        print_line(format_args!("Nothing in {} is trusted now.", Escaped(workspace)));
        return Ok(0);
    }
    let entries_by_file = trust_workspace(args.workspace.as_deref(), context)?;
    for (file, entries) in &entries_by_file {
        print_line(format_args!("Trusted in {file}, until any of these changes:"));
        print_lines(entries.iter().map(|entry| format!("  {}", Escaped(entry))));
    }
    if entries_by_file.is_empty() {
        print_line("No file here grants anything beyond the workspace, so there is nothing to trust.");
    }
    Ok(0)
}
