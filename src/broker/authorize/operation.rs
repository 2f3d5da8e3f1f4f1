//! Names the operation of a syscall that needs an approval to write a path.

use crate::broker::tracee::Tracee;
use crate::plan::seccomp::intercepted::{InterceptedSyscall, MetadataChange, find_intercepted_syscall};
use std::path::Path;

/// Returns a verb phrase that precedes `path`, or `None` if "write" is as specific.
pub(super) fn describe_write(tracee: &Tracee, path: &Path) -> Option<&'static str> {
    let exists = || path.symlink_metadata().is_ok();
    Some(match find_intercepted_syscall(tracee.syscall_number())? {
        InterceptedSyscall::Open { .. } | InterceptedSyscall::MakeNode { .. } if !exists() => "create",
        InterceptedSyscall::Open { flags, .. } if tracee.get_flags(flags) & libc::O_TRUNC != 0 => "overwrite",
        InterceptedSyscall::MakeDirectory { .. } => "create the directory",
        InterceptedSyscall::Symlink { .. } => "create the symlink",
        InterceptedSyscall::Bind => "create the socket",
        InterceptedSyscall::Remove { .. } => "delete",
        InterceptedSyscall::Link { .. } if exists() => "create a hard link to",
        InterceptedSyscall::Link { .. } => "create the hard link",
        InterceptedSyscall::Rename { .. } if exists() => "rename or replace",
        InterceptedSyscall::Rename { .. } => "create",
        InterceptedSyscall::ChangeMetadata(_, change, _) => match change {
            MetadataChange::Mode => "change the mode of",
            MetadataChange::Owner => "change the owner of",
            MetadataChange::Size => "truncate",
            MetadataChange::Times(_) => "change the timestamps of",
            MetadataChange::SetXattr | MetadataChange::RemoveXattr => "change the extended attributes of",
        },
        _ => return None,
    })
}
