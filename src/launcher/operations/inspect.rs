//! `check`, `why`, `log` and `doctor`. Inside a run, the last three describe that run.

use super::context::{ProcessContext, require_outside_run};
use super::error::OperationError;
use super::options::PolicyOptions;
use crate::analysis::check::{CheckReport, LimitRow};
use crate::analysis::doctor::{DoctorFinding, FindingStatus, diagnose_host};
use crate::analysis::run_history::{ParsedRunLog, RunListing, list_logged_runs, read_run_log};
use crate::analysis::why::{ActionQuery, BoundVariables, PolicyExplainer, VerdictExplanation};
use crate::config::diagnostics::DiagnosticKind;
use crate::config::load::load_run_config;
use crate::config::options::LoadOptions;
use crate::config::run_config::RunConfig;
use crate::config::run_paths::RunPaths;
use crate::launcher::cleanup::clean_up_lost_runs;
use crate::launcher::limits::describe_limit_enforcement;
use crate::launcher::prepare::{check_strict_mode, has_terminal_stream};
use crate::launcher::sub_run::client::LauncherClient;
use crate::output::print_diagnostic;
use crate::plan::{EnforcementPlan, KernelFeatures, PlanError, PlanOptions};
use crate::policy::Verdict;

fn compile_plan(
    run_config: &RunConfig,
    options: &PolicyOptions,
    context: &ProcessContext,
) -> Result<EnforcementPlan, PlanError> {
    let plan_options = PlanOptions::new(KernelFeatures::probe_kernel(&context.env)?, !options.kernel_only);
    EnforcementPlan::compile(run_config.policy(), run_config.run_paths(), plan_options)
}

pub fn check_policy(
    options: &PolicyOptions,
    context: &ProcessContext,
    include_built_in: bool,
) -> Result<CheckReport, OperationError> {
    require_outside_run("`check`")?;
    // The listing with the built-in rules is committed, so it must not depend on where it is printed.
    let has_terminal = !include_built_in && !options.kernel_only && has_terminal_stream();
    let load_options = LoadOptions { has_terminal, ..options.build_load_options(context)? };
    let run_paths = context.discover_run_paths(options.workspace())?;
    let run_config = load_run_config(&load_options, run_paths, &context.env, &context.env)?;
    let plan = compile_plan(&run_config, options, context)?;
    if options.strict {
        check_strict_mode(&run_config, &plan, false)?;
    }
    let limits = describe_limit_enforcement(run_config.policy().settings().limits).into_iter();
    let undo_entries = run_config.policy().settings().undo.list_entries().into_iter();
    let limits = limits.chain(undo_entries.map(|entry| (entry, "the broker")));
    let limits = limits.map(|(limit, mechanism)| LimitRow { limit, mechanism: mechanism.into() }).collect();
    Ok(CheckReport::new(run_config, plan, limits, &context.env, include_built_in))
}

pub fn explain_action(
    query: ActionQuery,
    options: &PolicyOptions,
    context: &ProcessContext,
) -> Result<VerdictExplanation, OperationError> {
    if let Some(client) = LauncherClient::connect() {
        if !options.is_empty() {
            return Err(OperationError::PolicyOptionsInsideRun);
        }
        let run = client.fetch_run_info()?;
        let explainer = PolicyExplainer {
            policy: &run.policy,
            run_paths: &run.run_paths,
            cwd: &context.cwd,
            env: &context.env,
            bound_variables: BoundVariables::ByPlaceholder,
            kernel_only_plan: None,
        };
        return Ok(explainer.explain_action(query)?);
    }
    let run_config = options.load_config(context)?;
    for diagnostic in run_config.diagnostics().iter().filter(|diagnostic| diagnostic.kind == DiagnosticKind::Untrusted)
    {
        print_diagnostic(diagnostic);
    }
    let plan = options.kernel_only.then(|| compile_plan(&run_config, options, context)).transpose()?;
    let explainer = PolicyExplainer {
        policy: run_config.policy(),
        run_paths: run_config.run_paths(),
        cwd: &context.cwd,
        env: &context.env,
        bound_variables: BoundVariables::ByName(run_config.bound_names()),
        kernel_only_plan: plan.as_ref(),
    };
    let explanation = explainer.explain_action(query)?;
    let tool_rules = &run_config.preparation().inspected_tool_rules;
    if explanation.verdict != Verdict::Deny && !tool_rules.is_empty() && !options.kernel_only {
        let policy = &run_config.policy().with_tool_rules(tool_rules);
        let tool_explanation = PolicyExplainer { policy, ..explainer }.explain_action(query)?;
        if tool_explanation.verdict == Verdict::Deny {
            print_diagnostic(format_args!(
                "denied to the agent's commands: {}",
                tool_explanation.event.format_reason()
            ));
        }
    }
    Ok(explanation)
}

/// Also writes the end event of each run that was killed, so that its log does not look truncated.
fn open_log_store(context: &ProcessContext) -> Result<RunPaths, OperationError> {
    let run_paths = context.discover_run_paths(None)?;
    clean_up_lost_runs(&run_paths);
    Ok(run_paths)
}

pub fn list_run_logs(context: &ProcessContext) -> Result<Vec<RunListing>, OperationError> {
    match LauncherClient::connect() {
        Some(_) => Err(OperationError::LogSelectionInsideRun),
        None => Ok(list_logged_runs(&open_log_store(context)?)),
    }
}

/// Without `id_prefix`, selects the enclosing run, or else the workspace's latest.
pub fn load_run_log(id_prefix: Option<&str>, context: &ProcessContext) -> Result<ParsedRunLog, OperationError> {
    match LauncherClient::connect() {
        Some(_) if id_prefix.is_some() => Err(OperationError::LogSelectionInsideRun),
        Some(client) => Ok(ParsedRunLog::from_text(&client.fetch_run_log()?, true)?),
        None => Ok(read_run_log(&open_log_store(context)?, id_prefix)?),
    }
}

pub fn diagnose_environment(context: &ProcessContext) -> Result<Vec<DoctorFinding>, OperationError> {
    if LauncherClient::connect().is_some() {
        let detail = "is inside a run; `sandrun -- COMMAND` here starts a sub-run";
        return Ok(vec![DoctorFinding::new(FindingStatus::Note, "this process", detail)]);
    }
    Ok(diagnose_host(&context.discover_run_paths(None)?, &context.env))
}
