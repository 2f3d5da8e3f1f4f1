//! Estimates whether a run created a path, which is an input of `Policy::decide_path` in shared directories such as
//! `/tmp`. Only the broker knows the exact answer, from the inodes that it created.

use crate::config::run_paths::SHARED_DIRECTORIES;
use crate::config::temp_entry_store::TempEntryStore;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Clone, Copy)]
pub enum OwnershipEstimate<'a> {
    /// For a run that has not started (`sandrun why`): the entry directly below the shared directory does not exist, or
    /// is in the store. Inside a run the store is unreadable, so this misses the entries that exist.
    MissingOrStored(Option<&'a TempEntryStore>),
    /// For a run in progress (`sandrun hook`): the path is missing, or belongs to the effective user. This includes
    /// that user's files from other programs, which the broker denies.
    MissingOrSameUser,
}

impl OwnershipEstimate<'_> {
    pub fn is_created_by_run(self, path: &Path) -> bool {
        match self {
            Self::MissingOrStored(store) => {
                let is_shared = |parent: &Path| SHARED_DIRECTORIES.iter().any(|directory| parent == *directory);
                let is_owned = |entry: &Path| {
                    let metadata = entry.symlink_metadata().ok();
                    metadata.is_none_or(|metadata| store.is_some_and(|store| store.contains_entry(entry, &metadata)))
                };
                path.ancestors().any(|entry| entry.parent().is_some_and(is_shared) && is_owned(entry))
            }
            Self::MissingOrSameUser => {
                path.symlink_metadata().ok().is_none_or(|metadata| metadata.uid() == nix::unistd::geteuid().as_raw())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::OwnershipEstimate::*;

    #[test]
    fn the_estimates_differ_for_the_users_existing_entry() {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let path = directory.path().join("new");
        assert!(!MissingOrStored(None).is_created_by_run(&path));
        assert!(MissingOrSameUser.is_created_by_run(directory.path()));
        drop(directory);
        assert!(MissingOrStored(None).is_created_by_run(&path));
    }
}
