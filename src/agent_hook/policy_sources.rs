//! The policies that the hook evaluates a tool call against.

use crate::config::discovery::read_project_files;
use crate::config::error::ConfigError;
use crate::config::load::load_run_config;
use crate::config::options::LoadOptions;
use crate::config::preset::Preset;
use crate::config::preset::tool_config::Integration;
use crate::config::run_paths::RunPaths;
use crate::launcher::operations::{PolicyOptions, ProcessContext};
use crate::launcher::tool_run::messages::HookContext;
use crate::policy::{Decision, Layer, Policy, PolicySettings, Request, Role, Rule, RuleSource, Verdict};
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::path::Path;

/// Where a policy comes from, which determines the decisions that the hook reports.
#[derive(Clone, Copy)]
pub(super) enum PolicySource {
    /// The policy files and the hook's flags, outside a run.
    Standalone,
    /// The enclosing run, which requests approval itself for each access that it intercepts.
    EnclosingRun,
    /// The hook's flags inside a run. Defaults and built-in rules are left to the run.
    HookFlags,
}

impl PolicySource {
    pub(super) fn should_report_decision(self, request: Request, decision: Decision) -> bool {
        match (self, decision.verdict) {
            (_, Verdict::Allow) => false,
            (Self::EnclosingRun, Verdict::Ask) => matches!(request, Request::Tool(_) | Request::AgentTool(_)),
            (Self::HookFlags, _) => decision.rule().is_some_and(|rule| rule.source.layer != Layer::BuiltIn),
            _ => true,
        }
    }
}

pub(super) struct HookPolicies {
    pub(super) policies: Vec<(PolicySource, Policy)>,
    pub(super) run_paths: RunPaths,
    /// The MCP servers whose filter requests approval itself.
    pub(super) filtered_servers: Vec<String>,
    /// The run has a preset that starts every stdio MCP server behind a filter.
    pub(super) integration: Option<Integration>,
    /// Allows the files that the agent's tools write for the agent itself, and that no run has granted.
    own_files: Policy,
}

impl HookPolicies {
    pub(super) fn load_inside_run(
        run: HookContext,
        options: &PolicyOptions,
        context: &ProcessContext,
    ) -> Result<Self, ConfigError> {
        let mut policies = vec![(PolicySource::EnclosingRun, run.policy)];
        if !options.is_empty() {
            // The run already has the files' rules, except the section of an agent that it was not started with.
            let files = match options.agent {
                Some(_) => read_project_files(&run.run_paths.cwd, &[])?,
                None => Vec::new(),
            };
            let load_options =
                LoadOptions { snapshot: Some(files), project_is_trusted: true, ..options.build_load_options(context)? };
            let run_config = load_run_config(&load_options, run.run_paths.clone(), &context.env, &context.env)?;
            policies.push((PolicySource::HookFlags, run_config.into_policy()));
        }
        Ok(Self {
            policies,
            run_paths: run.run_paths,
            filtered_servers: run.filtered_servers,
            integration: run.integration,
            own_files: Policy::default(),
        })
    }

    pub(super) fn load_outside_run(
        agent_cwd: &Path,
        options: &PolicyOptions,
        context: &ProcessContext,
    ) -> Result<Self, ConfigError> {
        // `agent_cwd` changes with each `cd`, so the workspace is found from the project directory.
        let project_directory = context.env.get_absolute_path("CLAUDE_PROJECT_DIR").unwrap_or(agent_cwd);
        let project = ProcessContext { cwd: canonicalize_existing_prefix(project_directory), env: context.env.clone() };
        let run_paths = RunPaths {
            cwd: canonicalize_existing_prefix(agent_cwd),
            ..project.discover_run_paths(options.workspace())?
        };
        let run_config =
            load_run_config(&options.build_load_options(&project)?, run_paths, &context.env, &context.env)?;
        let run_paths = run_config.run_paths().clone();
        Ok(Self {
            policies: vec![(PolicySource::Standalone, run_config.into_policy())],
            own_files: load_own_files(&run_paths, context)?,
            run_paths,
            filtered_servers: Vec::new(),
            integration: None,
        })
    }

    /// Whether `request` is for one of the agent's own files, about which the user has written no rule.
    pub(super) fn is_own_file(&self, request: Request, decision: Decision) -> bool {
        matches!(request, Request::Path(_))
            && decision.rule().is_none_or(|rule| rule.source.layer == Layer::BuiltIn)
            && self.own_files.decide(request).verdict == Verdict::Allow
    }
}

fn load_own_files(run_paths: &RunPaths, context: &ProcessContext) -> Result<Policy, ConfigError> {
    let options = LoadOptions { agent: Some("claude".into()), ..LoadOptions::default() };
    let Some(preset) = Preset::select(&options, run_paths, &context.env)? else { return Ok(Policy::default()) };
    let source = RuleSource::new(Layer::BuiltIn, preset.name());
    let create_allow = |subject| Rule::new(String::new(), Verdict::Allow, subject, source.clone(), Role::Plain, 0);
    let rules = preset.list_own_files(run_paths)?.into_iter().map(create_allow).collect();
    Ok(Policy::new(rules, PolicySettings::default()))
}
