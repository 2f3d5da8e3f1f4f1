//! Which paths a repository or a sandboxed process can influence under a given policy.

use super::run_paths::{PROBE_NAME, RunPaths};
use crate::policy::{PathRequest, Policy, Request, Rights, Verdict};
use crate::sys::symlinks::{canonicalize_existing_prefix, list_traversed_symlinks};
use std::path::Path;

/// Extends the checks of [`RunPaths`] with the paths that `policy` allows writing. The launcher uses it before it
/// executes or opens a path outside the sandbox.
#[derive(Clone, Copy)]
pub struct WriteScope<'a> {
    policy: &'a Policy,
    run_paths: &'a RunPaths,
}

impl<'a> WriteScope<'a> {
    pub fn new(policy: &'a Policy, run_paths: &'a RunPaths) -> Self {
        Self { policy, run_paths }
    }

    /// Whether a run can write `path` without approval.
    pub fn may_write(&self, path: &Path) -> bool {
        self.policy.decide(Request::Path(PathRequest::new(Rights::WRITE, path, false))).verdict == Verdict::Allow
    }

    /// Whether resolving `path` follows a symlink that a repository or a run could have created.
    pub fn has_untrusted_symlink(&self, path: &Path) -> bool {
        list_traversed_symlinks(path)
            .any(|symlink| self.run_paths.is_untrusted_location(&symlink) || self.may_write(&symlink))
    }

    /// Whether a repository or a run controls what `path` resolves to, or the contents of that file or directory.
    pub fn is_writable_by_runs(&self, path: &Path) -> bool {
        self.run_paths.is_writable_by_runs(path)
            || self.has_untrusted_symlink(path)
            || self.may_write(&canonicalize_existing_prefix(path).join(PROBE_NAME))
    }
}
