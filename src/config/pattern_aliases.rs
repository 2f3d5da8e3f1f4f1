//! Extends path patterns to the targets of the symlinks that exist at launch.

use crate::policy::PathPattern;
use crate::sys::symlinks::SymlinkCache;
use std::path::Path;

/// Appends a copy of each pattern for every path that its root becomes while its symlinks are followed.
pub fn add_alias_patterns(symlinks: &mut SymlinkCache, patterns: &mut Vec<PathPattern>) {
    for index in 0..patterns.len() {
        for step in symlinks.trace_symlinks(&patterns[index].root) {
            // Users disable a dotfile by linking it to /dev/null, which must stay accessible.
            if step.rewritten_path != Path::new("/dev/null") {
                patterns.push(PathPattern { root: step.rewritten_path, ..patterns[index].clone() });
            }
        }
    }
}
