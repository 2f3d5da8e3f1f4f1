//! Converts grants to Landlock rulesets.

use super::error::PlanError;
use super::grant::{DomainGrants, GrantAccess, LandlockGrant};
use super::kernel_features::KernelFeatures;
use super::path_probe::open_path_fd;
use crate::sys::landlock_add_path_rule;
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{FileStat, fstat};
use nix::sys::statfs::{FsType, fstatfs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

// Granted rights are listed explicitly, so a right that a later landlock crate adds is denied until it is added here.
const READ_RIGHTS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir | IoctlDev});
const WRITE_RIGHTS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    Execute | ReadFile | ReadDir | IoctlDev | WriteFile | Truncate | Refer
        | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym
});
const DIRECTORY_RIGHTS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{MakeDir | RemoveDir});
const CONNECT_RIGHTS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ResolveUnix});
const INHERITED_FD_RIGHTS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | IoctlDev});
const V9FS_MAGIC: FsType = FsType(0x0102_1997);

/// Ruleset descriptors for `landlock_restrict_self`, one of each kind for each policy of the chain.
#[derive(Debug, Default)]
pub struct LandlockRulesets {
    /// For the broker. Empty under `--kernel-only`.
    pub outer: Vec<OwnedFd>,
    /// For the command.
    pub inner: Vec<OwnedFd>,
}

#[derive(Clone, Copy, PartialEq)]
enum DomainKind {
    Outer,
    Inner,
}

pub(super) fn build_rulesets(
    chain: &[DomainGrants],
    grantable: &[LandlockGrant],
    kernel: KernelFeatures,
    is_brokered: bool,
    inherited_fds: &[BorrowedFd],
) -> Result<LandlockRulesets, PlanError> {
    let abi = ABI::from(kernel.abi as i32);
    let mut rulesets = LandlockRulesets::default();
    for domains in chain {
        let mut outer = is_brokered.then(|| create_ruleset(kernel, DomainKind::Outer)).transpose()?;
        let mut inner = create_ruleset(kernel, DomainKind::Inner)?;
        let (root_fd, _) = open_grant_path(Path::new("/"))?;
        for ruleset in outer.iter_mut().chain([&mut inner]) {
            // File names are not secret, and many programs list the ancestors of their working directory.
            add_path_rule(ruleset, root_fd.as_fd(), AccessFs::ReadDir.into())?;
            for fd in inherited_fds {
                // This fails for a pipe, socket or memfd, which Landlock does not restrict.
                _ = add_path_rule(ruleset, *fd, INHERITED_FD_RIGHTS & AccessFs::from_file(abi));
            }
        }
        // Most paths are in both domains, so the grants are grouped to open each path once.
        let outer_grants = domains.outer.iter().map(|grant| (grant, DomainKind::Outer));
        let inner_grants = domains.inner.iter().map(|grant| (grant, DomainKind::Inner));
        let mut grants: Vec<(&LandlockGrant, DomainKind)> = outer_grants.chain(inner_grants).collect();
        grants.sort_unstable_by_key(|(grant, _)| grant.path.as_os_str());
        for group in grants.chunk_by(|(left, _), (right, _)| left.path.as_os_str() == right.path.as_os_str()) {
            let (first_grant, _) = group[0];
            let (path_fd, stat) = open_grant_path(&first_grant.path)?;
            let valid_rights = get_valid_rights(&stat, abi);
            for &(grant, kind) in group {
                let ruleset = if kind == DomainKind::Inner { Some(&mut inner) } else { outer.as_mut() };
                if let Some(ruleset) = ruleset {
                    add_path_rule(ruleset, path_fd.as_fd(), get_landlock_rights(grant.access) & valid_rights)?;
                }
            }
            // A rule is bound to an inode, and 9p allocates a new inode at each lookup of a file that is not open.
            // So on a filesystem without a block device, `path_fd` stays open for the whole run.
            if libc::major(stat.st_dev) == 0 {
                std::mem::forget(path_fd);
            }
        }
        if let Some(outer_fd) = outer.map(take_ruleset_fd).transpose()? {
            add_grantable_rules(&outer_fd, grantable, abi);
            rulesets.outer.push(outer_fd);
        }
        rulesets.inner.push(take_ruleset_fd(inner)?);
    }
    Ok(rulesets)
}

/// Skips a path that has been removed or replaced since it was listed: no rule of the policy depends on it. The paths
/// are many, so each costs only an open relative to its directory, the rule and a close.
fn add_grantable_rules(ruleset_fd: &OwnedFd, grants: &[LandlockGrant], abi: ABI) {
    let is_on_9p = |fd: &OwnedFd| fstatfs(fd).is_ok_and(|stat| stat.filesystem_type() == V9FS_MAGIC);
    for siblings in grants.chunk_by(|left, right| split_path(&left.path).0 == split_path(&right.path).0) {
        let Some(Ok(directory_fd)) = siblings[0].path.parent().map(open_path_fd) else { continue };
        let is_directory_on_9p = is_on_9p(&directory_fd);
        for group in siblings.chunk_by(|left, right| left.path.as_os_str() == right.path.as_os_str()) {
            let open_entry = |flags| {
                let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
                openat2(
                    &directory_fd,
                    split_path(&group[0].path).1,
                    how.resolve(flags | ResolveFlag::RESOLVE_NO_SYMLINKS),
                )
            };
            let (path_fd, is_mount_point) = match open_entry(ResolveFlag::RESOLVE_NO_XDEV) {
                Err(Errno::EXDEV) => (open_entry(ResolveFlag::empty()), true),
                result => (result, false),
            };
            let Ok(path_fd) = path_fd else { continue };
            let rights: BitFlags<AccessFs> = group.iter().map(|grant| get_landlock_rights(grant.access)).collect();
            // Only directories have a write grant. A read grant needs no directory right, because `/` has `ReadDir`.
            let is_directory = rights.contains(AccessFs::MakeReg);
            let valid_rights = if is_directory { AccessFs::from_all(abi) } else { AccessFs::from_file(abi) };
            _ = landlock_add_path_rule(ruleset_fd, &path_fd, (rights & valid_rights).bits());
            // Only 9p keeps its descriptors, for the reason in `build_rulesets`.
            let must_stay_open = if is_mount_point { is_on_9p(&path_fd) } else { is_directory_on_9p };
            if must_stay_open {
                std::mem::forget(path_fd);
            }
        }
    }
}

/// Splits the normalized `path` after its last separator.
fn split_path(path: &Path) -> (&[u8], &[u8]) {
    let bytes = path.as_os_str().as_encoded_bytes();
    bytes.split_at(memchr::memrchr(b'/', bytes).map_or(0, |offset| offset + 1))
}

fn get_valid_rights(stat: &FileStat, abi: ABI) -> BitFlags<AccessFs> {
    if stat.st_mode & libc::S_IFMT == libc::S_IFDIR { AccessFs::from_all(abi) } else { AccessFs::from_file(abi) }
}

fn get_landlock_rights(access: GrantAccess) -> BitFlags<AccessFs> {
    match access {
        GrantAccess::Read => READ_RIGHTS,
        GrantAccess::Write => WRITE_RIGHTS,
        GrantAccess::Directories => DIRECTORY_RIGHTS,
        GrantAccess::Connect => CONNECT_RIGHTS,
    }
}

fn open_grant_path(path: &Path) -> Result<(OwnedFd, FileStat), PlanError> {
    open_path_fd(path)
        .and_then(|path_fd| fstat(&path_fd).map(|stat| (path_fd, stat)))
        .map_err(|errno| PlanError::OpenGrantPath { path: path.into(), errno })
}

/// Creates a ruleset that handles, and so denies by default, every filesystem right of `kernel.abi`.
fn create_ruleset(kernel: KernelFeatures, kind: DomainKind) -> Result<RulesetCreated, PlanError> {
    let abi = ABI::from(kernel.abi as i32);
    let mut ruleset =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::from_all(abi))?;
    // The broker performs every `bind` and `connect`, so the inner domain grants no port.
    if kind == DomainKind::Inner && !AccessNet::from_all(abi).is_empty() {
        ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
    }
    if kernel.scopes_signals() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    Ok(ruleset.create()?)
}

fn add_path_rule(ruleset: &mut RulesetCreated, fd: BorrowedFd, rights: BitFlags<AccessFs>) -> Result<(), PlanError> {
    if !rights.is_empty() {
        ruleset.add_rule(PathBeneath::new(fd, rights))?;
    }
    Ok(())
}

fn take_ruleset_fd(ruleset: RulesetCreated) -> Result<OwnedFd, PlanError> {
    Option::<OwnedFd>::from(ruleset).ok_or(PlanError::MissingRulesetDescriptor)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails when the landlock crate adds a right, so that it is reviewed.
    #[test]
    fn write_rights_exclude_exactly_device_creation_and_socket_resolution() {
        assert_eq!(!WRITE_RIGHTS, AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix);
    }
}
