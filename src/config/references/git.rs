//! Follows git's configuration, from every source, to the hooks and programs that it names.

use super::collector::ReferenceCollector;
use super::hook_managers::follow_hook_managers;
use super::scope::ShellScope;
use super::script_file::ScriptUsage;
use super::scripts::{follow_command, follow_directory, follow_program, follow_script};
use super::tables::GIT;
use crate::config::builtin::StringList;
use crate::config::programs::find_program;
use crate::git::config::Setting;
use crate::git::repository::{self, Repository, expand_home, get_path_value};
use crate::git::user_config::UserConfig;
use crate::policy::command::shell_lexer::split_words;
use crate::policy::{is_beneath, wildcard};
use crate::sys::paths::normalize_path;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Equals `MAX_INCLUDE_DEPTH` in git's config.c.
const MAX_INCLUDE_DEPTH: usize = 10;

/// The settings of every source, regardless of precedence and of include conditions: either can change after launch.
struct ConfigSources {
    settings: Vec<Setting>,
    files: Vec<PathBuf>,
    /// The installation prefix of the git on PATH.
    prefix: PathBuf,
}

impl ConfigSources {
    fn new(prefix: &Path) -> Self {
        Self { settings: Vec::new(), files: Vec::new(), prefix: prefix.into() }
    }
}

/// Returns the configuration files that are not protected by name, whether or not they exist.
pub(super) fn follow_git_configuration(
    collector: &mut ReferenceCollector,
    repository: &Repository,
    user_config: &UserConfig,
    global_configs: &[PathBuf],
) -> Vec<PathBuf> {
    let (run_paths, env) = (collector.run_paths(), collector.env());
    let git = find_program("git".as_ref(), &run_paths.cwd, env).and_then(|git| git.canonicalize().ok());
    let prefix = git.as_deref().and_then(|git| git.parent()?.parent()).unwrap_or("/usr".as_ref());
    let mut shared = ConfigSources { settings: read_environment_settings(collector), ..ConfigSources::new(prefix) };
    // A later git process without `GIT_CONFIG_GLOBAL` or `GIT_CONFIG_SYSTEM` reads these files.
    let defaults = [run_paths.config.join("git/config"), run_paths.home.join(".gitconfig"), "/etc/gitconfig".into()];
    let installation_config = (prefix != "/usr").then(|| prefix.join("etc/gitconfig"));
    let system_override = env.get_absolute_path("GIT_CONFIG_SYSTEM").map(PathBuf::from);
    let includes = shared.settings.iter().filter(|setting| setting.is_include());
    let includes =
        Vec::from_iter(includes.map(|setting| resolve_setting_path(collector, setting, &run_paths.cwd, prefix)));
    for file in
        global_configs.iter().cloned().chain(defaults).chain(installation_config).chain(system_override).chain(includes)
    {
        read_included_config(collector, &normalize_path(&file), 0, &mut shared);
    }

    grant_user_references(collector, user_config, prefix);

    let mut files = shared.files.clone();
    let mut checkouts = VecDeque::from([run_paths.workspace.clone()]);
    let outer_directories = run_paths
        .workspace
        .ancestors()
        .skip(1)
        .take_while(|directory| is_beneath(directory, &run_paths.outermost_repository));
    let inner_directories =
        run_paths.cwd.ancestors().take_while(|directory| !is_beneath(&run_paths.workspace, directory));
    let main_worktree = repository::get_main_worktree(&repository.common_directory);
    checkouts.extend(
        repository
            .list_checkouts()
            .chain(main_worktree)
            .chain(outer_directories)
            .chain(inner_directories)
            .map(PathBuf::from),
    );
    if let Some(value) = env.get("GIT_DIR") {
        let git_directory = normalize_path(&run_paths.cwd.join(value));
        let mut local = ConfigSources::new(prefix);
        checkouts.extend(follow_checkout(collector, &run_paths.workspace, &git_directory, &shared, &mut local));
        files.extend(local.files);
    }
    let mut followed = FxHashSet::default();
    while let Some(root) = checkouts.pop_front().filter(|_| collector.count_step(&ShellScope::default())) {
        if collector.overlaps_writable_root(&root)
            && followed.insert(root.clone())
            && let Some(git_directory) = find_git_directory(collector, &root)
        {
            let mut local = ConfigSources::new(prefix);
            checkouts.extend(follow_checkout(collector, &root, &git_directory, &shared, &mut local));
            files.extend(local.files);
        }
    }
    files.retain(|file| file != "/dev/null");
    files
}

/// Grants the hooks, templates and programs that the user's own configuration names outside the workspace.
fn grant_user_references(collector: &mut ReferenceCollector, user_config: &UserConfig, prefix: &Path) {
    let workspace = &collector.run_paths().workspace;
    for setting in user_config.iter_trusted_settings().filter(|setting| !setting.get_value().is_empty()) {
        let scope = &mut ShellScope { is_trusted: true, ..ShellScope::new(workspace) };
        let is_template = setting.has_key("init", "templatedir");
        if is_template || setting.has_key("core", "hookspath") {
            let directory = resolve_setting_path(collector, setting, workspace, prefix);
            // A hooks directory such as `~/bin` has other files too.
            if is_template && !collector.covers_workspace_or_home(&directory) {
                collector.grant_path(&directory, scope);
            }
            follow_hooks(collector, &if is_template { directory.join("hooks") } else { directory }, scope);
        } else if !GIT.authentication_keys.iter().any(|pattern| wildcard::matches(pattern, setting.format_name())) {
            follow_setting(collector, setting, prefix, scope);
        }
    }
}

/// Parses `GIT_CONFIG_COUNT` with its keys and values, and `GIT_CONFIG_PARAMETERS`.
fn read_environment_settings(collector: &ReferenceCollector) -> Vec<Setting> {
    let mut settings = Vec::new();
    for (name, key) in collector.env().iter() {
        let Some(index) = name.as_bytes().strip_prefix(b"GIT_CONFIG_KEY_") else { continue };
        let value = collector.env().get(&format!("GIT_CONFIG_VALUE_{}", index.escape_ascii())).unwrap_or_default();
        settings.extend(Setting::from_dotted_name(&key.to_string_lossy(), value.as_bytes()));
    }
    let parameters = collector.env().get("GIT_CONFIG_PARAMETERS").and_then(|text| split_words(&text.to_string_lossy()));
    for (name, value) in parameters.iter().flatten().filter_map(|parameter| parameter.split_once('=')) {
        settings.extend(Setting::from_dotted_name(name, value.as_bytes()));
    }
    settings
}

fn resolve_setting_path(collector: &ReferenceCollector, setting: &Setting, base: &Path, prefix: &Path) -> PathBuf {
    let value = get_path_value(setting);
    let path = value
        .strip_prefix("%(prefix)")
        .map_or_else(|_| expand_home(value, &collector.run_paths().home), |rest| prefix.join(rest));
    collector.join_path(base, &path, &mut ShellScope::default())
}

fn read_included_config(collector: &mut ReferenceCollector, file: &Path, depth: usize, sources: &mut ConfigSources) {
    if depth <= MAX_INCLUDE_DEPTH
        && !sources.files.iter().any(|known| known == file)
        && !collector.covers_workspace_or_home(file)
    {
        sources.files.push(file.into());
        read_config(collector, file, depth, sources);
    }
}

fn read_config(collector: &mut ReferenceCollector, file: &Path, depth: usize, sources: &mut ConfigSources) {
    if collector.is_missing(file) {
        return;
    }
    for setting in repository::read_settings(file) {
        if setting.is_include() && !setting.get_value().is_empty() {
            let included = resolve_setting_path(collector, &setting, file.parent().unwrap_or(file), &sources.prefix);
            read_included_config(collector, &included, depth + 1, sources);
        }
        sources.settings.push(setting);
    }
}

/// The git directory of the checkout or bare repository at `root`, as git would find it.
fn find_git_directory(collector: &mut ReferenceCollector, root: &Path) -> Option<PathBuf> {
    let dot_git = root.join(".git");
    if collector.is_missing(&dot_git) {
        // The user's own settings apply to a repository that is created in the workspace later.
        let is_bare = !collector.is_missing(&root.join("HEAD")) && root.join("objects").is_dir();
        return if is_bare { Some(root.into()) } else { (root == collector.run_paths().workspace).then_some(dot_git) };
    }
    if dot_git.is_dir() {
        return Some(dot_git);
    }
    collector.protect_path(&dot_git);
    repository::read_gitfile(&dot_git)
}

/// `git_directory` belongs to the checkout at `root`. Returns the submodules and local remotes that git reaches from
/// there.
fn follow_checkout(
    collector: &mut ReferenceCollector,
    root: &Path,
    git_directory: &Path,
    shared: &ConfigSources,
    local: &mut ConfigSources,
) -> Vec<PathBuf> {
    let common_file = git_directory.join("commondir");
    let common_directory =
        if collector.is_missing(&common_file) { None } else { repository::read_pointer_file(&common_file, "") };
    let common_directory = common_directory.unwrap_or_else(|| git_directory.into());
    let configs = [common_directory.join("config"), git_directory.join("config.worktree")];
    let hooks = common_directory.join("hooks");
    for path in configs.iter().chain([&hooks, &common_file]) {
        if !collector.protect_symlink_target(path) && !path.iter().any(|name| name == ".git") {
            collector.protect_path(path);
        }
    }
    for config in &configs {
        read_config(collector, config, 0, local);
    }
    let is_template = |setting: &&Setting| setting.has_key("init", "templatedir") && !setting.get_value().is_empty();
    let templates = shared
        .settings
        .iter()
        .filter(is_template)
        .map(|setting| resolve_setting_path(collector, setting, root, &shared.prefix));
    let templates =
        Vec::from_iter(templates.chain(collector.env().get_absolute_path("GIT_TEMPLATE_DIR").map(normalize_path)));
    let scope = &mut ShellScope { git_directory: common_directory.clone(), ..ShellScope::new(root) };
    scope
        .variables
        .extend([("PWD", root), ("GIT_DIR", git_directory)].map(|(name, path)| (name.into(), vec![path.into()])));
    follow_hooks(collector, &hooks, scope);
    for template in templates {
        collector.protect_path(&template);
        read_included_config(collector, &template.join("config"), 0, local);
        follow_hooks_path(collector, &template.join("hooks"), scope);
    }
    for directory in GIT.hook_directories {
        follow_hooks(collector, &root.join(directory), scope);
    }
    let env = collector.env();
    for command in GIT.command_variables.iter().filter_map(|name| env.get(name)) {
        follow_command(collector, &command.to_string_lossy(), scope);
    }
    let mut reachable_checkouts = Vec::new();
    for setting in shared.settings.iter().chain(&local.settings).filter(|setting| !setting.get_value().is_empty()) {
        if setting.has_key("core", "hookspath") {
            // Hooks that receive a push run in the git directory.
            for base in [root, &common_directory] {
                follow_hooks_path(collector, &resolve_setting_path(collector, setting, base, &shared.prefix), scope);
            }
        } else if setting.has_key("remote", "url") || setting.has_key("remote", "pushurl") {
            reachable_checkouts.extend(follow_remote(collector, setting, scope));
        } else {
            follow_setting(collector, setting, &shared.prefix, scope);
        }
    }
    follow_hook_managers(collector, scope);
    // A submodule that keeps its own `.git` directory is not listed in `modules`.
    let gitmodules = root.join(".gitmodules");
    if !collector.is_missing(&gitmodules) {
        let settings = repository::read_settings(&gitmodules);
        let paths = settings.iter().filter(|setting| setting.has_key("submodule", "path"));
        reachable_checkouts.extend(paths.map(|setting| collector.join_path(root, setting.get_value().as_ref(), scope)));
    }
    reachable_checkouts
}

/// Returns the path of a local remote, whose hooks run at a push.
fn follow_remote(collector: &mut ReferenceCollector, setting: &Setting, scope: &mut ShellScope) -> Option<PathBuf> {
    let url = setting.get_value().to_string_lossy();
    if let Some(command) = url.strip_prefix("ext::") {
        follow_command(collector, command, scope);
    }
    let path = url.strip_prefix("file://").map_or(Path::new(setting.get_value()), Path::new);
    let is_local = !path.iter().next()?.as_bytes().contains(&b':');
    is_local.then(|| collector.join_path(&scope.root.clone(), &expand_home(path, &collector.run_paths().home), scope))
}

fn follow_setting(collector: &mut ReferenceCollector, setting: &Setting, prefix: &Path, scope: &mut ShellScope) {
    let (name, value) = (setting.format_name(), get_path_value(setting).to_string_lossy());
    let matches_name = |patterns: StringList| patterns.iter().any(|pattern| wildcard::matches(pattern, &name));
    let is_command = matches_name(GIT.command_keys) || value.starts_with('!') && matches_name(GIT.escape_keys);
    if !is_command && !matches_name(GIT.program_keys) || matches!(&*value, "true" | "false") {
        return;
    }
    if is_command {
        let command = value.trim_start_matches('!').replacen("%(prefix)", &prefix.to_string_lossy(), 1);
        let is_helper_name = setting.key == "helper" && !value.starts_with(['!', '/']);
        follow_command(collector, &if is_helper_name { format!("git-credential-{command}") } else { command }, scope);
    } else if value.contains('/') {
        follow_script(
            collector,
            &resolve_setting_path(collector, setting, &scope.root, prefix),
            ScriptUsage::Program,
            scope,
        );
    } else {
        follow_program(collector, setting.get_value(), &[], false, scope);
    }
}

fn follow_hooks_path(collector: &mut ReferenceCollector, directory: &Path, scope: &mut ShellScope) {
    if directory == "/dev/null" {
        return;
    }
    if collector.covers_workspace_or_home(directory) || directory == scope.root || directory == scope.git_directory {
        for name in GIT.hook_names {
            follow_script(collector, &directory.join(name), ScriptUsage::Hook, scope);
        }
    } else {
        collector.protect_path(directory);
        follow_hooks(collector, directory, scope);
    }
}

/// Follows the hooks in `directory`, including `NAME.legacy` and `NAME.d`, which hook dispatchers run.
fn follow_hooks(collector: &mut ReferenceCollector, directory: &Path, scope: &mut ShellScope) {
    for entry in collector.list_directory(directory, scope) {
        let (name, path) = (entry.file_name(), entry.path());
        let name = name.to_string_lossy();
        if entry.file_type().is_ok_and(|file_type| file_type.is_symlink()) {
            collector.protect_path(&path);
        }
        if name.ends_with(".sample") || !GIT.hook_names.iter().any(|hook| name.starts_with(hook)) {
            continue;
        }
        if path.is_dir() {
            follow_directory(collector, &path, scope);
        } else {
            follow_script(collector, &path, ScriptUsage::Hook, scope);
        }
    }
}
