//! The System V IPC syscalls.

use crate::broker::context::SyscallContext;
use crate::broker::process::ipc_table::IpcTable;
use crate::broker::reply::{ContinueReason, HandlerResult, Reply};
use crate::sys::IpcKind;
use nix::errno::Errno;

/// Clears IPC_64 from a `*ctl` command.
const COMMAND_MASK: i32 = 0xff;

/// Handles `shmget`, `semget` and `msgget`.
pub fn handle_ipc_get(context: &SyscallContext, table: &IpcTable, kind: IpcKind) -> HandlerResult {
    let tracee = context.tracee();
    // `msgget` has no size argument.
    let flags = tracee.get_int_argument(if kind == IpcKind::MessageQueue { 1 } else { 2 });
    let id = table.get_or_create_object(kind, tracee.get_int_argument(0), tracee.get_argument(1), flags)?;
    Ok(Reply::Value(id.into()))
}

/// Handles the syscalls whose first argument is an object id.
pub fn handle_ipc_use(context: &SyscallContext, table: &IpcTable, kind: IpcKind) -> HandlerResult {
    let tracee = context.tracee();
    let command = match tracee.syscall_number() {
        libc::SYS_shmctl | libc::SYS_msgctl => Some(tracee.get_int_argument(1) & COMMAND_MASK),
        libc::SYS_semctl => Some(tracee.get_int_argument(2) & COMMAND_MASK),
        _ => None,
    };
    if command.is_some_and(|command| is_indexed_command(kind, command)) {
        return Err(Errno::EINVAL.into());
    }
    table.authorize_use(kind, tracee.get_int_argument(0), command == Some(libc::IPC_RMID))?;
    Ok(Reply::continue_syscall(ContinueReason::RegistersOnly))
}

/// Whether `command` takes an index into the system's table of objects instead of an id.
fn is_indexed_command(kind: IpcKind, command: i32) -> bool {
    const SHM_STAT: i32 = 13;
    const SHM_STAT_ANY: i32 = 15;
    const SEM_STAT: i32 = 18;
    const SEM_STAT_ANY: i32 = 20;
    const MSG_STAT: i32 = 11;
    const MSG_STAT_ANY: i32 = 13;
    match kind {
        IpcKind::SharedMemory => matches!(command, SHM_STAT | SHM_STAT_ANY),
        IpcKind::Semaphores => matches!(command, SEM_STAT | SEM_STAT_ANY),
        IpcKind::MessageQueue => matches!(command, MSG_STAT | MSG_STAT_ANY),
    }
}
