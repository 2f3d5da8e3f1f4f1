//! Keeps a workspace's journals within `undo.max_size` and `undo.max_age`.
//!
//! It runs at the end of a run that changed something, and only renames into `trash/`. The launcher has that removed.

use crate::config::run_paths::RunPaths;
use crate::policy::UndoSettings;
use crate::run_log::store::list_live_run_ids;
use crate::undo::blobs::REGENERABLE_DIRECTORY;
use crate::undo::checkpoint::remove_checkpoints_before;
use crate::undo::directories::create_store_directory;
use crate::undo::log::{Header, get_current_time};
use crate::undo::store::{StoredJournal, WorkspaceStore};
use serde::{Deserialize, Serialize};
use std::io;
use std::path::{Path, PathBuf};

const USAGE_FILE: &str = "usage.json";
const TRASH_DIRECTORY: &str = "trash";
const MAX_JOURNAL_COUNT: usize = 1000;
/// A scan leaves room for this many runs, so that the next ones need none.
const SPARE_JOURNAL_COUNT: usize = 100;
/// The totals omit killed runs and restores, and other workspaces expire too. So one run in this many scans anyway.
const SCAN_PERIOD: u64 = 64;
const NANOSECONDS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Serialize, Deserialize)]
struct Usage {
    byte_count: u64,
    journal_count: usize,
    /// The earliest time at which a run ended.
    oldest_time: u64,
}

impl Usage {
    const EMPTY: Self = Self { byte_count: 0, journal_count: 0, oldest_time: u64::MAX };

    fn add_journal(&mut self, header: &Header) {
        self.byte_count = self.byte_count.saturating_add(header.count_stored_bytes());
        self.journal_count += 1;
        self.oldest_time = self.oldest_time.min(get_retention_start(header));
    }
}

/// A restore renews a journal, because that then has what the restore replaced.
fn get_retention_start(header: &Header) -> u64 {
    header.end_time.max(header.last_change_time)
}

fn is_expired(time: u64, max_age_seconds: u64) -> bool {
    get_current_time().saturating_sub(time) > max_age_seconds.saturating_mul(NANOSECONDS_PER_SECOND)
}

/// Accounts for the run that has just ended with `header`, and evicts older ones. Returns the directories to remove.
pub fn evict_journals(run_paths: &RunPaths, settings: UndoSettings, header: &Header) -> io::Result<Vec<PathBuf>> {
    let store = WorkspaceStore::new(run_paths);
    let lock_file = store.open_lock_file()?;
    // A restore can hold it for long. The periodic scan then counts this run.
    if lock_file.try_lock().is_err() {
        return Ok(Vec::new());
    }
    let is_sampled = u64::from_str_radix(&run_paths.run_id, 16).is_ok_and(|number| number % SCAN_PERIOD == 1);
    if let Ok(Some(mut usage)) = store.read_json::<Usage>(USAGE_FILE) {
        usage.add_journal(header);
        let is_within_limits = usage.byte_count <= settings.max_size()
            && usage.journal_count <= MAX_JOURNAL_COUNT
            && !is_expired(usage.oldest_time, settings.max_age().as_secs());
        if is_within_limits && !is_sampled {
            return store.write_cache_json(USAGE_FILE, &usage).map(|()| Vec::new());
        }
    }
    let live_run_ids = list_live_run_ids(run_paths);
    let mut trash_directories = Vec::from_iter(enforce_limits(&store, Some(settings), &live_run_ids)?);
    for sibling in if is_sampled { store.list_siblings() } else { Vec::new() } {
        if let Ok(lock_file) = sibling.open_lock_file()
            && lock_file.try_lock().is_ok()
        {
            trash_directories.extend(enforce_limits(&sibling, None, &live_run_ids).unwrap_or_default());
        }
    }
    Ok(trash_directories)
}

/// Without `settings`, applies only the `max_age` that each run had. Returns the trash directory, if it exists.
fn enforce_limits(
    store: &WorkspaceStore,
    settings: Option<UndoSettings>,
    live_run_ids: &[String],
) -> io::Result<Option<PathBuf>> {
    let mut journals = store.list_journals();
    journals.reverse();
    let is_live = |journal: &StoredJournal| live_run_ids.contains(&journal.run_id);
    let count_bytes = |journals: &[StoredJournal]| {
        journals.iter().fold(0, |total: u64, journal| total.saturating_add(journal.header.count_stored_bytes()))
    };
    let mut evicted = Vec::from_iter(journals.extract_if(.., |journal| {
        let max_age_seconds = settings.map_or(journal.header.max_age_seconds, |settings| settings.max_age().as_secs());
        !is_live(journal) && is_expired(get_retention_start(&journal.header), max_age_seconds)
    }));
    let mut excess_bytes = count_bytes(&journals).saturating_sub(settings.map_or(u64::MAX, UndoSettings::max_size));
    for journal in journals.iter_mut().filter(|journal| !is_live(journal) && journal.header.regenerable_bytes > 0) {
        if excess_bytes == 0 {
            break;
        }
        let Some(mut log) = store.open_log(&journal.run_id)? else { continue };
        move_to_trash(store, &log.run_directory().join(REGENERABLE_DIRECTORY))?;
        excess_bytes = excess_bytes.saturating_sub(std::mem::take(&mut journal.header.regenerable_bytes));
        log.run_locked(|log| {
            log.header.regenerable_bytes = 0;
            log.write_header()
        })?;
    }
    let mut excess_count = journals.len().saturating_sub(MAX_JOURNAL_COUNT - SPARE_JOURNAL_COUNT);
    evicted.extend(journals.extract_if(.., |journal| {
        let is_evicted = !is_live(journal) && (excess_bytes > 0 || excess_count > 0);
        if is_evicted {
            excess_bytes = excess_bytes.saturating_sub(journal.header.count_stored_bytes());
            excess_count = excess_count.saturating_sub(1);
        }
        is_evicted
    }));
    if let Some(time) = evicted.iter().map(|journal| journal.header.get_last_active_time()).max() {
        remove_checkpoints_before(store, time);
    }
    for journal in &evicted {
        move_to_trash(store, &store.get_run_directory(&journal.run_id))?;
    }
    let mut usage = Usage::EMPTY;
    for journal in &journals {
        usage.add_journal(&journal.header);
    }
    store.write_cache_json(USAGE_FILE, &usage)?;
    Ok(Some(store.directory().join(TRASH_DIRECTORY)).filter(|trash| trash.exists()))
}

fn move_to_trash(store: &WorkspaceStore, path: &Path) -> io::Result<()> {
    let trash = store.directory().join(TRASH_DIRECTORY);
    create_store_directory(&trash)?;
    match std::fs::rename(path, trash.join(get_current_time().to_string())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
