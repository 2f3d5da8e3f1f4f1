//! Follows the references into a directory outside the workspace that an answer or `sandrun grant` makes writable.

use super::agents::follow_agents;
use super::collector::ReferenceCollector;
use super::git::follow_git_configuration;
use super::rules::{AGENT_PROTECTION_TEXT, GIT_PROGRAMS_TEXT};
use super::startup_files::follow_startup_files;
use crate::config::environment::Environment;
use crate::config::merge::RuleMerger;
use crate::config::pattern_aliases::add_alias_patterns;
use crate::config::run_paths::RunPaths;
use crate::git::repository::{Repository, find_top_level};
use crate::git::user_config::UserConfig;
use crate::policy::granted_root::{ProtectionExtension, extend_protections};
use crate::policy::{Layer, PathPattern, Rights, Rule, is_beneath};
use crate::sys::symlinks::SymlinkCache;
use std::path::Path;

/// Returns the files that git, a shell or an agent executes, among those that `grant` makes writable.
pub fn find_granted_references(grant: &Rule, run_paths: &RunPaths, env: &Environment) -> Vec<ProtectionExtension> {
    let write_patterns = grant.as_path_rule().filter(|(rights, _)| rights.intersects(Rights::WRITE));
    let roots = write_patterns.into_iter().flat_map(|(_, patterns)| patterns).map(|pattern| &*pattern.root);
    let outside_roots = roots.filter(|root| !is_beneath(root, &run_paths.workspace));
    outside_roots.flat_map(|root| find_references(root, run_paths, env)).collect()
}

/// Gives the allows of the local policy file, where live grants are saved, the protections of a live grant.
pub(in crate::config) fn protect_saved_grants(merger: &mut RuleMerger) {
    let grants = merger.rules().iter().filter(|rule| rule.source.layer == Layer::Local && rule.is_grant());
    let extensions =
        Vec::from_iter(grants.flat_map(|grant| find_granted_references(grant, merger.run_paths(), merger.env())));
    extend_protections(merger.rules_mut(), &extensions);
}

/// Searches as a launch would if the checkout that contains `root` were its workspace.
fn find_references(root: &Path, run_paths: &RunPaths, env: &Environment) -> [ProtectionExtension; 2] {
    let top_level = find_top_level(root).filter(|top_level| !is_beneath(&run_paths.home, top_level));
    let checkout = top_level.or_else(|| root.ancestors().find(|path| path.is_dir())).unwrap_or(root);
    let checkout_paths = RunPaths {
        cwd: checkout.into(),
        workspace: checkout.into(),
        outermost_repository: checkout.into(),
        workspace_granted: true,
        ..run_paths.clone()
    };
    let collect_patterns = |rule_text: &str, follow_references: &dyn Fn(&mut ReferenceCollector)| {
        let mut symlinks = SymlinkCache::default();
        let mut collector = ReferenceCollector::new(&checkout_paths, env, &mut symlinks, vec![checkout.into()]);
        follow_references(&mut collector);
        let mut patterns = collector.into_references().protected;
        add_alias_patterns(&mut symlinks, &mut patterns);
        patterns.retain(|pattern| is_beneath(&pattern.root, root) || is_beneath(root, &pattern.root));
        ProtectionExtension { rule_text: rule_text.into(), patterns }
    };
    let git_programs = collect_patterns(GIT_PROGRAMS_TEXT, &|collector| {
        let repository = Repository::discover(checkout);
        let config_files = follow_git_configuration(collector, &repository, &UserConfig::default(), &[]);
        collector.protect_patterns(config_files.into_iter().map(PathPattern::from_literal));
    });
    let other_programs = collect_patterns(AGENT_PROTECTION_TEXT, &|collector| {
        follow_startup_files(collector);
        follow_agents(collector, None);
    });
    [git_programs, other_programs]
}
