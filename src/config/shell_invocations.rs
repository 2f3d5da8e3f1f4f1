//! The invocations of a shell script, with each program looked up on `PATH`.

use crate::config::environment::Environment;
use crate::config::programs::find_program;
use crate::policy::Invocation;
use crate::policy::command::invocation::list_script_invocations;
use crate::policy::command::shell_lexer::list_output_targets;
use crate::sys::symlinks::resolve_with_aliases;
use std::path::Path;

/// `script` itself, and then each simple command in it. Relative program paths are resolved against `cwd`.
pub fn list_invocations(script: &str, cwd: &Path, env: &Environment) -> Vec<Invocation> {
    list_script_invocations(script, |program| match find_program(program.as_ref(), cwd, env) {
        Some(path) => vec![resolve_with_aliases(&path).0, path],
        None => Vec::new(),
    })
}

/// The targets of the output redirections in `script`, and in the scripts that it passes to other shells.
pub fn list_redirection_targets(script: &str, cwd: &Path, env: &Environment) -> Vec<String> {
    let invocations = list_invocations(script, cwd, env);
    invocations.iter().flat_map(Invocation::scripts).flat_map(|script| list_output_targets(script)).collect()
}
