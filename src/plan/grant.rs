//! Landlock grants as plain data.

use crate::policy::{Rights, is_beneath};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// A set of Landlock rights. The variant names are printed by `check --json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GrantAccess {
    /// Read and execute.
    Read,
    /// Read, execute and modify.
    Write,
    /// Only create and remove directories.
    Directories,
    /// Connect to Unix sockets that were bound outside the domain.
    Connect,
}

/// The `Access` that each policy right needs, in the order in which a rule's rights are tried.
pub(super) const REQUIRED_ACCESS: [(Rights, GrantAccess); 3] =
    [(Rights::CONNECT, GrantAccess::Connect), (Rights::WRITE, GrantAccess::Write), (Rights::READ, GrantAccess::Read)];

impl GrantAccess {
    /// Returns the access that `right` needs. A combination of rights maps to `Read`.
    pub(super) fn from_right(right: Rights) -> Self {
        REQUIRED_ACCESS.iter().find(|(candidate, _)| *candidate == right).map_or(Self::Read, |(_, access)| *access)
    }

    pub(super) fn includes_access(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Write, Self::Read)
    }
}

/// Landlock rights on a directory tree, or on one file or device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LandlockGrant {
    #[serde(with = "crate::text::raw_path")]
    pub path: PathBuf,
    pub access: GrantAccess,
}

impl LandlockGrant {
    pub(super) fn covers_path(&self, path: &Path, access: GrantAccess) -> bool {
        self.access.includes_access(access) && is_beneath(path, &self.path)
    }
}

/// The grants of the two Landlock domains of one policy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DomainGrants {
    /// The broker's domain: everything that the policy could allow, including by approval.
    pub outer: Vec<LandlockGrant>,
    /// The command's domain.
    pub inner: Vec<LandlockGrant>,
    /// The paths in `inner` that a checkout or a build may replace, which leaves their grants on the old inode.
    /// Only compilation reads it.
    #[serde(skip)]
    pub(super) replaceable: Vec<PathBuf>,
    /// The paths in `inner` that hold the user's own files: the workspace, and the roots of configured rules. serde
    /// rejects a `PathBuf` that is not UTF-8.
    pub(super) user_roots: Vec<OsString>,
}

impl DomainGrants {
    pub(super) fn has_inner_grant(&self, path: &Path, access: GrantAccess) -> bool {
        self.inner.iter().any(|grant| grant.covers_path(path, access))
    }

    /// Removes each grant that another grant of the same domain covers.
    pub(super) fn remove_redundant_grants(&mut self) {
        for grants in [&mut self.outer, &mut self.inner] {
            // This order puts a grant before every grant that it covers.
            grants.sort_by_key(|grant| (grant.path.as_os_str().len(), Reverse(grant.access)));
            let mut retained: Vec<LandlockGrant> = Vec::with_capacity(grants.len());
            for grant in grants.drain(..) {
                if !retained.iter().any(|wider| wider.covers_path(&grant.path, grant.access)) {
                    retained.push(grant);
                }
            }
            *grants = retained;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_grants(entries: &[(&str, GrantAccess)]) -> Vec<LandlockGrant> {
        entries.iter().map(|&(path, access)| LandlockGrant { path: path.into(), access }).collect()
    }

    #[test]
    fn only_grants_covered_by_path_and_access_are_removed() {
        use GrantAccess::{Connect, Read, Write};
        let outer = build_grants(&[
            ("/a/b/c", Read),
            ("/a/b", Read),
            ("/a/b", Write),
            ("/a/b/sock", Connect),
            ("/a/bc", Write),
            ("/a", Read),
        ]);
        let mut domains = DomainGrants { outer, ..DomainGrants::default() };
        domains.remove_redundant_grants();
        let expected = build_grants(&[("/a", Read), ("/a/b", Write), ("/a/bc", Write), ("/a/b/sock", Connect)]);
        assert_eq!(domains.outer, expected);
    }
}
