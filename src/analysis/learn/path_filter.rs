//! Decides which paths an allow rule may be proposed for, and merges them into few rules.

use crate::config::environment::Environment;
use crate::config::programs::list_program_directories;
use crate::config::run_paths::RunPaths;
use crate::policy::{
    CaseMode, Layer, PathPattern, Policy, PolicySettings, Rights, Role, Rule, RuleSource, RuleSubject, Verdict,
};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Directories that many programs share. A proposed rule names a path below them.
const SHARED_HOME_DIRECTORIES: [&str; 6] =
    [".config", ".cache", ".local", ".local/share", ".local/state", ".local/lib"];
const SHARED_DIRECTORIES: [&str; 12] = [
    "/home",
    "/tmp",
    "/var",
    "/var/tmp",
    "/var/lib",
    "/var/cache",
    "/var/log",
    "/run",
    "/mnt",
    "/srv",
    "/dev",
    "/dev/shm",
];
const SYSTEM_DIRECTORIES: [&str; 9] = ["/usr", "/bin", "/sbin", "/lib", "/etc", "/opt", "/boot", "/proc", "/sys"];

/// Whether a rule for `path` would cover the files of many programs or projects.
pub fn is_shared_directory(path: &Path, RunPaths { home, workspace, .. }: &RunPaths) -> bool {
    home.starts_with(path)
        || workspace.starts_with(path)
        || SHARED_DIRECTORIES.iter().any(|directory| path == Path::new(directory))
        || SHARED_HOME_DIRECTORIES.iter().any(|directory| path == home.join(directory))
}

/// Lists the system directories, and those from which unconfined programs are started.
pub fn list_executed_directories(run_paths: &RunPaths, env: &Environment) -> Vec<PathBuf> {
    list_program_directories(run_paths, env).into_iter().chain(SYSTEM_DIRECTORIES.map(PathBuf::from)).collect()
}

pub(super) struct ProposalFilter<'a> {
    run_paths: &'a RunPaths,
    /// The run's policy plus an allow rule for `/`, so that only deny and ask rules restrict a path.
    restrictions: Policy,
    program_directories: Vec<PathBuf>,
    is_read_only: bool,
}

impl<'a> ProposalFilter<'a> {
    pub(super) fn new(policy: &Policy, run_paths: &'a RunPaths, env: &Environment) -> Self {
        let subject =
            RuleSubject::Path { rights: Rights::FILE, patterns: vec![PathPattern::from_literal("/")], negated: false };
        let allow_all = Rule::new(
            "Write(/)".into(),
            Verdict::Allow,
            subject,
            RuleSource::new(Layer::Run, ""),
            Role::Plain,
            u32::MAX,
        );
        let settings = PolicySettings { read_only: false, ..policy.settings().clone() };
        Self {
            run_paths,
            restrictions: Policy::new([policy.rules(), &[allow_all]].concat(), settings),
            program_directories: list_executed_directories(run_paths, env),
            is_read_only: policy.settings().read_only,
        }
    }

    /// Returns why no rule may grant `right` on `path`, or `None` if one may.
    pub(super) fn find_rejection_reason(&self, right: Rights, path: &Path) -> Option<String> {
        let cursor = self.restrictions.create_cursor(path, true, CaseMode::Exact);
        let find_restriction = |right| {
            let decision = cursor.decide(right, false);
            decision.rule().filter(|_| decision.verdict != Verdict::Allow)
        };
        // A file with a built-in write protection, such as a shell startup file, often contains secrets too.
        let find_protection = || find_restriction(Rights::WRITE).filter(|rule| rule.source.layer == Layer::BuiltIn);
        if let Some(rule) = find_restriction(right).or_else(find_protection) {
            return Some(rule.to_citation().to_string());
        }
        if is_shared_directory(path, self.run_paths) {
            return Some("a rule for this shared directory would be too broad".into());
        }
        if let Some(rule) = cursor.find_descendant_restriction() {
            return Some(format!("{} restricts a path below it", rule.to_citation()));
        }
        if right != Rights::WRITE {
            return None;
        }
        if self.is_read_only {
            return Some("the profile is read-only".into());
        }
        let overlaps_path = |directory: &PathBuf| path.starts_with(directory) || directory.starts_with(path);
        self.program_directories.iter().any(overlaps_path).then(|| "programs outside the sandbox depend on it".into())
    }

    /// Groups `paths` by their highest acceptable ancestor, and returns each group's lowest common ancestor.
    pub(super) fn merge_paths(&self, right: Rights, paths: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let mut groups: BTreeMap<&Path, Vec<&Path>> = BTreeMap::new();
        for path in paths {
            let ancestors =
                path.ancestors().take_while(|ancestor| self.find_rejection_reason(right, ancestor).is_none());
            groups.entry(ancestors.last().unwrap_or(path)).or_default().push(path);
        }
        let find_common_ancestor = |group: Vec<&Path>| {
            group[0].ancestors().find(|ancestor| group.iter().all(|path| path.starts_with(ancestor))).map(PathBuf::from)
        };
        groups.into_values().filter_map(find_common_ancestor).collect()
    }
}
