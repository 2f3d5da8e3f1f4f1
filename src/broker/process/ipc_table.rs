//! Tracks the System V IPC objects that the run has created. They have no paths, so it may use no others.

use crate::sync::lock;
use crate::sys;
use crate::sys::IpcKind;
use libc::{IPC_CREAT, IPC_EXCL, IPC_PRIVATE};
use nix::errno::Errno;
use rustc_hash::FxHashSet;
use std::sync::Mutex;

/// Destroyed segments are pruned each time that `removed_segments` has grown by this many.
const PRUNE_INTERVAL: usize = 256;

#[derive(Default)]
pub struct IpcTable(Mutex<OwnedObjects>);

#[derive(Default)]
struct OwnedObjects {
    created_objects: FxHashSet<(IpcKind, i32)>,
    /// Shared memory after IPC_RMID. It can be attached until its last detach, and then its id can be reused.
    removed_segments: FxHashSet<i32>,
}

impl IpcTable {
    /// Performs `shmget`, `semget` or `msgget`. Fails with EACCES if `key` names an object from outside the run.
    pub(super) fn get_or_create_object(&self, kind: IpcKind, key: i32, size: u64, flags: i32) -> nix::Result<i32> {
        let mut objects = lock(&self.0);
        if key == IPC_PRIVATE || flags & IPC_CREAT != 0 {
            // IPC_EXCL reveals whether this call creates the object.
            match sys::get_ipc_object(kind, key, size, flags | IPC_EXCL) {
                Ok(id) => {
                    objects.created_objects.insert((kind, id));
                    return Ok(id);
                }
                Err(Errno::EEXIST) if flags & IPC_EXCL == 0 => {}
                Err(errno) => return Err(errno),
            }
        }
        let id = sys::get_ipc_object(kind, key, size, flags & !IPC_CREAT)?;
        if objects.created_objects.contains(&(kind, id)) { Ok(id) } else { Err(Errno::EACCES) }
    }

    /// Fails with EINVAL, as for a missing object, unless the run owns `id`. `is_removal` records an IPC_RMID.
    pub(super) fn authorize_use(&self, kind: IpcKind, id: i32, is_removal: bool) -> nix::Result<()> {
        let mut objects = lock(&self.0);
        let is_owned = objects.created_objects.contains(&(kind, id))
            || kind == IpcKind::SharedMemory && objects.removed_segments.contains(&id) && is_created_by_broker(id);
        if !is_owned {
            return Err(Errno::EINVAL);
        }
        if is_removal && objects.created_objects.remove(&(kind, id)) && kind == IpcKind::SharedMemory {
            if objects.removed_segments.len() % PRUNE_INTERVAL == PRUNE_INTERVAL - 1 {
                objects.removed_segments.retain(|segment_id| is_created_by_broker(*segment_id));
            }
            objects.removed_segments.insert(id);
        }
        Ok(())
    }

    /// Removes the objects that the run has left behind.
    pub fn remove_all_objects(&self) {
        for (kind, id) in lock(&self.0).created_objects.drain() {
            if let Err(errno) = sys::remove_ipc_object(kind, id) {
                log::debug!("cannot remove the System V object {kind:?} {id}: {errno}");
            }
        }
    }
}

fn is_created_by_broker(segment_id: i32) -> bool {
    sys::get_segment_creator_pid(segment_id) == Ok(std::process::id() as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_is_usable_only_through_the_table_that_created_it() {
        let table = IpcTable::default();
        let id = table.get_or_create_object(IpcKind::MessageQueue, IPC_PRIVATE, 0, 0o600).unwrap();
        let results = [&table, &IpcTable::default()].map(|table| table.authorize_use(IpcKind::MessageQueue, id, false));
        table.remove_all_objects();
        assert_eq!(results, [Ok(()), Err(Errno::EINVAL)]);
        assert_eq!(table.authorize_use(IpcKind::MessageQueue, id, false), Err(Errno::EINVAL));
    }
}
