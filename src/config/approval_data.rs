//! `policies/approvals.toml`: the paths that no live grant covers, and the commands of agents that sandrun recognizes.

use super::environment::Environment;
use super::rule_parser::RuleParser;
use super::run_paths::RunPaths;
use crate::policy::command::shell_lexer::split_words;
use crate::policy::{Rights, RuleSubject, Verdict};
use crate::sys::symlinks::canonicalize_existing_prefix;
use serde::Deserialize;
use std::path::PathBuf;
use std::sync::LazyLock;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ApprovalData {
    excluded_directories: Vec<String>,
    credential_sockets: Vec<String>,
    resume_commands: Vec<String>,
    shell_wrappers: Vec<ShellWrapper>,
}

/// The text around the quoted command in a script that an agent generates.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ShellWrapper {
    before: String,
    after: String,
}

static APPROVAL_DATA: LazyLock<ApprovalData> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/approvals.toml")).expect("policies/approvals.toml is valid")
});

/// Omits an entry whose variable is unset.
fn resolve_entries(entries: &[String], run_paths: &RunPaths, env: &Environment) -> Vec<PathBuf> {
    let parser =
        RuleParser { directory_variables: Some(env), ..RuleParser::new_native(Verdict::Deny, run_paths, None) };
    let patterns = entries.iter().flat_map(|text| match parser.parse_path_rule(Rights::READ, text) {
        Ok(RuleSubject::Path { patterns, .. }) => patterns,
        _ => Vec::new(),
    });
    patterns.map(|pattern| canonicalize_existing_prefix(&pattern.root)).collect()
}

pub fn list_excluded_directories(run_paths: &RunPaths) -> Vec<PathBuf> {
    // `run_paths` has the launcher's values of the variables that these entries use.
    let cache_home = run_paths.cache.ancestors().nth(2).filter(|_| !run_paths.cache.starts_with(&run_paths.tmp));
    let env = Environment::from_iter(cache_home.map(|path| ("XDG_CACHE_HOME", path)));
    resolve_entries(&APPROVAL_DATA.excluded_directories, run_paths, &env)
}

/// `env` is the launcher's environment.
pub fn list_credential_sockets(run_paths: &RunPaths, env: &Environment) -> Vec<PathBuf> {
    resolve_entries(&APPROVAL_DATA.credential_sockets, run_paths, env)
}

/// Each command is followed by a session id.
pub fn list_resume_commands() -> &'static [String] {
    &APPROVAL_DATA.resume_commands
}

/// Returns the command that the model wrote, if `script` is an agent's wrapper around it.
pub fn find_wrapped_command(script: &str) -> Option<String> {
    APPROVAL_DATA.shell_wrappers.iter().find_map(|ShellWrapper { before, after }| {
        let (_, quoted_command) = script.rsplit_once(after)?.0.split_once(before)?;
        split_words(quoted_command)?.into_iter().next()
    })
}
