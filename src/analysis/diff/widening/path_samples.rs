//! Samples the path components that the active trie nodes of two policies distinguish.

use super::automaton::Automaton;
use super::budget::{Budget, BudgetExceeded};
use super::regex::{build_union, escape_literal, translate_component};
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::{DEPENDENCY_DIRECTORIES, Segment};
use crate::policy::path::trie::{NodeId, PathTrie, SelfLoop};
use crate::policy::{PathCursor, PathPattern};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::hash::Hash;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Any valid directory entry name other than `.` and `..`.
const COMPONENT_REGEX: &str = r"[^/\x00.][^/\x00]*|\.[^/\x00.][^/\x00]*|\.\.[^/\x00]+";

type Component = Vec<u8>;

/// A node in the trie of the old policy (index 0) or of the new one (index 1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PolicyNode {
    policy_index: usize,
    node_id: NodeId,
}

/// The state change when a glob matches.
#[derive(PartialEq, Eq, Hash)]
enum GlobEffect {
    EnterNode(PolicyNode),
    /// The child is a leaf. Each element of `pattern_ends` is a canonical rule index and `is_directory_only`.
    MatchRules {
        policy_index: usize,
        pattern_ends: BTreeSet<(u32, bool)>,
    },
}

/// An unanchored glob is active at every path, so its regex and effect are interned and compared by id.
#[derive(Clone, Copy)]
struct GlobEdge<'a> {
    regex_id: usize,
    effect_id: usize,
    policy_index: usize,
    glob: &'a ComponentPattern,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct NodeCacheKey {
    /// The active nodes that have glob children.
    nodes: Vec<PolicyNode>,
    excluded_components: BTreeSet<Component>,
}

/// Many sets of nodes have the same `ClassCacheKey`, and share one automaton search.
#[derive(PartialEq, Eq, Hash)]
struct ClassCacheKey {
    /// Regex ids, grouped by effect.
    regex_groups: Vec<Vec<usize>>,
    excluded_components: BTreeSet<Component>,
}

pub struct ComponentSampler<'a> {
    /// For each policy, maps a rule index to that of the first interchangeable rule.
    canonical_rules: &'a [Vec<u32>; 2],
    regex_ids: FxHashMap<String, usize>,
    effect_ids: FxHashMap<GlobEffect, usize>,
    /// Each list is sorted by `regex_id`.
    edges_by_node: FxHashMap<PolicyNode, Vec<GlobEdge<'a>>>,
    node_cache: FxHashMap<NodeCacheKey, Vec<Component>>,
    class_cache: FxHashMap<ClassCacheKey, Vec<Component>>,
}

impl<'a> ComponentSampler<'a> {
    pub fn new(canonical_rules: &'a [Vec<u32>; 2]) -> Self {
        Self {
            canonical_rules,
            regex_ids: FxHashMap::default(),
            effect_ids: FxHashMap::default(),
            edges_by_node: FxHashMap::default(),
            node_cache: FxHashMap::default(),
            class_cache: FxHashMap::default(),
        }
    }

    /// At least one component from each class that the active nodes of `cursors` distinguish.
    pub fn sample_components(
        &mut self,
        cursors: &[PathCursor<'a>; 2],
        budget: &mut Budget,
    ) -> Result<Vec<Component>, BudgetExceeded> {
        let mut literals = BTreeSet::new();
        let mut key = NodeCacheKey { nodes: Vec::new(), excluded_components: BTreeSet::new() };
        for (policy_index, cursor) in cursors.iter().enumerate() {
            for &node_id in cursor.active_nodes() {
                let node = cursor.trie().get_node(node_id);
                literals.extend(cursor.trie().list_literals(node));
                if node.self_loop == SelfLoop::ExceptDependencies {
                    literals.extend(DEPENDENCY_DIRECTORIES);
                }
                if node.list_glob_children().next().is_some() {
                    key.nodes.push(PolicyNode { policy_index, node_id });
                }
            }
        }
        loop {
            if !self.node_cache.contains_key(&key) {
                let samples = self.sample_globs(cursors, &key, budget)?;
                self.node_cache.insert(key.clone(), samples);
            }
            // A sample that equals a literal is in a class of its own, so its glob class needs another sample.
            let samples = &self.node_cache[&key];
            let collisions = Vec::from_iter(samples.iter().filter(|sample| literals.contains(&sample[..])).cloned());
            if collisions.is_empty() {
                return Ok(samples.iter().cloned().chain(literals.into_iter().map(Vec::from)).collect());
            }
            key.excluded_components.extend(collisions);
        }
    }

    fn get_glob_edges(&mut self, trie: &'a PathTrie, node: PolicyNode) -> &[GlobEdge<'a>] {
        let PolicyNode { policy_index, node_id } = node;
        self.edges_by_node.entry(node).or_insert_with(|| {
            let mut edges = Vec::new();
            for (glob, child_id) in trie.get_node(node_id).list_glob_children() {
                let child = trie.get_node(*child_id);
                let effect = if child.is_leaf() {
                    let canonical_rules = &self.canonical_rules[policy_index];
                    let ends = child
                        .pattern_ends
                        .iter()
                        .map(|end| (canonical_rules[end.rule_index as usize], end.is_directory_only));
                    GlobEffect::MatchRules { policy_index, pattern_ends: ends.collect() }
                } else {
                    GlobEffect::EnterNode(PolicyNode { policy_index, node_id: *child_id })
                };
                let regex_id = intern_value(&mut self.regex_ids, translate_component(glob));
                edges.push(GlobEdge {
                    regex_id,
                    effect_id: intern_value(&mut self.effect_ids, effect),
                    policy_index,
                    glob,
                });
            }
            edges.sort_by_key(|edge| edge.regex_id);
            edges
        })
    }

    fn sample_globs(
        &mut self,
        cursors: &[PathCursor<'a>; 2],
        key: &NodeCacheKey,
        budget: &mut Budget,
    ) -> Result<Vec<Component>, BudgetExceeded> {
        let mut edges = Vec::new();
        for &node in &key.nodes {
            edges.extend_from_slice(self.get_glob_edges(cursors[node.policy_index].trie(), node));
        }
        edges.sort_by_key(|edge| (edge.regex_id, edge.effect_id));
        edges.dedup_by_key(|edge| (edge.regex_id, edge.effect_id));
        // Globs with the same effects are merged into one regex, because N separate regexes can have 2^N classes.
        let mut groups_by_effects: FxHashMap<Vec<usize>, Vec<GlobEdge>> = FxHashMap::default();
        // These samples are redundant for detection, but give each added or removed rule an example of its own.
        let mut changed_samples = Vec::new();
        for same_regex in edges.chunk_by(|left, right| left.regex_id == right.regex_id) {
            let first_edge = same_regex[0];
            groups_by_effects
                .entry(same_regex.iter().map(|edge| edge.effect_id).collect())
                .or_default()
                .push(first_edge);
            if same_regex.iter().all(|edge| edge.policy_index == first_edge.policy_index) {
                changed_samples
                    .extend(sample_pattern(first_edge.glob).filter(|sample| !key.excluded_components.contains(sample)));
            }
        }
        let mut groups = Vec::from_iter(groups_by_effects.into_values());
        groups.sort_unstable_by_key(|group| group[0].regex_id);
        let class_key = ClassCacheKey {
            regex_groups: groups.iter().map(|group| group.iter().map(|edge| edge.regex_id).collect()).collect(),
            excluded_components: key.excluded_components.clone(),
        };
        let mut class_samples = match self.class_cache.entry(class_key) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(sample_classes(&groups, &key.excluded_components, budget)?).clone(),
        };
        class_samples.retain(|sample| !changed_samples.contains(sample));
        Ok([changed_samples, class_samples].concat())
    }
}

/// One component outside `excluded` from each class that `groups` distinguish.
fn sample_classes(
    groups: &[Vec<GlobEdge>],
    excluded: &BTreeSet<Component>,
    budget: &mut Budget,
) -> Result<Vec<Component>, BudgetExceeded> {
    let mut regexes = vec![build_union(excluded.iter().map(escape_literal))];
    regexes.extend(groups.iter().map(|group| build_union(group.iter().map(|edge| translate_component(edge.glob)))));
    let classes = Automaton::new(&regexes)?.list_classes(COMPONENT_REGEX, budget)?;
    Ok(classes.into_iter().filter(|class| !class.matching_regexes.contains(&0)).map(|class| class.sample).collect())
}

/// The id of `value` in `ids`, assigned sequentially.
fn intern_value<T: Eq + Hash>(ids: &mut FxHashMap<T, usize>, value: T) -> usize {
    let next_id = ids.len();
    *ids.entry(value).or_insert(next_id)
}

/// A component that `pattern` matches.
fn sample_pattern(pattern: &ComponentPattern) -> Option<Component> {
    match pattern {
        ComponentPattern::Literal(text) => Some(text.clone()),
        ComponentPattern::Wildcard(pieces) => Some(pieces.join(&b'x')),
        ComponentPattern::Glob(_) => {
            let mut automaton = Automaton::new(&[translate_component(pattern)]).ok()?;
            let classes = automaton.list_classes(COMPONENT_REGEX, &mut Budget::default()).ok()?;
            classes.into_iter().find(|class| !class.matching_regexes.is_empty()).map(|class| class.sample)
        }
    }
}

/// A path that `pattern` matches.
pub fn build_example_path(pattern: &PathPattern) -> Option<PathBuf> {
    pattern.segments.iter().try_fold(pattern.root.clone(), |path, segment| match segment {
        Segment::Component(component) => Some(path.join(OsStr::from_bytes(&sample_pattern(component)?))),
        _ => Some(path),
    })
}
