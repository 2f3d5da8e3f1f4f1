//! The path patterns of a policy as one trie of components, so that a single traversal of a path finds every match.
//!
//! Every launch builds a trie. To keep that cheap, literal components are interned and all literal edges are in one
//! table, so a literal node needs no allocation of its own.

use crate::policy::builtin_data::GENERATED_DIRECTORIES;
use crate::policy::path::component::{CaseMode, ComponentPattern};
use crate::policy::path::glob_index::GlobIndex;
use crate::policy::path::pattern::{PathPattern, Segment, split_components};
use crate::policy::rights::Rights;
use crate::policy::rule::{Role, Rule, RuleKind, RuleSubject, Verdict};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::num::NonZeroU32;

pub type NodeId = u32;
pub(super) const ROOT_NODE: NodeId = 0;

/// An index into `PathTrie::literals`.
type LiteralId = u32;
/// Most path components fit inline.
type LiteralBytes = SmallVec<u8, 24>;

/// The components on which a `**` node stays active.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SelfLoop {
    /// The node is not a `**`.
    #[default]
    None,
    AnyComponent,
    /// Any component that is not in `DEPENDENCY_DIRECTORIES`.
    ExceptDependencies,
    /// Any component that is not in `GENERATED_DIRECTORIES`.
    ExceptGenerated,
}

/// The combined effects of the patterns that continue below a node.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DescendantRights {
    pub restricted: Rights,
    pub granted: Rights,
    /// The rights of negated denies and asks.
    pub exempted: Rights,
    /// The rights of negated allows.
    pub revoked: Rights,
    /// Some pattern belongs to a restriction or to its negation.
    pub has_restriction: bool,
}

impl DescendantRights {
    fn from_rule(rule: &Rule, rights: Rights, is_negated: bool) -> Self {
        let select_if = |condition: bool, rights: Rights| if condition { rights } else { Rights::empty() };
        let is_allow = rule.verdict == Verdict::Allow;
        Self {
            restricted: select_if(!is_allow && !is_negated, rights.get_restricted_rights()),
            granted: select_if(rule.is_grant(), rights.get_granted_rights()),
            // Negated protections match anywhere in the workspace, but override only the protections' own asks.
            // The same holds for masks.
            exempted: select_if(
                !is_allow && is_negated && !rule.is_protection() && rule.kind != RuleKind::Mask,
                rights.get_restricted_rights(),
            ),
            revoked: select_if(is_allow && is_negated && rule.role != Role::Unreported, rights.get_granted_rights()),
            has_restriction: rule.is_restriction(),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.restricted |= other.restricted;
        self.granted |= other.granted;
        self.exempted |= other.exempted;
        self.revoked |= other.revoked;
        self.has_restriction |= other.has_restriction;
    }
}

/// A pattern that ends at a node.
#[derive(Clone, Copy, Debug)]
pub struct PatternEnd {
    pub rule_index: u32,
    pub is_directory_only: bool,
}

#[derive(Debug, Default)]
pub struct TrieNode {
    /// The `**` children. They match zero components, so they become active together with this node.
    pub(super) recursive_children: SmallVec<NodeId, 2>,
    pub self_loop: SelfLoop,
    pub pattern_ends: SmallVec<PatternEnd, 1>,
    pub(super) descendant_rights: DescendantRights,
    /// The index of the first deny or ask that continues below this node and is not a built-in protection.
    pub(super) first_restriction: Option<u32>,
    /// The label of the edge from the parent, if that edge is literal.
    literal_id: LiteralId,
    /// The literal children are a linked list. `ROOT_NODE` is never a child, so the ids are nonzero.
    first_literal_child: Option<NonZeroU32>,
    next_literal_sibling: Option<NonZeroU32>,
    glob_children: Option<Box<GlobIndex<NodeId>>>,
}

impl TrieNode {
    pub fn list_glob_children(&self) -> impl Iterator<Item = &(ComponentPattern, NodeId)> {
        self.glob_children.iter().flat_map(|index| index.iter())
    }

    /// Whether no pattern continues below this node.
    pub fn is_leaf(&self) -> bool {
        self.self_loop == SelfLoop::None
            && self.recursive_children.is_empty()
            && self.first_literal_child.is_none()
            && self.glob_children.is_none()
    }
}

/// A path component, case-folded and hashed once for all active nodes.
pub(super) struct ComponentKey<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// `None` if no pattern has the component as a literal.
    literal_id: Option<LiteralId>,
}

#[derive(Debug)]
pub struct PathTrie {
    nodes: Vec<TrieNode>,
    case: CaseMode,
    literals: Vec<LiteralBytes>,
    literal_ids: FxHashMap<LiteralBytes, LiteralId>,
    /// Maps a parent and a label to the child.
    literal_edges: FxHashMap<(NodeId, LiteralId), NodeId>,
}

/// What a rule adds to each node on the path of one of its patterns.
#[derive(Clone, Copy)]
struct RuleEffect {
    rule_index: u32,
    rights: DescendantRights,
    /// The value for `TrieNode::first_restriction`.
    restriction: Option<u32>,
}

impl PathTrie {
    /// Inserts the patterns of `rules` for which `is_included` returns true.
    pub(super) fn new(rules: &[Rule], case: CaseMode, is_included: impl Fn(&PathPattern) -> bool) -> Self {
        let count_patterns = |rule: &Rule| match &rule.subject {
            RuleSubject::Path { patterns, .. } => patterns.iter().filter(|pattern| is_included(pattern)).count(),
            _ => 0,
        };
        // Patterns share prefixes: in the built-in policy, each adds about 1.3 nodes and 0.5 distinct literals.
        let pattern_count: usize = rules.iter().map(count_patterns).sum();
        let mut trie = Self {
            nodes: Vec::with_capacity(pattern_count * 2 + 1),
            case,
            literals: Vec::with_capacity(pattern_count * 2 / 3),
            literal_ids: FxHashMap::with_capacity_and_hasher(pattern_count * 2 / 3, FxBuildHasher),
            literal_edges: FxHashMap::with_capacity_and_hasher(pattern_count, FxBuildHasher),
        };
        trie.push_node(TrieNode::default());
        let mut previous_root = Vec::new();
        for (rule_index, rule) in (0..).zip(rules) {
            let RuleSubject::Path { rights, patterns, negated } = &rule.subject else { continue };
            let rights = DescendantRights::from_rule(rule, *rights, *negated);
            let restriction = (!rights.restricted.is_empty() && !rule.is_protection()).then_some(rule_index);
            for pattern in patterns.iter().filter(|pattern| is_included(pattern)) {
                trie.insert_pattern(pattern, RuleEffect { rule_index, rights, restriction }, &mut previous_root);
            }
        }
        trie
    }

    pub fn nodes(&self) -> &[TrieNode] {
        &self.nodes
    }

    pub fn get_node(&self, id: NodeId) -> &TrieNode {
        &self.nodes[id as usize]
    }

    pub fn case(&self) -> CaseMode {
        self.case
    }

    /// The labels of the literal edges from `node`, and the components that end its `ExceptGenerated` loop.
    pub fn list_literals(&self, node: &TrieNode) -> impl Iterator<Item = &[u8]> + use<'_> {
        let get_child = |id: Option<NonZeroU32>| id.map(|id| self.get_node(id.get()));
        let children = std::iter::successors(get_child(node.first_literal_child), move |child| {
            get_child(child.next_literal_sibling)
        });
        let loop_exits = if node.self_loop == SelfLoop::ExceptGenerated { GENERATED_DIRECTORIES } else { &[] };
        children
            .map(|child| &self.literals[child.literal_id as usize][..])
            .chain(loop_exits.iter().map(|name| name.as_bytes()))
    }

    pub(super) fn create_key<'a>(&self, component: &'a [u8]) -> ComponentKey<'a> {
        let bytes = self.case.to_key(component);
        ComponentKey { literal_id: self.literal_ids.get(&*bytes).copied(), bytes }
    }

    /// Calls `visit` with each child of `parent` whose edge matches `key`, possibly more than once.
    pub(super) fn visit_children(&self, parent: NodeId, key: &ComponentKey, mut visit: impl FnMut(NodeId)) {
        if let Some(child) = key.literal_id.and_then(|literal_id| self.literal_edges.get(&(parent, literal_id))) {
            visit(*child);
        }
        if let Some(index) = &self.get_node(parent).glob_children {
            index.visit_matches(&key.bytes, visit);
        }
    }

    fn push_node(&mut self, node: TrieNode) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() as NodeId - 1
    }

    /// `previous_root` caches the components and nodes of the last pattern's root, which the next one mostly shares.
    fn insert_pattern<'a>(
        &mut self,
        pattern: &'a PathPattern,
        effect: RuleEffect,
        previous_root: &mut Vec<(&'a [u8], NodeId)>,
    ) {
        let mut current = ROOT_NODE;
        for (depth, component) in split_components(&pattern.root).enumerate() {
            self.add_descendant_effect(current, effect);
            if previous_root.get(depth).is_none_or(|(cached, _)| *cached != component) {
                previous_root.truncate(depth);
                previous_root.push((component, self.insert_literal(current, component)));
            }
            current = previous_root[depth].1;
        }
        for segment in &pattern.segments {
            self.add_descendant_effect(current, effect);
            current = match segment {
                Segment::Component(ComponentPattern::Literal(component)) => self.insert_literal(current, component),
                Segment::Component(glob) => self.insert_glob(current, &glob.to_case_mode(self.case)),
                Segment::Recursive => self.insert_recursive(current, SelfLoop::AnyComponent),
                Segment::RecursiveExceptDependencies => self.insert_recursive(current, SelfLoop::ExceptDependencies),
                Segment::RecursiveExceptGenerated => self.insert_recursive(current, SelfLoop::ExceptGenerated),
            };
        }
        let end = PatternEnd { rule_index: effect.rule_index, is_directory_only: pattern.is_directory_only };
        self.nodes[current as usize].pattern_ends.push(end);
    }

    fn add_descendant_effect(&mut self, id: NodeId, effect: RuleEffect) {
        let node = &mut self.nodes[id as usize];
        node.descendant_rights.merge(effect.rights);
        node.first_restriction = node.first_restriction.or(effect.restriction);
    }

    fn insert_literal(&mut self, parent: NodeId, component: &[u8]) -> NodeId {
        let bytes = LiteralBytes::from(&*self.case.to_key(component));
        let literal_id = *self.literal_ids.entry(bytes).or_insert_with_key(|bytes| {
            self.literals.push(bytes.clone());
            self.literals.len() as LiteralId - 1
        });
        let new_id = self.nodes.len() as NodeId;
        let child = *self.literal_edges.entry((parent, literal_id)).or_insert(new_id);
        if child == new_id {
            let first_child = &mut self.nodes[parent as usize].first_literal_child;
            let next_literal_sibling = std::mem::replace(first_child, NonZeroU32::new(child));
            self.push_node(TrieNode { literal_id, next_literal_sibling, ..TrieNode::default() });
        }
        child
    }

    fn insert_glob(&mut self, parent: NodeId, glob: &ComponentPattern) -> NodeId {
        let new_id = self.nodes.len() as NodeId;
        let child = self.nodes[parent as usize].glob_children.get_or_insert_default().get_or_insert(glob, new_id);
        if child == new_id {
            self.push_node(TrieNode::default());
        }
        child
    }

    fn insert_recursive(&mut self, parent: NodeId, self_loop: SelfLoop) -> NodeId {
        let children = &self.get_node(parent).recursive_children;
        if let Some(child) = children.iter().find(|child| self.get_node(**child).self_loop == self_loop) {
            return *child;
        }
        let child = self.push_node(TrieNode { self_loop, ..TrieNode::default() });
        self.nodes[parent as usize].recursive_children.push(child);
        child
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::test_rules::create_path_rule;

    fn build_trie(patterns: &[&str], case: CaseMode) -> PathTrie {
        let rules = patterns.iter().map(|pattern| create_path_rule(Verdict::Deny, Rights::READ, pattern));
        PathTrie::new(&Vec::from_iter(rules), case, |_| true)
    }

    fn find_children(trie: &PathTrie, parent: NodeId, component: &str) -> Vec<NodeId> {
        let mut children = Vec::new();
        trie.visit_children(parent, &trie.create_key(component.as_bytes()), |child| children.push(child));
        children
    }

    #[test]
    fn common_prefixes_share_nodes() {
        let trie = build_trie(&["/a/b", "/c", "/a/**/*.x", "/a/b", "/a/**/*.x"], CaseMode::Exact);
        assert_eq!(trie.nodes().len(), ["/", "a", "b", "c", "**", "*.x"].len());
        assert_eq!(Vec::from_iter(trie.list_literals(trie.get_node(ROOT_NODE))), [b"c", b"a"]);
    }

    #[test]
    fn interned_literal_matches_only_below_its_own_parent() {
        let long_component = "x".repeat(200);
        let trie = build_trie(&[&format!("/a/{long_component}"), "/b/a"], CaseMode::Exact);
        assert!(find_children(&trie, ROOT_NODE, &long_component).is_empty());
        let parent = find_children(&trie, ROOT_NODE, "a")[0];
        assert!(find_children(&trie, parent, "a").is_empty());
        assert!(trie.get_node(find_children(&trie, parent, &long_component)[0]).is_leaf());
    }

    #[test]
    fn folded_trie_matches_literals_and_globs_in_any_case() {
        let trie = build_trie(&["/Key.pem", "/*.PEM"], CaseMode::Folded);
        assert_eq!(find_children(&trie, ROOT_NODE, "kEY.Pem").len(), 2);
    }
}
