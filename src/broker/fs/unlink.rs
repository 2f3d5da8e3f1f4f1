//! `unlink` and `rmdir`.

use crate::broker::authorize::overrides::Override;
use crate::broker::authorize::permit::authorize_mutation;
use crate::broker::context::SyscallContext;
use crate::broker::fs::locks::LockLevel;
use crate::broker::fs::mutation::{Mutation, MutationOrigin, apply_mutation, get_dot_unlink_errno};
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, get_file_type};
use crate::broker::protection::exceptions::is_removable;
use crate::broker::protection::git_layout::is_layout_sensitive;
use crate::broker::protection::masked_write::authorize_masked_removal;
use crate::broker::reply::{HandlerResult, Reply};
use crate::plan::seccomp::intercepted::PathArgument;
use crate::policy::Rights;
use nix::errno::Errno;
use nix::unistd::UnlinkatFlags;

pub fn handle_unlink(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    path: PathArgument,
    at_flags: i32,
) -> HandlerResult {
    let flags = match at_flags {
        0 => UnlinkatFlags::NoRemoveDir,
        libc::AT_REMOVEDIR => UnlinkatFlags::RemoveDir,
        _ => return Err(Errno::EINVAL.into()),
    };
    let is_rmdir = at_flags == libc::AT_REMOVEDIR;
    let mut entry = context.resolver().resolve_entry_argument(path)?;
    if !entry.has_normal_name() {
        return Err(get_dot_unlink_errno(&entry, flags).into());
    }
    let needs_lock = is_layout_sensitive(entry.path());
    let _guard = needs_lock.then(|| filesystem.lock_entry(&mut entry, LockLevel::Exclusive)).transpose()?;
    let is_symlink = get_file_type(&entry.stat()?) == libc::S_IFLNK;
    if is_symlink && !is_rmdir {
        context.authorizer().deny_if_restricted_ancestor(&entry.resolved)?;
    }
    let target = AccessTarget::from_existing_entry(&entry, is_rmdir || is_symlink);
    let find_override = || {
        let reason = if is_rmdir && context.evaluator().is_only_protected(target) {
            Override::EmptyDirectoryRemoval
        } else if is_removable(context.evaluator(), filesystem.protection(), &entry) {
            Override::HarmlessRemoval
        } else {
            return None;
        };
        filesystem.protection().provenance().record_removal(&entry, is_rmdir);
        Some(reason)
    };
    let masked_permit =
        if is_rmdir { None } else { authorize_masked_removal(context, filesystem.protection(), &entry)? };
    let permit = match masked_permit {
        Some(permit) => permit,
        None => context.authorizer().authorize_path_with_override(Rights::WRITE, target, find_override)?,
    };
    let authorized = authorize_mutation(Mutation::Unlink { entry: &entry, flags }, &[permit])?;
    apply_mutation(filesystem, MutationOrigin::Syscall(context), authorized)?;
    context.authorizer().finish_atomic_saves(entry.path(), None);
    Ok(Reply::SUCCESS)
}

#[cfg(test)]
mod tests {
    use crate::broker::test_support::{HandlerFixture, check_authorization, get_errno};
    use nix::errno::Errno;

    const REMOVE_DIRECTORY: [u64; 2] = [libc::AT_REMOVEDIR as u64, 0];

    #[test]
    fn unlink_follows_the_verdict_and_the_id_check() {
        check_authorization(
            "Write(file)",
            |fixture| fixture.write_file("file", ""),
            |fixture| fixture.run_path_syscall(libc::SYS_unlinkat, c"file", [0, 0]),
            |fixture| !fixture.path("file").exists(),
        );
    }

    #[test]
    fn rmdir_follows_the_verdict_and_the_id_check() {
        check_authorization(
            "Write(directory)",
            |fixture| std::fs::create_dir(fixture.path("directory")).unwrap(),
            |fixture| fixture.run_path_syscall(libc::SYS_unlinkat, c"directory", REMOVE_DIRECTORY),
            |fixture| !fixture.path("directory").exists(),
        );
    }

    #[test]
    fn dot_names_fail_with_the_kernel_errno() {
        let fixture = HandlerFixture::new(&[]);
        std::fs::create_dir(fixture.path("directory")).unwrap();
        for (path, expected) in [(c"directory/.", Errno::EINVAL), (c"directory/..", Errno::ENOTEMPTY)] {
            assert_eq!(get_errno(fixture.run_path_syscall(libc::SYS_unlinkat, path, REMOVE_DIRECTORY)), Some(expected));
        }
    }

    #[test]
    fn protected_directory_is_removable_but_a_workspace_hook_needs_an_approval() {
        let fixture = HandlerFixture::new(&[]);
        fixture.write_file(".git/hooks/pre-commit", "");
        let result = fixture.run_path_syscall(libc::SYS_unlinkat, c".git/hooks/pre-commit", [0, 0]);
        assert!(matches!(result, Err(crate::broker::reply::HandlerError::NeedsApproval(_))), "{result:?}");
        std::fs::remove_file(fixture.path(".git/hooks/pre-commit")).unwrap();
        fixture.run_path_syscall(libc::SYS_unlinkat, c".git/hooks", REMOVE_DIRECTORY).unwrap();
    }
}
