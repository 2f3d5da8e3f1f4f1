//! Fixtures for the unit tests of the loader.

use super::run_paths::RunPaths;
use std::path::Path;

/// Returns the paths of a run in `root/home/project`, without creating them.
pub(super) fn create_run_paths(root: &Path) -> RunPaths {
    let workspace = root.join("home/project");
    RunPaths {
        cwd: workspace.clone(),
        outermost_repository: workspace.clone(),
        workspace,
        home: root.join("home"),
        workspace_granted: true,
        config: root.join("home/.config"),
        state: root.join("state"),
        runtime: root.join("runtime"),
        cache: root.join("caches/project"),
        tmp: root.join("tmp"),
        run_id: "0000000000".into(),
        tool_variables: Default::default(),
    }
}
