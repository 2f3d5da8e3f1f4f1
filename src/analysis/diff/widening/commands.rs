//! Compares `Bash` rules. Commands are allowed by default, so only a removed deny or ask can be a widening.

use super::automaton::Automaton;
use super::budget::BudgetExceeded;
use super::comparison::{ExampleRequest, PolicyComparison};
use super::regex::{build_union, join_pieces};
use crate::policy::command::pattern::append_argument_separator;
use crate::policy::command::script::normalize_whitespace;
use crate::policy::{CommandPattern, Invocation, Rule, RuleSubject, Verdict};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStringExt;

/// A command line is trimmed before it is matched.
const COMMAND_LINE_REGEX: &str = r"\S|\S.*\S";
/// The output of `normalize_whitespace`: single spaces, and none around a pipe.
const SCRIPT_REGEX: &str = r"(?:\||[^\s|]+(?: [^\s|]+)*)+";

/// The properties of an invocation, other than its text, that determine which patterns apply to it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct InvocationKind {
    /// The text is the argument of `sh -c`, and not a command line.
    is_script: bool,
    is_agent_initiated: bool,
}

impl InvocationKind {
    const ALL: [Self; 4] = [
        Self { is_script: false, is_agent_initiated: true },
        Self { is_script: false, is_agent_initiated: false },
        Self { is_script: true, is_agent_initiated: true },
        Self { is_script: true, is_agent_initiated: false },
    ];

    fn is_matchable_by(self, pattern: &CommandPattern) -> bool {
        (!self.is_script || pattern.has_shell_syntax) && (self.is_agent_initiated || !pattern.agent_initiated_only)
    }

    fn create_invocation(self, text: &[u8]) -> Invocation {
        let to_word = |bytes: &[u8]| OsString::from_vec(bytes.into());
        let words = if self.is_script {
            vec!["sh".into(), "-c".into(), to_word(text)]
        } else {
            text.split(|byte| *byte == b' ').map(to_word).collect()
        };
        Invocation::new(&[&words[0]], &words[1..], self.is_agent_initiated)
    }

    /// Regexes for the texts that `pattern` restricts.
    fn translate_pattern(self, pattern: &CommandPattern) -> Vec<String> {
        let mut regexes = Vec::new();
        for variant in pattern.list_restriction_variants() {
            let mut pieces = Vec::from_iter(
                variant.iter().map(|piece| if self.is_script { normalize_whitespace(piece) } else { piece.clone() }),
            );
            let without_arguments = join_pieces(&pieces);
            if pattern.allows_trailing_arguments
                && let Some(last_piece) = pieces.last_mut()
            {
                *last_piece = append_argument_separator(last_piece).into();
                regexes.push(join_pieces(&pieces) + ".*");
            }
            regexes.push(without_arguments);
        }
        regexes
    }

    /// Regex 0 matches every well-formed text, and regex 1 those that `rules` restrict with `verdict` or a stricter one.
    fn build_automaton(self, rules: &[Rule], verdict: Verdict) -> Result<Automaton, BudgetExceeded> {
        let patterns = rules.iter().filter(|rule| rule.verdict >= verdict).filter_map(get_restriction_pattern);
        let regexes = patterns
            .filter(|pattern| self.is_matchable_by(pattern))
            .flat_map(|pattern| self.translate_pattern(pattern));
        Automaton::new(&[if self.is_script { SCRIPT_REGEX } else { COMMAND_LINE_REGEX }, &build_union(regexes)])
    }
}

fn get_restriction_pattern(rule: &Rule) -> Option<&CommandPattern> {
    match &rule.subject {
        RuleSubject::Command(pattern) if rule.verdict != Verdict::Allow => Some(pattern),
        _ => None,
    }
}

/// An invocation that `pattern` matches.
pub fn build_example_invocation(pattern: &CommandPattern) -> Option<Invocation> {
    let kind = InvocationKind { is_script: false, is_agent_initiated: true };
    let invocation = kind.create_invocation(pattern.variants.first()?.join("x").as_bytes());
    pattern.matches_restriction(&invocation).then_some(invocation)
}

pub fn compare_command_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    let rule_count = comparison.list_rules().count();
    let mut automata = FxHashMap::default();
    'rules: for rule in comparison.list_removed_rules(|subject| matches!(subject, RuleSubject::Command(_))) {
        let Some(pattern) = get_restriction_pattern(rule) else { continue };
        let mut has_unconfirmed_candidate = false;
        for kind in InvocationKind::ALL.into_iter().filter(|kind| kind.is_matchable_by(pattern)) {
            let automaton = match automata.entry((rule.verdict, kind)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(kind.build_automaton(comparison.new.rules(), rule.verdict)?),
            };
            let mut candidate = None;
            automaton.visit_classes(
                &build_union(kind.translate_pattern(pattern)),
                &mut comparison.budget,
                |class| {
                    if class.matching_regexes != [0] {
                        return ControlFlow::Continue(());
                    }
                    candidate = Some(kind.create_invocation(&class.sample));
                    ControlFlow::Break(())
                },
            )?;
            comparison.budget.consume_steps(rule_count)?;
            if let Some(invocation) = candidate {
                if comparison.check_example(ExampleRequest::Run(invocation)) {
                    continue 'rules;
                }
                has_unconfirmed_candidate = true;
            }
        }
        // The automata model one command line for each invocation, but `env x`, for example, also matches as `x`.
        if has_unconfirmed_candidate {
            let citation = rule.to_citation();
            comparison.undecided.push(format!(
                "{citation} was removed, and the new rules match its commands only in an equivalent form"
            ));
        }
    }
    Ok(())
}
