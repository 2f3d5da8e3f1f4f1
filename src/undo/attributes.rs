//! The extended attributes that are restored: the `user` namespace and POSIX ACLs.

use crate::sys;
use crate::undo::directories::run_with_read_permission;
use std::ffi::CString;
use std::os::fd::BorrowedFd;

/// Names and values, sorted by name.
pub type Attributes = Vec<(CString, Vec<u8>)>;

fn list_names(path_fd: BorrowedFd) -> Vec<CString> {
    let mut names = sys::list_xattrs(&sys::get_proc_fd_path(path_fd)).unwrap_or_default();
    names.retain(|name| name.as_bytes().starts_with(b"user.") || name.as_bytes().starts_with(b"system.posix_acl_"));
    names.sort();
    names
}

/// Omits the attributes that cannot be read. `path_fd` can be an `O_PATH` descriptor.
fn read_attributes(path_fd: BorrowedFd) -> Attributes {
    let path = sys::get_proc_fd_path(path_fd);
    let read_value = |name: CString| sys::get_xattr(&path, &name).ok().map(|value| (name, value));
    list_names(path_fd).into_iter().filter_map(read_value).collect()
}

/// False also if an attribute cannot be read.
pub fn has_attributes(path_fd: BorrowedFd, attributes: &Attributes) -> bool {
    list_names(path_fd).len() == attributes.len() && (attributes.is_empty() || read_attributes(path_fd) == *attributes)
}

/// As `read_attributes`, also if the mode denies the owner reading.
pub fn save_attributes(path_fd: BorrowedFd) -> Attributes {
    let names = list_names(path_fd);
    // An access ACL includes the mode, so it must not be read while that is changed.
    let mut attributes = if names.is_empty() { Vec::new() } else { read_attributes(path_fd) };
    for name in &names {
        if let Err(index) = attributes.binary_search_by_key(&name, |(name, _)| name)
            && let Ok(Ok(value)) =
                run_with_read_permission(path_fd, || sys::get_xattr(&sys::get_proc_fd_path(path_fd), name))
        {
            attributes.insert(index, (name.clone(), value));
        }
    }
    attributes
}

/// Sets `attributes`, and removes the others of those namespaces.
pub fn write_attributes(path_fd: BorrowedFd, attributes: &Attributes) -> nix::Result<()> {
    let path = sys::get_proc_fd_path(path_fd);
    for name in list_names(path_fd) {
        if attributes.iter().all(|(expected_name, _)| *expected_name != name) {
            sys::remove_xattr(&path, &name)?;
        }
    }
    attributes.iter().try_for_each(|(name, value)| sys::set_xattr(&path, name, value, 0))
}
