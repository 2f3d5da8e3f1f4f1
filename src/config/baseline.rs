//! Adds the built-in rules, in order: unconditional denies, protections, base grants, profiles and rule sets.

use super::builtin::{BASE, BuiltInFile, EVERY_PROFILE, PUBLIC_ROOT};
use super::builtin_rules::{add_built_in_file, add_credential_denies, add_literal_paths};
use super::discovery::list_global_policy_paths;
use super::ecosystems::installed::find_installed_tools;
use super::ecosystems::table::INSTALLED_TOOLS_TEXT;
use super::error::ConfigError;
use super::linked_programs::add_linked_programs;
use super::merge::RuleMerger;
use super::options::LoadOptions;
use super::policy_file::{FileContents, LOCK_FILE, PROJECT_FILES};
use super::preset::{Preset, add_preset_rules};
use super::programs::{self, ProgramDirectories};
use super::protections::{add_protections, finalize_protections};
use super::redaction_rules::add_redaction_rules;
use super::references::granted_directories::protect_saved_grants;
use super::references::rules::{add_agent_references, add_git_references};
use super::roots::extend_restrictions;
use super::run_paths::RunPaths;
use crate::git::repository::Repository;
use crate::git::user_config::UserConfig;
use crate::policy::{PathPattern, Role, Rule, RuleKind, RuleSubject, Verdict, is_beneath, normalize_path};
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::path::{Path, PathBuf};

/// The inputs that select the built-in rules of a run.
pub(super) struct BaselineInputs<'a> {
    pub options: &'a LoadOptions,
    pub policy_files: &'a [FileContents],
    pub profiles: &'a [&'a BuiltInFile],
    pub rule_sets: &'a [&'a BuiltInFile],
    pub preset: Option<&'a Preset>,
}

/// The git configuration that was found while the built-in rules were added.
#[derive(Debug)]
pub(super) struct GitConfiguration {
    pub repository_config_path: PathBuf,
    pub user_config: UserConfig,
}

/// Must be called after the configured rules are added, because the protections depend on what those grant.
pub(super) fn add_baseline_rules(
    merger: &mut RuleMerger,
    inputs: &BaselineInputs,
) -> Result<GitConfiguration, ConfigError> {
    let run_paths = merger.run_paths();
    let global_git_configs = match merger.env().get_absolute_path("GIT_CONFIG_GLOBAL") {
        Some(path) => vec![path.into()],
        None => vec![run_paths.config.join("git/config"), run_paths.home.join(".gitconfig")],
    };
    let user_config =
        UserConfig::read(&global_git_configs, &run_paths.home, &|path| run_paths.is_writable_by_runs(path));
    let repository = Repository::discover(&run_paths.workspace);
    let preset_name = inputs.preset.map(Preset::name);
    // The outer run's protections apply to a sub-run, whose loader must not read the user's files on its behalf.
    let is_outermost_run = inputs.options.snapshot.is_none();

    deny_policy_files(merger, inputs, &repository.common_directory);

    let protection_list = merger.allocate_list();
    add_protections(merger, &repository, protection_list)?;
    let git_configs = if is_outermost_run {
        add_git_references(merger, &repository, &user_config, &global_git_configs, protection_list)
    } else {
        Vec::new()
    };
    add_credential_denies(merger, BASE.system_credentials, Path::new("/"), protection_list)?;
    let tools = find_installed_tools(merger, inputs.rule_sets);
    add_redaction_rules(merger, &repository.common_directory, git_configs, tools.redacted, protection_list)?;
    if let Some(preset) = inputs.preset {
        add_preset_rules(merger, preset, protection_list)?;
    }
    if is_outermost_run {
        add_agent_references(merger, preset_name, protection_list);
        protect_saved_grants(merger);
    }
    finalize_protections(merger, preset_name, protection_list)?;

    let grant_list = merger.allocate_list();
    add_base_rules(merger, inputs.options, &user_config, tools.paths, grant_list)?;
    for (index, profile) in inputs.profiles.iter().enumerate() {
        add_profile(merger, profile, 1 << index, &repository.common_directory, grant_list)?;
    }
    for rule_set in inputs.rule_sets {
        add_built_in_file(merger, rule_set, Role::Plain, &run_paths.workspace, grant_list)?;
    }

    extend_restrictions(merger, &repository.common_directory, protection_list);
    Ok(GitConfiguration { repository_config_path: repository.common_directory.join("config"), user_config })
}

/// Denies writing the files that determine the policy of a later run, and those that the launcher executes or writes.
/// Each rule has its own list, so that no negation overrides it.
fn deny_policy_files(merger: &mut RuleMerger, inputs: &BaselineInputs, git_directory: &Path) {
    let run_paths = merger.run_paths();
    let mut policy_paths = Vec::from_iter(PROJECT_FILES.iter().map(|(name, ..)| run_paths.workspace.join(name)));
    policy_paths.extend(list_global_policy_paths(run_paths, merger.env()).into_iter().map(|(path, ..)| path));
    policy_paths.extend(inputs.policy_files.iter().map(|file| file.path.clone()));
    policy_paths.extend([
        run_paths.workspace.join(LOCK_FILE),
        run_paths.home.join(".config/sandrun"),
        run_paths.config.join("sandrun"),
        run_paths.home.join(".claude/settings.json"),
    ]);
    let mut launcher_paths: Vec<_> =
        inputs.options.write_denied_paths.iter().map(|path| normalize_path(&run_paths.cwd.join(path))).collect();
    if inputs.options.revision.is_some() {
        let paths =
            Vec::from_iter(launcher_paths.extract_if(.., |path| path == git_directory || path.ends_with(".git")));
        if !paths.is_empty() {
            let list = merger.allocate_list();
            add_literal_paths(
                merger,
                "Write(the git directory, under --policy-from)",
                BASE.name,
                Verdict::Deny,
                paths,
                Role::Plain,
                list,
            )
            .kind = RuleKind::PolicyRevision;
        }
    }
    for (text, kind, paths) in [
        ("Write(policy files)", RuleKind::PolicyFiles, policy_paths),
        ("Write(what --log, --approver, --on-end or --policy-from relies on)", RuleKind::Base, launcher_paths),
    ] {
        let list = merger.allocate_list();
        add_literal_paths(merger, text, BASE.name, Verdict::Deny, paths, Role::Plain, list).kind = kind;
    }
}

/// Adds `base.toml`, and the read grants for `tool_paths`, `/etc`, the programs on `PATH` and the user's git configuration.
fn add_base_rules(
    merger: &mut RuleMerger,
    options: &LoadOptions,
    user_config: &UserConfig,
    tool_paths: Vec<PathBuf>,
    list: u32,
) -> Result<(), ConfigError> {
    let run_paths = merger.run_paths();
    let role = Role::Profile(EVERY_PROFILE);
    add_built_in_file(merger, BASE, role, &run_paths.workspace, list)?;
    add_literal_paths(merger, INSTALLED_TOOLS_TEXT, BASE.name, Verdict::Allow, tool_paths, role, list);
    let mut program_paths = list_readable_program_paths(merger, list);
    if let Some(name) = &options.program
        && let Some(program) = programs::find_program(name.as_ref(), &run_paths.cwd, merger.env())
    {
        program_paths.extend(Some(normalize_path(&program)).filter(|path| path.is_file()));
    }
    add_linked_programs(merger, &mut program_paths);
    for (text, paths, role) in [
        (&*format!("Read({PUBLIC_ROOT})"), vec![PUBLIC_ROOT.into()], Role::WorldReadable),
        ("Read(programs on PATH)", program_paths, role),
        ("Read(the user's git config)", user_config.list_readable_files(&run_paths.home), role),
    ] {
        add_literal_paths(merger, text, BASE.name, Verdict::Allow, paths, role, list);
    }
    Ok(())
}

/// Returns the paths that must be readable to execute the programs on `PATH`. A directory in home often contains other
/// files too, so only its executables are returned, unless a rule of `list` already grants it as part of a toolchain.
fn list_readable_program_paths(merger: &RuleMerger, list: u32) -> Vec<PathBuf> {
    let RunPaths { home, workspace, .. } = merger.run_paths();
    let is_granted = |directory: &Path| {
        let grants = merger.rules().iter().filter(|rule| rule.list_id == list && matches!(rule.role, Role::Profile(_)));
        let mut patterns = grants.filter_map(Rule::as_path_rule).flat_map(|(_, patterns)| patterns);
        patterns.any(|pattern| is_beneath(directory, &pattern.root))
    };
    let ProgramDirectories { programs, libraries: mut paths } =
        programs::find_program_directories(merger.run_paths(), merger.env());
    for directory in programs {
        let resolved = canonicalize_existing_prefix(&directory);
        if !is_beneath(&resolved, home) || is_granted(&resolved) {
            paths.push(directory);
        } else if !is_beneath(workspace, &resolved) {
            paths.extend(programs::list_programs(&directory));
        }
    }
    paths
}

/// `mask` has the bit that identifies `profile` among the profiles of the run. Its workspace grants extend to
/// `git_directory`, which is outside the workspace for a linked worktree.
fn add_profile(
    merger: &mut RuleMerger,
    profile: &BuiltInFile,
    mask: u8,
    git_directory: &Path,
    list: u32,
) -> Result<(), ConfigError> {
    let workspace = &merger.run_paths().workspace;
    let first_index = merger.rules().len();
    add_built_in_file(merger, profile, Role::Profile(mask), workspace, list)?;
    if git_directory.starts_with(workspace) {
        return Ok(());
    }
    for rule in &mut merger.rules_mut()[first_index..] {
        if rule.kind == RuleKind::WorkspaceGrant
            && let RuleSubject::Path { patterns, .. } = &mut rule.subject
            && !patterns.is_empty()
        {
            patterns.push(PathPattern::from_literal(git_directory));
        }
    }
    Ok(())
}
