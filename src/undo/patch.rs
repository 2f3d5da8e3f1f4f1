//! Line counts, and patches in the format that `git apply` reads.

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

const CONTEXT_LINE_COUNT: usize = 3;
/// After this long the diff of one file is still correct, but not minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);
const BASE85_DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BINARY_LINE_BYTES: usize = 52;

/// A regular file or a symlink.
pub struct FileVersion {
    pub mode: u32,
    pub bytes: Vec<u8>,
}

impl FileVersion {
    fn to_git_mode(&self) -> &'static str {
        match (self.mode & libc::S_IFMT, self.mode & libc::S_IXUSR) {
            (libc::S_IFLNK, _) => "120000",
            (_, 0) => "100644",
            _ => "100755",
        }
    }
}

fn get_bytes(version: Option<&FileVersion>) -> &[u8] {
    version.map_or(&[], |version| &version.bytes)
}

struct LineDiff<'a> {
    old_lines: Vec<&'a [u8]>,
    new_lines: Vec<&'a [u8]>,
    operations: Vec<DiffOp>,
}

impl<'a> LineDiff<'a> {
    /// `None` if either side is binary. As in git, only a line feed ends a line.
    fn new(old: &'a [u8], new: &'a [u8]) -> Option<Self> {
        if old.contains(&0) || new.contains(&0) {
            return None;
        }
        let [old_lines, new_lines] = [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let operations = capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, deadline);
        Some(Self { old_lines, new_lines, operations })
    }

    fn write_hunks(self, output: &mut dyn Write) -> io::Result<()> {
        let format_range =
            |range: Range<usize>| format!("{},{}", range.start + usize::from(!range.is_empty()), range.len());
        for hunk in group_diff_ops(self.operations, CONTEXT_LINE_COUNT) {
            let compute_range = |get_range: fn(&DiffOp) -> Range<usize>| {
                let start = hunk.iter().map(|operation| get_range(operation).start).min().unwrap_or_default();
                start..start + hunk.iter().map(|operation| get_range(operation).len()).sum::<usize>()
            };
            let [old_range, new_range] = [DiffOp::old_range, DiffOp::new_range].map(compute_range).map(format_range);
            writeln!(output, "@@ -{old_range} +{new_range} @@")?;
            for operation in &hunk {
                let old_lines = &self.old_lines[operation.old_range()];
                if operation.tag() == DiffTag::Equal {
                    write_lines(output, b' ', old_lines)?;
                } else {
                    write_lines(output, b'-', old_lines)?;
                    write_lines(output, b'+', &self.new_lines[operation.new_range()])?;
                }
            }
        }
        Ok(())
    }
}

fn write_lines(output: &mut dyn Write, marker: u8, lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        let suffix: &[u8] = if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
        output.write_all(&[&[marker], *line, suffix].concat())?;
    }
    Ok(())
}

/// The numbers of added and deleted lines. `None` for a binary file.
pub fn count_changed_lines(old: Option<&FileVersion>, new: Option<&FileVersion>) -> Option<(usize, usize)> {
    let operations = LineDiff::new(get_bytes(old), get_bytes(new))?.operations;
    let changes = operations.iter().filter(|operation| operation.tag() != DiffTag::Equal);
    Some(changes.fold((0, 0), |(added_count, deleted_count), operation| {
        (added_count + operation.new_range().len(), deleted_count + operation.old_range().len())
    }))
}

/// Writes the patch for the relative `path`. It is empty if git records nothing of the difference.
pub fn write_file_patch(
    output: &mut dyn Write,
    path: &Path,
    old: Option<&FileVersion>,
    new: Option<&FileVersion>,
) -> io::Result<()> {
    let (old_name, new_name) = (quote_path("a/", path), quote_path("b/", path));
    let has_same_bytes = get_bytes(old) == get_bytes(new);
    let mode_lines = match (old, new) {
        (Some(old), Some(new)) if (old.mode ^ new.mode) & libc::S_IFMT != 0 => {
            write_file_patch(output, path, Some(old), None)?;
            return write_file_patch(output, path, None, Some(new));
        }
        (Some(old), Some(new)) if old.to_git_mode() != new.to_git_mode() => {
            format!("old mode {}\nnew mode {}\n", old.to_git_mode(), new.to_git_mode())
        }
        (Some(old), None) => format!("deleted file mode {}\n", old.to_git_mode()),
        (None, Some(new)) => format!("new file mode {}\n", new.to_git_mode()),
        _ if has_same_bytes => return Ok(()),
        _ => String::new(),
    };
    write!(output, "diff --git {old_name} {new_name}\n{mode_lines}index {}..{}", hash_blob(old), hash_blob(new))?;
    match old.filter(|_| mode_lines.is_empty()) {
        Some(old) => writeln!(output, " {}", old.to_git_mode())?,
        None => writeln!(output)?,
    }
    if has_same_bytes {
        return Ok(());
    }
    let Some(diff) = LineDiff::new(get_bytes(old), get_bytes(new)) else {
        writeln!(output, "GIT binary patch")?;
        return [new, old].into_iter().try_for_each(|version| write_binary_literal(output, get_bytes(version)));
    };
    let [old_name, new_name] =
        [(old, &old_name), (new, &new_name)].map(|(version, name)| version.map_or("/dev/null", |_| name));
    writeln!(output, "--- {old_name}\n+++ {new_name}")?;
    diff.write_hunks(output)
}

/// git's object id, which a binary patch must have in full.
fn hash_blob(version: Option<&FileVersion>) -> String {
    let Some(FileVersion { bytes, .. }) = version else { return "0".repeat(40) };
    let digest = Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize();
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each line is a letter for its length, then that many deflated bytes in base 85.
fn write_binary_literal(output: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    writeln!(output, "literal {}", bytes.len())?;
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    for chunk in encoder.finish()?.chunks(BINARY_LINE_BYTES) {
        // The digits from index 10 on are `A` to `Z`, then `a` to `z`.
        let mut line = vec![BASE85_DIGITS[9 + chunk.len()]];
        for group in chunk.chunks(4) {
            let value = u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or_default()));
            line.extend((0..5).rev().map(|power| BASE85_DIGITS[(value / 85_u32.pow(power) % 85) as usize]));
        }
        line.push(b'\n');
        output.write_all(&line)?;
    }
    writeln!(output)
}

/// Quotes with C escapes unless every byte is printable ASCII.
fn quote_path(prefix: &str, path: &Path) -> String {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && byte != b'"' && byte != b'\\';
    let bytes = path.as_os_str().as_bytes();
    let escape_byte = |&byte: &u8| {
        if is_plain(byte) || byte == b' ' { char::from(byte).to_string() } else { format!("\\{byte:03o}") }
    };
    let quote = if bytes.iter().all(|byte| is_plain(*byte)) { "" } else { "\"" };
    format!("{quote}{prefix}{}{quote}", bytes.iter().map(escape_byte).collect::<String>())
}
