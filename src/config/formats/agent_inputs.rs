//! The inputs of the policy that come from an agent's command line, and from the files that it names.

use crate::config::policy_file::FileContents;
use crate::sys::paths::normalize_path;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// The process that requests the run reads these, so that a sub-run's broker opens no file on the sandbox's behalf.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AgentInputs {
    /// The value of each `claude --settings`, or the contents of the file that it names.
    pub claude_settings: Vec<FileContents>,
    /// The rules of `claude --disallowedTools`.
    pub(super) claude_denies: Vec<String>,
    /// The values of `claude --mcp-config`.
    pub claude_mcp_configs: Vec<String>,
    pub codex_arguments: Vec<String>,
    /// The index in the command at which the preset's arguments take effect, if it is not 1.
    pub argument_index: Option<usize>,
    /// The command starts the agent through a program such as `npx`, which passes on the arguments after its name.
    pub has_package_runner: bool,
    /// The run has no broker, and so no sub-runs for the agent's tools.
    pub is_kernel_only: bool,
    /// In a sub-run: Codex's system and user files.
    pub(super) codex_files: Option<Vec<CodexConfigFile>>,
    /// In a sub-run: Codex's project files.
    pub project_files: Vec<FileContents>,
}

impl AgentInputs {
    /// The value of `codex --cd`, resolved against `cwd`.
    pub fn find_codex_directory(&self, cwd: &Path) -> Option<PathBuf> {
        let directory = find_option_values(&self.codex_arguments, &["-C", "--cd"], false).pop()?;
        Some(normalize_path(&cwd.join(directory)))
    }
}

/// The layers of Codex's configuration, from the lowest precedence to the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum CodexLayer {
    System,
    User,
    Project,
    Arguments,
    Managed,
    /// `requirements.toml`, which constrains the other layers.
    Requirements,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodexConfigFile {
    pub(super) layer: CodexLayer,
    pub(super) file: FileContents,
}

/// The values of the options called `names`, in the forms `--name VALUE`, `--name=VALUE` and `-nVALUE`.
/// A variadic option takes each word up to the next option.
pub(super) fn find_option_values<'a>(arguments: &'a [String], names: &[&str], is_variadic: bool) -> Vec<&'a str> {
    let mut values = Vec::new();
    let mut words = arguments.iter().map(String::as_str).take_while(|word| *word != "--").peekable();
    while let Some(word) = words.next() {
        let attached = names.iter().find_map(|name| {
            let rest = word.strip_prefix(name)?;
            rest.strip_prefix('=').or((name.len() == 2 && !rest.is_empty()).then_some(rest))
        });
        if names.contains(&word) {
            values.extend(words.next());
            values.extend(std::iter::from_fn(|| words.next_if(|next| is_variadic && !next.starts_with('-'))));
        } else {
            values.extend(attached);
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn option_values_are_found_in_every_form_before_the_terminator() {
        let arguments = Vec::from_iter("-c a b -cd --config=e --configure=f -- -c g".split(' ').map(String::from));
        assert_eq!(find_option_values(&arguments, &["-c", "--config"], false), ["a", "d", "e"]);
        assert_eq!(find_option_values(&arguments, &["-c", "--config"], true), ["a", "b", "d", "e"]);
    }
}
