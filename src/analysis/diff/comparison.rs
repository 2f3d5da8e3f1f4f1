//! Loads two sets of policy files with the same `RunPaths`, for each agent, and collects what widens.

use super::change::{AccessChange, ChangeScope};
use super::masks::find_unmasked_files;
use super::report::PolicyDiff;
use super::widening;
use crate::config::builtin::PRESET_SOURCES;
use crate::config::dialect::Dialect;
use crate::config::discovery::discover_policy_files;
use crate::config::document::PolicyDocument;
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::load::load_run_config;
use crate::config::options::LoadOptions;
use crate::config::policy_file::{CODEX_PROJECT_FILE, FileContents, PolicyFile};
use crate::config::run_config::RunConfig;
use crate::config::run_paths::RunPaths;
use crate::config::trust_entries::{TrustEntryKind, collect_trust_entries};
use crate::policy::variable::{Reference, ReferenceForm};
use crate::policy::{Layer, Limits, Rule, RuleSubject, Unmatched, Verdict};
use crate::text::escape;
use std::collections::BTreeSet;
use std::path::PathBuf;

/// The value of each bound variable in the environment that both sides are loaded with.
const SAMPLE_SECRET_VALUE: &str = "x";

/// The inputs that are the same for the old and the new side.
pub(super) struct PolicyComparer<'a> {
    pub(super) run_paths: &'a RunPaths,
    pub(super) env: &'a Environment,
    /// `NAME=VALUE` assignments from `--var`.
    pub(super) variables: &'a [String],
    /// The display path of `run_paths.cwd`, unless it is the workspace.
    pub(super) directory: Option<String>,
    /// Symlinks of the old side that the working tree has changed or removed.
    pub(super) changed_symlinks: &'a [PathBuf],
}

impl PolicyComparer<'_> {
    pub(super) fn compare_options(
        &self,
        mut old_options: LoadOptions,
        mut new_options: LoadOptions,
        diff: &mut PolicyDiff,
    ) -> Result<(), ConfigError> {
        self.align_options(&mut old_options, &mut new_options);
        let old_documents = self.parse_native_documents(&old_options)?;
        let new_documents = self.parse_native_documents(&new_options)?;
        let old_agents = collect_agent_names(&old_documents);
        let new_agents = collect_agent_names(&new_documents);

        // A secret binding can be all that withholds its variable, so the old side's bound variables are set.
        let bound_names = old_documents.iter().flat_map(PolicyDocument::iter_sections).flat_map(|(_, section)| {
            section
                .secrets
                .iter()
                .map(|binding| &binding.name)
                .chain(section.host_bindings.iter().map(|binding| &binding.name))
        });
        let bound_variables: Environment = bound_names.map(|name| (name, SAMPLE_SECRET_VALUE)).collect();
        let load_config = |options: &LoadOptions, agent: Option<&str>| {
            let options = LoadOptions { agent: agent.map(String::from), ..options.clone() };
            load_run_config(&options, self.run_paths.clone(), self.env, &bound_variables)
        };
        let old_config = load_config(&old_options, None)?;
        let new_config = load_config(&new_options, None)?;
        self.compare_configs(&old_config, &new_config, &bound_variables, None, diff);

        let affects_all_presets = summarize_external_access(&old_config) != summarize_external_access(&new_config);
        // Only the codex preset reads these files.
        let affects_codex = list_codex_files(&old_options) != list_codex_files(&new_options);
        let preset_names = PRESET_SOURCES.iter().map(|(name, _)| *name);
        let affected_presets = preset_names.clone().filter(|name| {
            !new_agents.contains(name)
                && (affects_all_presets || old_agents.contains(name) || *name == "codex" && affects_codex)
        });
        for agent in new_agents.iter().copied().chain(affected_presets) {
            // A new agent is compared with a run without `--agent`.
            let existed = old_agents.contains(agent) || preset_names.clone().any(|name| name == agent);
            let old_config = load_config(&old_options, existed.then_some(agent))?;
            let new_config = load_config(&new_options, Some(agent))?;
            self.compare_configs(&old_config, &new_config, &bound_variables, Some(agent), diff);
        }
        for setting in self.collect_settings(&new_documents).difference(&self.collect_settings(&old_documents)) {
            diff.add_change(AccessChange::from_values("setting", escape(setting), "unset", "set"));
        }
        Ok(())
    }

    /// Gives both sides the same variables, and the same protected policy files, so that neither causes a difference.
    fn align_options(&self, old_options: &mut LoadOptions, new_options: &mut LoadOptions) {
        let files = Vec::from_iter(
            [&*old_options, &*new_options]
                .into_iter()
                .flat_map(|options| options.files.iter().chain(options.snapshot.iter().flatten())),
        );
        let protected_paths = Vec::from_iter(files.iter().map(|file| file.path.clone().into_os_string()));
        let variables = add_default_variables(self.variables, &files);
        for options in [old_options, new_options] {
            options.write_denied_paths = protected_paths.clone();
            options.vars = variables.clone();
        }
    }

    fn parse_native_documents(&self, options: &LoadOptions) -> Result<Vec<PolicyDocument>, ConfigError> {
        let files = discover_policy_files(options, self.run_paths, self.env).into_iter();
        files.filter(|file| file.dialect == Dialect::Native).map(PolicyFile::parse).collect()
    }

    /// The trust entries that are not rules, such as `env` values, secret bindings and `ignore`.
    fn collect_settings(&self, documents: &[PolicyDocument]) -> BTreeSet<String> {
        let granting_documents = documents.iter().filter(|document| document.anchor.is_none());
        let entries = granting_documents.flat_map(|document| collect_trust_entries(document, self.run_paths));
        entries.filter(|entry| entry.kind == TrustEntryKind::Setting).map(|entry| entry.text).collect()
    }

    fn compare_configs(
        &self,
        old: &RunConfig,
        new: &RunConfig,
        bound_variables: &Environment,
        agent: Option<&str>,
        diff: &mut PolicyDiff,
    ) {
        let comparison = widening::compare_policies(old.policy(), new.policy());
        let rule_changes =
            comparison.widenings.iter().map(|widening| AccessChange::from_widening(widening, new.run_paths()));
        let limit_changes = find_raised_limits(old.policy().settings().limits, new.policy().settings().limits);
        let [old_denies, new_denies] =
            [old, new].map(|side| side.policy().settings().unmatched == Some(Unmatched::Deny));
        let unmatched_change = (old_denies && !new_denies)
            .then(|| AccessChange::from_values("setting", "unmatched".into(), "deny", "ask"));
        let limit_changes = limit_changes.into_iter().chain(unmatched_change);
        let undo_reductions = old.policy().settings().undo.list_reductions(new.policy().settings().undo).into_iter();
        let limit_changes = limit_changes.chain(undo_reductions.map(|(key, old_value, new_value)| {
            AccessChange::from_values("setting", key.into(), &old_value, &new_value)
        }));
        let scope = ChangeScope { agent: agent.map(escape), directory: self.directory.clone() };
        let (mask_changes, undecided_masks) = find_unmasked_files(old.policy(), new.policy(), new.run_paths());
        for change in mask_changes.into_iter().chain(rule_changes).chain(limit_changes).chain(find_exposed_variables(
            old,
            new,
            bound_variables,
        )) {
            diff.add_change(change.with_scope(&scope));
        }
        diff.add_undecided([comparison.undecided, undecided_masks, self.find_redirected_rules(old)].concat());
    }

    /// Both sides resolve symlinks in the working tree, so the old target of a changed symlink is not compared.
    fn find_redirected_rules(&self, old: &RunConfig) -> Vec<String> {
        let mut reasons = Vec::new();
        for rule in old.policy().rules() {
            let Some((_, patterns)) = rule.as_path_rule() else { continue };
            if rule.verdict == Verdict::Allow || rule.source.layer == Layer::BuiltIn {
                continue;
            }
            for symlink in self.changed_symlinks {
                if patterns.iter().any(|pattern| pattern.root.starts_with(symlink)) {
                    let symlink = old.run_paths().format_path(symlink);
                    let citation = rule.to_citation();
                    reasons
                        .push(format!("{citation} applied to the target of the symlink {symlink}, which has changed"));
                }
            }
        }
        reasons
    }
}

fn collect_agent_names(documents: &[PolicyDocument]) -> BTreeSet<&str> {
    documents.iter().flat_map(|document| document.agents.keys().map(String::as_str)).collect()
}

fn list_codex_files(options: &LoadOptions) -> Vec<(&PathBuf, &Vec<u8>)> {
    let files = options.snapshot.iter().flatten().filter(|file| file.path.ends_with(CODEX_PROJECT_FILE));
    files.map(|file| (&file.path, &file.bytes)).collect()
}

/// Adds `NAME=NAME` to `assignments` for each `${NAME}` in `files` that has no value.
fn add_default_variables(assignments: &[String], files: &[&FileContents]) -> Vec<String> {
    let needs_default = |name: &str| {
        !name.is_empty()
            && name != "HOME"
            && name.chars().all(|character| character.is_alphanumeric() || "_-".contains(character))
            && !assignments.iter().any(|assignment| assignment.split('=').next() == Some(name))
    };
    let mut variables = Vec::new();
    for file in files {
        let text = String::from_utf8_lossy(&file.bytes);
        // A file is not one template: a `${` in a comment can be unclosed, so each occurrence is parsed separately.
        let references = text.match_indices("${").filter_map(|(start, _)| Reference::parse_prefix(&text[start..]));
        for reference in references.filter(|reference| reference.form == ReferenceForm::Braced) {
            if needs_default(reference.body) {
                variables.push(format!("{0}={0}", reference.body));
            }
        }
    }
    variables.extend_from_slice(assignments);
    variables
}

/// The parts of a policy that can interact with a preset's grants, which are all outside the workspace.
#[derive(PartialEq)]
struct ExternalAccess<'a> {
    profiles: &'a [String],
    rule_meanings: Vec<(Verdict, String)>,
}

fn summarize_external_access(run_config: &RunConfig) -> ExternalAccess<'_> {
    let workspace = &run_config.run_paths().workspace;
    let is_external = |rule: &&Rule| match &rule.subject {
        _ if rule.source.layer == Layer::BuiltIn => false,
        RuleSubject::Path { patterns, .. } => patterns.iter().any(|pattern| !pattern.root.starts_with(workspace)),
        subject => subject.as_host_pattern().is_some() || matches!(subject, RuleSubject::Env(_)),
    };
    let policy = run_config.policy();
    ExternalAccess {
        profiles: &policy.settings().profiles,
        rule_meanings: policy.rules().iter().filter(is_external).map(widening::compute_semantic_key).collect(),
    }
}

fn find_exposed_variables(old: &RunConfig, new: &RunConfig, bound_variables: &Environment) -> Vec<AccessChange> {
    let receives_value = |run_config: &RunConfig, name| {
        run_config.environment().iter().any(|variable| variable == (name, SAMPLE_SECRET_VALUE.as_ref()))
    };
    let exposed = bound_variables.iter().filter(|(name, _)| !receives_value(old, name) && receives_value(new, name));
    exposed.map(|(name, _)| AccessChange::from_values("env", escape(name), "bound", "allow")).collect()
}

/// Compares the serialized forms, so that a new field of `Limits` is covered without a change here.
fn find_raised_limits(old_limits: Limits, new_limits: Limits) -> Vec<AccessChange> {
    let old_values = serde_json::to_value(old_limits).unwrap_or_default();
    let new_values = serde_json::to_value(new_limits).unwrap_or_default();
    let mut changes = Vec::new();
    for (name, old_value) in old_values.as_object().into_iter().flatten() {
        let Some(old_value) = old_value.as_f64() else { continue };
        let new_value = new_values[name].as_f64();
        if new_value.is_none_or(|new_value| new_value > old_value) {
            let new_text = new_value.map_or("none".into(), |value| value.to_string());
            changes.push(AccessChange::from_values(
                "limit",
                format!("limits.{name}"),
                &old_value.to_string(),
                &new_text,
            ));
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unassigned_variables_default_to_their_own_names() {
        let file = FileContents { path: "p.toml".into(), bytes: b"# ${\n'${A}/${B}/${HOME}/${C:-x}'".to_vec() };
        assert_eq!(add_default_variables(&["B=1".into()], &[&file]), ["A=A", "B=1"]);
    }
}
