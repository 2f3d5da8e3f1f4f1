//! Follows scripts to the files that they execute, source or import, without running anything.
//!
//! Scripts contain commands and commands start scripts, so the functions of this file are mutually recursive.
//! `ReferenceCollector::count_step` bounds the recursion.

use super::collector::ReferenceCollector;
use super::expansion::{UNKNOWN, create_unknown_value, merge_values};
use super::hook_manager_uses::find_manager_uses;
use super::imports::{ScriptImport, list_imports, list_module_candidates};
use super::interpreter_arguments::{InterpreterInput, list_inputs};
use super::scope::{PossibleValues, ShellScope};
use super::script_file::{
    ScriptUsage, get_program_name, has_module_extension, has_script_extension, has_shell_extension, is_in_toolchain,
};
use super::shell_state::{SimpleCommand, assign_variable, change_directory, consume_command_prefix, predict_output};
use super::tables::{INTERPRETERS, Interpreter, SCRIPTS, find_interpreter};
use crate::policy::PathPattern;
use crate::policy::command::shell_lexer::{Step, read_steps};
use crate::sys::paths::normalize_path;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Follows the script that `value` names. An unknown part or a `*` in its file name matches any text.
fn follow_script_word(collector: &mut ReferenceCollector, value: &OsStr, usage: ScriptUsage, scope: &mut ShellScope) {
    let name_start = memchr::memrchr(b'/', value.as_bytes()).map_or(0, |index| index + 1);
    let (directory, name) = value.as_bytes().split_at(name_start);
    let is_unknown = name.contains(&UNKNOWN);
    if directory.contains(&UNKNOWN) || directory.is_empty() && is_unknown || name.is_empty() {
        return;
    }
    let name = Vec::from_iter(name.iter().map(|byte| if *byte == UNKNOWN { b'*' } else { *byte }));
    // A preceding `cd` can be in a branch that is not executed.
    let mut bases = vec![scope.working_directory.clone(), scope.root.clone()];
    bases.dedup();
    for base in bases {
        let directory = collector.join_path(&base, OsStr::from_bytes(directory).as_ref(), scope);
        let path = collector.join_path(&directory, OsStr::from_bytes(&name).as_ref(), scope);
        if !name.contains(&b'*') {
            follow_script(collector, &path, usage, scope);
        } else if !collector.covers_workspace_or_home(&directory) && !collector.is_system_or_dependency(&directory) {
            collector.protect_patterns(PathPattern::parse(&directory, &String::from_utf8_lossy(&name)));
            for path in collector.list_glob_matches(&path, scope) {
                follow_script(collector, &path, usage, scope);
            }
        }
    }
}

/// Protects `directory`, and follows each program in it and in its subdirectories.
pub(super) fn follow_directory(collector: &mut ReferenceCollector, directory: &Path, scope: &mut ShellScope) {
    if collector.covers_workspace_or_home(directory)
        || collector.is_system_or_dependency(directory)
        || directory.ends_with(".git")
    {
        return;
    }
    collector.protect_path(directory);
    scope.file_stack.push(directory.into());
    for entry in collector.list_directory(directory, scope) {
        if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            follow_directory(collector, &entry.path(), scope);
        } else {
            follow_script(collector, &entry.path(), ScriptUsage::Program, scope);
        }
    }
    scope.file_stack.pop();
}

/// Protects the script at `path`, whether or not it exists, and follows what it runs.
pub(super) fn follow_script(
    collector: &mut ReferenceCollector,
    path: &Path,
    usage: ScriptUsage,
    caller: &mut ShellScope,
) {
    if collector.is_system_or_dependency(path) && !caller.is_trusted
        || caller.is_following(path)
        || !collector.count_step(caller)
    {
        return;
    }
    if collector.is_system_path(path) {
        return;
    }
    let metadata = if collector.is_missing(path) { None } else { path.metadata().ok() };
    // A word that only looks like a command, such as an array element, often names an ordinary source file.
    let is_runnable = |mode| usage != ScriptUsage::Program || mode & 0o111 != 0 || has_shell_extension(path);
    if metadata.as_ref().is_some_and(|metadata| !metadata.is_file() || !is_runnable(metadata.mode())) {
        return;
    }
    if !collector.is_system_or_dependency(path) || !collector.run_paths().is_untrusted_location(path) {
        collector.protect_path(path);
    }
    if metadata.is_none() {
        return;
    }
    if usage == ScriptUsage::Sourced {
        return follow_contents(collector, path, usage, caller);
    }
    if collector.record_visit(path, usage, caller) {
        let mut scope = caller.clone();
        scope.variables.insert("0".into(), vec![path.into()]);
        grant_virtual_environment(collector, path, &mut scope);
        follow_contents(collector, path, usage, &mut scope);
    }
}

/// Grants the configuration and libraries of the virtual environment that contains `program`, which needs them.
fn grant_virtual_environment(collector: &mut ReferenceCollector, program: &Path, scope: &mut ShellScope) {
    let Some(prefix) = program.parent().filter(|directory| directory.ends_with("bin")).and_then(Path::parent) else {
        return;
    };
    let Some(marker) = SCRIPTS.environment_files.first().map(|name| prefix.join(name)).filter(|path| path.is_file())
    else {
        return;
    };
    collector.protect_path(&marker);
    for name in SCRIPTS.environment_files {
        collector.grant_path(&prefix.join(name), scope);
    }
}

fn follow_contents(collector: &mut ReferenceCollector, path: &Path, usage: ScriptUsage, scope: &mut ShellScope) {
    // A version manager's start-up script is large, and names only the manager's own files.
    if is_in_toolchain(path) && !collector.is_beneath_writable_root(path) {
        return collector.grant_path(path, scope);
    }
    let script = collector.load_script(path);
    match &script {
        Some(script) if usage == ScriptUsage::Sourced => collector.grant_unless_secret(path, script.text(), scope),
        _ => collector.grant_path(path, scope),
    }
    let Some(script) = script else { return };
    collector.queue_manager_uses(script.manager_uses().iter().cloned());
    scope.file_stack.push(path.into());
    if matches!(usage, ScriptUsage::Program | ScriptUsage::Hook) {
        follow_argv(collector, script.shebang_words(), scope);
    }
    if script.is_shell_script(usage) {
        let outer_source = scope.variables.insert("BASH_SOURCE".into(), vec![path.into()]);
        follow_steps(collector, script.get_steps(), scope);
        scope.variables.extend(outer_source.map(|values| ("BASH_SOURCE".into(), values)));
    } else {
        follow_imports(collector, path, script.text(), scope);
    }
    scope.file_stack.pop();
}

/// Follows what `text`, the contents of a `script` that is not a shell script, loads by a literal name.
fn follow_imports(collector: &mut ReferenceCollector, script: &Path, text: &str, scope: &mut ShellScope) {
    let real_script = collector.resolve_symlinks(script, scope);
    let Some(directory) = real_script.parent().filter(|directory| !collector.is_system_or_dependency(directory)) else {
        return;
    };
    for import in list_imports(text) {
        match import {
            ScriptImport::ShellScript(word) => {
                for base in [directory, &scope.working_directory.clone()] {
                    follow_script_if_exists(collector, base, word, ScriptUsage::Program, scope);
                }
            }
            ScriptImport::RelativeModule(word) => {
                for name in list_module_candidates(word) {
                    if follow_script_if_exists(collector, directory, &name, ScriptUsage::Module, scope) {
                        break;
                    }
                }
            }
            ScriptImport::PythonModule(module) => follow_python_module(collector, directory, &module, scope),
        }
    }
}

fn follow_python_module(collector: &mut ReferenceCollector, directory: &Path, module: &str, scope: &mut ShellScope) {
    let is_top_level = !module["./".len()..].contains('/');
    for template in INTERPRETERS.iter().flat_map(|interpreter| interpreter.module_files) {
        let name = template.replace('%', module);
        let exists = follow_script_if_exists(collector, directory, &name, ScriptUsage::Module, scope);
        // A new file in `directory` would shadow an installed module.
        if !exists && is_top_level && collector.is_beneath_writable_root(directory) {
            collector.protect_path(&normalize_path(&directory.join(name)));
        }
    }
}

/// Follows `name`, relative to `base`, only if it exists. Returns whether it does.
fn follow_script_if_exists(
    collector: &mut ReferenceCollector,
    base: &Path,
    name: &str,
    usage: ScriptUsage,
    scope: &mut ShellScope,
) -> bool {
    let path = collector.join_path(base, name.as_ref(), scope);
    let exists = collector.count_step(scope) && !collector.is_missing(&path);
    if exists {
        follow_script(collector, &path, usage, scope);
    }
    exists
}

/// Follows `command` as a new shell would run it, leaving `scope` unchanged.
pub(super) fn follow_command(collector: &mut ReferenceCollector, command: &str, scope: &ShellScope) {
    follow_inline_script(collector, command, &mut scope.clone());
}

fn follow_inline_script(collector: &mut ReferenceCollector, text: &str, scope: &mut ShellScope) {
    collector.queue_manager_uses(find_manager_uses(text));
    scope.file_stack.push(PathBuf::new());
    follow_steps(collector, &read_steps(text), scope);
    scope.file_stack.pop();
}

fn follow_steps(collector: &mut ReferenceCollector, steps: &[Step], scope: &mut ShellScope) {
    let mut outer_directories = Vec::new();
    // The predicted stdout of the innermost command substitution.
    let mut output = PossibleValues::new();
    for step in steps {
        if !collector.count_step(scope) {
            return;
        }
        match step {
            Step::EnterSubshell => {
                outer_directories.push(scope.working_directory.clone());
                output.clear();
            }
            Step::LeaveSubshell(variable) => {
                scope.working_directory = outer_directories.pop().unwrap_or_else(|| scope.root.clone());
                let values = if output.is_empty() { create_unknown_value() } else { std::mem::take(&mut output) };
                scope.variables.insert(variable.clone(), values);
            }
            Step::Command(words) => {
                follow_argv(collector, words, scope);
                if !outer_directories.is_empty() {
                    merge_values(&mut output, predict_output(collector, words, scope));
                }
            }
        }
    }
}

/// Follows one simple command, which may start with assignments and wrappers.
pub(super) fn follow_argv(collector: &mut ReferenceCollector, words: &[String], scope: &mut ShellScope) {
    if let Some(command) = consume_command_prefix(collector, words, scope) {
        follow_simple_command(collector, command, scope);
    }
}

fn follow_simple_command(collector: &mut ReferenceCollector, command: SimpleCommand, scope: &mut ShellScope) {
    let SimpleCommand { name, arguments, is_wrapped } = command;
    let operand = arguments.iter().find(|word| !word.starts_with('-'));
    let expand_operand = || operand.map(|word| collector.expand_word(word, scope)).unwrap_or_default();
    match (name, arguments) {
        ("." | "source", _) => {
            for value in expand_operand() {
                follow_script_word(collector, &value, ScriptUsage::Sourced, scope);
            }
        }
        ("cd" | "pushd", _) => change_directory(&expand_operand(), scope),
        ("export" | "local" | "readonly" | "declare" | "typeset", _) => {
            for (variable, value) in arguments.iter().filter_map(|word| word.split_once('=')) {
                assign_variable(collector, variable, &[value.into()], scope);
            }
        }
        ("for", [variable, _, items @ ..]) => {
            scope.variables.remove(variable);
            assign_variable(collector, variable, items, scope);
        }
        ("eval", _) => follow_inline_script(collector, &arguments.join(" "), scope),
        ("trap", [handler, ..]) => follow_inline_script(collector, handler, scope),
        ("echo", _) => {}
        _ if SCRIPTS.builtins.contains(&name) => {}
        _ if SCRIPTS.directory_runners.contains(&get_program_name(name)) => {
            for directory in
                collector.expand_paths(operand.map_or(".", |word| word), &scope.working_directory.clone(), scope)
            {
                follow_directory(collector, &directory, scope);
            }
        }
        // A shell function can execute its arguments.
        _ if scope.function_names.iter().any(|function| function == name) => {
            for word in arguments.iter().filter(|word| word.contains('/') && !word.contains(' ')) {
                for value in
                    collector.expand_word(word, scope).iter().filter(|value| has_script_extension(value.as_ref()))
                {
                    follow_script_word(collector, value, ScriptUsage::Program, scope);
                }
            }
        }
        _ => {
            for program in collector.expand_word(name, scope) {
                // A variable can hold a whole command line.
                if name.starts_with('$') && !name.contains('/') && program.as_bytes().contains(&b' ') {
                    follow_inline_script(collector, &program.to_string_lossy(), scope);
                }
                follow_program(collector, &program, arguments, is_wrapped, scope);
            }
        }
    }
}

/// If `is_wrapped` is set, a runner such as `uv run` starts `program`, which then need not be executable.
pub(super) fn follow_program(
    collector: &mut ReferenceCollector,
    program: &OsStr,
    arguments: &[String],
    is_wrapped: bool,
    scope: &mut ShellScope,
) {
    let usage =
        if is_wrapped && has_module_extension(program.as_ref()) { ScriptUsage::Module } else { ScriptUsage::Program };
    let is_path = program.as_bytes().contains(&b'/');
    // Hook managers resolve a bare script name against the checkout.
    if is_path || has_script_extension(program.as_ref()) {
        follow_script_with_arguments(collector, program, usage, arguments, scope);
    }
    if !is_path && !program.is_empty() && !program.as_bytes().iter().any(|byte| [UNKNOWN, b'*'].contains(byte)) {
        follow_search_path(collector, program, scope);
    }
    if let Some(interpreter) = find_interpreter(get_program_name(&program.to_string_lossy())) {
        follow_interpreter(collector, interpreter, arguments, scope);
    }
}

fn follow_script_with_arguments(
    collector: &mut ReferenceCollector,
    script: &OsStr,
    usage: ScriptUsage,
    arguments: &[String],
    scope: &mut ShellScope,
) {
    let mut script_scope = scope.clone();
    let first_argument = arguments.first().map_or_else(create_unknown_value, |word| collector.expand_word(word, scope));
    script_scope.variables.extend(["1", "@"].map(|name| (name.into(), first_argument.clone())));
    follow_script_word(collector, script, usage, &mut script_scope);
}

fn follow_search_path(collector: &mut ReferenceCollector, name: &OsStr, scope: &mut ShellScope) {
    let search_paths = collector.create_expander(scope).get_variable("PATH").unwrap_or_default();
    for directory in search_paths.iter().flat_map(std::env::split_paths) {
        if is_in_toolchain(&directory)
            || collector.is_system_or_dependency(&directory)
            || directory.as_os_str().as_bytes().contains(&UNKNOWN)
        {
            continue;
        }
        let path = collector.join_path(&scope.working_directory.clone(), &directory.join(name), scope);
        // A run could add the program to a directory that it may write.
        if collector.is_beneath_writable_root(&path) || !collector.is_missing(&path) {
            follow_script(collector, &path, ScriptUsage::Program, scope);
        }
    }
}

fn follow_interpreter(
    collector: &mut ReferenceCollector,
    interpreter: &Interpreter,
    arguments: &[String],
    scope: &mut ShellScope,
) {
    let usage = if interpreter.is_shell { ScriptUsage::ShellOperand } else { ScriptUsage::Module };
    for input in list_inputs(interpreter, arguments) {
        match input {
            InterpreterInput::InlineScript(text) => follow_command(collector, text, scope),
            InterpreterInput::Module(module) => follow_module(collector, interpreter, module, scope),
            InterpreterInput::File { word, arguments } => follow_operand(collector, word, usage, arguments, scope),
        }
    }
}

fn follow_operand(
    collector: &mut ReferenceCollector,
    word: &str,
    usage: ScriptUsage,
    arguments: &[String],
    scope: &mut ShellScope,
) {
    for value in collector.expand_word(word, scope) {
        // A bare word is more often a subcommand, as in `bun test`, than a script that is missing.
        let is_path = value.as_bytes().iter().any(|byte| b"/.".contains(byte));
        if is_path || scope.working_directory.join(&value).is_file() {
            follow_script_with_arguments(collector, &value, usage, arguments, scope);
        }
    }
}

/// The working directory comes first in the module search path, so a file there shadows an installed module.
fn follow_module(collector: &mut ReferenceCollector, interpreter: &Interpreter, module: &str, scope: &mut ShellScope) {
    for name in collector.expand_word(module, scope) {
        for template in interpreter.module_files {
            let path = template.replace('%', &name.to_string_lossy().replace('.', "/"));
            follow_script_word(collector, path.as_ref(), ScriptUsage::Module, scope);
        }
    }
}
