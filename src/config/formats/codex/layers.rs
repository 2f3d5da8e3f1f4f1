//! Reads the layers of Codex's configuration, and merges them in Codex's order of precedence.

use super::config::CodexConfig;
use super::importer::CodexImporter;
use crate::config::document::PolicyDocument;
use crate::config::environment::Environment;
use crate::config::error::ConfigError;
use crate::config::formats::agent_inputs::{CodexConfigFile, CodexLayer, find_option_values};
use crate::config::options::LoadOptions;
use crate::config::policy_file::{FileContents, PolicyFile, read_policy_file};
use crate::config::run_paths::RunPaths;
use crate::config::source_text::LineIndex;
use crate::policy::{Layer, RuleSource};
use crate::sys::paths::normalize_path;
use std::path::{Path, PathBuf};

/// Reads the files outside the project. They are not policy files, whose writes are denied, because Codex updates the
/// user's file.
pub fn read_config_files(
    arguments: &[String],
    home: &Path,
    env: &Environment,
) -> Result<Vec<CodexConfigFile>, ConfigError> {
    let mut paths = vec![
        (CodexLayer::System, "/etc/codex/config.toml".into()),
        (CodexLayer::Managed, "/etc/codex/managed_config.toml".into()),
        (CodexLayer::Requirements, "/etc/codex/requirements.toml".into()),
    ];
    paths.extend(list_user_config_paths(arguments, home, env).into_iter().map(|path| (CodexLayer::User, path)));
    let mut files = Vec::new();
    for (layer, path) in paths {
        let bytes = read_policy_file(&path, &RuleSource::new(Layer::User, &path.to_string_lossy()))?;
        files.extend(bytes.map(|bytes| CodexConfigFile { layer, file: FileContents { path, bytes } }));
    }
    Ok(files)
}

pub(super) fn get_codex_home(home: &Path, env: &Environment) -> PathBuf {
    env.get_absolute_path("CODEX_HOME").map_or_else(|| home.join(".codex"), PathBuf::from)
}

/// The user's `config.toml`, followed by the file of the profile that `arguments` select.
pub fn list_user_config_paths(arguments: &[String], home: &Path, env: &Environment) -> Vec<PathBuf> {
    let directory = get_codex_home(home, env);
    let profile = find_option_values(arguments, &["-p", "--profile"], false).pop();
    let names = ["config.toml".into()].into_iter().chain(profile.map(|name| format!("{name}.config.toml")));
    names.map(|name: String| directory.join(name)).collect()
}

/// Converts Codex's configuration into a document of restrictions. Returns `None` if it restricts nothing.
pub fn import_codex_config(
    project_files: Vec<PolicyFile>,
    options: &LoadOptions,
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<Option<PolicyDocument>, ConfigError> {
    let layers = parse_layers(project_files, options, run_paths, env)?;
    let requirements = merge_layers(&layers, |layer| layer == CodexLayer::Requirements);
    let without_project =
        merge_layers(&layers, |layer| !matches!(layer, CodexLayer::Project | CodexLayer::Requirements));
    let mut importer = CodexImporter::new(run_paths, &requirements);
    importer.import_requirements()?;
    // Codex loads a project's files only if the user trusts it. Otherwise they can only add restrictions here.
    let is_trusted = is_project_trusted(&without_project, run_paths)?;
    let has_project_files = layers.iter().any(|(layer, _)| *layer == CodexLayer::Project);
    if has_project_files {
        importer.import_config(merge_layers(&layers, |layer| layer != CodexLayer::Requirements))?;
    }
    if !has_project_files || !is_trusted {
        importer.import_config(without_project)?;
    }
    let mut document = importer.into_document();
    for directory in find_option_values(&options.agent_inputs.codex_arguments, &["-C", "--cd", "--add-dir"], false) {
        document.imported.extra_anchors.push(normalize_path(&run_paths.cwd.join(directory)));
    }
    let is_empty = document.main.lists.is_empty()
        && document.main.profile.is_none()
        && document.imported.locks.is_empty()
        && document.imported.unsupported.is_empty();
    Ok((!is_empty).then_some(document))
}

fn is_project_trusted(config: &CodexConfig, run_paths: &RunPaths) -> Result<bool, ConfigError> {
    let trust_level = config.get_text(&["projects", &run_paths.workspace.to_string_lossy(), "trust_level"])?;
    Ok(trust_level.is_some_and(|level| level.text == "trusted"))
}

/// Returns the layers other than the project's, in ascending precedence.
pub(super) fn read_global_layers(
    options: &LoadOptions,
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<Vec<(CodexLayer, CodexConfig)>, ConfigError> {
    let arguments = &options.agent_inputs.codex_arguments;
    let files = match (&options.agent_inputs.codex_files, &options.snapshot) {
        (Some(files), _) => files.clone(),
        (None, Some(_)) => Vec::new(),
        (None, None) => read_config_files(arguments, &run_paths.home, env)?,
    };
    let mut layers = vec![(CodexLayer::Arguments, CodexConfig::from_arguments(arguments))];
    for CodexConfigFile { layer, file } in files {
        let policy_layer = if layer >= CodexLayer::Managed { Layer::Managed } else { Layer::User };
        let source = RuleSource::new(policy_layer, &run_paths.format_path(&file.path));
        layers.push((layer, CodexConfig::parse(&file.bytes, &LineIndex::new(source, &file.bytes))?));
    }
    layers.sort_by_key(|(layer, _)| *layer);
    Ok(layers)
}

/// Returns the layers in ascending precedence. `project_files` starts with the innermost directory.
fn parse_layers(
    project_files: Vec<PolicyFile>,
    options: &LoadOptions,
    run_paths: &RunPaths,
    env: &Environment,
) -> Result<Vec<(CodexLayer, CodexConfig)>, ConfigError> {
    let mut layers = read_global_layers(options, run_paths, env)?;
    for file in project_files.into_iter().rev() {
        let source = file.source().clone();
        let bytes = file.into_bytes()?;
        layers.push((CodexLayer::Project, CodexConfig::parse(&bytes, &LineIndex::new(source, &bytes))?));
    }
    layers.sort_by_key(|(layer, _)| *layer);
    Ok(layers)
}

pub(super) fn merge_layers(
    layers: &[(CodexLayer, CodexConfig)],
    is_included: impl Fn(CodexLayer) -> bool,
) -> CodexConfig {
    let mut merged = CodexConfig::default();
    for (_, config) in layers.iter().filter(|(layer, _)| is_included(*layer)) {
        merged.merge_settings(config, |_| true);
    }
    merged
}
