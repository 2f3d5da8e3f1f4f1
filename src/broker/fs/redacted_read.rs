//! Serves a sealed, redacted copy in place of a configuration file that contains a credential.

use crate::broker::authorize::overrides::Restriction;
use crate::broker::context::SyscallContext;
use crate::broker::fs::locks::LockLevel;
use crate::broker::fs::read::ReadState;
use crate::broker::fs::sealed_copy::serve_sealed_copy;
use crate::broker::fs::state::FilesystemState;
use crate::broker::path::resolved::{AccessTarget, ResolvedFile};
use crate::broker::reply::{HandlerResult, Reply};
use crate::config::redaction;
use crate::plan::is_case_insensitive;
use libc::{O_ACCMODE, O_APPEND, O_RDONLY, O_TRUNC, O_WRONLY};
use nix::errno::Errno;
use std::io;

/// The only `error` without an errno is that of a file above the size limit.
fn convert_read_error(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EFBIG, Errno::from_raw)
}

/// Handles an authorized open of `file`, if it contains a credential. Returns None for any other file.
pub(super) fn try_open_redacted(
    context: &SyscallContext,
    filesystem: &FilesystemState,
    reads: &ReadState,
    file: &ResolvedFile,
    flags: i32,
) -> HandlerResult<Option<Reply>> {
    let Some(target) = AccessTarget::from_file(file) else { return Ok(None) };
    let path = target.path();
    if file.file_type() != libc::S_IFREG || !filesystem.protection().may_be_redacted(context.policy(), path) {
        return Ok(None);
    }
    // F_SETFL can clear O_APPEND, and overwriting a key would expose its value. So only an approved append proceeds.
    let is_append_only = flags & (O_ACCMODE | O_APPEND | O_TRUNC) == O_WRONLY | O_APPEND;
    if is_append_only && !context.evaluator().is_permanently_writable(target) {
        return Ok(None);
    }
    let Some(format) = redaction::find_format(context.policy(), path, is_case_insensitive) else { return Ok(None) };
    // The temporary file of an installation is empty at first, and gets its credentials under the exclusive lock.
    let _guard = filesystem.locks().acquire(LockLevel::Shared)?;
    let Some(redacted) = redaction::redact_file(format, &file.to_proc_path()).map_err(convert_read_error)? else {
        return Ok(None);
    };
    reads.record_credential(path);
    // The program has read a placeholder, and would write that over the credential.
    if flags & (O_ACCMODE | O_TRUNC) != O_RDONLY {
        context.authorizer().restrict_write(path, Restriction::RedactedFile)?;
    }
    serve_sealed_copy(context, file, &redacted, flags).map(Some)
}
