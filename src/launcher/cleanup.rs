//! Removes what earlier runs have left in the state and runtime directories.

use crate::config::run_paths::RunPaths;
use crate::launcher::control::socket::remove_control_socket;
use crate::run_log::store::{prune_logs, recover_lost_logs};
use crate::sys::remove_tree::remove_tree;

/// Listing the archived logs costs more than a launch, so only one launch in this many prunes them.
const PRUNE_PERIOD: u64 = 64;

/// Ends the log, and removes the control socket and the TMPDIR, of each run whose launcher was killed.
pub fn clean_up_lost_runs(run_paths: &RunPaths) {
    recover_lost_logs(run_paths, |run_id, temp_directory| {
        remove_control_socket(run_paths, run_id);
        if let Some(path) = temp_directory.filter(|path| path.ends_with(format!("sandrun-{run_id}"))) {
            remove_tree(path);
        }
    });
}

/// Samples the launches by their run id, which is random.
pub(super) fn is_pruning_due(run_paths: &RunPaths) -> bool {
    u64::from_str_radix(&run_paths.run_id, 16).is_ok_and(|number| number.is_multiple_of(PRUNE_PERIOD))
}

pub(super) fn prune_logs_periodically(run_paths: &RunPaths) {
    if is_pruning_due(run_paths) {
        prune_logs(run_paths);
    }
}
