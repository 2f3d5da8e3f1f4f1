//! The variables that point tools to state directories which are private to the workspace.

use super::table::{ECOSYSTEMS, Ecosystem, INSTALLED_TOOLS_TEXT};
use super::templates::TemplateExpander;
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::config::write_scope::WriteScope;
use crate::policy::{Policy, Request, Rule, UnmatchedMode, Verdict, wildcard};
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::config) enum CacheMode {
    /// Tools write the user's own package caches.
    Shared,
    /// No host is granted or can be approved, so nothing can be downloaded.
    PrivateOffline,
    PrivateOnline,
}

/// Whether a host is granted or can be approved.
pub fn may_reach_hosts(policy: &Policy) -> bool {
    policy.get_unmatched_mode() != UnmatchedMode::Deny
        || policy.rules().iter().any(|rule| rule.subject.as_host_pattern().is_some() && rule.is_grant())
}

pub(in crate::config) fn set_tool_variables(
    environment: &mut Environment,
    policy: &Policy,
    run_paths: &RunPaths,
    launcher_env: &Environment,
    cache_mode: CacheMode,
) {
    for ecosystem in ECOSYSTEMS.iter().filter(|ecosystem| ecosystem.is_enabled(policy)) {
        let expander = TemplateExpander { ecosystem, run_paths };
        let is_private = cache_mode != CacheMode::Shared;
        let is_online = cache_mode == CacheMode::PrivateOnline && can_reach_registry(ecosystem, policy, launcher_env);
        let tables = [(ecosystem.env, true), (ecosystem.caches, is_private), (ecosystem.online_caches, is_online)];
        for (name, template) in tables.into_iter().filter(|(_, applies)| *applies).flat_map(|(table, _)| table) {
            if !is_project_directory(environment, name, policy, run_paths)
                && let Some(value) = expander.expand_value(template)
            {
                environment.set(name, value);
            }
        }
        for (name, templates) in ecosystem.cache_options.iter().filter(|_| is_private) {
            prepend_options(environment, name, templates, expander);
        }
        for (name, template) in ecosystem.installed_env {
            if environment.get(name).is_none()
                && let Some(value) = expander.expand_value(template)
                && contains_installed_path(policy, &value)
            {
                environment.set(name, value);
            }
        }
    }
}

/// Whether the user has set `name` to a writable directory in the workspace, as CI jobs do for the caches that they save.
fn is_project_directory(environment: &Environment, name: &str, policy: &Policy, run_paths: &RunPaths) -> bool {
    environment.get_absolute_path(name).is_some_and(|path| {
        path.starts_with(&run_paths.workspace) && WriteScope::new(policy, run_paths).may_write(path)
    })
}

/// Whether one of `registries` is granted or can be approved, or is a `$NAME` that is set to a mirror.
fn can_reach_registry(ecosystem: &Ecosystem, policy: &Policy, launcher_env: &Environment) -> bool {
    ecosystem.registries.iter().any(|registry| match registry.strip_prefix('$') {
        Some(mirror_variable) => launcher_env.get(mirror_variable).is_some(),
        None => registry.parse().is_ok_and(|endpoint| {
            let request = Request::Net(&endpoint);
            policy.ask_if_unmatched(request, policy.decide(request)).verdict != Verdict::Deny
        }),
    })
}

/// Inserts the options before the user's, which then take precedence. A shell splits the value, so nothing is inserted
/// if an option contains whitespace.
fn prepend_options(environment: &mut Environment, name: &str, templates: &[&str], expander: TemplateExpander) {
    let is_one_word = |option: &OsString| !option.as_bytes().iter().any(u8::is_ascii_whitespace);
    let options = templates.iter().map(|template| expander.expand_value(template).filter(is_one_word));
    let Some(mut options) = options.collect::<Option<Vec<_>>>() else { return };
    // A sub-run inherits the options of its outer run, whose cache directory it may be unable to write.
    let is_built_in =
        |word: &[u8]| templates.iter().any(|template| wildcard::matches(template.replace("$CACHE", "*sandrun*"), word));
    let words = environment.get(name).into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b' '));
    options.extend(words.filter(|word| !is_built_in(word)).map(|word| OsStr::from_bytes(word).into()));
    environment.set(name, options.join(" ".as_ref()));
}

/// Whether the first directory of the search path `value` is or contains an installed path.
fn contains_installed_path(policy: &Policy, value: &OsString) -> bool {
    let Some(directory) = std::env::split_paths(value).next() else { return false };
    let rule = policy.rules().iter().rfind(|rule| rule.is_grant() && rule.text == INSTALLED_TOOLS_TEXT);
    let (_, patterns) = rule.and_then(Rule::as_path_rule).unwrap_or_default();
    let contains_grant = |directory: &Path| patterns.iter().any(|pattern| pattern.root.starts_with(directory));
    !patterns.is_empty() && (contains_grant(&directory) || contains_grant(&canonicalize_existing_prefix(&directory)))
}
