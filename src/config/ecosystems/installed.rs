//! Finds the `installed` paths that exist. A program runs only from a tree that Landlock granted at launch, so this
//! cannot wait for the first access.

use super::table::ECOSYSTEMS;
use super::templates::TemplateExpander;
use crate::config::builtin::BuiltInFile;
use crate::config::merge::RuleMerger;
use crate::config::run_paths::RunPaths;
use crate::policy::path::pattern::split_components;
use crate::policy::{PathPattern, wildcard};
use crate::sys::symlinks::canonicalize_existing_prefix;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A directory with more entries is not listed, because a lookup of each path costs less.
const MAX_LISTED_ENTRIES: usize = 256;

#[derive(Default)]
pub(in crate::config) struct InstalledTools {
    pub paths: Vec<PathBuf>,
    /// The configuration files within `paths`.
    pub redacted: Vec<PathPattern>,
}

/// A directory in which most tools keep their files. One listing rules out every tool that is absent.
struct SharedDirectory {
    path: PathBuf,
    /// The hashes of the entry names. `None` if the listing is incomplete.
    name_hashes: Option<FxHashSet<u64>>,
}

impl SharedDirectory {
    fn new(path: PathBuf) -> Self {
        let name_hashes = match nix::dir::Dir::open(&path, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()) {
            Ok(directory) => directory
                .into_iter()
                .enumerate()
                .map(|(index, entry)| {
                    let entry = entry.ok().filter(|_| index < MAX_LISTED_ENTRIES)?;
                    Some(FxBuildHasher.hash_one(entry.file_name().to_bytes()))
                })
                .collect(),
            Err(errno) => (errno == nix::Error::ENOENT).then(FxHashSet::default),
        };
        Self { path, name_hashes }
    }

    /// Whether the listing proves that `path` does not exist.
    fn rules_out(&self, path: &Path) -> bool {
        let suffix = path.as_os_str().as_bytes().strip_prefix(self.path.as_os_str().as_bytes());
        let suffix = suffix.filter(|suffix| suffix.starts_with(b"/")).map(std::ffi::OsStr::from_bytes);
        let name = suffix.and_then(|suffix| split_components(suffix.as_ref()).next());
        name.zip(self.name_hashes.as_ref())
            .is_some_and(|(name, hashes)| !hashes.contains(&FxBuildHasher.hash_one(name)))
    }
}

fn list_shared_directories(run_paths: &RunPaths) -> Vec<SharedDirectory> {
    let mut directories = vec![SharedDirectory::new(run_paths.home.clone())];
    for name in ["XDG_DATA_HOME", "XDG_CACHE_HOME"] {
        let path = run_paths.resolve_directory_variable(name, &run_paths.tool_variables);
        let path = path.filter(|path| !directories[0].rules_out(path));
        directories.extend(path.map(SharedDirectory::new));
    }
    directories
}

pub(in crate::config) fn find_installed_tools(merger: &mut RuleMerger, rule_sets: &[&BuiltInFile]) -> InstalledTools {
    let run_paths = merger.run_paths();
    let shared_directories = list_shared_directories(run_paths);
    let mut tools = InstalledTools::default();
    for ecosystem in ECOSYSTEMS {
        if !ecosystem.rule_set.is_empty() && rule_sets.iter().all(|rule_set| rule_set.name != ecosystem.rule_set) {
            continue;
        }
        let expander = TemplateExpander { ecosystem, run_paths };
        for template in ecosystem.installed {
            let (template, name_pattern) = match template.rsplit_once('/') {
                Some((directory, name)) if name.contains('*') => (directory, Some(name)),
                _ => (*template, None),
            };
            let Some(path) = expander.expand_path(template) else { continue };
            if shared_directories.iter().any(|directory| directory.rules_out(&path))
                || merger.symlinks_mut().is_missing(&path)
            {
                continue;
            }
            if let Some(pattern) = name_pattern {
                let entries = path.read_dir().into_iter().flatten().flatten();
                let matches = entries.filter(|entry| wildcard::matches(pattern, entry.file_name().as_bytes()));
                tools.paths.extend(matches.map(|entry| entry.path()));
                continue;
            }
            tools.redacted.extend(
                ecosystem
                    .redacted
                    .iter()
                    .filter_map(|pattern| PathPattern::parse(&canonicalize_existing_prefix(&path), pattern).ok()),
            );
            tools.paths.push(path);
        }
    }
    tools
}
