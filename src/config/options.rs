//! The inputs of the loader that come from the command line, the library or a sub-run request.

use super::builtin;
use super::dialect::Dialect;
use super::document::{PolicyDocument, RuleList};
use super::error::{ConfigError, ConfigErrorKind};
use super::formats::agent_inputs::AgentInputs;
use super::policy_file::{FileContents, read_policy_file};
use super::source_text::RuleEntry;
use crate::policy::Unmatched;
use crate::policy::limits::Limits;
use crate::policy::path::pattern::normalize_path;
use crate::policy::rule::{Layer, RuleSource, Verdict};
use crate::text::raw_path;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The policy files of a repository at one commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyRevision {
    /// The repository's top level. Project files beneath it are read from `files`, not from the working tree.
    #[serde(with = "raw_path")]
    pub top_level: PathBuf,
    pub files: Vec<FileContents>,
}

/// The options that determine the policy of a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadOptions {
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// The `--policy` files.
    pub files: Vec<FileContents>,
    /// The `--var` assignments, each as `NAME=VALUE`.
    pub vars: Vec<String>,
    pub profile: Option<String>,
    pub agent: Option<String>,
    pub timeout: Option<Duration>,
    /// `--undo-on-failure`, which overrides `undo.enabled = false`.
    pub needs_journal: bool,
    pub kernel_reads: bool,
    pub unmatched: Option<Unmatched>,
    /// The outermost run can prompt on a terminal.
    pub has_terminal: bool,
    /// The first word of the command. The program that it names is granted for reading.
    pub program: Option<OsString>,
    /// Files that the launcher executes or writes. The command is denied writing them.
    pub write_denied_paths: Vec<OsString>,
    /// In a sub-run: the `--allow` rules of all outer runs.
    pub inherited_allow: Vec<String>,
    /// In a sub-run: the `--ask` rules of all outer runs.
    pub inherited_ask: Vec<String>,
    /// If set, discovery uses these files instead of the filesystem. A sub-run has one, so that its unconfined loader
    /// reads no file on behalf of the sandbox.
    pub snapshot: Option<Vec<FileContents>>,
    /// `--policy-from`.
    pub revision: Option<PolicyRevision>,
    /// Skips the trust check of the project's files, because the user named the revision that they come from.
    pub project_is_trusted: bool,
    /// The restrictions in the agent's own arguments.
    pub agent_inputs: AgentInputs,
}

impl LoadOptions {
    /// Returns the preset that `--agent` names, or else the one that `program` names.
    pub fn get_preset_name(&self) -> Option<&'static str> {
        let find_preset = |name: &str| builtin::list_preset_names().find(|preset| *preset == name);
        let program_name = self.program.as_ref().and_then(|program| Path::new(program).file_name()?.to_str());
        self.agent.as_deref().and_then(find_preset).or_else(|| program_name.and_then(find_preset))
    }

    /// Reads a `--policy` file immediately, so that a sub-run reads it with the permissions of its own sandbox.
    pub fn add_policy_file(&mut self, cwd: &Path, path: &Path) -> Result<(), ConfigError> {
        let source = RuleSource::new(Layer::CommandLine, &path.to_string_lossy());
        let path = normalize_path(&cwd.join(path));
        let Some(bytes) = read_policy_file(&path, &source)? else {
            let message = "the policy file does not exist";
            return Err(ConfigError::with_location(ConfigErrorKind::UnreadableFile, &source, message));
        };
        self.files.push(FileContents { path, bytes });
        Ok(())
    }

    /// Converts the inherited rules and this run's own options into one document each.
    pub(super) fn to_documents(&self) -> Vec<PolicyDocument> {
        let create_entry = |flag: &str, text: &String| RuleEntry {
            text: text.clone(),
            source: RuleSource::new(Layer::CommandLine, flag),
        };
        let create_list = |verdict, flag, texts: &[String]| RuleList {
            verdict,
            entries: texts.iter().map(|text| create_entry(flag, text)).collect(),
        };
        let source = RuleSource::new(Layer::CommandLine, "the command line");
        let mut inherited = PolicyDocument::new(source.clone(), Dialect::Native);
        inherited.main.lists = vec![
            create_list(Verdict::Allow, "--allow", &self.inherited_allow),
            create_list(Verdict::Ask, "--ask", &self.inherited_ask),
        ];
        let mut own = PolicyDocument::new(source, Dialect::Native);
        own.is_from_own_options = true;
        own.main.profile = self.profile.as_ref().map(|name| create_entry("--profile", name));
        own.main.limits = Limits { timeout: self.timeout, ..Limits::default() };
        own.main.kernel_reads = self.kernel_reads;
        own.main.unmatched = self.unmatched;
        own.main.undo.enabled = self.needs_journal.then_some(true);
        own.main.lists = vec![
            create_list(Verdict::Deny, "--deny", &self.deny),
            create_list(Verdict::Ask, "--ask", &self.ask),
            create_list(Verdict::Allow, "--allow", &self.allow),
        ];
        vec![inherited, own]
    }

    /// Parses `vars` into a map from name to value.
    pub(super) fn parse_variables(&self) -> Result<BTreeMap<String, String>, ConfigError> {
        let mut variables = BTreeMap::new();
        for assignment in &self.vars {
            let create_error = |reason: &str| {
                ConfigError::from_kind(ConfigErrorKind::InvalidOption, format!("--var {assignment}: {reason}"))
            };
            let Some((name, value)) = assignment.split_once('=').filter(|(name, _)| !name.is_empty()) else {
                return Err(create_error("expected NAME=VALUE"));
            };
            if matches!(value, "" | "." | "..") || value.contains(['/', '\0']) {
                return Err(create_error("the value must be one path component: not empty, `.` or `..`, and no `/`"));
            }
            if let Some(previous) = variables.insert(name.to_owned(), value.to_owned())
                && previous != value
            {
                return Err(create_error(&format!("{name} is already set to `{previous}`")));
            }
        }
        Ok(variables)
    }
}

/// The options that a sandboxed process may supply for a sub-run. They are untrusted input to an unconfined loader, so
/// every other field of [`LoadOptions`] comes from the outer run or is empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubRunOptions {
    allow: Vec<String>,
    ask: Vec<String>,
    deny: Vec<String>,
    policy_files: Vec<FileContents>,
    vars: Vec<String>,
    profile: Option<String>,
    agent: Option<String>,
    timeout: Option<Duration>,
    kernel_reads: bool,
    unmatched: Option<Unmatched>,
    program: Option<OsString>,
    /// The project files that the requesting process read itself, because the outer run had not loaded them.
    project_files: Vec<FileContents>,
    agent_inputs: AgentInputs,
}

impl SubRunOptions {
    /// Discards the fields of `options` that a sub-run cannot set.
    pub fn new(options: LoadOptions, project_files: Vec<FileContents>) -> Self {
        Self {
            allow: options.allow,
            ask: options.ask,
            deny: options.deny,
            policy_files: options.files,
            vars: options.vars,
            profile: options.profile,
            agent: options.agent,
            timeout: options.timeout,
            kernel_reads: options.kernel_reads,
            unmatched: options.unmatched,
            program: options.program,
            project_files,
            agent_inputs: options.agent_inputs,
        }
    }

    /// Combines the request with the options and the discovered policy files of the outer run.
    pub fn into_load_options(mut self, outer: &LoadOptions, outer_files: &[FileContents]) -> LoadOptions {
        let is_overridden = |assignment: &str| {
            self.vars.iter().any(|own_assignment| own_assignment.split('=').next() == assignment.split('=').next())
        };
        let inherited_vars = Vec::from_iter(outer.vars.iter().filter(|assignment| !is_overridden(assignment)).cloned());
        // Discovery takes the first file with a given path, so the request cannot replace one of `outer_files`.
        let agent_files = std::mem::take(&mut self.agent_inputs.project_files);
        let snapshot = outer_files.iter().cloned().chain(self.project_files).chain(agent_files).collect();
        // No `..` here: a new field of `LoadOptions` must be given a source explicitly.
        LoadOptions {
            allow: self.allow,
            ask: self.ask,
            deny: self.deny,
            files: outer.files.iter().cloned().chain(self.policy_files).collect(),
            vars: self.vars.into_iter().chain(inherited_vars).collect(),
            profile: self.profile,
            agent: self.agent.or_else(|| outer.agent.clone()),
            timeout: self.timeout,
            kernel_reads: self.kernel_reads,
            unmatched: self.unmatched.or(outer.unmatched),
            has_terminal: outer.has_terminal,
            needs_journal: outer.needs_journal,
            program: self.program,
            write_denied_paths: Vec::new(),
            inherited_allow: [&outer.inherited_allow[..], &outer.allow].concat(),
            inherited_ask: [&outer.inherited_ask[..], &outer.ask].concat(),
            snapshot: Some(snapshot),
            revision: None,
            project_is_trusted: outer.project_is_trusted,
            agent_inputs: self.agent_inputs,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_file(path: &str, contents: &str) -> FileContents {
        FileContents { path: path.into(), bytes: contents.into() }
    }

    #[test]
    fn sub_run_cannot_set_trust_revision_snapshot_or_inherited_rules() {
        let requested = LoadOptions {
            write_denied_paths: vec!["/file".into()],
            inherited_allow: vec!["Net(*)".into()],
            snapshot: Some(vec![create_file("/etc/sandrun/policy.toml", "")]),
            revision: Some(PolicyRevision { top_level: "/".into(), files: Vec::new() }),
            project_is_trusted: true,
            ..LoadOptions::default()
        };
        let options = SubRunOptions::new(requested, Vec::new()).into_load_options(&LoadOptions::default(), &[]);
        assert!(!options.project_is_trusted && options.revision.is_none());
        assert!(options.write_denied_paths.is_empty() && options.inherited_allow.is_empty());
        assert!(options.snapshot.is_some_and(|files| files.is_empty()));
    }

    #[test]
    fn sub_run_request_with_an_unlisted_field_is_rejected() {
        let mut request = serde_json::to_value(SubRunOptions::new(LoadOptions::default(), Vec::new())).unwrap();
        assert!(serde_json::from_value::<SubRunOptions>(request.clone()).is_ok());
        request["project_is_trusted"] = true.into();
        assert!(serde_json::from_value::<SubRunOptions>(request).is_err());
    }

    #[test]
    fn sub_run_inherits_outer_options_and_overrides_variables() {
        let outer = LoadOptions {
            allow: vec!["Read(a)".into()],
            inherited_allow: vec!["Read(b)".into()],
            vars: vec!["KEY=outer".into(), "OTHER=outer".into()],
            agent: Some("qa".into()),
            ..LoadOptions::default()
        };
        let requested = LoadOptions { vars: vec!["KEY=inner".into()], ..LoadOptions::default() };
        let options = SubRunOptions::new(requested, vec![create_file("/project/sandrun.toml", "inner")])
            .into_load_options(&outer, &[create_file("/project/sandrun.toml", "outer")]);
        assert_eq!(options.inherited_allow, ["Read(b)", "Read(a)"]);
        assert_eq!(options.vars, ["KEY=inner", "OTHER=outer"]);
        assert_eq!(options.agent.as_deref(), Some("qa"));
        assert_eq!(options.snapshot.unwrap()[0].bytes, b"outer");
    }

    #[test]
    fn variable_must_be_one_path_component_with_one_value() {
        let parse_variables = |assignments: &[&str]| {
            LoadOptions { vars: assignments.iter().map(|text| text.to_string()).collect(), ..LoadOptions::default() }
                .parse_variables()
        };
        assert_eq!(parse_variables(&["KEY=a=b", "KEY=a=b"]).unwrap()["KEY"], "a=b");
        for assignments in [&["KEY"][..], &["=a"], &["KEY="], &["KEY=.."], &["KEY=a/b"], &["KEY=a", "KEY=b"]] {
            assert_eq!(parse_variables(assignments).unwrap_err().kind(), ConfigErrorKind::InvalidOption);
        }
    }
}
