//! Changes of mode, owner, size, timestamps and extended attributes. Landlock restricts only the size.

use crate::broker::authorize::overrides::{Override, Restriction};
use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::mutation::{MetadataUpdate, Mutation, MutationOrigin, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedFile, ResolvedPath};
use crate::broker::protection::credentials::is_redacted_file;
use crate::broker::protection::exceptions::{is_created_by_run, is_inert_mode_change};
use crate::broker::protection::masked_write::find_masked_metadata_override;
use crate::broker::protection::state::ProtectionState;
use crate::broker::reply::{HandlerResult, Reply};
use crate::broker::tracee::Tracee;
use crate::plan::seccomp::intercepted::{ArgumentIndex, MetadataChange, MetadataTarget};
use crate::policy::Rights;
use crate::sys;
use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::Resource;
use nix::sys::stat::Mode;
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid};
use std::ffi::CString;

const XATTR_NAME_MAX: usize = 255;
const XATTR_SIZE_MAX: usize = 65_536;
/// In a `system.posix_acl_access` value, the offset of the permissions of the first entry, which is the owner's.
const ACL_OWNER_PERMISSIONS_OFFSET: usize = 6;
const ACL_READ_AND_EXECUTE: u8 = 5;

/// Fails with EPERM if root sets a set-id bit. That program would give root to any local user, after the run too.
pub(super) fn deny_set_id_mode(mode: u32) -> nix::Result<()> {
    let has_set_id_bit = mode & (libc::S_ISUID | libc::S_ISGID) != 0;
    if has_set_id_bit && nix::unistd::geteuid().is_root() { Err(Errno::EPERM) } else { Ok(()) }
}

/// The values of `change` start at the argument `value_index`.
pub fn handle_metadata_change(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    target: MetadataTarget,
    change: MetadataChange,
    value_index: ArgumentIndex,
) -> HandlerResult {
    let update = read_update(context.tracee(), change, value_index)?;
    // The kernel returns before it looks at the path.
    if let MetadataUpdate::Timestamps { access_time, modification_time } = update
        && access_time.tv_nsec() == libc::UTIME_OMIT
        && modification_time.tv_nsec() == libc::UTIME_OMIT
    {
        return Ok(Reply::SUCCESS);
    }
    let mut file = resolve_target(context, target)?;
    let _guard = filesystem.lock_file(&mut file)?;
    match (&update, file.file_type()) {
        (MetadataUpdate::Size(_), S_IFDIR) => return Err(Errno::EISDIR.into()),
        (MetadataUpdate::Size(_), file_type) if file_type != S_IFREG => return Err(Errno::EINVAL.into()),
        (MetadataUpdate::Mode(_), S_IFLNK) => return Err(Errno::EOPNOTSUPP.into()),
        _ => {}
    }
    let mut permit = None;
    if let Some(resolved) = &file.resolved {
        let find_override = || {
            find_metadata_override(context, filesystem.protection(), &file, &update)
                .or_else(|| find_masked_metadata_override(context.evaluator(), filesystem.protection(), &file))
        };
        let target = AccessTarget::File { file: &file, resolved };
        permit = Some(context.authorizer().authorize_path_with_override(Rights::WRITE, target, find_override)?);
        deny_unsafe_update(context, filesystem.protection(), &file, resolved, &update)?;
        // The right to write to a device does not include changing its node, which other users share.
        if matches!(file.file_type(), S_IFCHR | S_IFBLK) && !filesystem.ptys().contains_file(&file.stat) {
            let is_ignored = matches!(update, MetadataUpdate::Timestamps { .. });
            return if is_ignored { Ok(Reply::SUCCESS) } else { Err(Errno::EPERM.into()) };
        }
    }
    if let MetadataUpdate::Size(size) = update
        && size > file.stat.st_size
        && size as u64 > sys::get_soft_limit(context.tracee().tid(), Resource::RLIMIT_FSIZE)?
    {
        return Err(Errno::EFBIG.into());
    }
    let authorized = authorize_mutation(Mutation::ChangeMetadata { file: &file, update: &update }, permit.as_slice())?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorized)?;
    Ok(Reply::SUCCESS)
}

fn find_metadata_override(
    context: &SyscallContext,
    protection: &ProtectionState,
    file: &ResolvedFile,
    update: &MetadataUpdate,
) -> Option<Override> {
    match (update, file.file_type()) {
        _ if is_current_value(file, update) => Some(Override::UnchangedMetadata),
        (MetadataUpdate::Timestamps { .. }, _) | (_, S_IFDIR) => {
            is_created_by_run(context.evaluator(), protection, file).then_some(Override::CreatedEntryMetadata)
        }
        (MetadataUpdate::Mode(mode), _) => {
            is_inert_mode_change(context.evaluator(), file, mode.bits()).then_some(Override::InertModeChange)
        }
        _ => None,
    }
}

/// Whether `file` already has the mode or the owner that `update` sets.
fn is_current_value(file: &ResolvedFile, update: &MetadataUpdate) -> bool {
    match update {
        MetadataUpdate::Mode(mode) => mode.bits() == file.stat.st_mode & 0o7777,
        // `chown` also clears the set-id bits.
        MetadataUpdate::Owner { user, group } => {
            (user.as_raw(), group.as_raw()) == (file.stat.st_uid, file.stat.st_gid)
                && file.stat.st_mode & (libc::S_ISUID | libc::S_ISGID) == 0
        }
        _ => false,
    }
}

/// Whether `update` removes the owner's read or search permission.
fn removes_owner_access(update: &MetadataUpdate) -> bool {
    match update {
        MetadataUpdate::Mode(mode) => !mode.contains(Mode::S_IRUSR | Mode::S_IXUSR),
        MetadataUpdate::SetXattr { name, value, .. } if **name == *c"system.posix_acl_access" => {
            let permissions = value.get(ACL_OWNER_PERMISSIONS_OFFSET);
            permissions.is_none_or(|permissions| permissions & ACL_READ_AND_EXECUTE != ACL_READ_AND_EXECUTE)
        }
        _ => false,
    }
}

/// The restrictions that apply even to a writable `file`.
fn deny_unsafe_update(
    context: &SyscallContext,
    protection: &ProtectionState,
    file: &ResolvedFile,
    resolved: &ResolvedPath,
    update: &MetadataUpdate,
) -> HandlerResult<()> {
    match (update, file.file_type()) {
        (MetadataUpdate::Size(_), _) if is_redacted_file(context.policy(), protection, file) => {
            context.authorizer().restrict_write(&resolved.path, Restriction::RedactedFile)
        }
        // The next launch must be able to find the policy files and the restricted paths beneath the directory.
        (_, S_IFDIR) if removes_owner_access(update) => context.authorizer().deny_if_restricted_ancestor(resolved),
        (MetadataUpdate::Mode(mode), S_IFREG) => Ok(deny_set_id_mode(mode.bits())?),
        _ => Ok(()),
    }
}

fn resolve_target(context: &SyscallContext, target: MetadataTarget) -> nix::Result<ResolvedFile> {
    let tracee = context.tracee();
    let (path, flags) = match target {
        MetadataTarget::Descriptor => return resolve_open_descriptor(context, tracee.get_int_argument(0)),
        MetadataTarget::PathOrDescriptor(path, flags) | MetadataTarget::Path(path, flags) => {
            (path, tracee.get_flags(flags))
        }
    };
    let directory_fd = tracee.get_directory_fd(path);
    let has_null_path =
        matches!(target, MetadataTarget::PathOrDescriptor(..)) && tracee.get_argument(path.path_index) == 0;
    if has_null_path && directory_fd != libc::AT_FDCWD {
        return if flags == 0 { resolve_open_descriptor(context, directory_fd) } else { Err(Errno::EINVAL) };
    }
    if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::EINVAL);
    }
    context.resolver().resolve_file_argument(path, flags)
}

/// Fails with EBADF if `fd` is an `O_PATH` descriptor, as `fchmod` and similar syscalls do.
fn resolve_open_descriptor(context: &SyscallContext, fd: i32) -> nix::Result<ResolvedFile> {
    if let Some(duplicate) = context.tracee().duplicate_fd(fd).transpose()? {
        let is_path_only = fcntl(&duplicate, FcntlArg::F_GETFL)? & libc::O_PATH != 0;
        return if is_path_only { Err(Errno::EBADF) } else { context.resolver().locate_file(duplicate, Vec::new()) };
    }
    // The `/proc` link of an `O_PATH` descriptor has no permission bits.
    match context.tracee().stat_fd_link(fd) {
        Ok(link_stat) if fd >= 0 && link_stat.st_mode & 0o777 != 0 => context.resolver().resolve_descriptor(fd),
        _ => Err(Errno::EBADF),
    }
}

fn read_update(tracee: &Tracee, change: MetadataChange, value_index: ArgumentIndex) -> nix::Result<MetadataUpdate> {
    let value = tracee.get_argument(value_index);
    Ok(match change {
        MetadataChange::Mode => MetadataUpdate::Mode(Mode::from_bits_retain(value as u32 & 0o7777)),
        MetadataChange::Owner => MetadataUpdate::Owner {
            user: Uid::from_raw(value as u32),
            group: Gid::from_raw(tracee.get_argument(value_index + 1) as u32),
        },
        MetadataChange::Size => MetadataUpdate::Size(i64::try_from(value).or(Err(Errno::EINVAL))?),
        MetadataChange::Times(unit_nanoseconds) => read_timestamps(tracee, value, unit_nanoseconds)?,
        MetadataChange::SetXattr => {
            let size = tracee.get_argument(value_index + 2) as usize;
            let flags = tracee.get_int_argument(value_index + 3);
            if flags & !(libc::XATTR_CREATE | libc::XATTR_REPLACE) != 0 {
                return Err(Errno::EINVAL);
            }
            let name = read_xattr_name(tracee, value)?;
            if size > XATTR_SIZE_MAX {
                return Err(Errno::E2BIG);
            }
            MetadataUpdate::SetXattr {
                name,
                value: tracee.read_bytes(tracee.get_argument(value_index + 1), size)?,
                flags,
            }
        }
        MetadataChange::RemoveXattr => MetadataUpdate::RemoveXattr { name: read_xattr_name(tracee, value)? },
    })
}

fn read_xattr_name(tracee: &Tracee, address: u64) -> nix::Result<CString> {
    match tracee.read_string(address, XATTR_NAME_MAX + 1) {
        Ok(name) if !name.is_empty() => CString::new(name).or(Err(Errno::ERANGE)),
        Ok(_) | Err(Errno::ENAMETOOLONG) => Err(Errno::ERANGE),
        Err(errno) => Err(errno),
    }
}

/// Reads two timestamps at `address`. `unit_nanoseconds` is the unit of their fractions, or None if they have none.
fn read_timestamps(tracee: &Tracee, address: u64, unit_nanoseconds: Option<i64>) -> nix::Result<MetadataUpdate> {
    if address == 0 {
        return Ok(MetadataUpdate::Timestamps {
            access_time: TimeSpec::UTIME_NOW,
            modification_time: TimeSpec::UTIME_NOW,
        });
    }
    let bytes = tracee.read_bytes(address, if unit_nanoseconds.is_some() { 32 } else { 16 })?;
    let get_word = |index: usize| i64::from_ne_bytes(bytes.as_chunks().0[index]);
    let parse_timestamp = |index: usize| match unit_nanoseconds {
        None => Ok(TimeSpec::new(get_word(index), 0)),
        Some(unit) if unit > 1 && !(0..1_000_000).contains(&get_word(2 * index + 1)) => Err(Errno::EINVAL),
        Some(unit) => Ok(TimeSpec::new(get_word(2 * index), get_word(2 * index + 1) * unit)),
    };
    Ok(MetadataUpdate::Timestamps { access_time: parse_timestamp(0)?, modification_time: parse_timestamp(1)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::test_support::{HandlerFixture, check_authorization, get_errno};
    use crate::policy::Verdict;
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn chmod_follows_the_verdict_and_the_id_check() {
        check_authorization(
            "Write(file)",
            |fixture| fixture.write_file("file", ""),
            |fixture| fixture.run_path_syscall(libc::SYS_fchmodat, c"file", [0o741, 0]),
            |fixture| fixture.path("file").metadata().unwrap().mode() & 0o777 == 0o741,
        );
    }

    #[test]
    fn utimensat_follows_the_verdict_and_the_id_check() {
        let timestamps: [i64; 4] = [1, 0, 2, 0];
        check_authorization(
            "Write(file)",
            |fixture| fixture.write_file("file", ""),
            |fixture| fixture.run_path_syscall(libc::SYS_utimensat, c"file", [timestamps.as_ptr() as u64, 0]),
            |fixture| fixture.path("file").metadata().unwrap().mtime() == 2,
        );
    }

    #[test]
    fn fchmod_rejects_a_path_descriptor() {
        let fixture = HandlerFixture::new(&[]);
        let result = fixture.run_syscall(libc::SYS_fchmod, [fixture.workspace_fd() as u64, 0o700, 0, 0, 0, 0]);
        assert_eq!(get_errno(result), Some(Errno::EBADF));
    }

    #[test]
    fn ancestor_of_a_denied_path_stays_searchable() {
        let fixture = HandlerFixture::new(&[(Verdict::Deny, "Read(./directory/secret)")]);
        fixture.write_file("directory/secret", "");
        let change_mode = |mode| get_errno(fixture.run_path_syscall(libc::SYS_fchmodat, c"directory", [mode, 0]));
        assert_eq!(change_mode(0o600), Some(Errno::EACCES));
        assert_eq!(change_mode(0o700), None);
    }
}
