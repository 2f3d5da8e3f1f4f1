//! Samples the names that wildcard rules distinguish, and compares the rules on variables and agent tools.

use super::automaton::Automaton;
use super::budget::{BudgetExceeded, estimate_scan_cost};
use super::comparison::{ExampleRequest, PolicyComparison};
use super::regex::{build_union, translate_wildcard};
use crate::policy::tool::list_agent_tool_patterns;
use crate::policy::{Rule, RuleSubject};
use std::collections::{BTreeMap, BTreeSet};

/// One name from each class that the rules distinguish, among those that match `syntax_regex` and one of
/// `domain_regexes`. `translate_rule` returns `None` for a rule of another category.
pub fn sample_name_classes(
    comparison: &mut PolicyComparison,
    syntax_regex: &str,
    domain_regexes: Vec<String>,
    translate_rule: impl Fn(&Rule) -> Option<String>,
) -> Result<BTreeSet<Vec<u8>>, BudgetExceeded> {
    let mut samples = BTreeSet::new();
    if domain_regexes.is_empty() {
        return Ok(samples);
    }
    // Rules of one policy with the same effect are merged into one regex, which reduces the number of classes.
    let mut regexes_by_effect: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for (policy_index, policy) in [comparison.old, comparison.new].into_iter().enumerate() {
        for rule in policy.rules() {
            let Some(regex) = translate_rule(rule) else { continue };
            let ports = if let RuleSubject::Net(pattern) = &rule.subject { Some(pattern.ports) } else { None };
            let argument = if let RuleSubject::Mcp(pattern) = &rule.subject { Some(&pattern.argument) } else { None };
            let methods = if let RuleSubject::Http(pattern) = &rule.subject { Some(&pattern.methods) } else { None };
            let http_host = rule.subject.as_http_host().map(|host| (host, rule.source.layer));
            let effect = format!("{:?}", (rule.verdict, rule.role, ports, argument, methods, http_host));
            regexes_by_effect.entry((policy_index, effect)).or_default().push(regex);
        }
    }
    let regexes = [syntax_regex.to_owned()].into_iter().chain(regexes_by_effect.into_values().map(build_union));
    let mut automaton = Automaton::new(&Vec::from_iter(regexes))?;
    for domain_regex in domain_regexes {
        let classes = automaton.list_classes(&domain_regex, &mut comparison.budget)?;
        samples
            .extend(classes.into_iter().filter(|class| class.matching_regexes.contains(&0)).map(|class| class.sample));
    }
    comparison.budget.consume_steps(samples.len() * estimate_scan_cost(comparison.list_rules().count()))?;
    Ok(samples)
}

pub fn compare_name_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    compare_variable_rules(comparison)?;
    compare_agent_tool_rules(comparison)
}

fn compare_variable_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    let translate_rule =
        |rule: &Rule| if let RuleSubject::Env(name) = &rule.subject { Some(translate_wildcard(name)) } else { None };
    let changed_rules = comparison.list_changed_rules(|subject| matches!(subject, RuleSubject::Env(_)));
    let domains = changed_rules.into_iter().filter_map(translate_rule).collect();
    for name in sample_name_classes(comparison, "[^=]+", domains, translate_rule)? {
        // A variable with any name can be classified as a credential by its value.
        if !comparison.check_example(ExampleRequest::Env { name: name.clone(), is_credential: false }) {
            comparison.check_example(ExampleRequest::Env { name, is_credential: true });
        }
    }
    Ok(())
}

fn compare_agent_tool_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    let is_agent_tool = |subject: &RuleSubject| matches!(subject, RuleSubject::AgentTool(_));
    let translate_rule = |rule: &Rule| {
        let patterns = is_agent_tool(&rule.subject).then(|| list_agent_tool_patterns(&rule.text))?;
        Some(build_union(patterns.iter().map(|pattern| translate_wildcard(pattern))))
    };
    let domains = comparison.list_changed_rules(is_agent_tool).into_iter().filter_map(translate_rule).collect();
    for call in sample_name_classes(comparison, ".+", domains, translate_rule)? {
        comparison.check_example(ExampleRequest::AgentTool(String::from_utf8_lossy(&call).into()));
    }
    Ok(())
}
