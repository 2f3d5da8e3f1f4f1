//! Exempts an agent's program and state from the imported denies that were written for its tools and commands.

use super::negations::exempt_paths;
use crate::config::builtin;
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::PolicyDocument;
use crate::config::environment::Environment;
use crate::config::merge::RuleMerger;
use crate::config::options::LoadOptions;
use crate::config::programs::find_program;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::policy::{Layer, PathPattern, Rights, Rule, RuleKind, RuleSubject, Verdict};
use crate::sys::symlinks::canonicalize_existing_prefix;
use rustc_hash::FxHashMap;
use std::path::PathBuf;

/// Exempts the agent's program and state from each imported deny of an ancestor directory, because such a rule targets
/// the agent's tools or commands. Also removes the sandbox block's `Env` denies of `bound_variables`, whose values are
/// placeholders. Call it after `add_preset_rules`.
pub fn exempt_agent_requirements(
    merger: &mut RuleMerger,
    documents: &[(PolicyDocument, bool)],
    options: &LoadOptions,
    bound_variables: &[&str],
) {
    let Some(preset) = options.get_preset_name() else { return };
    let restrictions = list_agent_restrictions(documents, preset);
    if restrictions.is_empty() {
        return;
    }
    let find_restriction =
        |rule: &Rule| restrictions.get(&(&*rule.source.file, rule.source.line, &*rule.text)).copied();
    merger.rules_mut().retain(|rule| {
        !(matches!(&rule.subject, RuleSubject::Env(name) if bound_variables.contains(&name.as_str()))
            && find_restriction(rule).is_some_and(|restriction| restriction.list_kind != ListKind::Permissions))
    });
    let mut required_paths = None;
    for index in 0..merger.rules().len() {
        let rule = &merger.rules()[index];
        let Some(((rights, patterns), restriction)) = rule.as_path_rule().zip(find_restriction(rule)) else {
            continue;
        };
        if restriction.list_kind == ListKind::Credentials {
            continue;
        }
        let required_paths: &RequiredPaths =
            required_paths.get_or_insert_with(|| collect_required_paths(merger, preset, options));
        let is_state = |pattern: &PathPattern| required_paths.state.iter().any(|state| pattern.root.starts_with(state));
        let (readable, writable) = if restriction.binds_commands && patterns.iter().all(is_state) {
            // The rule protects the state from commands, which sandrun cannot distinguish from the agent.
            // `preset::checks` reports the conflict.
            (Vec::new(), required_paths.store.iter().filter(|_| rights == Rights::WRITE).cloned().collect())
        } else {
            // A reference in the user's settings lifts a managed deny only if that deny covers a state directory.
            let is_specific_managed_deny = rule.source.layer == Layer::Managed
                && !patterns
                    .iter()
                    .any(|pattern| required_paths.state.iter().any(|state| pattern.covers_subtree(state)));
            let references = required_paths.references.iter().filter(|_| !is_specific_managed_deny);
            (required_paths.readable.iter().chain(references).cloned().collect(), required_paths.writable.clone())
        };
        let reason = format!("what {preset} needs");
        exempt_paths(merger, index, &reason, Rights::READ, &readable);
        exempt_paths(merger, index, &reason, Rights::FILE, &writable);
    }
}

fn collect_required_paths(merger: &RuleMerger, preset: &str, options: &LoadOptions) -> RequiredPaths {
    let programs =
        find_program_paths(options, merger.run_paths(), merger.env()).into_iter().map(PathPattern::from_literal);
    let mut required_paths = RequiredPaths { readable: programs.collect(), ..RequiredPaths::default() };
    let preset_source = builtin::create_source(preset);
    for rule in merger.rules().iter().filter(|rule| rule.source == preset_source && rule.is_grant()) {
        let Some((rights, patterns)) = rule.as_path_rule() else { continue };
        if rule.verdict == Verdict::Ask {
            required_paths.state.extend(patterns.iter().map(|pattern| pattern.root.clone()));
        } else if rule.kind == RuleKind::AgentReferences {
            required_paths.references.extend_from_slice(patterns);
        } else if rights.intersects(Rights::WRITE) {
            required_paths.writable.extend_from_slice(patterns);
            if rule.kind == RuleKind::AgentStore {
                required_paths.store.extend_from_slice(patterns);
            }
        } else {
            required_paths.readable.extend_from_slice(patterns);
        }
    }
    required_paths
}

/// The paths that the preset grants, and the agent's program.
#[derive(Default)]
struct RequiredPaths {
    /// The preset's directories.
    state: Vec<PathBuf>,
    readable: Vec<PathPattern>,
    /// The files that the user's settings reference.
    references: Vec<PathPattern>,
    writable: Vec<PathPattern>,
    /// `$STORE`, which is also in `writable`.
    store: Vec<PathPattern>,
}

#[derive(Clone, Copy)]
struct AgentRestriction {
    list_kind: ListKind,
    /// Without sandrun, the agent's sandbox would apply the rule to commands.
    binds_commands: bool,
}

/// The imported denies and asks that would not apply to the agent process of `preset`, by file, line and text.
fn list_agent_restrictions<'a>(
    documents: &'a [(PolicyDocument, bool)],
    preset: &str,
) -> FxHashMap<(&'a str, u32, &'a str), AgentRestriction> {
    let mut restrictions = FxHashMap::default();
    for (document, _) in documents {
        for list in document.main.lists.iter().filter(|list| list.verdict != Verdict::Allow) {
            let list_kind = document.get_list_kind(list);
            let is_sandbox = list_kind != ListKind::Permissions;
            // Claude Code still applies its `permissions` to its tools.
            if !is_sandbox && (document.dialect != Dialect::Claude || preset != "claude") {
                continue;
            }
            let restriction =
                AgentRestriction { list_kind, binds_commands: is_sandbox || document.imported.binds_commands };
            // Two lists on one line can have the same key. The later `ListKind` is stricter, so it overwrites.
            for RuleEntry { text, source } in &list.entries {
                restrictions.insert((&*source.file, source.line, &**text), restriction);
            }
        }
    }
    restrictions
}

/// The command's program, as named and as resolved. For an npm package, also its installation prefix, which holds
/// its other files and usually `node`.
fn find_program_paths(options: &LoadOptions, run_paths: &RunPaths, env: &Environment) -> Vec<PathBuf> {
    let program_path = options.program.as_ref().and_then(|program| find_program(program.as_ref(), &run_paths.cwd, env));
    let Some(program) = program_path else { return Vec::new() };
    let target = canonicalize_existing_prefix(&program);
    let packages = target.ancestors().filter(|directory| directory.ends_with("lib/node_modules")).last();
    let node = packages.and_then(|packages| Some(packages.parent()?.with_file_name("bin/node")));
    packages.map(PathBuf::from).into_iter().chain(node).chain([program, target.clone()]).collect()
}
