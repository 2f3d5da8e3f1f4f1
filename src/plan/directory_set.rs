//! A set of directories with an allocation-free ancestor lookup, for the path of every intercepted read.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct DirectorySet {
    /// Sorted, each with a trailing slash, and none a prefix of another.
    prefixes: Vec<Vec<u8>>,
}

impl<'a> FromIterator<&'a Path> for DirectorySet {
    fn from_iter<T: IntoIterator<Item = &'a Path>>(directories: T) -> Self {
        let build_prefix = |directory: &Path| match directory.as_os_str().as_bytes() {
            b"/" => b"/".to_vec(),
            bytes => [bytes, b"/"].concat(),
        };
        let mut prefixes: Vec<_> = directories.into_iter().map(build_prefix).collect();
        prefixes.sort_unstable();
        prefixes.dedup_by(|descendant, ancestor| descendant.starts_with(ancestor));
        Self { prefixes }
    }
}

impl DirectorySet {
    /// Whether the set contains a proper ancestor of `path`.
    pub(super) fn contains_ancestor(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        // In a prefix-free sorted list, only the last entry that is not greater than `path` can be its prefix.
        let end = self.prefixes.partition_point(|prefix| prefix.as_slice() <= path);
        path != b"/" && self.prefixes[..end].last().is_some_and(|prefix| path.starts_with(prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::path::PathBuf;

    #[test]
    fn lookup_agrees_with_a_linear_search() {
        // `-` and `.` sort before `/`, and `0` after it.
        const COMPONENTS: [&str; 5] = ["a", "a-", "a.b", "a0", "b"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut generate_path = |min_depth: usize| {
            let mut path = PathBuf::from("/");
            for _ in 0..random.usize(min_depth..4) {
                path.push(COMPONENTS[random.usize(..COMPONENTS.len())]);
            }
            path
        };
        for round in 0..300 {
            let directories: Vec<_> = (0..round % 10).map(|_| generate_path(usize::from(round % 7 != 0))).collect();
            let set: DirectorySet = directories.iter().map(PathBuf::as_path).collect();
            for path in (0..30).map(|_| generate_path(0)) {
                let expected = directories.iter().any(|directory| path != *directory && path.starts_with(directory));
                assert_eq!(set.contains_ancestor(&path), expected, "{path:?} in {directories:?}");
            }
        }
    }
}
