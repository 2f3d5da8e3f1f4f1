//! System V IPC syscalls.

use nix::errno::Errno;
use std::mem::MaybeUninit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpcKind {
    SharedMemory,
    Semaphores,
    MessageQueue,
}

/// Calls `shmget`, `semget` or `msgget`. `size` counts bytes or semaphores, and is ignored for a message queue.
pub fn get_ipc_object(kind: IpcKind, key: i32, size: u64, flags: i32) -> nix::Result<i32> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe {
        match kind {
            IpcKind::SharedMemory => libc::shmget(key, size as usize, flags),
            IpcKind::Semaphores => libc::semget(key, size as i32, flags),
            IpcKind::MessageQueue => libc::msgget(key, flags),
        }
    })
}

/// Returns `shm_cpid` of the shared memory segment `id`.
pub fn get_segment_creator_pid(id: i32) -> nix::Result<i32> {
    let mut status = MaybeUninit::<libc::shmid_ds>::uninit();
    // SAFETY: IPC_STAT writes one `shmid_ds` to `status`, which is read only on success.
    unsafe {
        Errno::result(libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()))?;
        Ok(status.assume_init().shm_cpid)
    }
}

pub fn remove_ipc_object(kind: IpcKind, id: i32) -> nix::Result<()> {
    // SAFETY: IPC_RMID uses no buffer.
    Errno::result(unsafe {
        match kind {
            IpcKind::SharedMemory => libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()),
            IpcKind::Semaphores => libc::semctl(id, 0, libc::IPC_RMID),
            IpcKind::MessageQueue => libc::msgctl(id, libc::IPC_RMID, std::ptr::null_mut()),
        }
    })
    .map(drop)
}
