//! The `[state]` table of a preset: which entries of an agent's state a run gets, and where they are stored.
//!
//! The agent works in a directory that is private to the run. Each listed entry there is a symlink to, or a copy
//! from, the agent's real directory or the workspace's store. Whatever else it writes is removed with the run.

use crate::config::run_paths::{RunPaths, compute_workspace_key};
use crate::git::repository::find_main_worktree;
use crate::policy::{CaseMode, Layer, Policy, Rights, Rule, RuleSubject, Verdict, is_beneath};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The name of `$RUN_STATE` in a run's TMPDIR.
pub const RUN_STATE_NAME: &str = "agent";
/// The directory, in the agent's own, that holds one store for each workspace.
pub const STORES_NAME: &str = "sandrun";
/// Longer project keys are truncated and get a hash.
const MAX_KEY_LENGTH: usize = 200;

/// In each list, a name that ends in `/` is a directory that the launch creates.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StateTable {
    /// The key of `[directories]` that the names are relative to.
    pub directory: String,
    /// The path, relative to `$RUN_STATE`, at which the agent looks for that directory.
    pub subdirectory: String,
    /// Readable in the real directory. A write is an ask.
    pub settings: Vec<String>,
    /// Existing entries whose names end in one of these are `settings` too.
    pub settings_suffixes: Vec<String>,
    /// Writable in the real directory.
    pub shared: Vec<String>,
    /// Writable in the workspace's store.
    pub workspace: Vec<String>,
    /// Created empty for each run.
    pub private: Vec<String>,
    /// Copied from the store at launch and back at exit, for entries that the agent does not accept as symlinks.
    pub saved: Vec<String>,
    /// Copied from the real directory at launch, and never back.
    pub copied: Vec<String>,
    /// `$RUN_STATE` replaces the parent of the real directory, so it gets symlinks to the granted entries there.
    pub links_siblings: bool,
    /// A directory with one entry for each project key. Those of this workspace are writable in the real directory.
    pub projects: Option<String>,
    pub filtered: Vec<FilteredFile>,
    pub import: Option<SessionImport>,
    /// Files in which earlier releases kept the sessions of all workspaces, each with its successor in the store.
    pub superseded: BTreeMap<String, String>,
}

/// A JSON file that all projects share. The store has a copy without the entries of other projects.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilteredFile {
    pub name: String,
    /// The key of `[directories]` that holds the original, if it is not the table's.
    pub directory: Option<String>,
    /// The original is directly in home, unless the user has set the directory's variable.
    #[serde(default)]
    pub in_home: bool,
    /// Top-level objects whose keys are project directories.
    #[serde(default)]
    pub keyed_by_path: Vec<String>,
    /// Top-level keys to leave out.
    #[serde(default)]
    pub omitted: Vec<String>,
}

/// How to recognise this workspace's sessions in a directory that holds those of every project.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SessionImport {
    pub directory: String,
    /// The depth of a session below `directory`, from 1.
    pub depth: usize,
    /// The file, in a session that is a directory, that names its working directory.
    pub file: Option<String>,
    /// The text before and after the working directory. The end of the file also terminates it.
    pub prefix: String,
    pub terminator: char,
    /// Entries of a session that are not imported.
    #[serde(default)]
    pub omitted: Vec<String>,
}

/// A [`StateTable`] resolved for one run.
#[derive(Debug, Default)]
pub struct StateLayout {
    pub table: StateTable,
    pub real_directory: PathBuf,
    /// The user has set the variable that names `real_directory`.
    pub is_relocated: bool,
    /// `$STORE`: persistent, and used by the runs of one workspace only.
    pub store: PathBuf,
    /// `$RUN_STATE`: removed with the run.
    pub run_root: PathBuf,
    /// The start directory, the workspace, and the main worktree of its repository.
    project_directories: BTreeSet<PathBuf>,
    /// `None` if the run started in the home directory, which contains all other projects.
    granted_workspace: Option<PathBuf>,
}

impl StateLayout {
    pub fn new(mut table: StateTable, real_directory: PathBuf, is_relocated: bool, run_paths: &RunPaths) -> Self {
        if !table.settings_suffixes.is_empty() {
            let entries = real_directory.read_dir().into_iter().flatten().flatten();
            let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
            table
                .settings
                .extend(names.filter(|name| table.settings_suffixes.iter().any(|suffix| name.ends_with(suffix))));
        }
        let mut project_directories = BTreeSet::from([run_paths.workspace.clone()]);
        if is_beneath(&run_paths.cwd, &run_paths.workspace) {
            project_directories.insert(run_paths.cwd.clone());
        }
        // Agents keep the memory and settings of a linked worktree under its main worktree.
        project_directories.extend(find_main_worktree(&run_paths.workspace));
        Self {
            store: real_directory.join(STORES_NAME).join(compute_workspace_key(&run_paths.workspace)),
            run_root: run_paths.tmp.join(RUN_STATE_NAME),
            table,
            real_directory,
            is_relocated,
            project_directories,
            granted_workspace: run_paths.workspace_granted.then(|| run_paths.workspace.clone()),
        }
    }

    /// Whether the state of a session that started in `directory` belongs to this workspace.
    pub fn is_own_project(&self, directory: &Path) -> bool {
        self.project_directories.contains(directory)
            || self.granted_workspace.as_ref().is_some_and(|workspace| directory.starts_with(workspace))
    }

    /// Whether a rule that the user wrote restricts reading `path`. The launcher copies no such file into a run.
    /// A rule from which the store is exempt does not count: it applies to the agent's tools, and the copy is the
    /// agent's.
    pub fn is_restricted_by_user(&self, policy: &Policy, path: &Path) -> bool {
        let exempts_store = |rule: &Rule| match &rule.subject {
            RuleSubject::Path { patterns, negated: true, .. } => {
                rule.source.layer == Layer::BuiltIn && patterns.iter().any(|pattern| pattern.root == self.store)
            }
            _ => false,
        };
        policy.create_cursor(path, false, CaseMode::Exact).matched_rules().iter().any(|(index, rights)| {
            let rule = &policy.rules()[*index as usize];
            rule.verdict != Verdict::Allow
                && rule.source.layer != Layer::BuiltIn
                && rights.intersects(Rights::READ)
                && !policy.rules().iter().any(|other| other.list_id == rule.list_id && exempts_store(other))
        })
    }

    /// The directory that the agent uses in place of `real_directory`.
    pub fn get_run_directory(&self) -> PathBuf {
        join_entry(&self.run_root, &self.table.subdirectory)
    }

    /// The entries of `table.projects` that belong to this workspace, relative to the state directory.
    pub fn list_project_entries(&self) -> Vec<String> {
        let Some(projects) = &self.table.projects else { return Vec::new() };
        self.project_directories.iter().map(|path| format!("{projects}/{}", encode_project_key(path))).collect()
    }
}

/// The existing entries of `directory` that rules name and do not deny, such as the script of a hook.
pub fn find_granted_entries(policy: &Policy, directory: &Path) -> BTreeSet<PathBuf> {
    let rules = policy.rules().iter().filter(|rule| rule.verdict == Verdict::Ask || rule.is_grant());
    let patterns = rules.filter_map(|rule| rule.as_path_rule()).flat_map(|(_, patterns)| patterns);
    let names = patterns.filter_map(|pattern| pattern.root.strip_prefix(directory).ok()?.iter().next());
    let mut entries = BTreeSet::from_iter(names.filter(|name| *name != STORES_NAME).map(|name| directory.join(name)));
    entries.retain(|path| {
        let decision = policy.create_cursor(path, true, CaseMode::Exact).decide(Rights::READ, false);
        !decision.is_explicit_deny() && path.exists()
    });
    entries
}

/// `directory` joined with a name from one of the lists, without its trailing slash.
pub fn join_entry(directory: &Path, name: &str) -> PathBuf {
    directory.join(name).components().collect()
}

/// The name of a project's entry: its path with `-` for each UTF-16 code unit that is not an ASCII letter or digit.
pub fn encode_project_key(directory: &Path) -> String {
    let units = Vec::from_iter(directory.to_string_lossy().encode_utf16());
    let encode_unit = |unit: &u16| u8::try_from(*unit).ok().filter(u8::is_ascii_alphanumeric).map_or('-', char::from);
    let key = String::from_iter(units.iter().take(MAX_KEY_LENGTH).map(encode_unit));
    if units.len() <= MAX_KEY_LENGTH {
        return key;
    }
    let hash = units.iter().fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(i32::from(*unit)));
    let quotients = std::iter::successors(Some(hash.unsigned_abs()), |rest| (*rest >= 36).then_some(rest / 36));
    let digits = Vec::from_iter(quotients.filter_map(|quotient| char::from_digit(quotient % 36, 36)));
    format!("{key}-{}", String::from_iter(digits.iter().rev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_project_key_is_truncated_and_hashed_as_claude_does() {
        assert_eq!(encode_project_key("/srv/a_b/é😀".as_ref()), "-srv-a-b----");
        let expected = format!("-{}-feo44x", "a".repeat(199));
        assert_eq!(encode_project_key(format!("/{}", "a".repeat(250)).as_ref()), expected);
    }
}
