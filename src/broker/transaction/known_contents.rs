//! The contents that the user has had or has approved at restricted paths. The launcher stores their digests.

use crate::broker::event_reporter::EventReporter;
use crate::broker::path::resolved::has_execute_bit;
use crate::broker::protection::contents::FileContents;
use crate::broker::tracee::Tracee;
use crate::broker::transaction::entry_state::Version;
use crate::protocol::messages::{BrokerMessage, ContentsDigest};
use crate::sync::lock;
use rustc_hash::FxHashSet;
use sha2::{Digest, Sha256};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

/// The interval at which a waiting worker checks that its tracee is alive.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct KnownContents {
    state: Mutex<QueryState>,
    reply_arrival: Condvar,
}

/// The launcher replies in the order of the queries.
#[derive(Default)]
struct QueryState {
    digests: FxHashSet<ContentsDigest>,
    query_count: u64,
    reply_count: u64,
}

fn compute_digest(path: &Path, version: &Version, is_removal: bool) -> ContentsDigest {
    let (kind, bytes) = match version {
        Version::Absent => (0, &[][..]),
        Version::Directory => (1, &[][..]),
        Version::Symlink(target) => (2, &**target),
        Version::File { bytes, is_executable } => (3 + u8::from(*is_executable), &**bytes),
    };
    let hasher = Sha256::new().chain_update(path.as_os_str().as_bytes()).chain_update([0, kind, is_removal.into()]);
    hasher.chain_update(bytes).finalize().into()
}

/// The digest of `version` at `path`. None if it has no contents.
pub(super) fn compute_contents_digest(path: &Path, version: &Version) -> Option<ContentsDigest> {
    let has_contents = match version {
        Version::Absent | Version::Directory => false,
        Version::File { bytes, .. } => !bytes.is_empty(),
        Version::Symlink(_) => true,
    };
    has_contents.then(|| compute_digest(path, version, false))
}

/// The digest that must be known for the change from `old` to `new`. Every path was absent once, so removing or
/// emptying a file is known only for the contents for which it was approved.
pub(super) fn compute_change_digest(path: &Path, old: &Version, new: &Version) -> ContentsDigest {
    compute_contents_digest(path, new).unwrap_or_else(|| {
        let digests = [compute_digest(path, old, true), compute_digest(path, new, true)];
        Sha256::digest(digests.as_flattened()).into()
    })
}

pub(super) fn store_digests(reporter: &EventReporter, digests: Vec<ContentsDigest>) {
    if !digests.is_empty() {
        reporter.send_message(&BrokerMessage::StoreKnownContents(digests));
    }
}

/// Call it before asking about a write to `path`, so that git can later restore the file without an approval.
pub fn store_current_contents(reporter: &EventReporter, path: &Path) {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        && let Ok(contents) = FileContents::read_path(path)
    {
        let version = Version::File { is_executable: has_execute_bit(contents.mode), bytes: contents.bytes };
        store_digests(reporter, compute_contents_digest(path, &version).into_iter().collect());
    }
}

impl KnownContents {
    /// Returns those of `digests` that are known. Blocks until the launcher replies or `tracee` dies.
    pub(super) fn find_known(
        &self,
        reporter: &EventReporter,
        tracee: &Tracee,
        mut digests: Vec<ContentsDigest>,
    ) -> FxHashSet<ContentsDigest> {
        if digests.is_empty() {
            return FxHashSet::default();
        }
        // Each query is counted before it is sent, so the reply to this one is among the first `query_number`.
        lock(&self.state).query_count += 1;
        reporter.send_message(&BrokerMessage::QueryKnownContents(digests.clone()));
        let mut state = lock(&self.state);
        let query_number = state.query_count;
        while state.reply_count < query_number && tracee.validate_notification().is_ok() {
            state = self.reply_arrival.wait_timeout(state, LIVENESS_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        digests.retain(|digest| state.digests.contains(digest));
        digests.into_iter().collect()
    }

    pub fn record_reply(&self, digests: Vec<ContentsDigest>) {
        let mut state = lock(&self.state);
        state.digests.extend(digests);
        state.reply_count += 1;
        self.reply_arrival.notify_all();
    }
}
