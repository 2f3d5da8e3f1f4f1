//! Checks the final policy against the requirements of a preset, and builds the agent's extra arguments.

use super::directories::PresetSetup;
use super::error::PresetError;
use super::selected::{CommandKind, Preset};
use super::tool_config::{Integration, ToolSetup};
use super::tool_rules::build_tool_rules;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::run_paths::RunPaths;
use crate::policy::{Decision, Layer, PathRequest, Policy, Request, Rights, Role, Rule, RuleSubject, Verdict};
use crate::sys::symlinks::resolve_with_aliases;
use std::path::PathBuf;

/// Adds to `diagnostics` each rule of `policy` that would break the agent. `environment` is the command's.
pub fn finish_preset(
    preset: Preset,
    tools: Option<ToolSetup>,
    policy: &Policy,
    run_paths: &RunPaths,
    environment: &Environment,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<PresetSetup, ConfigError> {
    let command_kind = preset.command_kind();
    if command_kind == CommandKind::Inherited {
        return Ok(preset.into_setup());
    }
    if let Err(error) = check_user_settings(&preset, policy, run_paths) {
        // `check` and `why` must still load the policy, so that the user can inspect the rule.
        if command_kind != CommandKind::Absent {
            return Err(error.into());
        }
        diagnostics.push(Diagnostic::from_error(DiagnosticKind::Warning, error.into()));
    }
    warn_of_denied_requirements(&preset, policy, run_paths, diagnostics)?;
    let arguments = build_arguments(&preset, environment);
    if command_kind == CommandKind::Wrapper && !arguments.is_empty() {
        let (name, flags) = (preset.name(), crate::text::format_command_line(&arguments));
        let message = format!("the sandbox of {name} cannot start inside sandrun; run it as: {name} {flags}");
        diagnostics.push(preset.create_warning(message));
    }
    let inspected_tool_rules = match &preset.definition().tools {
        Some(table) if command_kind == CommandKind::Absent => {
            build_tool_rules(&preset, table, policy, run_paths, environment)?.commands
        }
        _ => Vec::new(),
    };
    let mut setup = PresetSetup { inspected_tool_rules, ..preset.into_setup() };
    if command_kind == CommandKind::Agent {
        // The generated settings of Claude Code contain the preset's own.
        let is_replaced =
            tools.as_ref().is_some_and(|tools| tools.config.shims.integration == Integration::ShellPrefix);
        setup.arguments = arguments.into_iter().filter(|_| !is_replaced).map(Into::into).collect();
        setup.arguments.extend(tools.iter().flat_map(|tools| tools.arguments.clone()));
    }
    setup.tools = tools;
    Ok(setup)
}

/// Fails if a rule denies reading an existing file of `user_settings`. The agent would treat that file as missing, and
/// silently run without the hooks and restrictions in it.
fn check_user_settings(preset: &Preset, policy: &Policy, run_paths: &RunPaths) -> Result<(), PresetError> {
    for file in &preset.definition().user_settings {
        let path = PathBuf::from(preset.expand_directory(file));
        let (real_path, aliases) = resolve_with_aliases(&path);
        let request = PathRequest::new(Rights::READ, &real_path, false);
        let decision = policy.decide_path(request, &aliases, || false, |_| false).decision;
        if let Some(rule) = get_denying_rule(&decision)
            && real_path.exists()
        {
            return Err(PresetError::UnreadableUserSettings {
                agent: preset.name(),
                rule: rule.text.clone(),
                source_location: rule.source.clone(),
                file: run_paths.format_path(&path),
                remedy: format_remedy(rule, run_paths),
            });
        }
    }
    Ok(())
}

/// Adds one warning for each rule that denies an entry of `needs`, a secret that is set, or a grant of the preset.
fn warn_of_denied_requirements(
    preset: &Preset,
    policy: &Policy,
    run_paths: &RunPaths,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<(), ConfigError> {
    let mut decisions = Vec::new();
    for text in preset.definition().needs.iter().map(|text| text.get_ref()) {
        let decision = match preset.parse_rule(text, Verdict::Allow, run_paths)? {
            RuleSubject::Path { rights, patterns, .. } => patterns
                .first()
                .map(|pattern| policy.decide(Request::Path(PathRequest::new(rights, &pattern.root, false)))),
            subject => policy.decide_literal_subject(&subject),
        };
        decisions.extend(decision.map(|decision| (text.clone(), decision)));
    }
    for name in preset.list_secret_names().filter(|name| preset.variables().get(name).is_some()) {
        decisions.push((
            format!("Env({name})"),
            policy.decide(Request::Env { name: name.as_bytes(), is_credential: false }),
        ));
    }
    let preset_source = preset.create_source();
    for rule in
        policy.rules().iter().filter(|rule| rule.source == preset_source && rule.role == Role::Plain && rule.is_grant())
    {
        decisions.extend(policy.decide_literal_subject(&rule.subject).map(|decision| (rule.text.clone(), decision)));
    }
    let mut reported_rules = Vec::new();
    for (requirement, decision) in &decisions {
        let Some(rule) = get_denying_rule(decision).filter(|rule| !reported_rules.contains(&rule.to_key())) else {
            continue;
        };
        reported_rules.push(rule.to_key());
        let remedy = format_remedy(rule, run_paths);
        let message = format!("{} stops {}, which needs {requirement}; {remedy}", rule.text, preset.name());
        diagnostics.push(Diagnostic::new(DiagnosticKind::Warning, &rule.source, message));
    }
    Ok(())
}

fn get_denying_rule<'a>(decision: &Decision<'a>) -> Option<&'a Rule> {
    decision.rule().filter(|_| decision.verdict == Verdict::Deny)
}

fn format_remedy(rule: &Rule, run_paths: &RunPaths) -> String {
    if rule.source.layer == Layer::Managed {
        "only this machine's administrator can change that rule".into()
    } else if rule.source.file.ends_with(".json") {
        let file = run_paths.format_path(&run_paths.config.join("sandrun/policy.toml"));
        format!("to drop that rule, put ignore = [{}] in {file}", serde_json::Value::from(&*rule.text))
    } else {
        "narrow or remove that rule".into()
    }
}

/// The preset's `arguments`, followed by those of each secret for which `environment` has a key and a base URL.
fn build_arguments(preset: &Preset, environment: &Environment) -> Vec<String> {
    let mut arguments = preset.definition().arguments.clone();
    for (name, secret) in &preset.definition().secrets {
        if preset.variables().get(name).is_some()
            && environment.get(name).is_some()
            && let Some(url) = environment.get(&secret.via)
        {
            let first_start = preset.definition().first_start.iter().filter(|table| table.secret == *name);
            let templates = secret.arguments.iter().chain(first_start.flat_map(|table| &table.arguments));
            arguments.extend(
                templates.map(|argument| argument.replace("$SECRET", name).replace("$URL", &url.to_string_lossy())),
            );
        }
    }
    arguments
}
