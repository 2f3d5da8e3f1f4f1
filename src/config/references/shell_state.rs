//! Predicts the effect of a shell command on the variables and the working directory of a [`ShellScope`].

use super::collector::ReferenceCollector;
use super::expansion::{UNKNOWN, merge_values};
use super::scope::{PossibleValues, ShellScope};
use super::script_file::get_program_name;
use super::tables::SCRIPTS;
use crate::policy::command::shell_lexer::is_assignment;
use crate::sys::paths::normalize_path;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A command without its leading assignments and wrappers. The words are not expanded.
pub(super) struct SimpleCommand<'a> {
    pub name: &'a str,
    pub arguments: &'a [String],
    /// A wrapper such as `env` or `uv run` starts it.
    pub is_wrapped: bool,
}

/// Records the assignments and function definitions at the start of `words` in `scope`, and skips wrappers with
/// their options. Returns `None` if the remaining words execute nothing.
pub(super) fn consume_command_prefix<'a>(
    collector: &ReferenceCollector,
    mut words: &'a [String],
    scope: &mut ShellScope,
) -> Option<SimpleCommand<'a>> {
    let mut is_wrapped = false;
    while let [word, arguments @ ..] = words {
        words = arguments;
        let program = get_program_name(word);
        let next_word = arguments.first().map(String::as_str);
        let matches_wrapper = |wrapper: &&&str| match wrapper.split_once(' ') {
            Some((name, subcommand)) => name == program && Some(subcommand) == next_word,
            None => **wrapper == program,
        };
        if let Some((variable, value)) = word.split_once('=').filter(|_| is_assignment(word)) {
            assign_variable(collector, variable, &[value.into()], scope);
        } else if next_word == Some("{") {
            scope.function_names.push(word.clone());
            words = &arguments[1..];
        } else if program == "command" && matches!(next_word, Some("-v" | "-V")) {
            return None;
        } else if is_wrapped && word.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
            let has_value = SCRIPTS.wrapper_value_options.contains(&word.as_str());
            words = arguments.get(usize::from(has_value)..).unwrap_or_default();
        } else if let Some(wrapper) = SCRIPTS.wrappers.iter().find(matches_wrapper) {
            is_wrapped = true;
            words = &arguments[usize::from(wrapper.contains(' '))..];
        } else {
            return Some(SimpleCommand { name: word, arguments, is_wrapped });
        }
    }
    None
}

/// Applies `cd` with the last of `targets` that is fully known.
pub(super) fn change_directory(targets: &[OsString], scope: &mut ShellScope) {
    let is_valid = |target: &&OsString| {
        !target.as_bytes().contains(&UNKNOWN)
            && scope.working_directory.as_os_str().len() + target.len() < libc::PATH_MAX as usize
    };
    if let Some(target) = targets.iter().rfind(is_valid) {
        // `cd` removes `..` lexically.
        scope.working_directory = normalize_path(&scope.working_directory.join(target));
        scope.variables.insert("PWD".into(), vec![scope.working_directory.clone().into()]);
    }
}

/// The stdout of `words`, for the commands with which scripts compute their own path. Empty for any other command.
pub(super) fn predict_output(
    collector: &ReferenceCollector,
    words: &[String],
    scope: &mut ShellScope,
) -> PossibleValues {
    let mut operands = words.iter().filter(|word| !word.starts_with('-') && !is_assignment(word));
    let program = operands.next().map_or("", |word| get_program_name(word));
    let operand = operands.next().map(|word| collector.expand_word(word, scope)).unwrap_or_default();
    let paths = operand.iter().map(Path::new);
    let has_word = |expected: &str| words.iter().any(|word| word == expected);
    let working_directory = scope.working_directory.clone();
    match program {
        "echo" => operand,
        "dirname" => {
            paths.map(|path| path.parent().filter(|parent| !parent.is_empty()).unwrap_or(".".as_ref()).into()).collect()
        }
        "basename" => paths.filter_map(Path::file_name).map(OsString::from).collect(),
        "pwd" if has_word("-P") => vec![collector.resolve_symlinks(&working_directory, scope).into()],
        "pwd" => vec![working_directory.into()],
        "realpath" | "readlink" => {
            let known = paths.filter(|path| !path.as_os_str().as_bytes().contains(&UNKNOWN));
            let joined = Vec::from_iter(known.map(|path| collector.join_path(&working_directory, path, scope)));
            joined.iter().map(|path| collector.resolve_symlinks(path, scope).into()).collect()
        }
        "git" if has_word("--show-toplevel") => vec![scope.root.clone().into()],
        "git" if ["--git-dir", "--absolute-git-dir", "--git-common-dir"].into_iter().any(has_word) => {
            vec![scope.git_directory.clone().into()]
        }
        _ => PossibleValues::new(),
    }
}

/// Adds the values of `words` to the variable `name`. The old values stay, because the assignment can be conditional.
pub(super) fn assign_variable(collector: &ReferenceCollector, name: &str, words: &[String], scope: &mut ShellScope) {
    let added = Vec::from_iter(words.iter().flat_map(|word| collector.expand_word(word, scope)));
    merge_values(scope.variables.entry(name.into()).or_default(), added);
}
