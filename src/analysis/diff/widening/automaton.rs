//! Partitions byte strings into equivalence classes by the regexes that match them, with a shortest sample of each.

use super::budget::{Budget, BudgetExceeded};
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use std::ops::ControlFlow;

/// The memory limit for the states of one automaton.
const MAX_STATE_BYTES: usize = 64 << 20;
/// The cost in steps of computing one transition.
const TRANSITION_COST: usize = 32;

pub struct EquivalenceClass {
    /// A shortest member.
    pub sample: Vec<u8>,
    /// The indexes of the regexes that match the members, in ascending order.
    pub matching_regexes: Vec<usize>,
}

pub struct Automaton {
    dfa: DFA,
    cache: Cache,
}

impl Automaton {
    /// Each regex matches bytes, and is anchored at both ends.
    pub fn new(regexes: &[impl AsRef<str>]) -> Result<Self, BudgetExceeded> {
        // Clearing the cache would invalidate the state ids that `visit_classes` has queued.
        let config =
            DFA::config().match_kind(MatchKind::All).cache_capacity(MAX_STATE_BYTES).minimum_cache_clear_count(Some(0));
        let dfa = DFA::builder()
            .configure(config)
            .syntax(syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true))
            .thompson(thompson::Config::new().utf8(false).nfa_size_limit(Some(MAX_STATE_BYTES)))
            .build_many(regexes)
            .or(Err(BudgetExceeded))?;
        Ok(Self { cache: dfa.create_cache(), dfa })
    }

    fn get_start_state(&mut self) -> Result<LazyStateID, BudgetExceeded> {
        self.dfa.start_state(&mut self.cache, &start::Config::new().anchored(Anchored::Yes)).or(Err(BudgetExceeded))
    }

    fn get_next_state(&mut self, state: LazyStateID, byte: u8) -> Result<LazyStateID, BudgetExceeded> {
        self.dfa.next_state(&mut self.cache, state, byte).or(Err(BudgetExceeded))
    }

    /// The indexes of the regexes that match an input that ends in `state`.
    fn list_matching_regexes(&mut self, state: LazyStateID) -> Result<Vec<usize>, BudgetExceeded> {
        let final_state = self.dfa.next_eoi_state(&mut self.cache, state).or(Err(BudgetExceeded))?;
        let match_count = if final_state.is_match() { self.dfa.match_len(&self.cache, final_state) } else { 0 };
        let mut indexes = Vec::from_iter(
            (0..match_count).map(|index| self.dfa.match_pattern(&self.cache, final_state, index).as_usize()),
        );
        indexes.sort_unstable();
        Ok(indexes)
    }

    /// One byte for each byte class of the product of both automata. Samples are displayed, so letters come first.
    fn select_alphabet(&self, other: &Self) -> Vec<u8> {
        let by_preference = [b'x'..=b'x', b'a'..=b'z', b'0'..=b'9', b'_'..=b'_', b'!'..=b'~', b' '..=u8::MAX, 0..=b' '];
        let mut seen_classes = FxHashSet::default();
        let get_classes = |byte| (self.dfa.byte_classes().get(byte), other.dfa.byte_classes().get(byte));
        by_preference.into_iter().flatten().filter(|byte| seen_classes.insert(get_classes(*byte))).collect()
    }

    /// Searches the strings that `domain_regex` matches breadth-first, and calls `visit` once for each class.
    pub fn visit_classes(
        &mut self,
        domain_regex: &str,
        budget: &mut Budget,
        mut visit: impl FnMut(EquivalenceClass) -> ControlFlow<()>,
    ) -> Result<(), BudgetExceeded> {
        let mut domain = Self::new(&[domain_regex])?;
        let alphabet = self.select_alphabet(&domain);
        let start_states = (self.get_start_state()?, domain.get_start_state()?);
        let mut seen_states = FxHashSet::from_iter([start_states]);
        let mut seen_classes = FxHashSet::default();
        let mut queue = VecDeque::from([(start_states, Vec::new())]);
        while let Some(((state, domain_state), input)) = queue.pop_front() {
            budget.consume_steps(alphabet.len() * TRANSITION_COST)?;
            if !domain.list_matching_regexes(domain_state)?.is_empty() {
                let matching_regexes = self.list_matching_regexes(state)?;
                if seen_classes.insert(matching_regexes.clone())
                    && visit(EquivalenceClass { sample: input.clone(), matching_regexes }).is_break()
                {
                    break;
                }
            }
            for &byte in &alphabet {
                let next_domain_state = domain.get_next_state(domain_state, byte)?;
                if next_domain_state.is_dead() {
                    continue;
                }
                let next_states = (self.get_next_state(state, byte)?, next_domain_state);
                if seen_states.insert(next_states) {
                    queue.push_back((next_states, [&input[..], &[byte]].concat()));
                }
            }
        }
        Ok(())
    }

    pub fn list_classes(
        &mut self,
        domain_regex: &str,
        budget: &mut Budget,
    ) -> Result<Vec<EquivalenceClass>, BudgetExceeded> {
        let mut classes = Vec::new();
        self.visit_classes(domain_regex, budget, |class| {
            classes.push(class);
            ControlFlow::Continue(())
        })?;
        Ok(classes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::diff::widening::budget::MAX_STEPS;

    #[test]
    fn each_class_has_a_shortest_sample() {
        let classes = Automaton::new(&["a.*", ".*b"]).unwrap().list_classes(".+", &mut Budget::default()).unwrap();
        let actual = Vec::from_iter(classes.iter().map(|class| (&class.sample[..], &class.matching_regexes[..])));
        assert_eq!(actual, [(&b"x"[..], &[][..]), (b"a", &[0]), (b"b", &[1]), (b"ab", &[0, 1])]);
    }

    #[test]
    fn search_fails_when_the_budget_is_exhausted() {
        let mut budget = Budget::default();
        budget.consume_steps(MAX_STEPS).unwrap();
        assert!(Automaton::new(&["a"]).unwrap().list_classes(".*", &mut budget).is_err());
    }
}
