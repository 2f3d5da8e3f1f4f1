//! Hardens a shell command line that runs outside the sandbox, during or after a run. The sandboxed command must not
//! control what it loads or where it writes.

use crate::config::environment::Environment;
use crate::config::shell_invocations::list_redirection_targets;
use crate::config::write_scope::WriteScope;
use crate::policy::command::shell_lexer::{SUBSTITUTION, split_words};
use crate::policy::variable::Reference;
use crate::policy::wildcard;
use crate::sys;
use crate::sys::paths::read_bounded_file;
use crate::sys::symlinks::resolve_with_aliases;
use crate::text::Escaped;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Replaces a part of a path that only the shell can determine. No file name contains NUL.
const PLACEHOLDER: &str = "\0";

#[derive(Debug, thiserror::Error)]
pub enum HostCommandError {
    #[error("the command may redirect to {}, through a symlink that a run could have created", Escaped(.0))]
    UntrustedSymlink(PathBuf),
    #[error("the command redirects into {}, which cannot be searched for a symlink that a run could have created", Escaped(.0))]
    UnreadableDirectory(PathBuf),
    #[error("cannot duplicate stderr: {0}")]
    DuplicateStderr(io::Error),
}

/// A command line for `/bin/sh`, with the environment and working directory in which it will run.
pub struct HostCommand<'a> {
    command_line: &'a OsStr,
    env: &'a Environment,
    cwd: &'a Path,
}

impl<'a> HostCommand<'a> {
    pub fn new(command_line: &'a OsStr, env: &'a Environment, cwd: &'a Path) -> Self {
        Self { command_line, env, cwd }
    }

    /// Lists the files that the command reads or writes, which the run must not modify.
    pub fn list_referenced_files(&self) -> Vec<PathBuf> {
        let targets = list_redirection_targets(&self.command_line.to_string_lossy(), self.cwd, self.env);
        let output_files = self.expand_output_paths(targets).filter(|path| !has_placeholder(path));
        self.list_input_files().into_iter().chain(output_files).collect()
    }

    /// Fails if a redirection could follow a symlink that a run has created, to a file that the run cannot write.
    pub fn check_redirections(&self, scope: WriteScope) -> Result<(), HostCommandError> {
        let command_line = self.command_line.to_string_lossy();
        let mut targets = list_redirection_targets(&command_line, self.cwd, self.env);
        // Quoted text is included too, because it may be a script for `eval` or `awk`.
        targets.extend(
            command_line.split('>').skip(1).filter_map(|text| split_at_metacharacters(text).next()).map(String::from),
        );
        for output_path in self.expand_output_paths(targets) {
            for path in list_matching_prefixes(&output_path, scope)? {
                if scope.has_untrusted_symlink(&path) && !scope.may_write(&resolve_with_aliases(&path).0) {
                    return Err(HostCommandError::UntrustedSymlink(path));
                }
            }
        }
        Ok(())
    }

    /// Returns `sh -c` with search paths that no run can write. Its stdin is a pipe, and its stdout is stderr.
    pub fn build_shell_command(&self, scope: WriteScope) -> Result<Command, HostCommandError> {
        self.check_redirections(scope)?;
        let mut env = self.env.clone();
        // Python's implicit search of the script's directory becomes a PYTHONPATH entry, which is filtered below.
        env.set("PYTHONPATH", self.build_python_path(scope));
        env.set("PYTHONSAFEPATH", "1");
        let env = env.filter_search_paths(|directory| !scope.is_writable_by_runs(directory));
        let stderr = io::stderr().as_fd().try_clone_to_owned().map_err(HostCommandError::DuplicateStderr)?;
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(self.command_line).env_clear().envs(env.iter());
        sys::unblock_signals(&mut command).stdin(Stdio::piped()).stdout(stderr);
        Ok(command)
    }

    fn build_python_path(&self, scope: WriteScope) -> OsString {
        let input_files = self.list_input_files().into_iter();
        let scripts = input_files.filter(|path| !scope.has_untrusted_symlink(path) && is_python_script(path));
        let script_directories = scripts.filter_map(|path| Some(path.canonicalize().ok()?.parent()?.to_path_buf()));
        let inherited_directories = std::env::split_paths(self.env.get("PYTHONPATH").unwrap_or_default());
        std::env::join_paths(script_directories.chain(inherited_directories)).unwrap_or_default()
    }

    /// Lists the existing files that any word could name, under any way of splitting the line and anywhere on PATH.
    fn list_input_files(&self) -> Vec<PathBuf> {
        let command_line = self.command_line.to_string_lossy();
        let fragments = split_at_metacharacters(&command_line).map(String::from);
        let words = fragments.chain(split_words(&command_line).unwrap_or_default()).chain([command_line.to_string()]);
        let search_path = std::env::split_paths(self.env.get("PATH").unwrap_or_default());
        let directories: Vec<_> =
            search_path.map(|directory| self.cwd.join(directory)).chain([self.cwd.into()]).collect();
        let paths = words.map(|word| self.expand_word(&word, ""));
        let candidates = paths.flat_map(|path| directories.iter().map(move |directory| directory.join(&path)));
        candidates.filter(|path| path.is_file() && !is_stream_path(path)).collect()
    }

    /// Expands redirection `targets` to file paths. Omits a target whose first component is entirely unknown.
    fn expand_output_paths(&self, targets: Vec<String>) -> impl Iterator<Item = PathBuf> {
        let paths =
            targets.into_iter().map(|target| self.expand_word(&target.replace(SUBSTITUTION, PLACEHOLDER), PLACEHOLDER));
        let absolute_paths = paths.filter(|path| !path.starts_with(PLACEHOLDER)).map(|path| self.cwd.join(path));
        absolute_paths.filter(|path| !path.is_dir() && !is_stream_path(path))
    }

    /// Expands a leading `~` and the variables in `word`. `fallback` replaces a variable that is unset or has a
    /// modifier, and a lone `$`, which is what splitting leaves of a command substitution.
    fn expand_word(&self, word: &str, fallback: &str) -> PathBuf {
        let word = word.strip_prefix("~/").map_or(word.into(), |suffix| format!("$HOME/{suffix}"));
        let mut path = OsString::new();
        let mut remainder = &*word;
        while let Some(index) = remainder.find('$') {
            let reference = Reference::parse_prefix(&remainder[index..]);
            let value = reference.as_ref().and_then(|reference| match reference.body {
                "PWD" => Some(self.cwd.as_os_str()),
                name => self.env.get(name),
            });
            path.extend([remainder[..index].as_ref(), value.unwrap_or(fallback.as_ref())]);
            remainder = &remainder[index + reference.map_or(1, |reference| reference.source.len())..];
        }
        path.push(remainder);
        path.into()
    }
}

/// Whether `path` is `/dev/stderr` or a similar symlink to an open file, which may have no path.
pub fn is_stream_path(path: &Path) -> bool {
    path.starts_with("/proc") || path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

/// Unlike the shell lexer, this ignores quoting, and so also finds the words of a nested script.
fn split_at_metacharacters(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |character: char| character.is_whitespace() || "\"'`;&|<>()=".contains(character);
    text.split(is_separator).filter(|fragment| !fragment.is_empty())
}

fn has_placeholder(path: impl AsRef<OsStr>) -> bool {
    path.as_ref().as_bytes().contains(&0)
}

/// Lists every prefix of `pattern`. A component with a placeholder expands to the existing entries that it matches.
fn list_matching_prefixes(pattern: &Path, scope: WriteScope) -> Result<Vec<PathBuf>, HostCommandError> {
    let mut prefixes = Vec::new();
    let mut current_paths = vec![PathBuf::new()];
    for component in pattern {
        let is_match =
            |name: &OsStr| wildcard::matches_pieces(component.as_bytes().split(|byte| *byte == 0), name.as_bytes());
        for directory in std::mem::take(&mut current_paths) {
            if !has_placeholder(component) {
                current_paths.push(directory.join(component));
            } else if let Ok(entries) = directory.read_dir() {
                current_paths
                    .extend(entries.flatten().filter(|entry| is_match(&entry.file_name())).map(|entry| entry.path()));
            } else if directory.is_dir() && scope.is_writable_by_runs(&directory) {
                return Err(HostCommandError::UnreadableDirectory(directory));
            }
        }
        prefixes.extend(current_paths.iter().cloned());
    }
    Ok(prefixes)
}

fn is_python_script(path: &Path) -> bool {
    if path.extension() == Some("py".as_ref()) {
        return true;
    }
    let contents = read_bounded_file(path).ok().flatten().unwrap_or_default();
    let first_line = contents.split(|byte| *byte == b'\n').next().unwrap_or_default();
    first_line.starts_with(b"#!") && memchr::memmem::find(first_line, b"python").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_that_only_the_shell_can_expand_becomes_the_fallback() {
        let env = Environment::from_iter([("HOME", "/home/user"), ("NAME", "value")]);
        let command = HostCommand::new("".as_ref(), &env, "/cwd".as_ref());
        for (word, expected) in [
            ("~/$NAME.${NAME}", "/home/user/value.value"),
            ("$PWD/file", "/cwd/file"),
            ("a-$UNSET-${NAME%e}", "a-*-*"),
            ("end-$", "end-*"),
        ] {
            assert_eq!(command.expand_word(word, "*"), Path::new(expected));
        }
    }
}
