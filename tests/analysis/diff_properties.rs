//! Checks the policy comparison against `Policy::decide`, exhaustively over a small universe of requests.

use fastrand::Rng;
use sandrun::internals::analysis::diff::widening::{ExampleRequest, Widening, compare_policies};
use sandrun::internals::config::rule_parser::RuleParser;
use sandrun::internals::config::run_paths::RunPaths;
use sandrun::internals::policy::tool::ToolCall;
use sandrun::internals::policy::{Invocation, Layer, Policy, PolicySettings, Rights, Role, Rule, RuleSource, Verdict};
use std::ffi::OsString;

fn choose_text<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

type RuleLine = (Verdict, String);

fn build_policy(lines: &[RuleLine], profile: &str, run_paths: &RunPaths) -> Policy {
    let parse_line = |(verdict, text): &RuleLine| {
        let subject = RuleParser::new_native(*verdict, run_paths, None).parse(text).unwrap();
        Rule::new(
            text.clone(),
            *verdict,
            subject,
            RuleSource::new(Layer::Project, "test"),
            Role::Plain,
            *verdict as u32,
        )
    };
    let settings = PolicySettings {
        profiles: vec![profile.into()],
        allows_tools_by_default: profile == "workspace",
        ..PolicySettings::default()
    };
    Policy::new(lines.iter().map(parse_line).collect(), settings)
}

/// Replaces, inserts, swaps or removes one or two of `lines`.
fn mutate_lines(
    rng: &mut Rng,
    mut lines: Vec<RuleLine>,
    generate_line: impl Fn(&mut Rng) -> RuleLine,
) -> Vec<RuleLine> {
    for _ in 0..rng.usize(1..3) {
        let index = rng.usize(..lines.len());
        let other_index = rng.usize(..lines.len());
        match rng.u8(..4) {
            0 => lines[index] = generate_line(rng),
            1 => lines.insert(index, generate_line(rng)),
            2 => lines.swap(index, other_index),
            _ if lines.len() > 1 => _ = lines.remove(index),
            _ => {}
        }
    }
    lines
}

/// Compares random policies with mutated copies. `decide` must confirm each reported widening, and if none is reported,
/// no request in `universe` may have a more permissive verdict.
fn assert_comparison_matches_decide(
    round_count: u64,
    base_allows: &[&str],
    generate_rule: impl Fn(&mut Rng) -> String,
    universe: &[ExampleRequest],
) {
    let env = [("HOME", "/nonexistent")].into_iter().collect();
    let run_paths = RunPaths { workspace: "/w".into(), ..RunPaths::discover("/".as_ref(), None, &env).unwrap() };
    let generate_line = |rng: &mut Rng| {
        ([Verdict::Allow, Verdict::Ask, Verdict::Deny, Verdict::Deny][rng.usize(..4)], generate_rule(rng))
    };
    let mut wider_count = 0;
    let mut not_wider_count = 0;
    let mut undecided_count = 0;
    for seed in 0..round_count {
        let rng = &mut Rng::with_seed(seed);
        let mut old_lines = Vec::from_iter(base_allows.iter().map(|text| (Verdict::Allow, text.to_string())));
        old_lines.extend((0..rng.usize(2..7)).map(|_| generate_line(rng)));
        let new_lines = mutate_lines(rng, old_lines.clone(), generate_line);
        let profiles = [["workspace"; 2], ["empty"; 2], ["empty"; 2], ["empty", "workspace"]][rng.usize(..4)];
        let old = build_policy(&old_lines, profiles[0], &run_paths);
        let new = build_policy(&new_lines, profiles[1], &run_paths);
        let is_wider = |example: &ExampleRequest| {
            new.decide(example.as_request()).verdict < old.decide(example.as_request()).verdict
        };
        let becomes_implicit = |example: &ExampleRequest| {
            old.decide(example.as_request()).is_explicit() && !new.decide(example.as_request()).is_explicit()
        };
        let comparison = compare_policies(&old, &new);
        for Widening { example, condition, .. } in &comparison.widenings {
            let is_confirmed = if condition.is_some() { becomes_implicit(example) } else { is_wider(example) };
            assert!(is_confirmed, "seed {seed}: {example:?} is a false positive");
        }
        if comparison.is_empty() {
            let missed = universe.iter().find(|example| is_wider(example));
            assert!(
                missed.is_none(),
                "seed {seed}: missed {missed:?}\nold {old_lines:?}\nnew {new_lines:?}\n{profiles:?}"
            );
            not_wider_count += 1;
        } else if comparison.widenings.is_empty() {
            undecided_count += 1;
        } else {
            wider_count += 1;
        }
    }
    assert!(
        wider_count > round_count / 10 && not_wider_count > round_count / 10 && undecided_count <= round_count / 20,
        "{wider_count} wider, {not_wider_count} not wider, {undecided_count} undecided"
    );
}

/// Every sequence of 1 to `max_length` elements of `words`.
fn list_sequences<'a>(words: &[&'a str], max_length: usize) -> Vec<Vec<&'a str>> {
    let append_each_word = |prefixes: &Vec<Vec<&'a str>>| {
        Some(prefixes.iter().flat_map(|prefix| words.iter().map(|word| [&prefix[..], &[*word]].concat())).collect())
    };
    std::iter::successors(Some(vec![vec![]]), append_each_word).skip(1).take(max_length).flatten().collect()
}

#[test]
fn path_comparison_is_sound_and_complete() {
    let generate_rule = |rng: &mut Rng| {
        let names = ["a", "b", "x", "ab", "*", "a*", "*b", "*a*", "?", "[ab]", "[!a]*", "**"];
        let path = Vec::from_iter((0..rng.usize(1..3)).map(|_| choose_text(rng, &names))).join("/");
        let (tool, negation) = (choose_text(rng, &["Read", "Write", "*"]), choose_text(rng, &["", "", "", "!"]));
        format!(
            "{tool}({negation}{}{path}{})",
            choose_text(rng, &["", "./", "**/"]),
            choose_text(rng, &["", "", "/", "/**"])
        )
    };
    let paths = list_sequences(&["a", "b", "x", "ab", "ba", "xx"], 3)
        .into_iter()
        .map(|names| format!("/w/{}", names.join("/")));
    let kinds = [(Rights::READ, false), (Rights::READ, true), (Rights::WRITE, false), (Rights::WRITE, true)];
    let examples = |path: String| {
        kinds.map(|(right, is_dir)| ExampleRequest::Path {
            right,
            path: path.clone().into(),
            is_dir,
            is_created_by_run: false,
        })
    };
    assert_comparison_matches_decide(250, &["Write(./)"], generate_rule, &Vec::from_iter(paths.flat_map(examples)));
}

#[test]
fn command_comparison_misses_no_widening() {
    let generate_rule = |rng: &mut Rng| {
        let words =
            Vec::from_iter((0..rng.usize(1..3)).map(|_| choose_text(rng, &["a", "b", "a*", "*b", "git", "a | b"])))
                .join(" ");
        format!("Bash({words}{})", choose_text(rng, &["", " *", ":*"]))
    };
    let examples = |words: Vec<&str>| {
        let (script, words) = (words.join(" "), Vec::from_iter(words.iter().map(OsString::from)));
        [
            Invocation::new(&[&words[0]], &words[1..], true),
            Invocation::new(&["sh".as_ref()], &["-c".into(), script.into()], true),
        ]
    };
    let lines = list_sequences(&["a", "b", "ab", "git", "|", "env"], 3);
    assert_comparison_matches_decide(
        150,
        &[],
        generate_rule,
        &Vec::from_iter(lines.into_iter().flat_map(examples).map(ExampleRequest::Run)),
    );
}

#[test]
fn host_comparison_is_sound_and_complete() {
    let patterns = [
        "*",
        "a.test",
        "x.a.test",
        "*.a.test",
        "*.test",
        "localhost",
        "192.0.2.0/24",
        "192.0.2.0/25",
        "192.0.2.128/25",
        "127.0.0.1",
        "8.0.0.0/5",
    ];
    let generate_rule = |rng: &mut Rng| {
        format!("Net({}{})", choose_text(rng, &patterns), choose_text(rng, &["", "", ":443", ":22", ":*"]))
    };
    let hosts = [
        "a.test",
        "x.a.test",
        "y.a.test",
        "b.test",
        "other",
        "localhost",
        "192.0.2.5",
        "192.0.2.200",
        "198.51.100.1",
        "127.0.0.1",
        "127.0.0.2",
        "[::1]",
        "9.0.0.1",
        "10.0.0.1",
    ];
    let examples = hosts
        .iter()
        .flat_map(|host| [22, 80, 443, 9].map(|port| ExampleRequest::Net(format!("{host}:{port}").parse().unwrap())));
    assert_comparison_matches_decide(400, &[], generate_rule, &Vec::from_iter(examples));
}

#[test]
fn tool_comparison_is_sound_and_complete() {
    let generate_rule = |rng: &mut Rng| {
        let argument = choose_text(rng, &["", "", "(p=a/*)", "(p=*)", "(p=a/b)", "(p=*b)", "(q=a)"]);
        format!("mcp__{}__{}{argument}", choose_text(rng, &["s", "s", "*"]), choose_text(rng, &["*", "a*", "ab", "*b"]))
    };
    let mut universe = Vec::new();
    for name in ["s__a", "s__ab", "s__b", "s__c", "t__ab", "t__c"] {
        for (p_value, q_value) in ["", "a/b", "a/c", "b", "c", "a/../b", "./a/b"]
            .into_iter()
            .flat_map(|p_value| [(p_value, ""), (p_value, "a")])
        {
            let present_arguments = [("p", p_value), ("q", q_value)].into_iter().filter(|(_, value)| !value.is_empty());
            let arguments = present_arguments.map(|(key, value)| (key.into(), value.into())).collect();
            universe.push(ExampleRequest::Tool(
                ToolCall::from_qualified_name(&format!("mcp__{name}"), Some(arguments)).unwrap(),
            ));
        }
    }
    assert_comparison_matches_decide(120, &[], generate_rule, &universe);
}

#[test]
fn variable_comparison_is_sound_and_complete() {
    let generate_rule = |rng: &mut Rng| format!("Env({})", choose_text(rng, &["A", "AB", "A*", "*B", "*A*", "*"]));
    let examples = |name: Vec<&str>| {
        [false, true].map(|credential| ExampleRequest::Env { name: name.concat().into(), is_credential: credential })
    };
    assert_comparison_matches_decide(
        120,
        &[],
        generate_rule,
        &Vec::from_iter(list_sequences(&["A", "B", "C"], 3).into_iter().flat_map(examples)),
    );
}
