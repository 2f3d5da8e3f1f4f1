//! Values that prove an authorization. Their constructors are private to `authorize`.

use crate::broker::authorize::overrides::Waiver;
use crate::policy::Rights;
use nix::errno::Errno;
use std::path::Path;

/// Proof that `rights` on `path` are allowed, approved or overridden.
#[derive(Clone, Copy, Debug)]
pub struct Permit<'a> {
    rights: Rights,
    path: &'a Path,
}

impl<'a> Permit<'a> {
    pub(super) fn new(rights: Rights, path: &'a Path) -> Self {
        Self { rights, path }
    }

    /// The permit to write `path`, whose decision `_waiver` overrides.
    pub(super) fn from_waiver(_waiver: Waiver, path: &'a Path) -> Self {
        Self::new(Rights::WRITE, path)
    }

    fn allows_write(self, path: &Path) -> bool {
        self.rights.contains(Rights::WRITE) && self.path.as_os_str() == path.as_os_str()
    }
}

/// A filesystem change that can name every path that it modifies.
pub trait AffectedPaths {
    fn list_affected_paths(&self) -> impl Iterator<Item = &Path>;
}

/// A change that has a write [`Permit`] for each affected path.
pub struct Authorized<T>(T);

impl<T> Authorized<T> {
    pub fn into_inner(self) -> T {
        self.0
    }
}

/// The only constructor of [`Authorized`]. Fails with EACCES unless `permits` cover every path that `mutation` affects.
pub fn authorize_mutation<T: AffectedPaths>(mutation: T, permits: &[Permit]) -> nix::Result<Authorized<T>> {
    let is_covered = mutation.list_affected_paths().all(|path| permits.iter().any(|permit| permit.allows_write(path)));
    if is_covered { Ok(Authorized(mutation)) } else { Err(Errno::EACCES) }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct MockRename;

    impl AffectedPaths for MockRename {
        fn list_affected_paths(&self) -> impl Iterator<Item = &Path> {
            ["/source", "/destination"].into_iter().map(Path::new)
        }
    }

    #[test]
    fn mutation_needs_a_write_permit_for_each_affected_path() {
        let source = Permit::new(Rights::FILE, "/source".as_ref());
        let is_authorized =
            |rights, path: &str| authorize_mutation(MockRename, &[source, Permit::new(rights, path.as_ref())]).is_ok();
        assert!(is_authorized(Rights::WRITE, "/destination"));
        assert!(!is_authorized(Rights::READ, "/destination"));
        assert!(!is_authorized(Rights::WRITE, "/other"));
    }
}
