//! The accumulator to which every source of rules appends while a policy is loaded.

use super::diagnostics::Diagnostic;
use super::environment::Environment;
use super::pattern_aliases::add_alias_patterns;
use super::run_paths::RunPaths;
use super::source_text::RuleEntry;
use crate::policy::{Role, Rule, RuleSubject, Verdict};
use crate::sys::symlinks::SymlinkCache;

/// Enough for the built-in rules and the paths that they name, so that a default launch does not reallocate.
const INITIAL_RULE_CAPACITY: usize = 384;
const INITIAL_PATH_CAPACITY: usize = 224;

/// Collects the rules and diagnostics of one policy.
pub struct RuleMerger<'a> {
    run_paths: &'a RunPaths,
    env: &'a Environment,
    unprotect_entries: &'a [RuleEntry],
    rules: Vec<Rule>,
    diagnostics: Vec<Diagnostic>,
    symlinks: SymlinkCache,
    list_count: u32,
}

impl<'a> RuleMerger<'a> {
    pub(super) fn new(run_paths: &'a RunPaths, env: &'a Environment, unprotect_entries: &'a [RuleEntry]) -> Self {
        Self {
            run_paths,
            env,
            unprotect_entries,
            rules: Vec::with_capacity(INITIAL_RULE_CAPACITY),
            diagnostics: Vec::new(),
            symlinks: SymlinkCache::with_capacity(INITIAL_PATH_CAPACITY),
            list_count: 0,
        }
    }

    pub(super) fn run_paths(&self) -> &'a RunPaths {
        self.run_paths
    }

    /// The launcher's environment, which supplies the directories that built-in patterns name.
    pub(super) fn env(&self) -> &'a Environment {
        self.env
    }

    /// The `unprotect` entries of the trusted documents.
    pub(super) fn unprotect_entries(&self) -> &'a [RuleEntry] {
        self.unprotect_entries
    }

    pub(super) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Unlike [`Self::add_rule`], a change through this reference adds no symlink aliases.
    pub(super) fn rules_mut(&mut self) -> &mut Vec<Rule> {
        &mut self.rules
    }

    pub(super) fn symlinks_mut(&mut self) -> &mut SymlinkCache {
        &mut self.symlinks
    }

    /// Returns an unused value for `Rule::list`. A negation affects only the earlier rules of its own list.
    pub(super) fn allocate_list(&mut self) -> u32 {
        self.list_count += 1;
        self.list_count
    }

    /// Appends a rule. A path deny or ask is extended to the targets of the symlinks in its literal prefix.
    pub(super) fn add_rule(
        &mut self,
        entry: RuleEntry,
        verdict: Verdict,
        mut subject: RuleSubject,
        mut role: Role,
        list: u32,
    ) -> &mut Rule {
        if let RuleSubject::Path { patterns, negated: false, .. } = &mut subject
            && verdict != Verdict::Allow
        {
            let original_count = patterns.len();
            add_alias_patterns(&mut self.symlinks, patterns);
            // An ask also grants what it matches, and a repository can contain a symlink to any path.
            if patterns.len() > original_count && verdict == Verdict::Ask {
                role = Role::RestrictOnly;
            }
        }
        self.rules.push_mut(Rule::new(entry.text, verdict, subject, entry.source, role, list))
    }

    pub(super) fn add_diagnostic(&mut self, diagnostic: Diagnostic) {
        self.diagnostics.push(diagnostic);
    }

    pub(super) fn into_parts(self) -> (Vec<Rule>, Vec<Diagnostic>) {
        (self.rules, self.diagnostics)
    }
}
