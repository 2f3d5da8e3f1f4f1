//! What an approval request shows in addition to its target: the operation, a reason, and the diffs of its files.

use crate::text::{escape, truncate_middle};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

const MAX_REASON_CHARS: usize = 400;
const MAX_DIFF_BYTES: usize = 64 << 10;
/// The limit on the diffs of all files of one request.
const MAX_TOTAL_DIFF_BYTES: usize = 512 << 10;
const CONTEXT_LINE_COUNT: usize = 2;
/// After this long, the diff algorithm returns a correct diff that is not minimal.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

/// How an operation changes a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileStatus {
    /// The file does not exist yet.
    Added,
    /// The file gets other contents.
    Modified,
    /// The file is removed.
    Deleted,
}

impl FileStatus {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        }
    }
}

/// A change to one file whose new contents are known before the approval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileChange {
    /// The absolute path, escaped.
    pub path: String,
    /// Whether the file is added, modified or deleted.
    pub status: FileStatus,
    /// The hunks of a unified diff, with each line escaped. A line that starts with `[` reports an omission.
    pub diff: String,
    #[serde(skip)]
    contents_digest: [u8; 32],
}

impl FileChange {
    /// `old_bytes` is `None` for a file that is added, and `new_bytes` for one that is deleted.
    pub(crate) fn new(path: &Path, old_bytes: Option<&[u8]>, new_bytes: Option<&[u8]>) -> Self {
        let status = match (old_bytes, new_bytes) {
            (None, _) => FileStatus::Added,
            (_, None) => FileStatus::Deleted,
            _ => FileStatus::Modified,
        };
        let (old_bytes, new_bytes) = (old_bytes.unwrap_or_default(), new_bytes.unwrap_or_default());
        let mut hasher = Sha256::new().chain_update([status as u8]);
        for part in [path.as_os_str().as_bytes(), old_bytes, new_bytes] {
            hasher.update(part.len().to_le_bytes());
            hasher.update(part);
        }
        let mut diff = format_diff(old_bytes, new_bytes);
        truncate_diff(&mut diff, MAX_DIFF_BYTES);
        Self { path: escape(path), status, diff, contents_digest: hasher.finalize().into() }
    }
}

fn format_diff(old_bytes: &[u8], new_bytes: &[u8]) -> String {
    if old_bytes.contains(&0) || new_bytes.contains(&0) {
        return format!("[binary contents are not shown: from {} to {} bytes]\n", old_bytes.len(), new_bytes.len());
    }
    let escape_lines = |bytes: &[u8]| {
        Vec::from_iter(bytes.split(|byte| *byte == b'\n').map(|line| escape(OsStr::from_bytes(line)))).join("\n")
    };
    let (old_text, new_text) = (escape_lines(old_bytes), escape_lines(new_bytes));
    let diff = similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&*old_text, &*new_text);
    diff.unified_diff().context_radius(CONTEXT_LINE_COUNT).to_string()
}

/// Keeps the whole lines that fit in `max_bytes`, and appends the size of the rest.
fn truncate_diff(diff: &mut String, max_bytes: usize) {
    if diff.len() > max_bytes {
        let kept_bytes = memchr::memrchr(b'\n', &diff.as_bytes()[..max_bytes]).map_or(0, |index| index + 1);
        let omitted_bytes = diff.len() - kept_bytes;
        diff.replace_range(kept_bytes.., &format!("[{omitted_bytes} or more bytes of this diff are not shown]\n"));
    }
}

/// All strings are escaped. The run log, which the command can read, omits the diffs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AskDetails {
    /// A verb phrase that precedes the target, such as `delete`.
    pub operation: Option<String>,
    /// Why the approval is needed.
    pub reason: Option<String>,
    pub files: Vec<FileChange>,
}

impl AskDetails {
    pub fn from_files(files: impl IntoIterator<Item = FileChange>) -> Self {
        let mut files = Vec::from_iter(files);
        let mut remaining_bytes = MAX_TOTAL_DIFF_BYTES;
        for file in &mut files {
            truncate_diff(&mut file.diff, remaining_bytes);
            remaining_bytes = remaining_bytes.saturating_sub(file.diff.len());
        }
        Self { files, ..Self::default() }
    }

    pub fn with_operation(self, operation: &str) -> Self {
        Self { operation: Some(escape(operation)), ..self }
    }

    pub fn with_reason(self, reason: impl Display) -> Self {
        Self { reason: Some(truncate_middle(escape(reason.to_string()), MAX_REASON_CHARS)), ..self }
    }

    /// Identifies the complete contents of `files`, in the process that created them.
    pub fn list_digests(&self) -> Vec<[u8; 32]> {
        self.files.iter().map(|file| file.contents_digest).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_change(old_bytes: &[u8], new_bytes: &[u8]) -> FileChange {
        FileChange::new("/file".as_ref(), Some(old_bytes), Some(new_bytes))
    }

    #[test]
    fn diff_lines_are_escaped() {
        assert_eq!(create_change(b"a\nb\n", b"a\n\x1b[2J\rc\n").diff, "@@ -1,2 +1,2 @@\n a\n-b\n+\\u{1b}[2J\\rc\n");
    }

    #[test]
    fn truncated_diff_reports_the_omission_and_its_digest_covers_the_rest() {
        let [first, second] =
            ["a", "b"].map(|last_line| create_change(b"", ("line\n".repeat(MAX_DIFF_BYTES) + last_line).as_bytes()));
        assert!(first.diff.len() < MAX_DIFF_BYTES + 100 && first.diff.ends_with("are not shown]\n"));
        assert_eq!(first.diff, second.diff);
        assert_ne!(first.contents_digest, second.contents_digest);
    }
}
