//! The preset of a run, with its directories resolved.

use super::definition::PresetDefinition;
use super::directories::{PresetSetup, resolve_directories};
use super::state::{StateLayout, join_entry};
use crate::config::builtin;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::document::RuleList;
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::formats::native;
use crate::config::options::LoadOptions;
use crate::config::rule_parser::RuleParser;
use crate::config::run_paths::RunPaths;
use crate::config::secrets::{self, SecretBinding};
use crate::config::source_text::{LineIndex, RuleEntry};
use crate::git::user_config::format_copy_name;
use crate::policy::variable::Reference;
use crate::policy::{RuleSource, RuleSubject, Verdict};
use crate::sys::paths::read_bounded_file;
use crate::sys::symlinks::resolve_with_aliases;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The relation of the run's command to the agent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommandKind {
    /// The policy is only inspected, as by `check` and `why`.
    Absent,
    Agent,
    /// Another program, started with `--agent`.
    Wrapper,
    /// A sub-run of another program, which only inherits the preset.
    Inherited,
}

pub struct Preset {
    name: &'static str,
    command_kind: CommandKind,
    /// Without `permissions`, which is converted to `rule_lists`, and `state`, which is in `setup`.
    definition: PresetDefinition,
    rule_lists: Vec<RuleList>,
    /// The launcher's environment, with a variable for each of the preset's directories.
    variables: Environment,
    setup: PresetSetup,
    /// The names of the secrets that `bind_secrets` bound to their default URL.
    default_url_secrets: Vec<String>,
    /// This executable, if the preset has shims that link to it.
    shim_program: Option<PathBuf>,
    argument_index: usize,
    has_package_runner: bool,
}

impl Preset {
    /// The preset that `--agent` or the program name selects, if any.
    pub fn select(options: &LoadOptions, run_paths: &RunPaths, env: &Environment) -> Result<Option<Self>, ConfigError> {
        let selected_name = options.get_preset_name();
        let Some(&(name, text)) = builtin::PRESET_SOURCES.iter().find(|(name, _)| Some(*name) == selected_name) else {
            return Ok(None);
        };
        let line_index = LineIndex::without_line_numbers(builtin::create_source(name));
        let mut definition: PresetDefinition = native::deserialize_toml(text, &line_index)?;
        let (setup, variables) = resolve_directories(name, &mut definition, run_paths, env)?;
        let rule_lists = std::mem::take(&mut definition.permissions).into_lists(&line_index);
        let command_kind = match options.program.as_ref().and_then(|program| Path::new(program).file_name()?.to_str()) {
            Some(program) if program == name || options.agent_inputs.has_package_runner => CommandKind::Agent,
            _ if options.snapshot.is_some() => CommandKind::Inherited,
            _ if options.program.is_some() => CommandKind::Wrapper,
            _ => CommandKind::Absent,
        };
        let first_start = definition.first_start.take();
        let mut preset = Self {
            name,
            command_kind,
            shim_program: definition.tools.as_ref().and_then(|_| std::env::current_exe().ok()),
            argument_index: options.agent_inputs.argument_index.unwrap_or(1),
            has_package_runner: options.agent_inputs.has_package_runner,
            definition,
            rule_lists,
            variables,
            setup,
            default_url_secrets: Vec::new(),
        };
        preset.definition.first_start = first_start.and_then(|table| {
            table.into_applicable(&options.agent_inputs.codex_arguments, &preset.variables, |path| {
                preset.expand_directory(path)
            })
        });
        let files = preset.definition.first_start.iter().flat_map(|table| &table.files);
        preset.setup.initial_files =
            files.map(|(path, text)| (preset.expand_directory(path).into(), text.clone())).collect();
        Ok(Some(preset))
    }

    pub(super) fn shim_program(&self) -> Option<&Path> {
        self.shim_program.as_deref()
    }

    pub(super) fn has_package_runner(&self) -> bool {
        self.has_package_runner
    }

    /// The byte prefixes of the paths that the agent writes for itself only.
    pub fn list_state_prefixes(&self, run_paths: &RunPaths) -> Vec<OsString> {
        let Some(layout) = self.setup.state.as_ref().filter(|_| self.definition.tools.is_some()) else {
            return Vec::new();
        };
        [layout.run_root.join(""), layout.store.join(""), run_paths.tmp.join(format_copy_name(0))]
            .map(Into::into)
            .into()
    }

    /// The literal entries of `login`, each with its symlinks in `$RUN_STATE` and with the target of its own symlinks.
    pub fn list_login_paths(&self) -> Vec<OsString> {
        let mut paths = Vec::new();
        for pattern in self.definition.tools.iter().flat_map(|tools| &tools.login) {
            let path = PathBuf::from(self.expand_directory(pattern));
            if path.is_absolute() && !pattern.contains('*') {
                let run_directory = self.setup.state.as_ref().map(StateLayout::get_run_directory);
                paths.extend(run_directory.zip(path.file_name()).map(|(directory, name)| directory.join(name)));
                let (target, aliases) = resolve_with_aliases(&path);
                paths.extend(aliases.into_iter().chain([target]));
            }
        }
        paths.into_iter().map(Into::into).collect()
    }

    /// The patterns that the agent's built-in tools write for the agent itself, such as plans and memory.
    pub fn list_own_files(&self, run_paths: &RunPaths) -> Result<Vec<RuleSubject>, ConfigError> {
        let patterns = self.definition.tools.iter().flat_map(|tools| &tools.own_files);
        patterns.map(|pattern| self.parse_rule(&format!("Write({pattern})"), Verdict::Allow, run_paths)).collect()
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn command_kind(&self) -> CommandKind {
        self.command_kind
    }

    pub(super) fn definition(&self) -> &PresetDefinition {
        &self.definition
    }

    pub(super) fn rule_lists(&self) -> &[RuleList] {
        &self.rule_lists
    }

    pub(super) fn variables(&self) -> &Environment {
        &self.variables
    }

    pub(super) fn setup(&self) -> &PresetSetup {
        &self.setup
    }

    pub(super) fn into_setup(self) -> PresetSetup {
        PresetSetup { argument_index: self.argument_index, ..self.setup }
    }

    pub(super) fn create_source(&self) -> RuleSource {
        builtin::create_source(self.name)
    }

    pub(super) fn create_warning(&self, message: String) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Warning, &self.create_source(), message)
    }

    /// Parses `text`, which may reference the preset's directories by `$NAME`.
    pub(super) fn parse_rule(
        &self,
        text: &str,
        verdict: Verdict,
        run_paths: &RunPaths,
    ) -> Result<RuleSubject, ConfigError> {
        let parser = RuleParser {
            directory_variables: Some(&self.variables),
            ..RuleParser::new_native(verdict, run_paths, None)
        };
        parser.parse(text).map_err(|error| error.into_config_error(&self.create_source()))
    }

    pub fn list_secret_names(&self) -> impl Iterator<Item = &str> {
        self.definition.secrets.keys().map(String::as_str)
    }

    /// Adds to `bindings` the preset's secrets other than `configured_names`, and returns the warnings. A base URL is
    /// overridden only by the launcher's environment or the user's settings, never by a project's files.
    pub fn bind_secrets(
        &mut self,
        configured_names: &[&str],
        run_paths: &RunPaths,
        bindings: &mut Vec<SecretBinding>,
    ) -> Vec<Diagnostic> {
        let mut warnings = Vec::new();
        let get_variable = |name: &str| self.variables.get(name).filter(|value| !value.is_empty());
        let settings_url = self.read_url_setting(run_paths);
        for (name, secret) in
            self.definition.secrets.iter().filter(|(name, _)| !configured_names.contains(&name.as_str()))
        {
            let has_value = get_variable(name).is_some();
            let override_url =
                get_variable(&secret.via).map(|url| url.to_string_lossy().into()).or(settings_url.clone());
            let url =
                RuleEntry { text: override_url.clone().unwrap_or(secret.url.clone()), source: self.create_source() };
            match SecretBinding::new(name.clone(), url, secret.via.clone()) {
                Ok(binding)
                    if bindings
                        .iter()
                        .any(|other| other.name == *name || secrets::are_conflicting(other, &binding)) => {}
                Ok(binding) if has_value || override_url.is_some() => {
                    if override_url.is_none_or(|url| url.trim_end_matches('/') == secret.url) {
                        self.default_url_secrets.push(name.clone());
                    }
                    bindings.push(binding);
                }
                Err(error) if has_value => {
                    warnings.push(
                        self.create_warning(format!(
                            "{name} is withheld, because of its base URL: {}",
                            error.message()
                        )),
                    );
                }
                // With neither a key nor a URL, the user does not use this provider, so its host is not granted.
                Ok(_) | Err(_) => {}
            }
        }
        warnings
    }

    /// An unreadable or invalid file yields `None`, because the agent reports that itself.
    fn read_url_setting(&self, run_paths: &RunPaths) -> Option<String> {
        let setting = self.definition.url_setting.as_ref()?;
        let path = self.variables.get_absolute_path(&setting.directory)?.join(&setting.file);
        if run_paths.is_writable_by_runs(&path) {
            return None;
        }
        let bytes = read_bounded_file(&path).ok()??;
        Some(toml::from_slice::<toml::Table>(&bytes).ok()?.get(&setting.key)?.as_str()?.into())
    }

    /// Sets the preset's variables in the command's `environment`. Call it after `bind_secrets`.
    pub fn set_variables(&self, environment: &mut Environment) {
        let defaults =
            Vec::from_iter(self.definition.env_defaults.iter().filter(|(name, _)| environment.get(name).is_none()));
        let first_start_variables = self.definition.first_start.iter().flat_map(|table| &table.env);
        for (name, value) in self.definition.env.iter().chain(defaults).chain(first_start_variables) {
            environment.set(name, self.expand_directory(value));
        }
        for secret in self.default_url_secrets.iter().filter_map(|name| self.definition.secrets.get(name)) {
            for (name, value) in &secret.default_url_env {
                environment.set(name, value);
            }
        }
    }

    /// Replaces a `$NAME` that is the first path component of `value` with that directory.
    pub(super) fn expand_directory(&self, value: &str) -> OsString {
        let (first_component, relative_path) = value.split_once('/').unwrap_or((value, ""));
        let reference =
            Reference::parse_prefix(first_component).filter(|reference| reference.source == first_component);
        let directory = reference.and_then(|reference| self.variables.get_absolute_path(reference.body));
        directory.map_or(value.into(), |directory| join_entry(directory, relative_path).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_settings_of_every_preset_start_with_one_of_its_directories() {
        for (name, text) in builtin::PRESET_SOURCES {
            let definition: PresetDefinition = toml::from_str(text).unwrap();
            for file in &definition.user_settings {
                let (directory, _) = file.strip_prefix('$').unwrap().split_once('/').unwrap();
                assert!(definition.directories.contains_key(directory), "{name}: {file}");
            }
        }
    }
}
