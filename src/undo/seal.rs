//! Records what each changed path is when a run or a restore ends, so that a later edit is detected as a conflict.

use crate::config::run_paths::RunPaths;
use crate::undo::directories::DirectoryCursor;
use crate::undo::file_state::FileState;
use crate::undo::git_files::compute_index_digest;
use crate::undo::history::{History, WalkOrder};
use crate::undo::log::{Header, JournalLog, START_OFFSET, get_current_time};
use crate::undo::record::Record;
use crate::undo::store::WorkspaceStore;
use std::io;

const BATCH_RECORD_COUNT: usize = 512;
/// `write` is not intercepted, so a run still changes a file for some time after its last intercepted syscall.
const WRITE_GRACE_NANOSECONDS: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum SealOccasion {
    /// The last process of the run has just exited.
    RunEnd,
    /// The run is live, or was killed before it was sealed.
    RestoreStart,
    /// Paths that the restore has not changed keep their earlier record.
    RestoreEnd,
}

/// For a file without an `Observe` record: whether it has changed since the run was last active.
pub fn has_changed_since_run(header: &Header, state: &FileState) -> bool {
    !header.is_sealed && !state.is_directory() && state.change_time > header.last_change_time + WRITE_GRACE_NANOSECONDS
}

/// `None` if the run has changed nothing.
pub fn seal_finished_run(run_paths: &RunPaths) -> io::Result<Option<JournalLog>> {
    let Some(mut log) = WorkspaceStore::new(run_paths).open_log(&run_paths.run_id)? else { return Ok(None) };
    crate::output::block_file_size_signal();
    seal_journal(&mut log, SealOccasion::RunEnd).map(|()| Some(log))
}

pub fn seal_journal(log: &mut JournalLog, occasion: SealOccasion) -> io::Result<()> {
    log.run_locked(|log| {
        if log.header.is_sealed && occasion != SealOccasion::RunEnd {
            return Ok(());
        }
        let history = History::load(log, START_OFFSET)?;
        append_observations(log, &history, occasion).inspect_err(|_| _ = log.discard_records())?;
        log.header.is_sealed = true;
        // A broker that is still running must record its next change to each file.
        log.header.epoch = log.header.epoch.wrapping_add(1);
        if occasion == SealOccasion::RunEnd {
            log.header.end_time = get_current_time();
        }
        log.commit_records()
    })
}

fn append_observations(log: &mut JournalLog, history: &History, occasion: SealOccasion) -> io::Result<()> {
    let cursor = DirectoryCursor::default();
    let mut records = Vec::new();
    history.walk_paths(WalkOrder::ParentsFirst, |objects| {
        let needs_record =
            |object: &_| occasion == SealOccasion::RunEnd || history.get_object(*object).observation_offset.is_none();
        let is_ancestor = history.is_untouched(objects) && history.is_directory(objects.current);
        if is_ancestor || objects.current.filter(needs_record).is_none() {
            return Ok(());
        }
        let Ok(state) = cursor.find_state(objects.path) else { return Ok(()) };
        records.push(Record::Observe {
            path: objects.path.into(),
            state,
            index_digest: state.and_then(|state| compute_index_digest(&cursor, objects.path, &state)),
            is_outdated: occasion == SealOccasion::RestoreStart
                && state.is_some_and(|state| has_changed_since_run(&history.header, &state)),
        });
        if records.len() == BATCH_RECORD_COUNT {
            log.append_records(&std::mem::take(&mut records))?;
            log.commit_records()?;
        }
        Ok(())
    })?;
    log.append_records(&records)
}
