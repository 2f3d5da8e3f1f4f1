//! Follows the configuration of the hook managers that a script starts.

use super::collector::ReferenceCollector;
use super::scope::ShellScope;
use super::script_file::{ScriptUsage, has_module_extension};
use super::scripts::{follow_directory, follow_script};
use super::settings::{follow_field, list_fields, may_contain_key, parse_settings};
use super::tables::HookManager;
use std::collections::BTreeSet;
use std::path::Path;

/// Follows each manager in the queue of `collector`, and those that it starts in turn.
pub(super) fn follow_hook_managers(collector: &mut ReferenceCollector, scope: &ShellScope) {
    let scope = &mut ShellScope { is_trusted: false, ..scope.clone() };
    let root = scope.root.clone();
    let mut followed = BTreeSet::new();
    while let Some(manager_use) = collector.pop_manager_use() {
        if followed.contains(&manager_use) || !collector.count_step(scope) {
            continue;
        }
        let manager = manager_use.get_manager();
        let mut expand_all =
            |words: &[&str]| Vec::from_iter(words.iter().flat_map(|word| collector.expand_paths(word, &root, scope)));
        let [files, shared_files, directories] = match manager_use.config_file() {
            Some(file) => [expand_all(&[file]), Vec::new(), Vec::new()],
            None => [manager.files, manager.shared_files, manager.directories].map(expand_all),
        };
        for file in files {
            collector.protect_path(&file);
            follow_manager_file(collector, manager, &file, scope);
        }
        for directory in directories {
            follow_directory(collector, &directory, scope);
        }
        for file in shared_files {
            follow_manager_file(collector, manager, &file, scope);
        }
        followed.insert(manager_use);
    }
}

fn follow_manager_file(collector: &mut ReferenceCollector, manager: &HookManager, path: &Path, scope: &mut ShellScope) {
    if collector.is_missing(path) || scope.is_following(path) || !collector.count_step(scope) {
        return;
    }
    if has_module_extension(path) {
        return follow_script(collector, path, ScriptUsage::Module, scope);
    }
    let Some(text) = collector.read_text(path) else { return };
    let keys = [manager.command_keys, manager.argv_keys, manager.directory_keys, manager.include_keys];
    let is_shared = manager.shared_files.iter().any(|name| path.ends_with(name));
    if is_shared && !may_contain_key(&text, keys.into_iter().flatten()) {
        return;
    }
    let Some(document) = parse_settings(path, &text).filter(|document| document.is_object()) else {
        // A file that is not a settings object can be a start-up script, which the manager sources.
        let is_script = path.extension().is_none_or(|extension| extension == "sh" || extension == "rc");
        if is_script {
            follow_script(collector, path, ScriptUsage::ShellOperand, scope);
        }
        return;
    };
    scope.file_stack.push(path.into());
    for field in list_fields(&document) {
        follow_field(collector, &field, manager.command_keys, manager.argv_keys, scope);
        let is_directory = field.matches_key(manager.directory_keys);
        for word in field.list_strings().into_iter().filter(|_| is_directory || field.matches_key(manager.include_keys))
        {
            for referenced_path in collector.expand_paths(word, &scope.root.clone(), scope) {
                if is_directory {
                    follow_directory(collector, &referenced_path, scope);
                } else if !collector.is_system_or_dependency(&referenced_path) {
                    collector.protect_path(&referenced_path);
                    follow_manager_file(collector, manager, &referenced_path, scope);
                }
            }
        }
    }
    scope.file_stack.pop();
}
