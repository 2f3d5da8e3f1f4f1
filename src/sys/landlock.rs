//! The Landlock syscalls that are not made through the landlock crate.

use nix::errno::Errno;
use std::os::fd::{AsRawFd, OwnedFd};

/// Returns the Landlock ABI version of the running kernel.
pub fn get_landlock_abi() -> nix::Result<u32> {
    const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the syscall dereferences no pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, LANDLOCK_CREATE_RULESET_VERSION) };
    Errno::result(result).map(|abi| abi as u32)
}

/// Grants the `LANDLOCK_ACCESS_FS_*` bits of `rights` beneath `path_fd`. The landlock crate would also call `fstat`.
pub fn landlock_add_path_rule(ruleset: &OwnedFd, path_fd: &OwnedFd, rights: u64) -> nix::Result<()> {
    const LANDLOCK_RULE_PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct PathBeneathAttribute {
        allowed_access: u64,
        parent_fd: i32,
    }
    let attribute = PathBeneathAttribute { allowed_access: rights, parent_fd: path_fd.as_raw_fd() };
    // SAFETY: `attribute` has the layout of `landlock_path_beneath_attr`, and outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_landlock_add_rule,
            ruleset.as_raw_fd(),
            LANDLOCK_RULE_PATH_BENEATH,
            &raw const attribute,
            0,
        )
    };
    Errno::result(result).map(drop)
}

/// Enforces `ruleset` on the calling thread. It does not allocate, so the pre-exec child can call it.
pub fn landlock_restrict_self(ruleset: &OwnedFd) -> nix::Result<()> {
    // SAFETY: no argument is a pointer.
    Errno::result(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}
