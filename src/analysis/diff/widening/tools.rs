//! Compares the rules on MCP tools.

use super::automaton::Automaton;
use super::budget::BudgetExceeded;
use super::comparison::{ExampleRequest, PolicyComparison};
use super::names::sample_name_classes;
use super::regex::{escape_literal, join_pieces, translate_wildcard};
use crate::policy::tool::{ArgumentPattern, ToolCall, ToolPattern, is_punctuation, is_same_key};
use crate::policy::{Request, Rule, RuleSubject, Verdict};
use serde_json::{Map, Value};
use std::collections::BTreeSet;

/// For the automata, a server name and a tool name are one string, separated by a newline.
const QUALIFIED_NAME_REGEX: &str = r"[^\n]+\n[^\n]+";
/// Values with a `..` component, possibly percent-encoded, which no wildcard grants.
const PARENT_COMPONENT_REGEX: &str = r"(?:.*[/\\])?(?:\.|%2[eE]){2}(?:(?:[/\\]|%2[fF]|%5[cC]).*)?";
/// Values with a `.` component or a redundant slash, which a restriction also matches in normalized form.
const UNNORMALIZED_PATH_REGEX: &str = r"(?:.*/)?\.(?:/.*)?|.*//.*|.+/";
/// The cost in steps of cloning one argument map.
const ARGUMENT_MAP_COST: usize = 64;

fn is_mcp_subject(subject: &RuleSubject) -> bool {
    matches!(subject, RuleSubject::Mcp(_))
}

fn get_tool_pattern(rule: &Rule) -> Option<&ToolPattern> {
    if let RuleSubject::Mcp(pattern) = &rule.subject { Some(pattern) } else { None }
}

/// Translates the name pattern of a deny or ask, in which all punctuation compares equal.
fn translate_restriction_name(pattern: &str) -> String {
    let translate_character = |character: char| match character {
        '*' => ".*".into(),
        _ if is_punctuation(character) => {
            format!(r"(?:{}|[[:ascii:]&&[^a-zA-Z0-9\n-]])", escape_literal(character.to_string()))
        }
        _ => escape_literal(character.to_string()),
    };
    pattern.chars().map(translate_character).collect()
}

fn translate_rule(rule: &Rule) -> Option<String> {
    let pattern = get_tool_pattern(rule)?;
    let translate_name = if rule.verdict == Verdict::Allow { translate_wildcard } else { translate_restriction_name };
    Some(format!(r"{}\n{}", translate_name(&pattern.server), translate_name(&pattern.tool)))
}

pub fn compare_mcp_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    let mut domains =
        Vec::from_iter(comparison.list_changed_rules(is_mcp_subject).into_iter().filter_map(translate_rule));
    if comparison.old.settings().profiles != comparison.new.settings().profiles {
        domains.push(".*".into());
    }
    for name in sample_name_classes(comparison, QUALIFIED_NAME_REGEX, domains, translate_rule)? {
        let name = String::from_utf8_lossy(&name);
        let Some((server, tool)) = name.split_once('\n') else { continue };
        let call = ToolCall { server: server.into(), tool: tool.into(), arguments: None };
        for arguments in sample_argument_maps(comparison, &call)? {
            comparison.check_example(ExampleRequest::Tool(ToolCall { arguments: Some(arguments), ..call.clone() }));
        }
    }
    report_removed_argument_rules(comparison);
    Ok(())
}

/// The Cartesian product, over the arguments that the rules on `call` constrain, of their value classes and absence.
fn sample_argument_maps(
    comparison: &mut PolicyComparison,
    call: &ToolCall,
) -> Result<Vec<Map<String, Value>>, BudgetExceeded> {
    let matches_name =
        |pattern: &&ToolPattern| ToolPattern { argument: None, ..(*pattern).clone() }.matches_restriction(call);
    let patterns = comparison.list_rules().filter_map(get_tool_pattern).filter(matches_name);
    let arguments = Vec::from_iter(patterns.flat_map(|pattern| &pattern.argument));
    let cost_per_map = comparison.list_rules().count() + ARGUMENT_MAP_COST;
    let mut maps = vec![Map::new()];
    for key in BTreeSet::from_iter(arguments.iter().map(|argument| &argument.key)) {
        let same_key = arguments.iter().filter(|argument| is_same_key(&argument.key, key));
        let mut regexes = Vec::from_iter(same_key.map(|argument| join_pieces(&argument.pieces)));
        regexes.extend([PARENT_COMPONENT_REGEX, UNNORMALIZED_PATH_REGEX].map(String::from));
        let classes = Automaton::new(&regexes)?.list_classes(".*", &mut comparison.budget)?;
        let mut values =
            Vec::from_iter(classes.iter().map(|class| Value::from(String::from_utf8_lossy(&class.sample))));
        // An object matches every restriction and no grant.
        values.push(Map::new().into());
        comparison.budget.consume_steps(maps.len() * values.len() * cost_per_map)?;
        for map_without_key in maps.clone() {
            for value in &values {
                maps.push_mut(map_without_key.clone()).insert(key.clone(), value.clone());
            }
        }
    }
    Ok(maps)
}

/// A restriction also matches values that normalize to its pattern, and the value classes do not model that. So a
/// removed restriction without a widening is undecided if a grant on the same argument could match such a value.
fn report_removed_argument_rules(comparison: &mut PolicyComparison) {
    for rule in comparison.list_removed_rules(is_mcp_subject).into_iter().filter(|rule| rule.verdict != Verdict::Allow)
    {
        let Some(ToolPattern { server, tool, argument: Some(ArgumentPattern { key, pieces }) }) =
            get_tool_pattern(rule)
        else {
            continue;
        };
        let arguments = Some(Map::from_iter([(key.clone(), pieces.join("x").into())]));
        let call = ToolCall { server: server.replace('*', "x"), tool: tool.replace('*', "x"), arguments };
        let may_grant_unnormalized_value = |pattern: &ToolPattern| {
            pattern.argument.as_ref().is_some_and(|argument| {
                is_same_key(&argument.key, key) && (argument.pieces.len() > 1 || argument.pieces[0].contains('/'))
            }) && pattern.matches_grant(&ToolCall { arguments: None, ..call.clone() })
        };
        let mut widened_rules = comparison.widenings.iter().filter_map(|widening| widening.old.rule());
        let mut grants = comparison.new.rules().iter().filter(|rule| rule.is_grant()).filter_map(get_tool_pattern);
        if !widened_rules.any(|widened_rule| std::ptr::eq(widened_rule, rule))
            && !comparison.new.decide(Request::Tool(&call)).is_explicit()
            && grants.any(may_grant_unnormalized_value)
        {
            let citation = rule.to_citation();
            comparison
                .undecided
                .push(format!("{citation} was removed, and an allow may match its values in another spelling"));
        }
    }
}
