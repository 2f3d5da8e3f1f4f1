//! Generates an initial policy from the files in a project.

use super::error::AnalysisError;
use super::project_files::list_project_files;
use crate::config::masks::names::{DOTENV_MASKS, UNMASKED_NAMES};
use crate::config::run_paths::RunPaths;
use crate::policy::url::{parse_uri, split_authority};
use crate::policy::{Host, HostPattern, wildcard};
use crate::sys::paths::read_bounded_file;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

pub const POLICY_FILE_NAME: &str = "sandrun.toml";
const MASKS_PER_LINE: usize = 8;
const MAX_SEARCH_DEPTH: usize = 4;
/// A project with more private keys keeps them as test fixtures, and one rule for each would bloat the policy.
const MAX_KEY_RULES: usize = 20;
const MAX_KEY_FILE_BYTES: u64 = 16 << 10;
/// These formats omit the URL of a package that comes from the default registry.
const LOCKFILES_WITH_IMPLICIT_REGISTRY: [&str; 3] = ["Cargo.lock", "poetry.lock", "pnpm-lock.yaml"];

/// The file names in `policies/init.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KnownFileNames {
    workflows: Vec<String>,
    instructions: Vec<String>,
    keys: Vec<String>,
    /// Patterns of files that are private keys only if their contents say so.
    maybe_keys: Vec<String>,
    lockfiles: BTreeMap<String, PackageLockFormat>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PackageLockFormat {
    /// The keys whose values are download URLs.
    #[serde(rename = "keys")]
    url_keys: Vec<String>,
    #[serde(rename = "hosts")]
    default_hosts: Vec<String>,
}

/// Rules that follow one comment in the generated file.
struct RuleGroup {
    comment: String,
    rules: Vec<String>,
}

impl RuleGroup {
    fn new(comment: &str, rules: impl IntoIterator<Item = String>) -> Self {
        Self { comment: comment.into(), rules: rules.into_iter().collect() }
    }
}

pub struct GeneratedPolicy {
    pub text: String,
    /// Whether it has `Net` allow rules, which apply only after `sandrun trust`.
    pub needs_trust: bool,
}

pub fn generate_policy(run_paths: &RunPaths) -> GeneratedPolicy {
    let known_names: KnownFileNames =
        toml::from_str(include_str!("../../policies/init.toml")).expect("policies/init.toml matches KnownFileNames");
    let files = list_project_files(&run_paths.workspace, MAX_SEARCH_DEPTH);

    let workflows = known_names.workflows.iter().filter(|name| run_paths.workspace.join(name).exists());
    let deny_groups = [
        build_private_key_rules(&known_names, &files, run_paths),
        RuleGroup::new(
            "CI runs these with the repository's secrets.",
            workflows.map(|name| format!("Write(./{name})")),
        ),
    ];
    let ask_groups = [
        RuleGroup::new(
            "Lockfiles decide what code gets installed.",
            build_write_rules(known_names.lockfiles.keys(), &files),
        ),
        RuleGroup::new("Agents take these as instructions.", build_write_rules(&known_names.instructions, &files)),
    ];
    let mut registry_hosts = BTreeSet::new();
    for path in &files {
        if let Some(format) = known_names.lockfiles.get(get_file_name(path)) {
            registry_hosts.extend(find_registry_hosts(format, path));
        }
    }
    let allow_groups = [RuleGroup::new(
        "The registries in the lockfiles. These rules apply after `sandrun trust`.",
        registry_hosts.iter().map(|host| format!("Net({host})")),
    )];
    let text = format!(
        "# What a command may do under sandrun. Precedence: deny, then ask, then allow.\n\
         # By default it can write this project, and has no network and limited access to home.\n\
         version = 1\n\n[permissions]\n{}{}{}{}",
        format_mask_list(),
        format_rule_list("deny", &deny_groups),
        format_rule_list("ask", &ask_groups),
        format_rule_list("allow", &allow_groups)
    );
    GeneratedPolicy { text, needs_trust: !registry_hosts.is_empty() }
}

/// Writes the generated policy to the workspace. It fails if any entry is already named `sandrun.toml`.
pub fn create_policy_file(run_paths: &RunPaths) -> Result<GeneratedPolicy, AnalysisError> {
    if !run_paths.workspace_granted {
        return Err(AnalysisError::NotAProject(run_paths.workspace.clone()));
    }
    let policy = generate_policy(run_paths);
    match crate::output::create_file(&run_paths.workspace.join(POLICY_FILE_NAME), policy.text.as_bytes()) {
        Ok(()) => Ok(policy),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(AnalysisError::PolicyFileExists),
        Err(error) => Err(AnalysisError::WriteFile { path: POLICY_FILE_NAME.into(), error }),
    }
}

/// Formats `text` as a TOML basic string, whose escapes are a superset of JSON's.
pub(super) fn format_toml_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Returns an empty string if `groups` have no rule.
fn format_rule_list(key: &str, groups: &[RuleGroup]) -> String {
    let mut items = String::new();
    for group in groups.iter().filter(|group| !group.rules.is_empty()) {
        items += &format!("  # {}\n", group.comment);
        items.extend(group.rules.iter().map(|rule| format!("  {},\n", format_toml_string(rule))));
    }
    if items.is_empty() { items } else { format!("{key} = [\n{items}]\n") }
}

fn get_file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// A `Write` rule for each of `names` that occurs in `files`.
fn build_write_rules<'a>(names: impl IntoIterator<Item = &'a String>, files: &[PathBuf]) -> Vec<String> {
    let present_names = names.into_iter().filter(|name| files.iter().any(|path| get_file_name(path) == *name));
    present_names.map(|name| format!("Write({name})")).collect()
}

fn format_mask_list() -> String {
    let negations = UNMASKED_NAMES.iter().map(|name| format_toml_string(&format!("!{name}")));
    let masks = Vec::from_iter(DOTENV_MASKS.iter().map(|pattern| format_toml_string(pattern)).chain(negations));
    let items = String::from_iter(masks.chunks(MASKS_PER_LINE).map(|patterns| format!("  {},\n", patterns.join(", "))));
    format!("# Untracked dotenv files, at any depth, are read with a placeholder for each value.\nmask = [\n{items}]\n")
}

fn build_private_key_rules(known_names: &KnownFileNames, files: &[PathBuf], run_paths: &RunPaths) -> RuleGroup {
    let mut rules = Vec::new();
    for path in files {
        let matches_any =
            |patterns: &[String]| patterns.iter().any(|name| wildcard::matches(name, get_file_name(path)));
        let is_key = matches_any(&known_names.keys) || matches_any(&known_names.maybe_keys) && has_private_key(path);
        // The pattern of a path that is displayed with escapes would not match that path.
        if is_key && !run_paths.format_path(path).contains('\\') {
            rules.push(format!("Read({})", run_paths.format_pattern(path)));
        }
    }
    let comment = match rules.len() {
        ..=MAX_KEY_RULES => "Private keys.".into(),
        count => {
            format!("The first {MAX_KEY_RULES} of {count} private keys; add a rule for the directories of the rest.")
        }
    };
    rules.truncate(MAX_KEY_RULES);
    RuleGroup { comment, rules }
}

fn has_private_key(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.len() < MAX_KEY_FILE_BYTES)
        && matches!(read_bounded_file(path), Ok(Some(bytes)) if memchr::memmem::find(&bytes, b"PRIVATE KEY-----").is_some())
}

fn find_registry_hosts(format: &PackageLockFormat, path: &Path) -> BTreeSet<String> {
    let mut hosts = BTreeSet::new();
    if path.is_file()
        && let Ok(file) = File::open(path)
    {
        for line in BufReader::new(file).split(b'\n').map_while(Result::ok) {
            hosts.extend(find_download_hosts(&String::from_utf8_lossy(&line), &format.url_keys));
        }
    }
    let has_implicit_registry = LOCKFILES_WITH_IMPLICIT_REGISTRY.iter().any(|name| path.ends_with(name));
    if has_implicit_registry || hosts.is_empty() || format.default_hosts.iter().any(|host| hosts.contains(host)) {
        hosts.extend(format.default_hosts.iter().cloned());
    }
    hosts
}

/// The `HOST[:PORT]` of each HTTPS URL in `line` that follows one of `url_keys`. The userinfo can be a password, and
/// is dropped. So is a URL with an IP address.
fn find_download_hosts(line: &str, url_keys: &[String]) -> Vec<String> {
    const SCHEME: &str = "https://";
    let parse_host = |(start, _): (usize, &str)| {
        let prefix = line[..start].trim_end_matches(|character: char| !character.is_alphanumeric());
        url_keys.iter().find(|key| prefix.ends_with(*key))?;
        let authority = line[start + SCHEME.len()..].split(['/', '"', '\'', ' ', '\r', '}', '#', '?']).next()?;
        let uri = parse_uri(&format!("{SCHEME}{authority}")).ok()?;
        let host_and_port = split_authority(&uri).ok()?.host_and_port.to_ascii_lowercase();
        let is_name = matches!(uri.host()?.parse(), Ok(Host::Name(_)));
        (is_name && host_and_port.parse::<HostPattern>().is_ok()).then_some(host_and_port)
    };
    line.match_indices(SCHEME).filter_map(parse_host).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_named_hosts_of_download_urls_are_found() {
        let line = r#""resolved": "https://me:pw@NPM.example:8443/a", "url": "https://fund.example", "resolved": "https://10.0.0.1/b""#;
        assert_eq!(find_download_hosts(line, &["resolved".into()]), ["npm.example:8443"]);
    }

    #[test]
    fn empty_groups_and_lists_are_omitted() {
        let groups = [RuleGroup::new("Empty.", []), RuleGroup::new("Keys.", [r#"Read("a")"#.into()])];
        assert_eq!(format_rule_list("deny", &groups), "deny = [\n  # Keys.\n  \"Read(\\\"a\\\")\",\n]\n");
        assert_eq!(format_rule_list("ask", &groups[..1]), "");
    }
}
