//! Finds the policy files in subdirectories that a run from the working directory does not read.

use crate::analysis::project_files::list_project_files;
use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::dialect::Dialect;
use crate::config::policy_file::PROJECT_FILES;
use crate::config::run_config::RunConfig;
use crate::policy::RuleSource;

/// Deep enough for `packages/GROUP/NAME/sandrun.toml`.
const MAX_DEPTH: usize = 3;

pub(super) fn find_unread_policy_files(run_config: &RunConfig) -> Vec<Diagnostic> {
    let run_paths = run_config.run_paths();
    let paths =
        if run_paths.workspace_granted { list_project_files(&run_paths.workspace, MAX_DEPTH) } else { Vec::new() };
    let mut diagnostics = Vec::new();
    for path in paths {
        let file_type =
            PROJECT_FILES.iter().find(|(name, _, dialect)| *dialect == Dialect::Native && path.ends_with(name));
        // Under `--policy-from`, a file in an ancestor is replaced by the commit's.
        let is_read = path.parent().is_some_and(|directory| run_paths.cwd.starts_with(directory))
            || run_config.policy_files().iter().any(|file| file.path == path);
        if let Some((_, layer, _)) = file_type.filter(|_| !is_read) {
            let message = "it applies only to runs that start in its directory, or beneath it";
            let source = RuleSource::new(*layer, &run_paths.format_path(&path));
            diagnostics.push(Diagnostic::new(DiagnosticKind::Ignored, &source, message));
        }
    }
    diagnostics
}
