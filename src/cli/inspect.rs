//! `sandrun why`, `log` and `doctor`.

use super::args::{LogArgs, WhyAction, WhyArgs};
use super::printing::{ExitResult, MAX_COMMAND_LENGTH, print_json, print_lines, print_table};
use crate::analysis::doctor::FindingStatus;
use crate::analysis::run_history::RunLogStatus;
use crate::analysis::run_summary::summarize_run_log;
use crate::analysis::why::{ActionQuery, VerdictExplanation};
use crate::launcher::operations::{ProcessContext, diagnose_environment, explain_action, list_run_logs, load_run_log};
use crate::output::{print_diagnostic, print_line};
use crate::policy::{Rights, Verdict};
use crate::text::truncate_middle;

pub(super) fn run_why(args: WhyArgs, context: &ProcessContext) -> ExitResult {
    let target = &args.target;
    let query = match args.action {
        WhyAction::Read => ActionQuery::Path { right: Rights::READ, path: target.as_ref() },
        WhyAction::Write => ActionQuery::Path { right: Rights::WRITE, path: target.as_ref() },
        WhyAction::Socket => ActionQuery::Path { right: Rights::CONNECT, path: target.as_ref() },
        WhyAction::Net => ActionQuery::Endpoint(target),
        WhyAction::Http => ActionQuery::Http(target),
        WhyAction::Push => ActionQuery::Push(target),
        WhyAction::Run => ActionQuery::Command { command_line: target, extra_args: &args.arguments },
        WhyAction::Env => ActionQuery::Variable(target),
        WhyAction::Tool => ActionQuery::Tool { name: target, arguments: &args.arguments },
    };
    let explanation = explain_action(query, &args.policy.into(), context)?;
    let VerdictExplanation { verdict, event } = &explanation;
    if args.format.json {
        print_json(&explanation.to_json())?;
    } else {
        print_line(format_args!(
            "{} {} {}: {}",
            verdict.name(),
            event.action.as_str(),
            event.display_target,
            event.format_reason()
        ));
    }
    Ok(match verdict {
        Verdict::Allow => 0,
        Verdict::Deny => 1,
        Verdict::Ask => 2,
    })
}

pub(super) fn run_log(args: &LogArgs, context: &ProcessContext) -> ExitResult {
    if args.list {
        return print_run_list(args.format.json, context);
    }
    let run_log = load_run_log(args.run.as_deref(), context)?;
    if args.format.json {
        print_json(&run_log.lines)?;
    } else {
        print_lines(summarize_run_log(&run_log.lines));
        if run_log.status == RunLogStatus::Running {
            print_line("still running");
        }
    }
    if run_log.status == RunLogStatus::Truncated {
        print_diagnostic("the run has ended, but its log is truncated, as by a full disk; events are missing");
        return Ok(1);
    }
    Ok(0)
}

fn print_run_list(as_json: bool, context: &ProcessContext) -> ExitResult {
    let runs = list_run_logs(context)?;
    if as_json {
        print_json(&runs)?;
    } else {
        print_table(
            runs.into_iter()
                .map(|run| [run.id, run.started, run.workspace, truncate_middle(run.command, MAX_COMMAND_LENGTH)]),
        );
    }
    Ok(0)
}

pub(super) fn run_doctor(context: &ProcessContext) -> ExitResult {
    let findings = diagnose_environment(context)?;
    let has_missing_requirement = findings.iter().any(|finding| finding.status == FindingStatus::Missing);
    print_table(
        findings.into_iter().map(|finding| [finding.status.as_str().into(), finding.subject.into(), finding.detail]),
    );
    Ok(has_missing_requirement.into())
}
