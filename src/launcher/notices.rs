//! The lines that a launch prints once for each workspace.

use crate::config::ecosystems::served_files::find_missing_script_set;
use crate::config::run_config::RunConfig;
use crate::config::run_paths::{RunPaths, compute_workspace_key};
use crate::policy::command::invocation::is_shell_name;
use crate::sys;
use crate::text::escape;
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

/// In the state directory: one empty file for each notice that was printed. The suffix is the format's version.
const MARKER_DIRECTORY: &str = "withheld-1";

/// Returns the line that names the withheld variables, unless an earlier launch has printed the same names.
pub(super) fn take_withheld_notice(run_config: &RunConfig) -> Option<String> {
    let run_paths = run_config.run_paths();
    // The proxy uses its variables on the command's behalf, so no program fails for lack of them.
    let missing_names = run_config.withheld_names().iter().filter(|name| !run_config.is_served_by_proxy(name));
    let mut names: Vec<_> = missing_names.map(escape).collect();
    names.sort_unstable();
    names.dedup();
    let first_name = names.first()?;
    let name_list = names.join(", ");
    mark_as_printed(run_paths, &name_list)
        .then(|| format!("variables withheld from the command: {name_list}; see `sandrun why env {first_name}`"))
}

/// Returns the line that suggests the rule set for start-up files, if `command` is a shell without a script.
pub(super) fn take_shell_notice(run_config: &RunConfig, command: &[OsString]) -> Option<String> {
    let (program, arguments) = command.split_first()?;
    let is_option = |argument: &OsString| argument.as_encoded_bytes().starts_with(b"-");
    if !is_shell_name(Path::new(program).file_name()?.to_str()?) || !arguments.iter().all(is_option) {
        return None;
    }
    let rule_set = find_missing_script_set(run_config.policy(), run_config.run_paths())?;
    let notice = format!(
        "the shell cannot read your start-up files; include = [\"{rule_set}\"] serves them without credentials"
    );
    mark_as_printed(run_config.run_paths(), &notice).then_some(notice)
}

/// Returns false if an earlier launch in the workspace has marked `key`.
fn mark_as_printed(run_paths: &RunPaths, key: &str) -> bool {
    let directory = run_paths.state.join(MARKER_DIRECTORY);
    let marker_name =
        format!("{}-{}", compute_workspace_key(&run_paths.workspace), compute_workspace_key(key.as_ref()));
    let marker_path = directory.join(marker_name);
    if marker_path.exists() {
        return false;
    }
    let create_result = sys::create_private_directory(&run_paths.state)
        .and_then(|()| sys::create_private_directory(&directory))
        .and_then(|()| File::create_new(&marker_path));
    !create_result.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
}
