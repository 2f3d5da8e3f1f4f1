//! Compares `Net` and `Listen` rules. They partition hosts and ports into finitely many classes, so one sample of each
//! class suffices.

use super::budget::{BudgetExceeded, estimate_scan_cost};
use super::comparison::{ExampleRequest, PolicyComparison};
use super::names::sample_name_classes;
use super::regex::{escape_literal, translate_wildcard};
use crate::policy::host::{HostSet, INTERNAL_IPV4_NETWORKS, PortSet};
use crate::policy::{Endpoint, Host, HostPattern, Rule, RuleSubject};
use ipnet::{IpAdd, IpNet, IpSub, Ipv4Net};
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const HOST_NAME_REGEX: &str = r"([a-z0-9_-]+\.)*[a-z][a-z0-9_-]*";

/// The first address of `network`, and the two addresses adjacent to it.
fn list_boundary_addresses(network: IpNet) -> [IpAddr; 3] {
    match network {
        IpNet::V4(range) => {
            [range.network(), range.broadcast().saturating_add(1), range.network().saturating_sub(1u32)].map(IpAddr::V4)
        }
        IpNet::V6(range) => {
            [range.network(), range.broadcast().saturating_add(1), range.network().saturating_sub(1u128)]
                .map(IpAddr::V6)
        }
    }
}

/// The networks that `is_internal` and `localhost` distinguish, including their NAT64 and 6to4 embeddings.
fn list_special_networks() -> impl Iterator<Item = IpNet> {
    let list_embeddings = |network: Ipv4Net| {
        let address_bits = u128::from(network.network().to_bits());
        let embed =
            |bits, offset: u8| IpNet::new_assert(Ipv6Addr::from_bits(bits).into(), offset + network.prefix_len());
        [network.into(), embed(0x64_ff9b << 96 | address_bits, 96), embed(0x2002 << 112 | address_bits << 80, 16)]
    };
    let ipv6_networks = ["::1/128", "2000::/3", "64:ff9b::/96"].into_iter().filter_map(|text| text.parse().ok());
    INTERNAL_IPV4_NETWORKS.into_iter().flat_map(list_embeddings).chain(ipv6_networks)
}

/// At least one host from each class that `patterns`, other than globs, distinguish.
fn sample_hosts(patterns: &[&HostPattern]) -> Vec<Host> {
    let mut names = BTreeSet::from(["localhost".to_owned()]);
    let mut suffixes = BTreeSet::from([".example"]);
    let mut addresses = BTreeSet::from([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    addresses.extend(list_special_networks().flat_map(list_boundary_addresses));
    for pattern in patterns {
        match &pattern.hosts {
            HostSet::Any | HostSet::Glob(_) => {}
            HostSet::Name(name) => _ = names.insert(name.clone()),
            HostSet::Subdomains(suffix) => _ = suffixes.insert(suffix),
            HostSet::Network(network) => addresses.extend(list_boundary_addresses(*network)),
        }
    }
    let find_unused_subdomain =
        |suffix: &str| (1..).map(|length| format!("{}{suffix}", "x".repeat(length))).find(|name| !names.contains(name));
    let subdomains = Vec::from_iter(suffixes.into_iter().filter_map(find_unused_subdomain));
    subdomains.into_iter().chain(names).map(Host::Name).chain(addresses.into_iter().map(Host::Address)).collect()
}

/// Port 443 first, then 80 and `rule_ports`, and last a port that no rule names.
fn sample_ports(rule_ports: impl Iterator<Item = u16>) -> Vec<u16> {
    let ports = BTreeSet::from_iter(rule_ports.chain([80, 443]));
    let unused_port = (8000..=u16::MAX).chain(1..8000).find(|port| !ports.contains(port));
    [443].into_iter().chain(ports.into_iter().filter(|port| *port != 443)).chain(unused_port).collect()
}

fn get_host_pattern(rule: &Rule) -> Option<&HostPattern> {
    rule.subject.as_host_pattern()
}

/// One host name from each class, if some rule has a glob. Globs overlap, so `sample_hosts` cannot enumerate them.
fn sample_glob_classes(
    comparison: &mut PolicyComparison,
    changed_rules: &[&Rule],
) -> Result<Vec<Host>, BudgetExceeded> {
    if !comparison.list_rules().filter_map(get_host_pattern).any(|pattern| matches!(pattern.hosts, HostSet::Glob(_))) {
        return Ok(Vec::new());
    }
    let translate_rule = |rule: &Rule| match &get_host_pattern(rule)?.hosts {
        HostSet::Any => Some(translate_wildcard("*")),
        HostSet::Name(name) => Some(escape_literal(name)),
        HostSet::Subdomains(suffix) => Some(translate_wildcard(&format!("*{suffix}"))),
        HostSet::Glob(glob) => Some(translate_wildcard(glob)),
        HostSet::Network(_) => None,
    };
    let domains = changed_rules.iter().copied().filter_map(translate_rule).collect();
    let names = sample_name_classes(comparison, HOST_NAME_REGEX, domains, translate_rule)?;
    Ok(names.iter().map(|name| Host::Name(String::from_utf8_lossy(name).into())).collect())
}

/// One endpoint from each class that the rules distinguish, among those that one of `changed_rules` matches.
pub(super) fn sample_endpoints(
    comparison: &mut PolicyComparison,
    changed_rules: &[&Rule],
) -> Result<Vec<Endpoint>, BudgetExceeded> {
    let glob_samples = sample_glob_classes(comparison, changed_rules)?;
    let changed_patterns = Vec::from_iter(changed_rules.iter().copied().filter_map(get_host_pattern));
    let all_patterns = Vec::from_iter(comparison.list_rules().filter_map(get_host_pattern));
    let ports = sample_ports(
        all_patterns
            .iter()
            .filter_map(|pattern| if let PortSet::One(port) = pattern.ports { Some(port) } else { None }),
    );
    let mut endpoints = Vec::new();
    for host in sample_hosts(&all_patterns).into_iter().chain(glob_samples) {
        for &port in &ports {
            let endpoint = Endpoint { host: host.clone(), port };
            comparison.budget.consume_steps(estimate_scan_cost(changed_patterns.len()))?;
            if changed_patterns.iter().any(|pattern| pattern.matches_restriction(&endpoint)) {
                endpoints.push(endpoint);
            }
        }
    }
    Ok(endpoints)
}

pub fn compare_network_rules(comparison: &mut PolicyComparison) -> Result<(), BudgetExceeded> {
    let changed_rules = comparison.list_changed_rules(|subject| matches!(subject, RuleSubject::Net(_)));
    let decision_cost = estimate_scan_cost(comparison.list_rules().count());
    for endpoint in sample_endpoints(comparison, &changed_rules)? {
        comparison.budget.consume_steps(decision_cost)?;
        comparison.check_example(ExampleRequest::Net(endpoint));
    }
    let listen_ports = comparison
        .list_rules()
        .filter_map(|rule| if let RuleSubject::Listen(port) = rule.subject { port } else { None });
    for port in sample_ports(listen_ports) {
        comparison.budget.consume_steps(decision_cost)?;
        comparison.check_example(ExampleRequest::Listen(port));
    }
    Ok(())
}
