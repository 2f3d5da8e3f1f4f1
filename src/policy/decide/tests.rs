use super::*;
use crate::policy::rule::RuleSource;
use crate::policy::test_rules::{create_path_rule, create_rule};
use crate::policy::tool::ToolCall;
use Verdict::{Allow, Ask, Deny};
use std::assert_matches;

fn create_policy(rules: impl IntoIterator<Item = Rule>) -> Policy {
    Policy::new(rules.into_iter().collect(), PolicySettings::default())
}

fn create_write_rule(verdict: Verdict, pattern: &str, role: Role) -> Rule {
    Rule { role, ..create_path_rule(verdict, Rights::WRITE, pattern) }
}

fn create_net_rule(verdict: Verdict, pattern: &str) -> Rule {
    create_rule(verdict, pattern, RuleSubject::Net(pattern.parse().unwrap()))
}

fn create_write_request(path: &str) -> PathRequest<'_> {
    PathRequest::new(Rights::WRITE, path.as_ref(), false)
}

fn decide_write<'a>(policy: &'a Policy, path: &str) -> Decision<'a> {
    policy.decide(Request::Path(create_write_request(path)))
}

#[test]
fn deny_precedes_ask_precedes_allow_regardless_of_order_and_depth() {
    let mut rules = [(Deny, "/w/a/b"), (Ask, "/w/a"), (Allow, "/w"), (Allow, "/w/a/b/c")]
        .map(|(verdict, pattern)| create_write_rule(verdict, pattern, Role::Plain));
    for _ in 0..rules.len() {
        rules.rotate_left(1);
        let policy = create_policy(rules.clone());
        for (path, verdict, rule_text) in [("/w/x", Allow, "/w"), ("/w/a/x", Ask, "/w/a"), ("/w/a/b/c", Deny, "/w/a/b")]
        {
            let decision = decide_write(&policy, path);
            assert_eq!(decision.verdict, verdict, "{path}");
            assert_matches!(decision.reason, DecisionReason::Rule(rule) if rule.text == rule_text);
        }
    }
}

#[test]
fn write_grant_implies_read_and_read_restriction_implies_write() {
    let policy =
        create_policy([create_write_rule(Allow, "/w", Role::Plain), create_path_rule(Deny, Rights::READ, "/w/key")]);
    assert_eq!(policy.decide(Request::Path(PathRequest::new(Rights::READ, "/w/a".as_ref(), false))).verdict, Allow);
    assert!(decide_write(&policy, "/w/key").is_explicit_deny());
}

#[test]
fn restrict_only_ask_grants_nothing() {
    let policy =
        create_policy([create_write_rule(Ask, "/a", Role::Plain), create_write_rule(Ask, "/b", Role::RestrictOnly)]);
    assert_eq!(decide_write(&policy, "/a").verdict, Ask);
    assert!(decide_write(&policy, "/b").is_implicit_deny());
}

#[test]
fn approval_overrides_only_an_ask() {
    let policy = create_policy([
        create_write_rule(Ask, "/ask", Role::Plain),
        create_write_rule(Deny, "/ask/deny", Role::Plain),
        create_write_rule(Allow, "/", Role::Approval),
    ]);
    assert_eq!(["/ask", "/ask/deny", "/other"].map(|path| decide_write(&policy, path).verdict), [Allow, Deny, Deny]);
}

#[test]
fn profile_grant_needs_every_profile() {
    let rules = vec![
        create_write_rule(Allow, "/w", Role::Profile(0b01)),
        create_write_rule(Allow, "/w/a", Role::Profile(0b10)),
    ];
    let policy =
        Policy::new(rules, PolicySettings { profiles: vec!["a".into(), "b".into()], ..PolicySettings::default() });
    assert_eq!(["/w/a", "/w/b"].map(|path| decide_write(&policy, path).verdict), [Allow, Deny]);
}

#[test]
fn conditional_grants_depend_on_ownership_and_file_mode() {
    let policy = create_policy([
        create_write_rule(Allow, "/tmp", Role::CreatedByRun(1)),
        create_write_rule(Allow, "/etc", Role::WorldReadable),
    ]);
    for is_created_by_run in [false, true] {
        let decision = policy.decide_path(create_write_request("/tmp/a"), &[], || is_created_by_run, |_| false);
        assert_eq!(decision.is_allowed(), is_created_by_run);
    }
    assert_eq!(decide_write(&policy, "/etc/a").verdict, Allow);
    assert!(
        policy
            .decide(Request::Path(PathRequest { is_private: true, ..create_write_request("/etc/a") }))
            .is_implicit_deny()
    );
}

#[test]
fn unreported_role_does_not_suppress_a_configured_deny() {
    let policy =
        create_policy([create_write_rule(Allow, "/a", Role::Unreported), create_write_rule(Deny, "/a/b", Role::Plain)]);
    assert_eq!(["/a/x", "/a/b", "/x"].map(|path| decide_write(&policy, path).suppress_report), [true, false, false]);
}

#[test]
fn default_reason_depends_on_the_kind_of_request() {
    let call = ToolCall::from_qualified_name("mcp__a__b", None).unwrap();
    let policy = create_policy([]);
    for request in [Request::Env { name: b"A", is_credential: false }, Request::AgentTool("Agent")] {
        assert_matches!(policy.decide(request), Decision { verdict: Allow, reason: DecisionReason::DefaultAllow, .. });
    }
    for request in [Request::Env { name: b"A", is_credential: true }, Request::Listen(80), Request::Tool(&call)] {
        assert_matches!(policy.decide(request), Decision { verdict: Deny, reason: DecisionReason::DefaultDeny, .. });
    }
    let policy = Policy::new(Vec::new(), PolicySettings { allows_tools_by_default: true, ..PolicySettings::default() });
    assert_eq!(policy.decide(Request::Tool(&call)).verdict, Allow);
}

#[test]
fn read_only_policy_ignores_configured_write_grants() {
    let rules = vec![create_write_rule(Allow, "/w", Role::Plain), create_write_rule(Allow, "/tmp", Role::Profile(1))];
    let policy = Policy::new(rules, PolicySettings { read_only: true, ..PolicySettings::default() });
    assert_matches!(decide_write(&policy, "/w"), Decision { verdict: Deny, reason: DecisionReason::ReadOnly, .. });
    assert_eq!(decide_write(&policy, "/tmp").verdict, Allow);
}

#[test]
fn sub_run_gets_the_stricter_decision() {
    let outer = create_policy([
        create_write_rule(Allow, "/both", Role::Plain),
        create_write_rule(Ask, "/both/ask", Role::Plain),
        create_write_rule(Allow, "/outer", Role::Plain),
    ]);
    let policy =
        create_policy(["/both", "/inner"].map(|path| create_write_rule(Allow, path, Role::Plain))).with_outer(outer);
    assert_eq!(["/both", "/both/ask"].map(|path| decide_write(&policy, path).verdict), [Allow, Ask]);
    assert_matches!(decide_write(&policy, "/inner"), Decision { verdict: Deny, reason: DecisionReason::OuterRun, .. });
    assert_matches!(
        decide_write(&policy, "/outer"),
        Decision { verdict: Deny, reason: DecisionReason::DefaultDeny, .. }
    );
}

#[test]
fn own_socket_is_allowed_unless_a_rule_decides() {
    let policy =
        create_policy([create_net_rule(Deny, "localhost:2"), create_path_rule(Deny, Rights::CONNECT, "/denied")]);
    let decide_own = |endpoint: &str| policy.decide_connect(&endpoint.parse().unwrap(), || true);
    assert_matches!(decide_own("127.0.0.1:1"), Decision { verdict: Allow, reason: DecisionReason::OwnSocket, .. });
    assert!(decide_own("127.0.0.1:2").is_explicit_deny());
    assert!(decide_own("203.0.113.1:1").is_implicit_deny());
    assert!(policy.decide_connect(&"127.0.0.1:1".parse().unwrap(), || false).is_implicit_deny());
    for (right, path, expected) in
        [(Rights::CONNECT, "/a", Allow), (Rights::CONNECT, "/denied", Deny), (Rights::WRITE, "/a", Deny)]
    {
        let request = PathRequest { is_own_socket: true, ..PathRequest::new(right, path.as_ref(), false) };
        assert_eq!(policy.decide_path(request, &[], || false, |_| false).decision.verdict, expected, "{request:?}");
    }
}

#[test]
fn alias_or_case_folding_can_only_restrict() {
    let policy =
        create_policy([create_write_rule(Allow, "/w", Role::Plain), create_write_rule(Deny, "/w/key", Role::Plain)]);
    let is_allowed = |path, alias: &str, is_case_insensitive| {
        policy.decide_path(create_write_request(path), &[alias.into()], || false, |_| is_case_insensitive).is_allowed()
    };
    assert!(!is_allowed("/w/a", "/w/key", false));
    assert!(is_allowed("/w/a", "/unmatched", false));
    assert!(!is_allowed("/unmatched", "/w/a", false));
    assert!(is_allowed("/w/KEY", "/w/KEY", false));
    assert!(!is_allowed("/w/KEY", "/w/KEY", true));
}

#[test]
fn resolved_address_needs_a_decision_if_it_is_internal_or_restricted() {
    let policy = create_policy([
        create_net_rule(Allow, "*"),
        create_net_rule(Allow, "localhost:1"),
        create_net_rule(Deny, "203.0.113.9"),
    ]);
    for (endpoint, address, is_internal, expected) in [
        ("a.test", "203.0.113.1:443", false, None),
        ("a.test", "203.0.113.9:443", false, Some(Deny)),
        ("a.test", "10.0.0.1:443", true, Some(Deny)),
        ("localhost:1", "127.0.0.1:1", true, None),
        ("localhost:2", "127.0.0.1:2", true, Some(Deny)),
    ] {
        let decision =
            policy.decide_resolved_address(&endpoint.parse().unwrap(), address.parse().unwrap(), is_internal);
        assert_eq!(decision.map(|decision| decision.verdict), expected, "{endpoint} at {address}");
    }
}

#[test]
fn answer_overrides_its_ask_rule_along_the_chain() {
    let ask = create_write_rule(Ask, "/a", Role::Plain);
    let policy = create_policy([create_write_rule(Ask, "/b", Role::Plain), ask.clone()])
        .with_outer(create_policy([ask.clone(), create_write_rule(Allow, "/b", Role::Plain)]));
    for verdict in [Allow, Deny] {
        let answered = policy.with_runtime_rule(&RuntimeRule::Answer { rule: ask.to_key(), verdict });
        assert_eq!(["/a", "/b"].map(|path| decide_write(&answered, path).verdict), [verdict, Ask]);
    }
}

#[test]
fn clones_share_the_trie_and_runtime_rules_rebuild_it() {
    let policy = create_policy([create_write_rule(Allow, "/w", Role::Plain)]);
    let get_trie_address =
        |policy: &Policy| std::ptr::from_ref(policy.create_cursor("/".as_ref(), true, CaseMode::Exact).trie());
    assert_eq!(get_trie_address(&policy.clone()), get_trie_address(&policy));

    let deny = Rule { source: RuleSource::new(Layer::Run, "forbid"), ..create_write_rule(Deny, "/w", Role::Plain) };
    let restricted = policy.with_runtime_rule(&RuntimeRule::Add(deny));
    let restored = restricted.with_runtime_rule(&RuntimeRule::Remove("/w".into()));
    assert_eq!(
        [&policy, &restricted, &restored].map(|policy| decide_write(policy, "/w").verdict),
        [Allow, Deny, Allow]
    );
}

#[test]
fn partial_folded_index_agrees_with_the_complete_one() {
    let rules = [(Allow, "/"), (Deny, "/ETC/a"), (Ask, "/w/B"), (Deny, "/*/Key"), (Deny, "!/etc/key"), (Deny, "/**/c")];
    let policy = create_policy(rules.map(|(verdict, pattern)| create_write_rule(verdict, pattern, Role::Plain)));
    let paths = ["/etc/A", "/Etc/KEY", "/etc/x/C", "/etc/b", "/W/b", "/w/key"];
    let decisions = paths
        .map(|path| policy.decide(Request::Path(PathRequest { case: CaseMode::Folded, ..create_write_request(path) })));
    assert!(policy.indexes.folded.get().is_none());
    assert_eq!(decisions.map(|decision| decision.verdict), [Deny, Allow, Deny, Allow, Ask, Deny]);
    for (path, decision) in paths.into_iter().zip(decisions) {
        assert_eq!(
            policy.create_cursor(path.as_ref(), false, CaseMode::Folded).get_verdict(Rights::WRITE),
            decision.verdict,
            "{path}"
        );
    }
}

fn create_unmatched_policy(unmatched: Option<Unmatched>, prompts_on_terminal: bool) -> Policy {
    Policy::new(Vec::new(), PolicySettings { unmatched, prompts_on_terminal, ..PolicySettings::default() })
}

fn decide_unmatched_endpoint(policy: &Policy, text: &str) -> Verdict {
    let endpoint = text.parse().unwrap();
    policy.ask_if_unmatched(Request::Net(&endpoint), policy.decide(Request::Net(&endpoint))).verdict
}

#[test]
fn the_most_restrictive_mode_of_the_chain_applies() {
    let get_mode = |outer| create_unmatched_policy(Some(Unmatched::Ask), true).with_outer(outer).get_unmatched_mode();
    assert_eq!(get_mode(create_unmatched_policy(Some(Unmatched::Ask), false)), UnmatchedMode::Ask);
    assert_eq!(get_mode(create_unmatched_policy(None, true)), UnmatchedMode::Terminal);
    assert_eq!(get_mode(create_unmatched_policy(None, false)), UnmatchedMode::Deny);
    assert_eq!(get_mode(create_unmatched_policy(Some(Unmatched::Deny), true)), UnmatchedMode::Deny);
}

#[test]
fn a_metadata_address_is_never_asked_about() {
    let policy = create_unmatched_policy(Some(Unmatched::Ask), false);
    for text in ["example.com", "10.0.0.1:80", "127.0.0.1:5432"] {
        assert_eq!(decide_unmatched_endpoint(&policy, text), Verdict::Ask, "{text}");
    }
    for text in ["169.254.169.254:80", "[::ffff:169.254.170.2]:80", "[fd00:ec2::254]:80", "100.100.100.200:80"] {
        assert_eq!(decide_unmatched_endpoint(&policy, text), Verdict::Deny, "{text}");
    }
}
