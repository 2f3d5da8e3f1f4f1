//! Classifies scripts by name, and holds the parsed contents of one.

use super::hook_manager_uses::{HookManagerUse, find_manager_uses};
use super::tables::{SCRIPTS, find_interpreter};
use crate::policy::command::shell_lexer::{Step, read_steps};
use std::cell::OnceCell;
use std::ffi::OsStr;
use std::path::Path;

/// How a script is started, which determines its language.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) enum ScriptUsage {
    /// Executed by its path. Without a `#!` line it is a shell script.
    Program,
    /// As `Program`, but a hook manager may run it without the executable bit.
    Hook,
    /// Passed to a new shell.
    ShellOperand,
    /// Read into the current shell.
    Sourced,
    /// Loaded by an interpreter that is not a shell.
    Module,
}

pub(super) struct ScriptFile {
    text: String,
    shebang_words: Vec<String>,
    manager_uses: Vec<HookManagerUse>,
    /// Computed on first use, because only shell scripts need it.
    steps: OnceCell<Vec<Step>>,
}

impl ScriptFile {
    pub fn new(text: String) -> Self {
        let shebang = text.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
        let shebang_words = shebang.split_whitespace().map(String::from).collect();
        Self { shebang_words, manager_uses: find_manager_uses(&text), steps: OnceCell::new(), text }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn shebang_words(&self) -> &[String] {
        &self.shebang_words
    }

    pub fn manager_uses(&self) -> &[HookManagerUse] {
        &self.manager_uses
    }

    pub fn get_steps(&self) -> &[Step] {
        self.steps.get_or_init(|| read_steps(&self.text))
    }

    pub fn is_shell_script(&self, usage: ScriptUsage) -> bool {
        match usage {
            ScriptUsage::Program | ScriptUsage::Hook => {
                self.shebang_words.is_empty() || self.shebang_words.iter().any(|word| is_shell(get_program_name(word)))
            }
            ScriptUsage::ShellOperand | ScriptUsage::Sourced => true,
            ScriptUsage::Module => false,
        }
    }
}

fn is_shell(name: &str) -> bool {
    find_interpreter(name).is_some_and(|interpreter| interpreter.is_shell)
}

/// The last path component of `word`.
pub(super) fn get_program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub(super) fn has_script_extension(path: &Path) -> bool {
    path.extension().and_then(OsStr::to_str).is_some_and(|extension| SCRIPTS.extensions.contains(&extension))
}

pub(super) fn has_shell_extension(path: &Path) -> bool {
    path.extension().and_then(OsStr::to_str).is_some_and(is_shell)
}

pub(super) fn has_module_extension(path: &Path) -> bool {
    has_script_extension(path) && !has_shell_extension(path)
}

pub(super) fn is_in_toolchain(path: &Path) -> bool {
    path.iter().any(|name| SCRIPTS.toolchain_directories.iter().any(|toolchain| name == *toolchain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shebang_selects_the_language_of_a_program_only() {
        let python = ScriptFile::new("#!/usr/bin/env python3\n".into());
        assert!(!python.is_shell_script(ScriptUsage::Program) && python.is_shell_script(ScriptUsage::Sourced));
        for text in ["#!/usr/bin/env bash\n", "echo\n"] {
            assert!(ScriptFile::new(text.into()).is_shell_script(ScriptUsage::Hook), "{text}");
        }
    }
}
