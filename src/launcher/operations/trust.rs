//! `trust`: updates the workspace's trust file.

use super::context::{ProcessContext, require_outside_run};
use super::error::OperationError;
use crate::config::document_set::list_trust_entries;
use crate::config::trust::{self, TrustEntriesByFile};
use std::path::{Path, PathBuf};

/// Trusts the current entries of the workspace's policy files, and returns them by file.
pub fn trust_workspace(
    workspace: Option<&Path>,
    context: &ProcessContext,
) -> Result<TrustEntriesByFile, OperationError> {
    require_outside_run("`trust`")?;
    let run_paths = context.discover_run_paths(workspace)?;
    let entries = list_trust_entries(&run_paths, &context.env)?;
    trust::write_trust_file(&run_paths, entries.clone())?;
    Ok(entries)
}

/// Returns the path of the workspace.
pub fn revoke_workspace_trust(workspace: Option<&Path>, context: &ProcessContext) -> Result<PathBuf, OperationError> {
    require_outside_run("`trust`")?;
    let run_paths = context.discover_run_paths(workspace)?;
    trust::write_trust_file(&run_paths, TrustEntriesByFile::new())?;
    Ok(run_paths.workspace)
}
