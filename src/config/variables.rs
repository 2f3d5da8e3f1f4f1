//! Builds the command's environment: withholds credentials, and sets the proxy and built-in variables.

use super::builtin::{BASE, BuiltInFile};
use super::ecosystems::variables::{CacheMode, may_reach_hosts, set_tool_variables};
use super::environment::Environment;
use super::placeholder::contains_placeholder;
use super::run_paths::RunPaths;
use super::secrets::{PROXY_ADDRESS, is_proxy_variable};
use crate::policy::variable::{Syntax, expand_to_os_string};
use crate::policy::{Policy, Request, Verdict, credentials};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const NO_PROXY_HOSTS: &str = "localhost,127.0.0.1,::1,0.0.0.0,.localhost,127.0.0.0/8";

/// The position of a secret in the value of a variable.
#[derive(Debug)]
pub(super) struct SecretLocation {
    variable_name: OsString,
    byte_range: Range<usize>,
}

impl SecretLocation {
    /// Copies the secret from `offered`. `execve` permits duplicate names, so there can be several values.
    pub fn read_values(&self, offered: &Environment) -> impl Iterator<Item = String> {
        let values = offered.iter().filter(|(name, _)| *name == self.variable_name).map(|(_, value)| value);
        let secrets = values.filter_map(|value| value.as_bytes().get(self.byte_range.clone()));
        secrets.map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

pub(super) struct FilteredVariables {
    pub environment: Environment,
    /// The names of the variables that were removed or redacted.
    pub withheld_names: Vec<OsString>,
    /// The credentials, whether or not they were withheld, and the values of the other withheld variables.
    pub secret_locations: Vec<SecretLocation>,
}

/// Copies the variables of `offered` that `policy` allows and that are not in `bound_names`.
pub(super) fn filter_variables(policy: &Policy, offered: &Environment, bound_names: &[String]) -> FilteredVariables {
    let mut passed_variables: Vec<(&OsStr, OsString)> = Vec::new();
    let mut withheld_names = Vec::new();
    let mut secret_locations = Vec::new();
    for (name, value) in offered.iter() {
        // A sub-run inherits the outer run's placeholders.
        let has_placeholder = name.to_str().is_some_and(|name| contains_placeholder(name, value));
        let credential_ranges =
            if has_placeholder { Vec::new() } else { credentials::find_credentials(name.as_bytes(), value.as_bytes()) };
        let is_bound = !has_placeholder && bound_names.iter().any(|bound_name| name == bound_name.as_str());
        let decision =
            policy.decide(Request::Env { name: name.as_bytes(), is_credential: !credential_ranges.is_empty() });
        let is_allowed = !is_bound && decision.verdict == Verdict::Allow;

        let whole_value = (!is_allowed && credential_ranges.is_empty()).then_some(0..value.len());
        for byte_range in credential_ranges.iter().cloned().chain(whole_value) {
            secret_locations.push(SecretLocation { variable_name: name.into(), byte_range });
        }
        if is_allowed {
            passed_variables.push((name, value.into()));
            continue;
        }
        withheld_names.push(OsString::from(name));
        // Without its URL, a program often falls back to a default, and then uses the wrong database.
        if !is_bound && !decision.is_explicit() && is_url_with_credential(value, &credential_ranges) {
            let redacted_url = credentials::redact_ranges(value.as_bytes(), &credential_ranges);
            passed_variables.push((name, OsString::from_vec(redacted_url)));
        }
    }
    let mut environment = Environment::from_iter(passed_variables);
    fill_git_config_gaps(&mut environment, &withheld_names);
    FilteredVariables { environment, withheld_names, secret_locations }
}

fn is_url_with_credential(value: &OsStr, credential_ranges: &[Range<usize>]) -> bool {
    let scheme_end = memchr::memmem::find(value.as_bytes(), b"://");
    scheme_end.zip(credential_ranges.first()).is_some_and(|(scheme_end, range)| range.start > scheme_end)
}

/// Replaces each withheld `GIT_CONFIG_KEY_n` and `GIT_CONFIG_VALUE_n` pair with an inert one, because git exits if
/// one below `GIT_CONFIG_COUNT` is missing.
fn fill_git_config_gaps(environment: &mut Environment, withheld_names: &[OsString]) {
    for name in withheld_names.iter().filter_map(|name| name.to_str()) {
        if let Some(index) = name.strip_prefix("GIT_CONFIG_KEY_").or_else(|| name.strip_prefix("GIT_CONFIG_VALUE_")) {
            environment.set(&format!("GIT_CONFIG_KEY_{index}"), "sandrun.withheld");
            environment.set(&format!("GIT_CONFIG_VALUE_{index}"), "");
        }
    }
}

/// Sets the proxy variables, and those of `base.toml`, `rule_sets` and the ecosystems, in `environment`.
pub(super) fn set_built_in_variables(
    environment: &mut Environment,
    policy: &Policy,
    run_paths: &RunPaths,
    launcher_env: &Environment,
    rule_sets: &[&BuiltInFile],
) {
    let is_online = may_reach_hosts(policy);
    set_proxy_variables(environment, is_online);
    let uses_shared_caches = rule_sets.iter().any(|rule_set| rule_set.shared_caches);
    for file in std::iter::once(&BASE).chain(rule_sets) {
        for (name, template) in file.env {
            if !(uses_shared_caches && template.starts_with("$CACHE"))
                && let Some(value) = expand_directory_variables(template, run_paths, launcher_env)
            {
                environment.set(name, value);
            }
        }
    }
    let caches = match (uses_shared_caches, is_online) {
        (true, _) => CacheMode::Shared,
        (false, true) => CacheMode::PrivateOnline,
        (false, false) => CacheMode::PrivateOffline,
    };
    set_tool_variables(environment, policy, run_paths, launcher_env, caches);
}

/// Appends the `git_config` of `rule_sets` to the settings that git reads from `environment`.
pub(super) fn add_git_settings(environment: &mut Environment, rule_sets: &[&BuiltInFile]) {
    for (key, values) in rule_sets.iter().flat_map(|rule_set| rule_set.git_config) {
        // An empty value clears the earlier ones.
        for value in [&""].into_iter().chain(*values) {
            let count: usize =
                environment.get("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0);
            environment.set(&format!("GIT_CONFIG_KEY_{count}"), key);
            environment.set(&format!("GIT_CONFIG_VALUE_{count}"), value);
            environment.set("GIT_CONFIG_COUNT", count.saturating_add(1).to_string());
        }
    }
}

/// Replaces the user's proxy variables, which are for the launcher only, with the address of the run's proxy.
fn set_proxy_variables(environment: &mut Environment, is_online: bool) {
    environment.retain(|name, _| !is_proxy_variable(name));
    // Forces DNS over TCP: c-ares and older glibc drop a datagram whose source is not the DNS server's address.
    environment.set("RES_OPTIONS", "use-vc");
    if is_online {
        let proxy_url = format!("http://{PROXY_ADDRESS}");
        for (name, value) in [("http_proxy", &*proxy_url), ("https_proxy", &*proxy_url), ("no_proxy", NO_PROXY_HOSTS)] {
            environment.set(name, value);
            environment.set(&name.to_ascii_uppercase(), value);
        }
    }
}

/// Replaces each `$NAME` in `template` with its directory. Returns `None` if one of them is undefined.
fn expand_directory_variables(template: &str, run_paths: &RunPaths, launcher_env: &Environment) -> Option<OsString> {
    expand_to_os_string(template, Syntax::Shell, |reference| {
        run_paths.resolve_directory_variable(reference.body, launcher_env).ok_or(())
    })
    .ok()
}
