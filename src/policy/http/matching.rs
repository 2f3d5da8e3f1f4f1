//! How the host rules of one policy decide on connections, HTTP requests and ref updates.
//!
//! A connection is decided first. There, an `Http` or `GitPush` grant counts as an allow of its host. Each request is
//! decided next. There, a `Net` ask counts as an allow, because the connection has already been approved.

use crate::policy::decision::{Decision, DecisionReason};
use crate::policy::host::{Endpoint, HostPattern, HostSet, PortSet};
use crate::policy::http::request::{HttpRequest, RefUpdate};
use crate::policy::precedence::{DecisionBuilder, RuleMatch};
use crate::policy::rule::{Layer, Role, Rule, RuleSubject, Verdict};
use crate::policy::rule_set::RuleSet;

/// Adds `rule` to a decision on a connection to `endpoint`, if it is an `Http` or `GitPush` grant on that host.
pub fn add_connection_grant(builder: &mut DecisionBuilder, rule_index: u32, rule: &Rule, endpoint: &Endpoint) {
    if rule.is_grant() && rule.subject.as_http_host().is_some_and(|host| host.matches_grant(endpoint)) {
        builder.add_match_as(rule_index, Verdict::Allow, true.into());
    }
}

/// Decides on `request`, or on the `update` that it carries.
pub fn decide_request<'a>(rule_set: &'a RuleSet, request: &HttpRequest, update: Option<&RefUpdate>) -> Decision<'a> {
    let match_request_rule = |rule: &Rule| match (&rule.subject, update) {
        (RuleSubject::Http(pattern), _) => Some(RuleMatch {
            as_restriction: pattern.matches_restriction(request),
            as_grant: pattern.matches_grant(request),
        }),
        (RuleSubject::GitPush(pattern), Some(update)) => Some(RuleMatch {
            as_restriction: pattern.matches_restriction(update),
            as_grant: pattern.matches_grant(update),
        }),
        _ => None,
    };
    // The asks of a built-in rule set are defaults, for the requests that the user has not allowed.
    let has_configured_allow = rule_set.rules.iter().any(|rule| {
        rule.verdict == Verdict::Allow
            && rule.role == Role::Plain
            && rule.source.layer != Layer::BuiltIn
            && match_request_rule(rule).is_some_and(|rule_match| rule_match.as_grant)
    });
    let is_deletion = update.is_some_and(|update| update.is_deletion);
    let mut builder = DecisionBuilder::new(rule_set, false);
    for (rule_index, rule) in (0..).zip(rule_set.rules.iter()) {
        let verdict = rule_set.get_effective_verdict(rule_index);
        let mut add_match = |verdict, rule_match| builder.add_match_as(rule_index, verdict, rule_match);
        match (&rule.subject, match_request_rule(rule)) {
            (RuleSubject::Net(host), _) if verdict == Verdict::Deny => {
                add_match(verdict, host.matches_restriction(&request.endpoint).into());
            }
            (RuleSubject::Net(host), _) if rule.is_grant() => {
                add_match(Verdict::Allow, host.matches_http_grant(&request.endpoint).into());
            }
            (RuleSubject::GitPush(pattern), None) if rule.is_grant() => {
                let repository = request.push_handshake.as_ref();
                add_match(
                    Verdict::Allow,
                    repository.is_some_and(|path| pattern.grants_repository(request, path)).into(),
                );
            }
            // Only an approval of this deletion allows it. Any other allow asks.
            (RuleSubject::GitPush(pattern), Some(rule_match))
                if verdict == Verdict::Allow && pattern.is_deletion != is_deletion =>
            {
                add_match(Verdict::Ask, (is_deletion && rule_match.as_grant).into());
            }
            (_, Some(_)) if verdict == Verdict::Ask && rule.source.layer == Layer::BuiltIn && has_configured_allow => {}
            (_, Some(rule_match)) => add_match(verdict, rule_match),
            _ => {}
        }
    }
    builder.build_decision(DecisionReason::DefaultDeny)
}

/// Whether the `Http` and `GitPush` rules can give a request to `endpoint` another verdict than `Net` rules alone.
pub fn has_request_rules(rule_set: &RuleSet, endpoint: &Endpoint) -> bool {
    let mut has_grant = false;
    for rule in rule_set.rules.iter() {
        let Some(host) = rule.subject.as_http_host() else { continue };
        if rule.verdict != Verdict::Allow && host.matches_http_restriction(endpoint) {
            return true;
        }
        // A `GitPush` allow asks for a deletion.
        if matches!(rule.subject, RuleSubject::GitPush(_)) && host.matches_http_grant(endpoint) {
            return true;
        }
        has_grant |= host.matches_http_grant(endpoint);
    }
    has_grant && !is_granted_by_net_rule(rule_set, endpoint)
}

/// Whether a `Net` allow of `endpoint` would allow requests that the `Http` and `GitPush` grants of its host do not.
pub fn is_granted_only_by_request_rules(rule_set: &RuleSet, endpoint: &Endpoint) -> bool {
    let grants = rule_set.rules.iter().filter(|rule| rule.is_grant());
    grants.filter_map(|rule| rule.subject.as_http_host()).any(|host| host.matches_http_grant(endpoint))
        && !is_granted_by_net_rule(rule_set, endpoint)
}

fn is_granted_by_net_rule(rule_set: &RuleSet, endpoint: &Endpoint) -> bool {
    let mut builder = DecisionBuilder::new(rule_set, false);
    for (rule_index, rule) in (0..).zip(rule_set.rules.iter()) {
        if rule.is_grant() && matches!(&rule.subject, RuleSubject::Net(host) if host.matches_grant(endpoint)) {
            builder.add_match_as(rule_index, Verdict::Allow, true.into());
        }
    }
    builder.build_decision(DecisionReason::DefaultDeny).verdict == Verdict::Allow
}

/// Whether a remote host name with `Http` or `GitPush` rules can be expected to serve HTTP on `port`.
pub fn has_named_host_on_port(rule_set: &RuleSet, port: u16) -> bool {
    let is_remote_name = |host: &&HostPattern| match &host.hosts {
        HostSet::Network(_) => false,
        HostSet::Name(name) => name != "localhost",
        _ => true,
    };
    let names_port = |host: &HostPattern| host.ports == PortSet::All || host.ports == PortSet::One(port);
    let is_port_granted = || {
        let grants = rule_set.rules.iter().filter(|rule| rule.is_grant());
        grants.filter_map(|rule| rule.subject.as_host_pattern()).filter(is_remote_name).any(names_port)
    };
    rule_set.rules.iter().any(|rule| {
        rule.subject.as_http_host().filter(is_remote_name).is_some_and(|host| match host.ports {
            PortSet::Unspecified => matches!(port, 80 | 443) || rule.verdict != Verdict::Allow && is_port_granted(),
            _ => names_port(host),
        })
    })
}
