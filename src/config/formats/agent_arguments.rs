//! The restrictions that a user passes to an agent on its command line. They add no grant.

use super::agent_inputs::{AgentInputs, find_option_values};
use super::codex;
use super::error::ImportError;
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::PolicyDocument;
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::options::LoadOptions;
use crate::config::policy_file::{CODEX_PROJECT_FILE, FileContents, parse_document, read_policy_file};
use crate::config::source_text::RuleEntry;
use crate::policy::{Layer, RuleSource, Verdict};
use std::ffi::OsString;
use std::path::Path;

/// Tools whose rules Claude Code's sandbox enforces on commands. Claude Code still applies all others itself.
const SANDBOXED_TOOLS: [&str; 4] = ["Read(", "Edit(", "Write(", "WebFetch("];

/// Programs whose first operand is a package, to which they pass all later arguments.
const PACKAGE_RUNNERS: [&str; 3] = ["npx", "bunx", "pnpx"];

/// Whether `words` run the package at `package_index`, with no option that could take it as its value.
fn is_package_runner(words: &[String], package_index: usize) -> bool {
    let [program, options @ ..] = &words[..package_index] else { return false };
    PACKAGE_RUNNERS.iter().any(|runner| Path::new(program).ends_with(runner))
        && options.iter().all(|option| ["-y", "--yes", "--"].contains(&option.as_str()))
}

/// The number of `arguments` up to the end of the last `--settings`, which is the only one that Claude Code reads.
fn find_settings_end(arguments: &[String]) -> usize {
    let option_count = arguments.iter().take_while(|word| *word != "--").count();
    let find_end = |(index, word): (usize, &String)| match word.strip_prefix("--settings")? {
        "" => Some(index + 2),
        value => value.starts_with('=').then_some(index + 1),
    };
    arguments[..option_count].iter().enumerate().rev().find_map(find_end).unwrap_or(0)
}

/// Splits a list of rules at the commas and spaces outside parentheses.
fn split_rules(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_usize;
    list.split(move |character| {
        depth = if character == '(' { depth + 1 } else { depth.saturating_sub(usize::from(character == ')')) };
        depth == 0 && matches!(character, ',' | ' ')
    })
}

/// Records the restrictions in the arguments of `command`, if it is an agent or a wrapper that names one.
pub fn read_agent_arguments(options: &mut LoadOptions, command: &[OsString], cwd: &Path) -> Result<(), ConfigError> {
    let Some(preset) = options.get_preset_name() else { return Ok(()) };
    let words = Vec::from_iter(command.iter().map(|word| word.to_string_lossy().into_owned()));
    let is_agent_program = |word: &String| word.rsplit('/').next().is_some_and(|name| name.starts_with(preset));
    let Some(program_index) = words.iter().position(is_agent_program) else { return Ok(()) };
    let arguments = words[program_index + 1..].to_vec();
    let inputs = &mut options.agent_inputs;
    inputs.has_package_runner = is_package_runner(&words, program_index);
    let preceding_count = if preset == "claude" { find_settings_end(&arguments) } else { 0 };
    inputs.argument_index = Some(program_index + 1 + preceding_count);
    match preset {
        "codex" => inputs.codex_arguments = arguments,
        "claude" => {
            for value in find_option_values(&arguments, &["--settings"], false) {
                if value.trim_start().starts_with('{') {
                    inputs.claude_settings.push(FileContents { path: "--settings".into(), bytes: value.into() });
                    continue;
                }
                let path = cwd.join(value);
                let source = RuleSource::new(Layer::CommandLine, value);
                let bytes = read_policy_file(&path, &source)?;
                let bytes = bytes.ok_or_else(|| ImportError::MissingSettingsFile.into_config_error(&source))?;
                inputs.claude_settings.push(FileContents { path: value.into(), bytes });
                options.write_denied_paths.push(path.into());
            }
            inputs.claude_mcp_configs =
                find_option_values(&arguments, &["--mcp-config"], true).into_iter().map(String::from).collect();
            let lists = find_option_values(&arguments, &["--disallowedTools", "--disallowed-tools"], true);
            let rules = lists.into_iter().flat_map(split_rules);
            let rules = rules.filter(|rule| SANDBOXED_TOOLS.iter().any(|tool| rule.starts_with(tool)));
            inputs.claude_denies = rules.map(String::from).collect();
        }
        _ => {}
    }
    Ok(())
}

/// For a sub-run of Codex: reads its configuration now, with the calling process's access rights.
pub fn read_agent_files(
    options: &mut LoadOptions,
    cwd: &Path,
    repository: &Path,
    home: &Path,
    env: &Environment,
) -> Result<(), ConfigError> {
    if options.get_preset_name() != Some("codex") {
        return Ok(());
    }
    let inputs = &mut options.agent_inputs;
    inputs.codex_files = Some(codex::read_config_files(&inputs.codex_arguments, home, env)?);
    let codex_cwd = inputs.find_codex_directory(cwd);
    let directories = cwd.ancestors().chain(codex_cwd.iter().flat_map(|directory| directory.ancestors()));
    for directory in directories.filter(|directory| directory.starts_with(repository) && *directory != home) {
        let path = directory.join(CODEX_PROJECT_FILE);
        let bytes = read_policy_file(&path, &RuleSource::new(Layer::Project, &path.to_string_lossy()))?;
        inputs.project_files.extend(bytes.map(|bytes| FileContents { path, bytes }));
    }
    Ok(())
}

/// The documents for `claude --settings` and `claude --disallowedTools`.
pub fn parse_claude_arguments(inputs: &AgentInputs, cwd: &Path) -> Result<Vec<PolicyDocument>, ConfigError> {
    let mut documents = Vec::new();
    for FileContents { path, bytes } in &inputs.claude_settings {
        // The `Local` layer skips the format detection of `--policy`, and anchors rules as Claude Code does.
        let source = RuleSource::new(Layer::Local, &path.to_string_lossy());
        let mut document = parse_document(source, Dialect::Claude, bytes)?;
        // A document with an anchor grants nothing, so neither its allows nor its asks widen the policy.
        document.anchor = Some(cwd.into());
        documents.push(document);
    }
    if !inputs.claude_denies.is_empty() {
        let source = RuleSource::new(Layer::CommandLine, "--disallowedTools");
        let entries = inputs.claude_denies.iter().map(|text| RuleEntry { text: text.clone(), source: source.clone() });
        let mut document = PolicyDocument::new(source.clone(), Dialect::Claude);
        document.add_list(ListKind::Permissions, Verdict::Deny, entries.collect());
        documents.push(document);
    }
    Ok(documents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_not_split_inside_parentheses() {
        assert_eq!(
            Vec::from_iter(split_rules("Bash(git log, *),Edit Read(a)")),
            ["Bash(git log, *)", "Edit", "Read(a)"]
        );
    }
}
