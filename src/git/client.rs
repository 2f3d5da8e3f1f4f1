//! Runs read-only git commands, with every setting disabled by which a repository could execute a program.

use crate::sys::paths::MAX_FILE_BYTES;
use crate::text::Escaped;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

/// The start of a symlink's entry in the output of `ls-tree`.
const SYMLINK_ENTRY_PREFIX: &[u8] = b"120000 blob ";

/// The messages are escaped, because a repository controls the paths and git's stderr.
#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("{} is not in a git repository", Escaped(.0))]
    NotARepository(PathBuf),
    #[error("git is not on PATH")]
    ProgramNotFound,
    #[error("cannot run git: {0}")]
    Spawn(io::Error),
    #[error("git {subcommand}: {}", Escaped(.stderr))]
    CommandFailed { subcommand: String, stderr: String },
    #[error("git knows no commit `{}`; a shallow clone may have to fetch it first", Escaped(.0))]
    UnknownRevision(String),
    #[error("{}:{}: {error}", Escaped(.revision), Escaped(.path))]
    UnreadableFile { revision: String, path: PathBuf, error: BlobError },
}

/// A failure to read one object from `git cat-file --batch`.
#[derive(Debug, thiserror::Error)]
pub enum BlobError {
    #[error("the path contains a newline")]
    NewlineInPath,
    #[error("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20)]
    TooLarge,
    #[error("the output of git cat-file is truncated")]
    Truncated,
    #[error("the path is not a file in that commit; a symlink must stay within the repository")]
    NotAFile,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The contents of a file in a commit.
pub struct CommitFile {
    /// The absolute path in the working tree.
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

pub struct GitClient {
    top_level: PathBuf,
    program: PathBuf,
    variables: Vec<(OsString, OsString)>,
}

impl GitClient {
    /// git runs unconfined, so neither `program` nor a search path in `variables` may be writable by a run.
    pub fn new(top_level: PathBuf, program: PathBuf, variables: Vec<(OsString, OsString)>) -> Self {
        Self { top_level, program, variables }
    }

    pub fn top_level(&self) -> &Path {
        &self.top_level
    }

    pub fn list_tracked_files(&self) -> Result<Vec<PathBuf>, GitError> {
        self.list_paths(&["ls-files", "-z"])
    }

    /// The tracked files, and the untracked files that no ignore rule excludes.
    pub fn list_unignored_files(&self) -> Result<Vec<PathBuf>, GitError> {
        self.list_paths(&["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
    }

    /// The directory that contains the refs and the objects.
    pub fn find_common_directory(&self) -> Result<PathBuf, GitError> {
        let stdout = self.run_command(&["rev-parse", "--git-common-dir"])?;
        Ok(self.join_path(stdout.trim_ascii_end()))
    }

    /// The symlinks of `revision` that are missing from the working tree or have another target there.
    pub fn list_changed_symlinks(&self, revision: &str) -> Result<Vec<PathBuf>, GitError> {
        let commit = self.resolve_commit(revision)?;
        let listing = self.run_command(&["ls-tree", "-r", "-z", &commit])?;
        let mut reader = self.start_blob_reader()?;
        let mut changed = Vec::new();
        for entry in listing.split(|byte| *byte == 0).filter_map(|entry| entry.strip_prefix(SYMLINK_ENTRY_PREFIX)) {
            let Some(tab_index) = memchr::memchr(b'\t', entry) else { continue };
            let path = self.join_path(&entry[tab_index + 1..]);
            let old_target = reader.read_blob(OsStr::from_bytes(&entry[..tab_index]), true).ok().flatten();
            let new_target = path.read_link().ok();
            if old_target.as_deref() != new_target.as_ref().map(|target| target.as_os_str().as_bytes()) {
                changed.push(path);
            }
        }
        Ok(changed)
    }

    /// Reads from `revision` the paths that `select_paths` returns, given all paths of the commit. A selected path may
    /// pass through a symlink of the commit, and is then omitted if it does not exist.
    pub fn read_commit_files(
        &self,
        revision: &str,
        select_paths: impl FnOnce(&[PathBuf]) -> Vec<PathBuf>,
    ) -> Result<Vec<CommitFile>, GitError> {
        let commit = self.resolve_commit(revision)?;
        let commit_paths = self.list_paths(&["ls-tree", "-r", "-z", "--name-only", &commit])?;
        let mut reader = self.start_blob_reader()?;
        let mut files = Vec::new();
        for path in select_paths(&commit_paths) {
            let relative_path = path.strip_prefix(&self.top_level).unwrap_or(&path);
            let object_name = OsString::from_iter([commit.as_ref(), ":".as_ref(), relative_path.as_os_str()]);
            let blob = reader.read_blob(&object_name, commit_paths.contains(&path)).map_err(|error| {
                GitError::UnreadableFile { revision: revision.into(), path: relative_path.into(), error }
            })?;
            if let Some(bytes) = blob {
                files.push(CommitFile { path, bytes });
            }
        }
        Ok(files)
    }

    /// The object id of the commit that `revision` names.
    fn resolve_commit(&self, revision: &str) -> Result<String, GitError> {
        match self.run_command(&["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")]) {
            Ok(stdout) => Ok(String::from_utf8_lossy(&stdout).trim().into()),
            Err(GitError::CommandFailed { stderr, .. }) if stderr.contains("single revision") => {
                Err(GitError::UnknownRevision(revision.into()))
            }
            Err(error) => Err(error),
        }
    }

    fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().envs(self.variables.iter().map(|(name, value)| (name, value)));
        // git would otherwise fetch a missing object, with a transport that the repository's config selects.
        command.env("GIT_NO_LAZY_FETCH", "1").env("GIT_ALLOW_PROTOCOL", "");
        command.args(["--no-pager", "--no-replace-objects", "--no-optional-locks"]);
        command.args(["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"]);
        command.args(arguments).current_dir(&self.top_level).stdin(Stdio::null());
        command
    }

    /// Returns git's stdout. `arguments` starts with the subcommand.
    fn run_command(&self, arguments: &[&str]) -> Result<Vec<u8>, GitError> {
        let output = self.build_command(arguments).output().map_err(GitError::Spawn)?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let stderr = String::from_utf8_lossy(&output.stderr).trim().into();
        Err(GitError::CommandFailed { subcommand: arguments[0].into(), stderr })
    }

    /// Runs a command that prints NUL-terminated relative paths, and makes them absolute.
    fn list_paths(&self, arguments: &[&str]) -> Result<Vec<PathBuf>, GitError> {
        let stdout = self.run_command(arguments)?;
        Ok(stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(|name| self.join_path(name)).collect())
    }

    fn join_path(&self, relative_path: &[u8]) -> PathBuf {
        self.top_level.join(OsStr::from_bytes(relative_path))
    }

    fn start_blob_reader(&self) -> Result<BlobReader, GitError> {
        let mut command = self.build_command(&["cat-file", "--batch", "--follow-symlinks"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(GitError::Spawn)?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both streams are piped");
        Ok(BlobReader { stdin, stdout: BufReader::new(stdout), _child: ChildReaper(child) })
    }
}

/// A running `git cat-file --batch`.
struct BlobReader {
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
    /// Declared last, so that both pipes are closed before its `wait`.
    _child: ChildReaper,
}

impl BlobReader {
    /// A missing object is an error if `must_exist` is set, and `None` otherwise.
    fn read_blob(&mut self, object_name: &OsStr, must_exist: bool) -> Result<Option<Vec<u8>>, BlobError> {
        if object_name.as_bytes().contains(&b'\n') {
            return Err(BlobError::NewlineInPath);
        }
        self.stdin.write_all(&[object_name.as_bytes(), b"\n"].concat())?;
        read_batch_response(&mut self.stdout, must_exist)
    }
}

/// Waits for the child process when it is dropped.
struct ChildReaper(Child);

impl Drop for ChildReaper {
    fn drop(&mut self) {
        if let Err(error) = self.0.wait() {
            log::debug!("cannot wait for git cat-file: {error}");
        }
    }
}

/// Parses one response of `cat-file --batch`: a header line, and for a blob its contents and a newline.
fn read_batch_response(stdout: &mut impl BufRead, must_exist: bool) -> Result<Option<Vec<u8>>, BlobError> {
    let mut header = Vec::new();
    stdout.read_until(b'\n', &mut header)?;
    match String::from_utf8_lossy(&header).split_whitespace().collect::<Vec<_>>()[..] {
        [.., "missing"] if !must_exist => Ok(None),
        [_, "blob", size] => {
            let size = size.parse::<u64>().ok().filter(|size| *size <= MAX_FILE_BYTES).ok_or(BlobError::TooLarge)?;
            let mut bytes = Vec::new();
            stdout.take(size + 1).read_to_end(&mut bytes)?;
            let is_complete = bytes.pop() == Some(b'\n') && bytes.len() as u64 == size;
            if is_complete { Ok(Some(bytes)) } else { Err(BlobError::Truncated) }
        }
        _ => Err(BlobError::NotAFile),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_response(response: &str, must_exist: bool) -> Result<Option<Vec<u8>>, BlobError> {
        read_batch_response(&mut response.as_bytes(), must_exist)
    }

    #[test]
    fn batch_response_yields_exactly_the_announced_bytes() {
        assert_eq!(parse_response("1a blob 3\na\nb\n2b blob 0\n\n", true).unwrap().unwrap(), b"a\nb");
        assert!(matches!(parse_response("1a blob 3\nab\n", true), Err(BlobError::Truncated)));
        assert!(matches!(parse_response("1a blob 99999999\n", true), Err(BlobError::TooLarge)));
    }

    #[test]
    fn missing_object_is_an_error_only_if_it_must_exist() {
        assert!(matches!(parse_response("HEAD:a b missing\n", false), Ok(None)));
        assert!(matches!(parse_response("HEAD:a b missing\n", true), Err(BlobError::NotAFile)));
        assert!(matches!(parse_response("symlink 4\n/etc\n", false), Err(BlobError::NotAFile)));
    }
}
