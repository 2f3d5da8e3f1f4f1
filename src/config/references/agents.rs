//! Follows the agents' settings and directories to the files that they reference, by name or by symlink.

use super::collector::ReferenceCollector;
use super::hook_managers::follow_hook_managers;
use super::instructions::{follow_ancestor_instructions, follow_instructions};
use super::scope::ShellScope;
use super::settings::{follow_field, list_fields, may_contain_key, parse_settings};
use super::tables::{AGENTS, Agent};
use crate::config::builtin::StringList;
use crate::policy::is_beneath;
use std::path::{Path, PathBuf};

/// The directory levels that are searched for symlinks. Includes `skills/NAME/SKILL.md` and `commands/GROUP/NAME.md`.
const LINK_SEARCH_DEPTH: usize = 2;

pub(super) fn follow_agents(collector: &mut ReferenceCollector, preset: Option<&str>) {
    let run_paths = collector.run_paths();
    let below_workspace =
        run_paths.cwd.ancestors().take_while(|directory| !is_beneath(&run_paths.workspace, directory));
    let projects = Vec::from_iter(below_workspace.chain([&*run_paths.workspace]));
    let is_active = |agent: &Agent| preset.is_some_and(|name| agent.presets.contains(&name));
    // The user's files come first, so that no project can exhaust `SearchLimits`.
    for agent in AGENTS {
        follow_user_files(
            collector,
            agent,
            &ShellScope { is_trusted: is_active(agent), ..create_scope(collector, agent, projects[0]) },
        );
        follow_ancestor_instructions(collector, agent, is_active(agent));
    }
    for agent in AGENTS {
        for project in &projects {
            follow_project_files(collector, agent, &create_scope(collector, agent, project));
        }
    }
    follow_hook_managers(collector, &ShellScope::new(&run_paths.workspace));
}

fn create_scope(collector: &ReferenceCollector, agent: &Agent, project: &Path) -> ShellScope {
    let mut scope =
        ShellScope { working_directory: project.into(), ..ShellScope::new(&collector.run_paths().workspace) };
    let mut directories = vec![project.into(), collector.run_paths().workspace.clone().into()];
    directories.dedup();
    scope
        .variables
        .extend(agent.project_variables.iter().chain(&["PWD"]).map(|name| ((*name).into(), directories.clone())));
    scope
}

fn expand_path_list(collector: &mut ReferenceCollector, words: StringList, scope: &ShellScope) -> Vec<PathBuf> {
    let mut scope = scope.clone();
    words.iter().flat_map(|word| collector.expand_paths(word, &scope.working_directory.clone(), &mut scope)).collect()
}

fn follow_user_files(collector: &mut ReferenceCollector, agent: &Agent, scope: &ShellScope) {
    for file in expand_path_list(collector, agent.user_settings, scope) {
        protect_user_path(collector, &file, scope);
        follow_settings(collector, agent, &file, scope);
    }
    for file in expand_path_list(collector, agent.user_instructions, scope) {
        protect_user_path(collector, &file, scope);
        follow_instructions(collector, &file, scope);
    }
    for directory in expand_path_list(collector, agent.user_directories, scope) {
        protect_user_path(collector, &directory, scope);
        follow_symlink_entries(collector, &directory, LINK_SEARCH_DEPTH, scope);
    }
}

/// The active preset's rules already cover its own paths, so with a trusted `scope` this adds only symlink targets.
fn protect_user_path(collector: &mut ReferenceCollector, path: &Path, scope: &ShellScope) {
    if collector.protect_symlink_target(path) {
        collector.grant_path(path, &mut scope.clone());
    } else if !scope.is_trusted && collector.overlaps_writable_root(path) {
        collector.protect_path(path);
    }
}

fn follow_project_files(collector: &mut ReferenceCollector, agent: &Agent, scope: &ShellScope) {
    for file in expand_path_list(collector, agent.project_settings, scope) {
        collector.protect_symlink_target(&file);
        follow_settings(collector, agent, &file, scope);
    }
    for directory in expand_path_list(collector, agent.project_directories, scope) {
        collector.protect_symlink_target(&directory);
        follow_symlink_entries(collector, &directory, 1, scope);
    }
}

fn follow_settings(collector: &mut ReferenceCollector, agent: &Agent, file: &Path, scope: &ShellScope) {
    let keys = [agent.command_keys, agent.argv_keys, agent.instruction_keys].into_iter().flatten();
    let text = collector.read_text(file).filter(|text| may_contain_key(text, keys));
    let Some(document) = text.and_then(|text| parse_settings(file, &text)) else { return };
    let scope = ShellScope {
        is_trusted: scope.is_trusted && !collector.run_paths().is_writable_by_runs(file),
        ..scope.clone()
    };
    for field in list_fields(&document) {
        follow_field(collector, &field, agent.command_keys, agent.argv_keys, &scope);
        for word in field.list_strings().into_iter().filter(|_| field.matches_key(agent.instruction_keys)) {
            let mut scope = scope.clone();
            for path in collector.expand_paths(word, file.parent().unwrap_or(file), &mut scope) {
                // The instruction files that a project's settings name stay writable, as its other source files do.
                if !is_beneath(file, &collector.run_paths().workspace) && !path.is_dir() {
                    collector.protect_path(&path);
                    follow_instructions(collector, &path, &scope);
                }
            }
        }
    }
}

fn follow_symlink_entries(collector: &mut ReferenceCollector, directory: &Path, depth: usize, scope: &ShellScope) {
    let entries = collector.list_directory(directory, scope);
    // A third party controls the symlinks in a cloned repository, so they are not followed.
    let is_clone = depth < LINK_SEARCH_DEPTH && entries.iter().any(|entry| entry.file_name() == ".git");
    for entry in entries.iter().filter(|_| !is_clone) {
        let Ok(file_type) = entry.file_type() else { continue };
        if file_type.is_symlink() {
            collector.protect_path(&entry.path());
            collector.grant_path(&entry.path(), &mut scope.clone());
        } else if file_type.is_dir() && depth > 1 && entry.file_name() != ".git" {
            follow_symlink_entries(collector, &entry.path(), depth - 1, scope);
        }
    }
}
