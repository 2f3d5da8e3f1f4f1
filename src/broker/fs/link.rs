//! `link`. A hard link must not change the verdict on the contents of a file.

use crate::broker::context::SyscallContext;
use crate::broker::fs::create::create_entry;
use crate::broker::fs::locks::LockLevel;
use crate::broker::fs::mutation::Mutation;
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::AccessTarget;
use crate::broker::protection::credentials::is_redacted_file;
use crate::broker::protection::git_directory::check_new_symlink;
use crate::broker::protection::git_layout::is_layout_sensitive;
use crate::broker::protection::masked_write::authorize_masked_symlink;
use crate::broker::reply::{HandlerError, HandlerResult};
use crate::plan::seccomp::intercepted::PathArgument;
use crate::policy::{Request, Rights};
use nix::errno::Errno;

/// A hard link outlasts any approval, so both paths must be writable under the initial policy. Otherwise the syscall
/// fails with EXDEV, after which tools copy the file.
pub fn handle_link(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    source_path: PathArgument,
    destination_path: PathArgument,
    at_flags: i32,
) -> HandlerResult {
    if at_flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let no_follow = if at_flags & libc::AT_SYMLINK_FOLLOW == 0 { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
    let mut source = context.resolver().resolve_file_argument(source_path, at_flags | no_follow)?;
    let mut destination = context.resolver().resolve_entry_argument(destination_path)?;
    destination.require_absent(false)?;
    let level =
        if source.path().is_some_and(is_layout_sensitive) { LockLevel::Exclusive } else { LockLevel::Serialized };
    let _guard = filesystem.lock_entry(&mut destination, level)?;
    // `_guard` already has the level that this needs, so the call only refreshes the path of `source`.
    filesystem.lock_file(&mut source)?;

    let authorizer = context.authorizer();
    let is_symlink = source.file_type() == libc::S_IFLNK;
    if is_symlink {
        authorizer.deny_if_restricted_ancestor(&destination.resolved)?;
        authorize_masked_symlink(context, filesystem.protection(), &destination)?;
        check_new_symlink(context, filesystem.protection(), destination.path(), None)?;
    }
    let destination_target = AccessTarget::from_new_entry(&destination, is_symlink);
    match authorizer.authorize_path(Rights::WRITE, destination_target) {
        Err(HandlerError::NeedsApproval(_)) => return Err(Errno::EXDEV.into()),
        result => result?,
    };
    let evaluator = context.evaluator();
    let source_target = AccessTarget::from_file(&source).ok_or(Errno::EXDEV)?;
    let Some(source_permit) = evaluator.authorize_permanent_write(source_target) else {
        let denial = evaluator.evaluate_path(Rights::WRITE, source_target);
        if denial.decision.is_explicit_deny() {
            context.reporter().record_denial(context.tracee(), Request::Path(denial.request), denial.decision);
        }
        return Err(Errno::EXDEV.into());
    };
    let destination_permit = evaluator.authorize_permanent_write(destination_target).ok_or(Errno::EXDEV)?;
    if is_redacted_file(context.policy(), filesystem.protection(), &source) {
        return Err(Errno::EXDEV.into());
    }
    if source.file_type() == libc::S_IFSOCK {
        authorizer.check_socket_rename(source_target, destination_target)?;
    }
    let mutation = Mutation::Link { source: &source, destination: &destination };
    create_entry(context, filesystem, &destination, mutation, &[source_permit, destination_permit])
}

#[cfg(test)]
mod tests {
    use crate::broker::reply::HandlerResult;
    use crate::broker::test_support::{HandlerFixture, get_errno};
    use crate::policy::Verdict;
    use nix::errno::Errno;

    fn create_link(fixture: &HandlerFixture) -> HandlerResult {
        fixture.write_file("source", "");
        fixture.run_two_path_syscall(libc::SYS_linkat, c"source", c"destination", 0)
    }

    #[test]
    fn allowed_link_records_only_its_destination() {
        let fixture = HandlerFixture::new(&[]);
        create_link(&fixture).unwrap();
        assert!(fixture.path("destination").exists());
        assert_eq!(fixture.filesystem().reporter().list_changed_paths(), ["destination"]);
    }

    #[test]
    fn restricted_path_fails_without_an_approval_request() {
        for (verdict, rule, expected_errno, expected_denial_count) in [
            (Verdict::Deny, "Write(destination)", Errno::EACCES, 1),
            (Verdict::Deny, "Write(source)", Errno::EXDEV, 1),
            (Verdict::Ask, "Write(destination)", Errno::EXDEV, 0),
            (Verdict::Ask, "Write(source)", Errno::EXDEV, 0),
        ] {
            let fixture = HandlerFixture::new(&[(verdict, rule)]);
            assert_eq!(get_errno(create_link(&fixture)), Some(expected_errno), "{verdict:?} {rule}");
            assert_eq!(fixture.count_denials(), expected_denial_count, "{verdict:?} {rule}");
            assert!(!fixture.path("destination").exists());
        }
    }

    #[test]
    fn stale_notification_creates_no_link() {
        let fixture = HandlerFixture::new(&[]);
        fixture.invalidate_notification();
        assert_eq!(get_errno(create_link(&fixture)), Some(Errno::ESRCH));
        assert!(!fixture.path("destination").exists());
    }
}
