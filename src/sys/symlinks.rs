//! Symlink resolution by path, for everything outside the broker. The broker resolves by descriptor, to avoid races.

use crate::sys::fs::read_link;
use crate::sys::paths::normalize_path;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

/// The kernel's `MAXSYMLINKS`.
const MAX_SYMLINK_COUNT: usize = 40;

/// Whether none of the existing components of `path` is a symlink.
pub fn has_no_symlinks(path: &Path) -> bool {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    matches!(openat2(AT_FDCWD, path, how), Ok(_) | Err(Errno::ENOENT))
}

/// Resolves the symlinks in the longest existing prefix of `path`, and appends the remaining components.
pub fn canonicalize_existing_prefix(path: &Path) -> PathBuf {
    if has_no_symlinks(path) {
        return normalize_path(path);
    }
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => canonicalize_existing_prefix(parent).join(name),
        _ => path.into(),
    })
}

/// One step of resolving a path.
pub struct SymlinkStep {
    pub symlink: PathBuf,
    /// The path with `symlink` replaced by its target.
    pub rewritten_path: PathBuf,
}

/// The result of looking up a normalized path, up to its first symlink.
#[derive(Clone)]
enum LookupResult {
    /// The path exists, and none of its components is a symlink.
    Exists,
    Missing,
    /// The target of the first symlink in the path.
    Symlink(PathBuf),
}

/// Caches one `readlink` result for each path, because the paths of a policy share most of their ancestors.
#[derive(Default)]
pub struct SymlinkCache(FxHashMap<OsString, LookupResult>);

impl SymlinkCache {
    pub fn with_capacity(path_count: usize) -> Self {
        Self(FxHashMap::with_capacity_and_hasher(path_count, FxBuildHasher))
    }

    /// Whether a component of the normalized `path` before its first symlink is missing or inaccessible.
    pub fn is_missing(&mut self, path: &Path) -> bool {
        matches!(self.look_up_path(path), LookupResult::Missing)
    }

    /// Whether the normalized `path` exists and has no symlink.
    pub fn exists_without_symlinks(&mut self, path: &Path) -> bool {
        matches!(self.look_up_path(path), LookupResult::Exists)
    }

    /// Follows the symlinks of the normalized `path` one at a time, and returns each step.
    pub fn trace_symlinks(&mut self, path: &Path) -> Vec<SymlinkStep> {
        let first_step = self.follow_first_symlink(path);
        let steps = std::iter::successors(first_step, |step| self.follow_first_symlink(&step.rewritten_path));
        steps.take(MAX_SYMLINK_COUNT).collect()
    }

    fn follow_first_symlink(&mut self, path: &Path) -> Option<SymlinkStep> {
        let LookupResult::Symlink(target) = self.look_up_path(path) else { return None };
        // Paths beneath a symlink are not cached, so the deepest cached ancestor is the symlink.
        let symlink = path.ancestors().find(|ancestor| self.0.contains_key(ancestor.as_os_str()))?;
        let mut resolved = symlink.parent()?.to_path_buf();
        for component in target.components() {
            resolved = match component {
                // `..` can be removed lexically only after the symlinks before it are resolved.
                Component::ParentDir => normalize_path(&canonicalize_existing_prefix(&resolved).join(component)),
                _ => resolved.join(component),
            };
        }
        let rewritten_path = normalize_path(&resolved.join(path.strip_prefix(symlink).ok()?));
        Some(SymlinkStep { symlink: symlink.into(), rewritten_path })
    }

    fn look_up_path(&mut self, path: &Path) -> LookupResult {
        if let Some(cached) = self.0.get(path.as_os_str()) {
            return cached.clone();
        }
        let bytes = path.as_os_str().as_bytes();
        // The kernel rejects a longer path, and the limit bounds the recursion depth.
        if bytes.len() > libc::PATH_MAX as usize {
            return LookupResult::Missing;
        }
        // `path` is normalized, so this equals `Path::parent` without parsing the components.
        let last_separator = memchr::memrchr(b'/', bytes).filter(|_| bytes.len() > 1);
        let parent = last_separator.map(|index| Path::new(OsStr::from_bytes(&bytes[..index.max(1)])));
        let result = match parent.map(|parent| self.look_up_path(parent)) {
            None => LookupResult::Exists,
            Some(LookupResult::Exists) => match read_link(AT_FDCWD, path) {
                Ok(target) => LookupResult::Symlink(OsString::from_vec(target).into()),
                Err(Errno::EINVAL) => LookupResult::Exists,
                Err(_) => LookupResult::Missing,
            },
            Some(ancestor_result) => return ancestor_result,
        };
        self.0.insert(path.into(), result.clone());
        result
    }
}

/// Returns each symlink that resolving `path` follows.
pub fn list_traversed_symlinks(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    SymlinkCache::default().trace_symlinks(&normalize_path(path)).into_iter().map(|step| step.symlink)
}

/// Returns `path` with its symlinks resolved, and each intermediate path that contained a symlink.
pub fn resolve_with_aliases(path: &Path) -> (PathBuf, Vec<PathBuf>) {
    let mut symlinks = SymlinkCache::default();
    let mut resolved = PathBuf::new();
    let mut aliases = Vec::new();
    let mut components = path.components();
    while let Some(component) = components.next() {
        resolved = normalize_path(&resolved.join(component));
        if resolved.as_os_str().len() > libc::PATH_MAX as usize {
            return (normalize_path(&resolved.join(components.as_path())), aliases);
        }
        for step in symlinks.trace_symlinks(&resolved) {
            aliases.push(normalize_path(&resolved.join(components.as_path())));
            resolved = step.rewritten_path;
        }
    }
    (resolved, aliases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonicalization_resolves_symlinks_before_a_missing_component() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        std::fs::create_dir(root.join("target")).unwrap();
        std::os::unix::fs::symlink("target", root.join("symlink")).unwrap();
        assert!(has_no_symlinks(&root.join("target/missing")) && !has_no_symlinks(&root.join("symlink/missing")));
        assert_eq!(canonicalize_existing_prefix(&root.join("symlink/a/b")), root.join("target/a/b"));
        assert_eq!(canonicalize_existing_prefix(&root.join("./missing/../a")), root.join("a"));
    }

    #[test]
    fn trace_reports_each_symlink_and_terminates_on_a_loop() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        for (target, name) in [("a/b", "inner"), ("inner/../c", "outer"), ("loop", "loop")] {
            std::os::unix::fs::symlink(target, root.join(name)).unwrap();
        }
        let path = root.join("outer/file");
        assert_eq!(resolve_with_aliases(&path), (root.join("a/c/file"), vec![path]));
        assert!(list_traversed_symlinks(&root.join("inner/file")).eq([root.join("inner")]));
        assert_eq!(SymlinkCache::default().trace_symlinks(&root.join("loop")).len(), MAX_SYMLINK_COUNT);
    }
}
