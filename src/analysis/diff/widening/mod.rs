//! Finds the requests that a new policy treats more permissively than an old one, by exploring automata built from
//! their patterns. The automata only generate candidates: `Policy::decide` confirms each one before it is reported.

mod automaton;
mod budget;
mod commands;
mod comparison;
mod hosts;
mod names;
mod path_samples;
mod paths;
mod regex;
mod requests;
mod tools;

pub use commands::build_example_invocation;
pub use comparison::{ExampleRequest, PolicyComparison, Widening, compute_semantic_key};
pub use path_samples::build_example_path;

use crate::policy::Policy;
use budget::{Budget, BudgetExceeded, MAX_STEPS};

pub fn compare_policies<'a>(old: &'a Policy, new: &'a Policy) -> PolicyComparison<'a> {
    type ComparisonPass<'a> = fn(&mut PolicyComparison<'a>) -> Result<(), BudgetExceeded>;
    let passes: [(&str, ComparisonPass); 6] = [
        ("path", paths::compare_path_rules),
        ("command", commands::compare_command_rules),
        ("network", hosts::compare_network_rules),
        ("HTTP", requests::compare_request_rules),
        ("MCP", tools::compare_mcp_rules),
        ("variable and agent tool", names::compare_name_rules),
    ];
    let mut comparison = PolicyComparison::new(old, new);
    for (rule_category, run_pass) in passes {
        comparison.budget = Budget::default();
        if run_pass(&mut comparison).is_err() {
            comparison.undecided.push(format!("the {rule_category} rules take more than {MAX_STEPS} steps to compare"));
        }
    }
    comparison
}
