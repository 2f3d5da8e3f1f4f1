//! Compares path rules by a breadth-first search over pairs of cursors, one for each policy. Each step appends one
//! sample from each class of components, and a pair is expanded only if its state is new.

use super::budget::BudgetExceeded;
use super::comparison::{ExampleRequest, PolicyComparison, compute_semantic_key};
use super::path_samples::{ComponentSampler, build_example_path};
use crate::policy::path::trie::NodeId;
use crate::policy::{
    CaseMode, Layer, PathCursor, PathPattern, Policy, Rights, Role, Rule, RuleKind, RuleSubject, Verdict,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SINGLE_RIGHTS: [Rights; 3] = [Rights::READ, Rights::WRITE, Rights::CONNECT];
/// The cost in steps of descending to one component in both policies.
const DESCENT_COST: usize = 8;

/// The cursors of the old and the new policy at the same path.
type CursorPair<'a> = [PathCursor<'a>; 2];

/// The part of a cursor that determines the verdicts on its descendants.
#[derive(PartialEq, Eq, Hash)]
struct CursorState {
    non_leaf_nodes: Vec<NodeId>,
    /// By canonical rule index, sorted and without duplicates.
    matched_rules: Vec<(u32, Rights)>,
}

impl CursorState {
    fn new(cursor: &PathCursor, canonical_rules: &[u32]) -> Self {
        let non_leaf_nodes = cursor.active_nodes().iter().copied().filter(|id| !cursor.trie().get_node(*id).is_leaf());
        let mut matched_rules = Vec::from_iter(
            cursor.matched_rules().iter().map(|(index, rights)| (canonical_rules[*index as usize], *rights)),
        );
        matched_rules.sort_unstable();
        matched_rules.dedup();
        Self { non_leaf_nodes: non_leaf_nodes.collect(), matched_rules }
    }
}

/// Maps each rule index to that of the first rule that is interchangeable with it after a match: one with the same
/// rights, verdict and role, in the same block of consecutive negated or non-negated rules of a list.
fn compute_canonical_rules(policy: &Policy) -> Vec<u32> {
    let mut blocks_by_list = FxHashMap::default();
    let mut first_indexes = FxHashMap::default();
    let canonicalize_rule = |(index, rule): (u32, &Rule)| {
        let RuleSubject::Path { rights, negated, .. } = rule.subject else { return index };
        let (block_start, is_block_negated) = blocks_by_list.entry(rule.list_id).or_insert((index, negated));
        if *is_block_negated != negated {
            *block_start = index;
            *is_block_negated = negated;
        }
        *first_indexes.entry((*block_start, rights, rule.verdict, rule.role)).or_insert(index)
    };
    (0..).zip(policy.rules()).map(canonicalize_rule).collect()
}

fn has_same_path_rules(old: &Policy, new: &Policy) -> bool {
    let list_rule_keys = |policy: &Policy| {
        let rules = policy.rules().iter().filter(|rule| matches!(rule.subject, RuleSubject::Path { .. }));
        Vec::from_iter(rules.map(|rule| (rule.list_id, compute_semantic_key(rule))))
    };
    old.settings().profiles == new.settings().profiles
        && old.settings().read_only == new.settings().read_only
        && list_rule_keys(old) == list_rule_keys(new)
}

/// Both policies have the same unanchored built-in patterns, and each one multiplies the number of search states.
/// Omitting them causes no false positive, because `check_example` evaluates the complete policies.
fn remove_unanchored_protections(policy: &Policy) -> Policy {
    let is_built_in_restriction =
        |rule: &Rule| rule.is_protection() || rule.verdict == Verdict::Allow && rule.is_restriction();
    let mut rules = policy.rules().to_vec();
    // These roles affect no verdict.
    rules.retain(|rule| !matches!(rule.role, Role::Unreported | Role::Redacted(_)) || rule.as_path_rule().is_none());
    // `diff::masks` compares these separately.
    rules.retain(|rule| rule.kind != RuleKind::Mask);
    for rule in rules.iter_mut().filter(|rule| is_built_in_restriction(rule)) {
        if let RuleSubject::Path { patterns, .. } = &mut rule.subject {
            patterns.retain(|pattern| !pattern.is_unanchored());
        }
    }
    Policy::new(rules, policy.settings().clone())
}

/// Every suffix of an example path of an unanchored protection, shortest first.
fn list_protected_suffixes(policy: &Policy) -> Vec<PathBuf> {
    let protections = policy.rules().iter().filter(|rule| rule.is_protection()).filter_map(Rule::as_path_rule);
    let patterns = protections.flat_map(|(_, patterns)| patterns).filter(|pattern| pattern.is_unanchored());
    let examples = BTreeSet::from_iter(
        patterns.filter_map(|pattern| build_example_path(&PathPattern { root: PathBuf::new(), ..pattern.clone() })),
    );
    let mut suffixes = Vec::from_iter(examples.iter().flat_map(|example| {
        (0..=example.iter().count()).map(move |skip_count| PathBuf::from_iter(example.iter().skip(skip_count)))
    }));
    suffixes.sort_by_key(|suffix| suffix.iter().count());
    suffixes
}

/// Checks each changed `unprotect` entry on its own path, or else on the first protected path below it.
fn compare_unprotect_entries(comparison: &mut PolicyComparison) {
    let suffixes = list_protected_suffixes(comparison.old);
    let protection_lists =
        FxHashSet::from_iter(comparison.list_rules().filter(|rule| rule.is_protection()).map(|rule| rule.list_id));
    for rule in comparison.list_changed_rules(|subject| matches!(subject, RuleSubject::Path { negated: true, .. })) {
        let RuleSubject::Path { patterns, .. } = &rule.subject else { continue };
        if rule.source.layer == Layer::BuiltIn || !protection_lists.contains(&rule.list_id) {
            continue;
        }
        let prefixes = patterns.iter().filter_map(build_example_path);
        for path in prefixes
            .flat_map(|prefix| suffixes.iter().map(move |suffix| PathBuf::from_iter(prefix.iter().chain(suffix))))
        {
            if comparison.check_example(ExampleRequest::Path {
                right: Rights::WRITE,
                path,
                is_dir: false,
                is_created_by_run: false,
            }) {
                break;
            }
        }
    }
}

pub fn compare_path_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    if has_same_path_rules(comparison.old, comparison.new) {
        return Ok(());
    }
    compare_unprotect_entries(comparison);
    let policies = [comparison.old, comparison.new].map(remove_unanchored_protections);
    let canonical_rules = policies.each_ref().map(compute_canonical_rules);
    let mut sampler = ComponentSampler::new(&canonical_rules);
    let root = Path::new("/");
    let root_cursors = policies.each_ref().map(|policy| policy.create_cursor(root, true, CaseMode::Exact));
    check_cursors(comparison, &root_cursors, || root.into(), true);
    let nodes = root_cursors.iter().flat_map(|cursor| cursor.trie().nodes());
    let has_directory_pattern = nodes.flat_map(|node| &node.pattern_ends).any(|end| end.is_directory_only);
    // A run may connect to its own sockets without a rule, so a socket deny matters even in a denied subtree.
    let is_socket_subject =
        |subject: &RuleSubject| matches!(subject, RuleSubject::Path { rights: Rights::CONNECT, .. });
    let has_changed_socket_rule = !comparison.list_changed_rules(is_socket_subject).is_empty();
    let mut seen_states = FxHashSet::default();
    let mut queue = VecDeque::from([(root_cursors, root.to_path_buf())]);
    while let Some((parent_cursors, parent_path)) = queue.pop_front() {
        for component in sampler.sample_components(&parent_cursors, &mut comparison.budget)? {
            comparison.budget.consume_steps(DESCENT_COST)?;
            let build_path = || parent_path.join(OsStr::from_bytes(&component));
            let descend_both = |is_dir| parent_cursors.each_ref().map(|cursor| cursor.descend(&component, is_dir));
            let directory_cursors = descend_both(true);
            let file_cursors = has_directory_pattern.then(|| descend_both(false));
            let file_cursors = file_cursors.as_ref().unwrap_or(&directory_cursors);
            if !has_same_matches(file_cursors, &parent_cursors) {
                check_cursors(comparison, file_cursors, build_path, false);
            }
            if !has_same_matches(file_cursors, &directory_cursors) {
                check_cursors(comparison, &directory_cursors, build_path, true);
            }
            let [old, new] = &directory_cursors;
            let may_widen = |right: &Rights| !old.is_subtree_allowed(*right) && !new.is_subtree_denied(*right);
            if (has_changed_socket_rule || SINGLE_RIGHTS.iter().any(may_widen))
                && seen_states
                    .insert([CursorState::new(old, &canonical_rules[0]), CursorState::new(new, &canonical_rules[1])])
            {
                queue.push_back((directory_cursors, build_path()));
            }
        }
    }
    Ok(())
}

fn has_same_matches(left: &CursorPair, right: &CursorPair) -> bool {
    left.iter().zip(right).all(|(left, right)| left.matched_rules() == right.matched_rules())
}

/// Passes to `check_example` each right on which the cursors indicate a widening.
fn check_cursors(
    comparison: &mut PolicyComparison,
    cursors: &CursorPair,
    build_path: impl Fn() -> PathBuf,
    is_dir: bool,
) {
    for right in SINGLE_RIGHTS {
        let is_wider = |is_created: &bool| {
            let [old, new] = cursors.each_ref().map(|cursor| cursor.decide(right, *is_created));
            new.verdict < old.verdict || right == Rights::CONNECT && old.is_explicit() && !new.is_explicit()
        };
        if let Some(is_created) = [false, true].into_iter().find(is_wider) {
            comparison.check_example(ExampleRequest::Path {
                right,
                path: build_path(),
                is_dir,
                is_created_by_run: is_created,
            });
        }
    }
}
