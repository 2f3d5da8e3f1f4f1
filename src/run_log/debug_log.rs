//! Debug logging: `log::debug!` records go to stderr when `SANDRUN_DEBUG` is set.

use crate::config::secrets::MIN_SECRET_LENGTH;
use crate::policy::credentials::{find_credentials, find_embedded_credentials, merge_ranges, redact_ranges};
use crate::sync::lock;
use crate::sys;
use crate::text::{Escaped, escape};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, OnceLock};

/// `1` enables every record. Any other value except `0` is a `log` filter, such as `sandrun::broker=debug`.
pub const FILTER_VARIABLE: &str = "SANDRUN_DEBUG";
/// The logger's descriptor is numbered above those that callers usually pass to `--keep-fd`.
const MIN_LOG_FD: RawFd = 255;

// Both are set only while logging is enabled.
static LOG_FD: OnceLock<RawFd> = OnceLock::new();
static SECRET_HASHES: OnceLock<Mutex<SecretHashes>> = OnceLock::new();

/// Recognizes secret values without storing them, because the broker inherits the logger's memory.
#[derive(Default)]
struct SecretHashes {
    hasher: RandomState,
    hashes_by_length: BTreeMap<usize, BTreeSet<u64>>,
}

impl SecretHashes {
    fn insert(&mut self, value: &[u8]) {
        if value.len() < MIN_SECRET_LENGTH {
            return;
        }
        // A caller may have escaped the text that contains the value.
        for form in [value, escape(OsStr::from_bytes(value)).as_bytes()] {
            self.hashes_by_length.entry(form.len()).or_default().insert(self.hasher.hash_one(form));
        }
    }

    fn find_matches(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for (&length, hashes) in &self.hashes_by_length {
            for (start, window) in text.windows(length).enumerate() {
                if hashes.contains(&self.hasher.hash_one(window)) {
                    ranges.push(start..start + length);
                }
            }
        }
        ranges
    }

    /// Replaces the registered values in `message`, and any text that has the syntax of a credential.
    fn redact_message(&self, message: &[u8]) -> Vec<u8> {
        let mut ranges = self.find_matches(message);
        ranges.extend(find_embedded_credentials(message));
        redact_ranges(message, &merge_ranges(ranges))
    }
}

/// Installs the logger if `SANDRUN_DEBUG` enables it. Call it once, before any thread starts.
pub fn init_debug_logging() {
    let Some(filter) = std::env::var_os(FILTER_VARIABLE).filter(|filter| !filter.is_empty() && filter != "0") else {
        return;
    };
    // The duplicate is close-on-exec, and stays valid if the process later redirects its standard streams.
    let stderr = sys::duplicate_descriptor(libc::STDERR_FILENO, MIN_LOG_FD);
    let Ok(stderr) = stderr.or_else(|_| sys::duplicate_descriptor(libc::STDERR_FILENO, 3)) else { return };
    LOG_FD.get_or_init(|| stderr.as_raw_fd());

    let secret_hashes = SECRET_HASHES.get_or_init(Mutex::default);
    for (name, value) in std::env::vars_os() {
        for range in find_credentials(name.as_bytes(), value.as_bytes()) {
            lock(secret_hashes).insert(&value.as_bytes()[range]);
        }
    }
    let mut builder = env_logger::Builder::new();
    builder.parse_filters(&if filter == "1" { "debug".into() } else { filter.to_string_lossy() });
    builder.target(env_logger::Target::Pipe(Box::new(File::from(stderr))));
    builder.format(|output, record| {
        let message = lock(secret_hashes).redact_message(record.args().to_string().as_bytes());
        writeln!(output, "[{} {}] {}", std::process::id(), record.target(), Escaped(OsStr::from_bytes(&message)))
    });
    // This fails only if a library user installed a logger before `sandrun::init`. That logger stays in use.
    if builder.try_init().is_ok() {
        log::debug!("sandrun {} started by process {}", env!("CARGO_PKG_VERSION"), std::os::unix::process::parent_id());
    }
}

/// Whether `fd` is the logger's duplicate of stderr.
pub fn is_debug_log_fd(fd: RawFd) -> bool {
    LOG_FD.get() == Some(&fd)
}

/// Redacts `values` from all later records. It does nothing while logging is disabled.
pub fn register_secret_values(values: &[impl AsRef<[u8]>]) {
    if let Some(secret_hashes) = SECRET_HASHES.get() {
        for value in values {
            lock(secret_hashes).insert(value.as_ref());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::credentials::REDACTED;

    fn redact_with_secrets(secrets: &[&str], message: &str) -> String {
        let mut secret_hashes = SecretHashes::default();
        for secret in secrets {
            secret_hashes.insert(secret.as_bytes());
        }
        String::from_utf8(secret_hashes.redact_message(message.as_bytes())).unwrap().replace(REDACTED, "#")
    }

    #[test]
    fn registered_values_are_redacted_when_escaped_or_overlapping() {
        assert_eq!(redact_with_secrets(&["abcdef", "defghij"], "open /x/abcdefghij.txt"), "open /x/#.txt");
        assert_eq!(redact_with_secrets(&["two\nlines"], r"value two\nlines"), "value #");
    }

    #[test]
    fn unregistered_credentials_are_redacted_by_syntax() {
        assert_eq!(redact_with_secrets(&[], "dial https://user:pw@host/"), "dial https://user:#@host/");
    }

    #[test]
    fn short_values_are_not_registered() {
        assert_eq!(redact_with_secrets(&["open"], "open /x"), "open /x");
    }
}
