//! Finds the programs to which symlinks on `PATH` lead, and the libraries that are installed with them.

use super::ecosystems::table::ECOSYSTEMS;
use super::merge::RuleMerger;
use super::programs::{LIBRARY_NAMES, is_executable_file};
use crate::policy::normalize_path;
use std::path::{Path, PathBuf};

/// A package manager owns these directories. They have thousands of symlinks, whose targets `base.toml` grants.
const PACKAGED_DIRECTORIES: [&str; 8] =
    ["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix", "/gnu", "/snap", "/home/linuxbrew"];
/// `base.toml` grants these in full.
const GRANTED_DIRECTORIES: [&str; 3] = ["/usr", "/opt", "/etc/alternatives"];

fn is_packaged(path: &Path) -> bool {
    PACKAGED_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

/// Appends to `paths` each program outside its `PATH` directory that a symlink there resolves to, with its libraries.
/// A program that is named in `distributions` gets further paths, whether or not it is a symlink.
pub(super) fn add_linked_programs(merger: &mut RuleMerger, paths: &mut Vec<PathBuf>) {
    let run_paths = merger.run_paths();
    let search_path = std::env::split_paths(merger.env().get("PATH").unwrap_or_default());
    let mut directories = Vec::new();
    for directory in search_path.filter(|path| path.is_absolute() && !is_packaged(path)) {
        let Some(directory) = resolve_trusted_path(merger, normalize_path(&directory)) else { continue };
        if !is_packaged(&directory) && !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    for directory in &directories {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name();
            let mut distributions = ECOSYSTEMS.iter().flat_map(|ecosystem| ecosystem.distributions);
            let extra_names = distributions.find(|(program, _)| name == *program).map_or(&[][..], |(_, names)| names);
            let is_symlink = entry.file_type().is_ok_and(|file_type| file_type.is_symlink());
            if extra_names.is_empty() && !(is_symlink && leads_elsewhere(&entry.path(), directory)) {
                continue;
            }
            let Some(program) = resolve_trusted_path(merger, entry.path()).filter(|path| is_executable_file(path))
            else {
                continue;
            };
            let prefix = program.parent().filter(|parent| parent.ends_with("bin")).and_then(Path::parent);
            if let Some(prefix) = prefix.filter(|prefix| !run_paths.home.starts_with(prefix)) {
                let libraries = LIBRARY_NAMES.iter().chain(extra_names).map(|name| prefix.join(name));
                paths.extend(Vec::from_iter(libraries.filter(|library| !paths.contains(library))));
            }
            paths.push(program);
        }
    }
}

/// Most symlinks lead to a sibling in `directory` or into a system directory, which one `readlink` shows.
fn leads_elsewhere(symlink: &Path, directory: &Path) -> bool {
    symlink.read_link().map(|target| normalize_path(&directory.join(target))).is_ok_and(|target| {
        target.parent() != Some(directory) && !GRANTED_DIRECTORIES.iter().any(|root| target.starts_with(root))
    })
}

/// Returns `path` without symlinks. `None` if it is missing, or if a run could have created one of the symlinks.
fn resolve_trusted_path(merger: &mut RuleMerger, mut path: PathBuf) -> Option<PathBuf> {
    let run_paths = merger.run_paths();
    for step in merger.symlinks_mut().trace_symlinks(&path) {
        if run_paths.is_untrusted_location(&step.symlink) {
            return None;
        }
        path = step.rewritten_path;
    }
    merger.symlinks_mut().exists_without_symlinks(&path).then_some(path)
}
