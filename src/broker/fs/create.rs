//! `mkdir`, `mknod` and `symlink`.

use crate::broker::authorize::overrides::Override;
use crate::broker::authorize::permit::{Permit, authorize_mutation};
use crate::broker::context::SyscallContext;
use crate::broker::fs::locks::LockLevel;
use crate::broker::fs::metadata::deny_set_id_mode;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, apply_mutation};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedEntry};
use crate::broker::protection::exceptions::is_replicated_directory;
use crate::broker::protection::git_directory::{check_layout_change, check_new_symlink};
use crate::broker::protection::masked_write::authorize_masked_symlink;
use crate::broker::reply::{HandlerResult, Reply};
use crate::plan::seccomp::intercepted::PathArgument;
use crate::policy::Rights;
use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFMT, S_IFREG, S_IFSOCK};
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag};
use std::cell::Cell;

/// Applies `mutation`, which creates `entry`. The caller holds the lock on `entry`.
pub(super) fn create_entry(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    entry: &ResolvedEntry,
    mutation: Mutation,
    permits: &[Permit],
) -> HandlerResult {
    check_layout_change(context, filesystem, entry)?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorize_mutation(mutation, permits)?)?;
    Ok(Reply::SUCCESS)
}

/// The permit for [`Mutation::BindSocket`] at `entry`. The caller holds [`LockLevel::Exclusive`].
pub fn authorize_socket_entry<'e>(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    entry: &'e ResolvedEntry,
) -> HandlerResult<Permit<'e>> {
    let permit = context.authorizer().authorize_path(Rights::WRITE, AccessTarget::from_new_entry(entry, false))?;
    check_layout_change(context, filesystem, entry)?;
    Ok(permit)
}

pub fn handle_mkdir(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    path: PathArgument,
    mode: u32,
) -> HandlerResult {
    let mut entry = context.resolver().resolve_entry_argument(path)?;
    entry.require_absent(true)?;
    let _guard = filesystem.lock_entry(&mut entry, LockLevel::Serialized)?;
    let is_replica = Cell::new(false);
    let find_override = || {
        is_replica.set(is_replicated_directory(context.evaluator(), filesystem.protection(), &entry));
        is_replica.get().then_some(Override::ReplicatedDirectory)
    };
    let target = AccessTarget::from_new_entry(&entry, true);
    let permit = context.authorizer().authorize_path_with_override(Rights::WRITE, target, find_override)?;
    let mutation = Mutation::CreateDirectory { entry: &entry, mode: Mode::from_bits_retain(mode) };
    let reply = create_entry(context, filesystem, &entry, mutation, &[permit])?;
    if is_replica.get() {
        filesystem.protection().provenance().record_creation(&entry);
    }
    Ok(reply)
}

pub fn handle_mknod(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    path: PathArgument,
    mode: u32,
) -> HandlerResult {
    let file_type = mode & S_IFMT;
    match file_type {
        0 | S_IFREG | S_IFIFO | S_IFSOCK | S_IFCHR | S_IFBLK => {}
        S_IFDIR => return Err(Errno::EPERM.into()),
        _ => return Err(Errno::EINVAL.into()),
    }
    let mut entry = context.resolver().resolve_entry_argument(path)?;
    entry.require_absent(false)?;
    if matches!(file_type, S_IFCHR | S_IFBLK) {
        return Err(Errno::EPERM.into());
    }
    let _guard = filesystem.lock_entry(&mut entry, LockLevel::Serialized)?;
    let permit = context.authorizer().authorize_path(Rights::WRITE, AccessTarget::from_new_entry(&entry, false))?;
    // The kernel treats a type of 0 as S_IFREG.
    if matches!(file_type, 0 | S_IFREG) {
        deny_set_id_mode(mode)?;
    }
    let mutation = Mutation::CreateNode {
        entry: &entry,
        file_type: SFlag::from_bits_retain(file_type),
        mode: Mode::from_bits_retain(mode & 0o7777),
    };
    create_entry(context, filesystem, &entry, mutation, &[permit])
}

pub fn handle_symlink(context: &SyscallContext, filesystem: &FilesystemState, path: PathArgument) -> HandlerResult {
    let target = context.tracee().read_path(0)?;
    if target.is_empty() {
        return Err(Errno::ENOENT.into());
    }
    let mut entry = context.resolver().resolve_entry_argument(path)?;
    entry.require_absent(false)?;
    let _guard = filesystem.lock_entry(&mut entry, LockLevel::Serialized)?;
    context.authorizer().deny_if_restricted_ancestor(&entry.resolved)?;
    let permit = context.authorizer().authorize_path(Rights::WRITE, AccessTarget::from_new_entry(&entry, true))?;
    authorize_masked_symlink(context, filesystem.protection(), &entry)?;
    check_new_symlink(context, filesystem.protection(), entry.path(), Some(&target))?;
    create_entry(context, filesystem, &entry, Mutation::CreateSymlink { entry: &entry, target: &target }, &[permit])
}

#[cfg(test)]
mod tests {
    use crate::broker::test_support::{HandlerFixture, check_authorization, get_errno, to_pointer};
    use crate::policy::Verdict;
    use nix::errno::Errno;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn mkdir_follows_the_verdict_and_the_id_check() {
        check_authorization(
            "Write(new)",
            |_| {},
            |fixture| fixture.run_path_syscall(libc::SYS_mkdirat, c"new", [0o755, 0]),
            |fixture| fixture.path("new").is_dir(),
        );
    }

    #[test]
    fn mknod_follows_the_verdict_and_the_id_check() {
        check_authorization(
            "Write(new)",
            |_| {},
            |fixture| fixture.run_path_syscall(libc::SYS_mknodat, c"new", [(libc::S_IFIFO | 0o600).into(), 0]),
            |fixture| fixture.path("new").exists(),
        );
    }

    fn create_symlink(fixture: &HandlerFixture) -> crate::broker::reply::HandlerResult {
        let arguments = [to_pointer(c"target"), fixture.workspace_fd() as u64, to_pointer(c"new"), 0, 0, 0];
        fixture.run_syscall(libc::SYS_symlinkat, arguments)
    }

    #[test]
    fn symlink_follows_the_verdict_and_the_id_check() {
        check_authorization("Write(new)", |_| {}, create_symlink, |fixture| fixture.path("new").is_symlink());
    }

    #[test]
    fn ancestor_of_a_denied_path_cannot_be_a_symlink_or_unsearchable() {
        let fixture = HandlerFixture::new(&[(Verdict::Deny, "Write(./new/secret)")]);
        assert_eq!(get_errno(create_symlink(&fixture)), Some(Errno::EACCES));
        fixture.run_path_syscall(libc::SYS_mkdirat, c"new", [0, 0]).unwrap();
        assert_eq!(fixture.path("new").metadata().unwrap().permissions().mode() & 0o777, 0o500);
    }

    #[test]
    fn kernel_errno_takes_precedence_over_a_denial() {
        let fixture = HandlerFixture::new(&[(Verdict::Deny, "Write(*)")]);
        fixture.write_file("file", "");
        assert_eq!(get_errno(fixture.run_path_syscall(libc::SYS_mkdirat, c"file", [0o755, 0])), Some(Errno::EEXIST));
        let device_mode = (libc::S_IFCHR | 0o600).into();
        assert_eq!(
            get_errno(fixture.run_path_syscall(libc::SYS_mknodat, c"new", [device_mode, 0])),
            Some(Errno::EPERM)
        );
        assert_eq!(fixture.count_denials(), 0);
    }
}
