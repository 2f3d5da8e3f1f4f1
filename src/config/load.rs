//! Loads the [`RunConfig`] of a run: reads the documents, merges their rules with the built-in ones, and builds the
//! command's environment.

use super::baseline::{BaselineInputs, GitConfiguration, add_baseline_rules};
use super::builtin::BuiltInFile;
use super::configured_rules::{ListSettings, add_configured_list, allow_secret_endpoints, validate_all_sections};
use super::diagnostics::{Diagnostic, DiagnosticKind};
use super::document::{MAX_RULES, PolicyDocument};
use super::document_set::{DocumentSet, read_documents};
use super::environment::Environment;
use super::error::{ConfigError, ConfigErrorKind};
use super::formats::agent_requirements::exempt_agent_requirements;
use super::host_bindings::{BindingOrigin, allow_bound_hosts, select_host_bindings};
use super::ineffective_grants::list_ineffective_grants;
use super::masks::{add_configured_masks, finish_masks};
use super::merge::RuleMerger;
use super::options::LoadOptions;
use super::preset::{Preset, PresetSetup, ToolInputs, finish_preset, set_up_tools};
use super::run_config::RunConfig;
use super::run_paths::RunPaths;
use super::secrets::{self, EndpointBinding};
use super::sections::{ActiveSection, DEFAULT_PROFILE, SectionSettings, select_profiles, select_sections};
use super::source_text::RuleEntry;
use super::variables::{FilteredVariables, add_git_settings, filter_variables, set_built_in_variables};
use crate::git::user_config::format_copy_name;
use crate::policy::host::HostSet;
use crate::policy::{Policy, PolicySettings, Rule, Verdict};
use std::collections::BTreeMap;

/// `env` is the launcher's environment, which locates the user's files. `offered` supplies the command's variables, and
/// differs from `env` only in a sub-run.
pub fn load_run_config(
    options: &LoadOptions,
    mut run_paths: RunPaths,
    env: &Environment,
    offered: &Environment,
) -> Result<RunConfig, ConfigError> {
    let variables = options.parse_variables()?;
    let mut document_set = read_documents(options, &run_paths, env)?;
    let mut diagnostics =
        Vec::from_iter(document_set.documents.iter_mut().flat_map(|(document, _)| document.diagnostics.drain(..)));
    let sections = select_sections(&document_set.documents, options.agent.as_deref())?;
    let profiles = select_profiles(&sections)?;
    if !profiles.iter().all(|profile| profile.private_caches) {
        run_paths.cache = run_paths.tmp.join("cache");
    }
    if !run_paths.workspace_granted {
        let message = format!(
            "{} is too wide to be the default workspace; start in a project, or pass --workspace",
            run_paths.workspace.display()
        );
        diagnostics.push(Diagnostic::without_location(DiagnosticKind::Warning, message));
    }

    let loader = RunLoader { options, run_paths: &run_paths, env, document_set: &document_set, sections, profiles };
    let loaded = loader.load_policy(&variables, &mut diagnostics)?;
    let untrusted_entries = document_set.report_untrusted_files(&run_paths, &mut diagnostics);
    diagnostics.extend(list_ineffective_grants(&document_set, &run_paths, &loader.profiles));
    let bound_names = loader.list_bound_names(&loaded);
    let mut filtered = filter_variables(&loaded.policy, offered, &bound_names);
    let endpoint_bindings = loader.complete_environment(&loaded, offered, &mut filtered, &mut diagnostics)?;
    let FilteredVariables { mut environment, withheld_names, secret_locations } = filtered;
    let LoadedPolicy { policy, preset, git, settings } = loaded;
    let host_bindings = settings.host_bindings;
    let preparation = match preset {
        Some(preset) => {
            let inputs =
                ToolInputs { options, policy: &policy, policy_files: &document_set.files, run_paths: &run_paths, env };
            let tools = set_up_tools(&preset, &inputs, &mut environment, &mut diagnostics)?;
            finish_preset(preset, tools, &policy, &run_paths, &environment, &mut diagnostics)?
        }
        None => PresetSetup::default(),
    };
    // The launcher writes the copies. In a sub-run, the requesting process has set the variable in `offered`.
    if options.snapshot.is_none() && !git.user_config.is_empty() {
        environment.set("GIT_CONFIG_GLOBAL", run_paths.tmp.join(format_copy_name(0)));
    }
    log::debug!("loaded {} rules from {} policy files", policy.rules().len(), document_set.files.len());
    Ok(RunConfig {
        policy,
        run_paths,
        diagnostics,
        environment,
        withheld_names,
        bound_names,
        preparation,
        policy_files: document_set.files,
        untrusted_entries,
        secret_locations,
        endpoint_bindings,
        host_bindings,
        git,
    })
}

/// The inputs that the steps of [`load_run_config`] share.
struct RunLoader<'a> {
    options: &'a LoadOptions,
    run_paths: &'a RunPaths,
    env: &'a Environment,
    document_set: &'a DocumentSet,
    sections: Vec<ActiveSection<'a>>,
    profiles: Vec<&'static BuiltInFile>,
}

/// The policy, and what else was determined while its rules were merged.
struct LoadedPolicy<'a> {
    policy: Policy,
    settings: SectionSettings<'a>,
    preset: Option<Preset>,
    git: GitConfiguration,
}

impl<'a> RunLoader<'a> {
    /// Merges the configured rules, the allows of the secret bindings and the built-in rules, in that order.
    fn load_policy(
        &self,
        variables: &BTreeMap<String, String>,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<LoadedPolicy<'a>, ConfigError> {
        let unprotect_entries = self.collect_trusted_entries(|document| &document.unprotect);
        let mut merger = RuleMerger::new(self.run_paths, self.env, &unprotect_entries);
        let mut settings = self.add_configured_rules(&mut merger, variables)?;

        let mut preset = Preset::select(self.options, self.run_paths, self.env)?;
        if let Some(preset) = &mut preset {
            let trusted_sections = self.sections.iter().filter(|active| active.trust.is_trusted);
            let configured_names = Vec::from_iter(trusted_sections.flat_map(list_secret_names));
            for warning in preset.bind_secrets(&configured_names, self.run_paths, &mut settings.bindings) {
                merger.add_diagnostic(warning);
            }
        }
        allow_secret_endpoints(&mut merger, &settings.bindings);
        settings.host_bindings = select_host_bindings(settings.host_bindings, &settings.bindings)?;
        if preset.is_some() {
            check_login_is_not_intercepted(merger.rules())?;
        }

        let baseline_inputs = BaselineInputs {
            options: self.options,
            policy_files: &self.document_set.files,
            profiles: &self.profiles,
            rule_sets: &settings.rule_sets,
            preset: preset.as_ref(),
        };
        let git = add_baseline_rules(&mut merger, &baseline_inputs)?;
        allow_bound_hosts(&mut merger, &settings.host_bindings);
        let preset_secret_names = Vec::from_iter(preset.iter().flat_map(Preset::list_secret_names));
        exempt_agent_requirements(&mut merger, &self.document_set.documents, self.options, &preset_secret_names);

        finish_masks(&mut merger, &self.document_set.documents, self.options.snapshot.is_none());

        let (rules, merge_diagnostics) = merger.into_parts();
        diagnostics.extend(merge_diagnostics);
        let policy = Policy::new(rules, self.create_policy_settings(&settings, preset.as_ref()));
        Ok(LoadedPolicy { policy, settings, preset, git })
    }

    /// Collects the entries that `get_entries` selects from the trusted documents that have no `anchor`.
    fn collect_trusted_entries(&self, get_entries: fn(&PolicyDocument) -> &Vec<RuleEntry>) -> Vec<RuleEntry> {
        let documents = self.document_set.documents.iter();
        let trusted = documents.filter(|(document, is_trusted)| *is_trusted && document.anchor.is_none());
        trusted.flat_map(|(document, _)| get_entries(document)).cloned().collect()
    }

    fn add_configured_rules(
        &self,
        merger: &mut RuleMerger,
        variables: &BTreeMap<String, String>,
    ) -> Result<SectionSettings<'a>, ConfigError> {
        let ignore_entries = self.collect_trusted_entries(|document| &document.ignore);
        let list_settings = ListSettings {
            variables,
            ignore_entries: &ignore_entries,
            tools_need_trust: self.document_set.tools_need_trust,
        };
        let mut settings = SectionSettings::default();
        for active in &self.sections {
            for list in &active.section.lists {
                add_configured_list(merger, &list_settings, active.document, list, active.trust)?;
            }
            add_configured_masks(merger, active.document, &active.section.masks, variables)?;
            settings.add_section(active)?;
        }
        let rule_count = merger.rules().len();
        if rule_count > MAX_RULES {
            let message = format!("the policy has {rule_count} rules, and the limit is {MAX_RULES}");
            return Err(ConfigError::from_kind(ConfigErrorKind::LimitExceeded, message));
        }
        for (document, _) in &self.document_set.documents {
            validate_all_sections(document, self.run_paths)?;
        }
        Ok(settings)
    }

    fn create_policy_settings(&self, settings: &SectionSettings, preset: Option<&Preset>) -> PolicySettings {
        PolicySettings {
            profiles: self.profiles.iter().map(|profile| profile.name.into()).collect(),
            rule_sets: settings.rule_sets.iter().map(|rule_set| rule_set.name.into()).collect(),
            read_only: self.profiles.iter().any(|profile| profile.read_only),
            kernel_reads: settings.kernel_reads,
            unmatched: settings.unmatched,
            prompts_on_terminal: self.options.has_terminal
                && self.profiles.iter().all(|profile| profile.name == DEFAULT_PROFILE),
            hosts_locked: settings.hosts_locked,
            // Agents routinely build and run temporary programs in /tmp.
            runs_shared_programs: preset.is_some()
                || settings.rule_sets.iter().any(|rule_set| rule_set.runs_shared_programs),
            allows_tools_by_default: self.profiles.iter().all(|profile| profile.name == DEFAULT_PROFILE),
            login_paths: preset.map(Preset::list_login_paths).unwrap_or_default(),
            state_prefixes: preset.map(|preset| preset.list_state_prefixes(self.run_paths)).unwrap_or_default(),
            limits: settings.limits,
            undo: settings.undo,
            host_secrets: Vec::new(),
            credential_files: settings.host_bindings.iter().filter_map(|binding| binding.file.clone()).collect(),
        }
    }

    /// Includes the bindings of untrusted sections, which grant no host but still withhold their variable.
    fn list_bound_names(&self, loaded: &LoadedPolicy) -> Vec<String> {
        let preset_names = loaded.preset.iter().flat_map(Preset::list_secret_names);
        let section_bindings = self.sections.iter().flat_map(|active| &active.section.host_bindings);
        let host_names = section_bindings.chain(&loaded.settings.host_bindings).map(|binding| binding.name.as_str());
        self.sections
            .iter()
            .flat_map(list_secret_names)
            .chain(preset_names)
            .chain(host_names)
            .map(String::from)
            .collect()
    }

    /// Sets the built-in, preset and configured variables in `filtered`, and then the placeholders of the secrets.
    fn complete_environment(
        &self,
        loaded: &LoadedPolicy,
        offered: &Environment,
        filtered: &mut FilteredVariables,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Vec<EndpointBinding>, ConfigError> {
        let LoadedPolicy { policy, settings, preset, .. } = loaded;
        let environment = &mut filtered.environment;
        set_built_in_variables(environment, policy, self.run_paths, self.env, &settings.rule_sets);
        if self.options.revision.is_some() {
            // `--policy-from` denies writing the git directory, and `git status` would try to refresh the index.
            environment.set("GIT_OPTIONAL_LOCKS", "0");
        }
        if let Some(preset) = preset {
            preset.set_variables(environment);
        }
        for (name, value) in &settings.variables {
            environment.set(name, &value.text);
        }
        add_git_settings(environment, &settings.rule_sets);
        if self.options.snapshot.is_some() {
            diagnostics.extend(secrets::list_sub_run_warnings(&settings.bindings, offered));
            return Ok(Vec::new());
        }
        let endpoints = secrets::assign_endpoints(&settings.bindings, policy, offered)?;
        filtered.withheld_names.extend(secrets::substitute_placeholders(&endpoints, offered, environment));
        Ok(endpoints)
    }
}

fn list_secret_names<'a>(active: &'a ActiveSection) -> impl Iterator<Item = &'a str> {
    let host_bindings =
        active.section.host_bindings.iter().filter(|binding| binding.origin == BindingOrigin::Configured);
    active
        .section
        .secrets
        .iter()
        .map(|binding| binding.name.as_str())
        .chain(host_bindings.map(|binding| binding.name.as_str()))
}

/// An `Http` or `GitPush` restriction on every host would make the proxy decrypt the agent's own login.
fn check_login_is_not_intercepted(rules: &[Rule]) -> Result<(), ConfigError> {
    let restricts_every_host = |rule: &&Rule| {
        rule.verdict != Verdict::Allow && rule.subject.as_http_host().is_some_and(|host| host.hosts == HostSet::Any)
    };
    let Some(rule) = rules.iter().find(restricts_every_host) else { return Ok(()) };
    let message = format!("`{}` would intercept the agent's own login; name its hosts instead of `*`", rule.text);
    Err(ConfigError::with_location(ConfigErrorKind::InvalidRule, &rule.source, message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::document_set::list_trust_entries;
    use crate::config::policy_file::FileContents;
    use crate::config::test_support::create_run_paths;
    use crate::config::trust;
    use crate::policy::{PathRequest, Request, Rights, Verdict};
    use std::time::Duration;

    /// A temporary home directory with a workspace.
    struct TestProject {
        run_paths: RunPaths,
        env: Environment,
        _root: tempfile::TempDir,
    }

    impl TestProject {
        fn new(project_policy: &str) -> Self {
            let root = tempfile::tempdir().unwrap();
            let run_paths = create_run_paths(&root.path().canonicalize().unwrap());
            std::fs::create_dir_all(&run_paths.workspace).unwrap();
            std::fs::write(run_paths.workspace.join("sandrun.toml"), project_policy).unwrap();
            Self { run_paths, env: Environment::default(), _root: root }
        }

        fn load_config(&self, options: &LoadOptions) -> Result<RunConfig, ConfigError> {
            load_run_config(options, self.run_paths.clone(), &self.env, &self.env)
        }

        fn trust_project(&self) {
            trust::write_trust_file(&self.run_paths, list_trust_entries(&self.run_paths, &self.env).unwrap()).unwrap();
        }

        /// `path` is relative to the home directory.
        fn decide_write(&self, options: &LoadOptions, path: &str) -> Verdict {
            let path = self.run_paths.home.join(path);
            let run_config = self.load_config(options).unwrap();
            run_config.policy().decide(Request::Path(PathRequest::new(Rights::WRITE, &path, false))).verdict
        }
    }

    #[test]
    fn untrusted_project_restricts_but_does_not_grant_outside_the_workspace() {
        let project =
            TestProject::new("permissions = { allow = ['Write(~/a)'], ask = ['Write(~/b)'], deny = ['Write(./c)'] }");
        let list_verdicts = || ["a", "b", "project/c"].map(|path| project.decide_write(&LoadOptions::default(), path));
        assert_eq!(list_verdicts(), [Verdict::Deny; 3]);
        project.trust_project();
        assert_eq!(list_verdicts(), [Verdict::Allow, Verdict::Ask, Verdict::Deny]);
    }

    #[test]
    fn negation_affects_only_its_own_list() {
        let project = TestProject::new("permissions.deny = ['Write(*.lock)', 'Write(!a.lock)']");
        let options = LoadOptions { deny: vec!["Write(!b.lock)".into()], ..LoadOptions::default() };
        assert_eq!(project.decide_write(&options, "project/a.lock"), Verdict::Allow);
        assert_eq!(project.decide_write(&options, "project/b.lock"), Verdict::Deny);
    }

    #[test]
    fn agent_with_a_profile_inherits_denies_and_options_but_no_top_level_allow() {
        let project = TestProject::new(
            "permissions = { allow = ['Write(./a)'], deny = ['Write(./b/denied)'] }\nagents.qa.profile = 'empty'",
        );
        let options =
            LoadOptions { agent: Some("qa".into()), allow: vec!["Write(./b)".into()], ..LoadOptions::default() };
        let verdicts =
            ["project/a", "project/b/file", "project/b/denied"].map(|path| project.decide_write(&options, path));
        assert_eq!(verdicts, [Verdict::Deny, Verdict::Allow, Verdict::Deny]);
    }

    #[test]
    fn restriction_extends_to_symlink_targets_and_granted_directories() {
        let project = TestProject::new("permissions.deny = ['Write(./symlink)', 'Write(*.key)']");
        std::os::unix::fs::symlink("target", project.run_paths.workspace.join("symlink")).unwrap();
        let options = LoadOptions { allow: vec!["Write(~/other)".into()], ..LoadOptions::default() };
        let verdicts = ["project/target", "other/a.key", "other/.envrc", "other/a"]
            .map(|path| project.decide_write(&options, path));
        assert_eq!(verdicts, [Verdict::Deny, Verdict::Deny, Verdict::Ask, Verdict::Allow]);
    }

    #[test]
    fn smallest_limit_applies() {
        let project = TestProject::new("limits.timeout = '5s'");
        for (option_seconds, expected_seconds) in [(1, 1), (9, 5)] {
            let options = LoadOptions { timeout: Some(Duration::from_secs(option_seconds)), ..LoadOptions::default() };
            let limits = project.load_config(&options).unwrap().policy().settings().limits;
            assert_eq!(limits.timeout, Some(Duration::from_secs(expected_seconds)));
        }
    }

    #[test]
    fn error_has_a_kind_and_a_location() {
        for (line, expected_kind) in [
            ("profile = ", ConfigErrorKind::Syntax),
            ("denny = []", ConfigErrorKind::UnknownKey),
            ("limits.memory = 512", ConfigErrorKind::InvalidValue),
            ("limits.timeout = '10'", ConfigErrorKind::InvalidValue),
            ("permissions.deny = ['Raed(a)']", ConfigErrorKind::InvalidRule),
            ("profile = 'readonly'", ConfigErrorKind::UnknownName),
            ("version = 2", ConfigErrorKind::UnsupportedFormat),
            ("secrets.KEY = { url = 'http://example.com', via = 'URL' }", ConfigErrorKind::SecretBinding),
        ] {
            let error = TestProject::new(&format!("\n{line}")).load_config(&LoadOptions::default()).unwrap_err();
            assert_eq!(error.kind(), expected_kind, "{error}");
            assert_eq!(error.location().unwrap().to_string(), "sandrun.toml:2");
        }
    }

    #[test]
    fn run_config_contains_no_withheld_or_bound_value() {
        let mut project = TestProject::new("");
        project.env = Environment::from_iter([
            ("BOUND", "first-value\n"),
            ("COPY", "x first-value"),
            ("API_TOKEN", "second-value"),
        ]);
        let bytes = "secrets.BOUND = { url = 'https://example.com', via = 'URL' }".into();
        let options =
            LoadOptions { files: vec![FileContents { path: "/policy.toml".into(), bytes }], ..LoadOptions::default() };
        let run_config = project.load_config(&options).unwrap();
        assert_eq!(run_config.withheld_names(), ["BOUND", "API_TOKEN", "COPY"]);

        let values = run_config.read_secret_values(&project.env);
        assert_eq!(values.endpoints[0].secrets[0].value, "first-value");
        let debug_output = format!("{run_config:?}");
        for value in ["first-value", "second-value"] {
            assert!(values.redacted_values.iter().any(|redacted| redacted == value));
            assert!(!debug_output.contains(value), "{value}");
        }
    }
}
