//! Follows the user's shell start-up files to the scripts that they load from a writable directory.

use super::collector::ReferenceCollector;
use super::scope::ShellScope;
use super::script_file::ScriptUsage;
use super::scripts::follow_script;
use super::tables::SCRIPTS;
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::path::Path;

pub(super) fn follow_startup_files(collector: &mut ReferenceCollector) {
    let home = &collector.run_paths().home;
    for path in SCRIPTS.startup_files.iter().map(|name| home.join(name)) {
        if may_load_writable_script(collector, &path) {
            follow_script(collector, &path, ScriptUsage::ShellOperand, &mut ShellScope::new(home));
        }
    }
}

/// A prefilter, because parsing every start-up file would slow each launch: `path` must resolve into a writable
/// directory, or its text must contain the workspace's name.
fn may_load_writable_script(collector: &mut ReferenceCollector, path: &Path) -> bool {
    let workspace_name = collector.run_paths().workspace.file_name().unwrap_or_default().to_string_lossy();
    collector.read_text(path).is_some_and(|text| {
        text.contains(&*workspace_name) || collector.is_beneath_writable_root(&canonicalize_existing_prefix(path))
    })
}
