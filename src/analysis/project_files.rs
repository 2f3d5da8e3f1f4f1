//! Lists a project's source files, without its dependencies and build output.

use std::path::{Path, PathBuf};

const EXCLUDED_DIRECTORIES: [&str; 7] =
    [".git", "node_modules", "site-packages", "target", "vendor", ".venv", "__pycache__"];

struct DirectoryEntry {
    path: PathBuf,
    /// False for a symlink to a directory.
    is_directory: bool,
}

/// An unreadable directory has no entries.
fn read_directory(directory: &Path) -> impl Iterator<Item = DirectoryEntry> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| DirectoryEntry {
        path: entry.path(),
        is_directory: entry.file_type().is_ok_and(|file_type| file_type.is_dir()),
    })
}

/// The sorted non-directory entries at most `max_depth` subdirectories below `directory`. Symlinks are not followed.
pub(super) fn list_project_files(directory: &Path, max_depth: usize) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for DirectoryEntry { path, is_directory } in read_directory(directory) {
        if !is_directory {
            files.push(path);
        } else if max_depth > 0 && !EXCLUDED_DIRECTORIES.iter().any(|name| path.ends_with(name)) {
            files.extend(list_project_files(&path, max_depth - 1));
        }
    }
    files.sort();
    files
}

/// Like [`list_project_files`], for a directory of skills or commands. A skill can have a name in
/// `EXCLUDED_DIRECTORIES`, and can be a symlink.
pub(super) fn list_skill_files(directory: &Path, max_depth: usize) -> Vec<PathBuf> {
    let is_skill = |path: &Path| path.join("SKILL.md").is_file();
    if is_skill(directory) {
        return list_project_files(directory, max_depth);
    }
    let mut files = Vec::new();
    for DirectoryEntry { path, is_directory } in read_directory(directory) {
        if max_depth > 0 && (is_directory || is_skill(&path)) && !path.ends_with(".git") {
            files.extend(list_skill_files(&path, max_depth - 1));
        } else {
            files.push(path);
        }
    }
    files
}
