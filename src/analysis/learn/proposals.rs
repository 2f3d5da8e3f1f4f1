//! Derives allow rules from the denials in a run log.

use super::path_filter::ProposalFilter;
use crate::analysis::error::AnalysisError;
use crate::analysis::run_history::read_run_log;
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::policy::{Endpoint, Host, Policy, Rights, Verdict};
use crate::protocol::access_event::{AccessEvent, Action};
use crate::run_log::format::LogEvent;
use crate::text::TRUNCATION_MARKER_SUFFIX;
use std::collections::BTreeSet;
use std::path::PathBuf;

/// A run without an allowed host has no proxy, and so logs no host names. The `.invalid` domain never resolves.
pub const PROXY_ENABLING_RULE: &str = "Net(sandrun.invalid)";

#[derive(Default)]
pub struct RuleProposals {
    pub rules: BTreeSet<String>,
    /// The denials that get no rule, each as `ACTION TARGET: REASON`.
    pub skipped_denials: BTreeSet<String>,
}

/// Reads the log of the run that had `policy` and `run_paths`.
pub fn propose_rules(policy: &Policy, run_paths: &RunPaths, env: &Environment) -> Result<RuleProposals, AnalysisError> {
    let run_log = read_run_log(run_paths, Some(&run_paths.run_id))?;
    let filter = ProposalFilter::new(policy, run_paths, env);
    let mut proposals = RuleProposals::default();
    let mut read_paths = BTreeSet::new();
    let mut write_paths = BTreeSet::new();
    for line in run_log.lines {
        let LogEvent::Decision { verdict: Verdict::Deny, action, target, rule, source, advice, .. } = line.event else {
            continue;
        };
        let add_path = |right, paths: &mut BTreeSet<PathBuf>| {
            let reason = filter.find_rejection_reason(right, target.as_ref());
            if reason.is_none() {
                paths.insert(PathBuf::from(&target));
            }
            reason
        };
        let skip_reason = match (action, rule.zip(source)) {
            (_, Some((rule, source))) => Some(format!("{rule} ({source})")),
            _ if matches!(
                advice.as_deref(),
                Some(AccessEvent::SHARED_PROGRAM_ADVICE | AccessEvent::EXTERNAL_DATAGRAM_ADVICE)
            ) =>
            {
                advice
            }
            (Action::Http | Action::Push, _) => match advice.as_deref().and_then(AccessEvent::parse_suggested_rule) {
                Some(rule)
                    if !rule.contains(['\\', '$'])
                        && !rule.contains("[secret]")
                        && !rule.contains(TRUNCATION_MARKER_SUFFIX) =>
                {
                    proposals.rules.insert(rule.into());
                    None
                }
                _ => Some("no rule can be derived from the log; write it manually".into()),
            },
            // The proxy rejected something inside the connection, and `Net` would lift the host's HTTP rules.
            (Action::Net, _) if target.parse().is_ok_and(|endpoint| policy.has_request_rules(&endpoint)) => advice,
            // The logged text is escaped or redacted, or `$` would start a variable in the rule.
            _ if target.contains(['\\', '$']) || target.contains("[secret]") => {
                Some("the target has special characters; write the rule manually".into())
            }
            (Action::Read, _) => add_path(Rights::READ, &mut read_paths),
            (Action::Write, _) => add_path(Rights::WRITE, &mut write_paths),
            (Action::Net, _) => match format_net_rule(&target) {
                Some(rule) => {
                    proposals.rules.insert(rule);
                    None
                }
                None => Some("only a host name or a loopback address identifies a service".into()),
            },
            _ => Some("such a rule grants broad access; write it manually".into()),
        };
        if let Some(reason) = skip_reason {
            let display_target = if target.starts_with('/') { run_paths.format_path(target.as_ref()) } else { target };
            proposals.skipped_denials.insert(format!("{} {display_target}: {reason}", action.as_str()));
        }
    }
    let write_roots = filter.merge_paths(Rights::WRITE, &write_paths);
    // A `Write` rule also grants reads.
    read_paths.retain(|path| !write_roots.iter().any(|root| path.starts_with(root)));
    for (tool, roots) in [("Read", filter.merge_paths(Rights::READ, &read_paths)), ("Write", write_roots)] {
        proposals.rules.extend(roots.iter().map(|root| format!("{tool}({})", run_paths.format_pattern(root))));
    }
    Ok(proposals)
}

/// Returns `None` unless the host in `target` is a name or a loopback address.
fn format_net_rule(target: &str) -> Option<String> {
    let endpoint: Endpoint = target.parse().ok()?;
    (matches!(endpoint.host, Host::Name(_)) || endpoint.host.is_loopback()).then(|| endpoint.format_allow_rule())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn net_rules_omit_default_ports_and_never_name_a_remote_address() {
        for (target, expected) in [
            ("example.com:443", Some("Net(example.com)")),
            ("example.com:22", Some("Net(example.com:22)")),
            ("localhost:80", Some("Net(localhost:80)")),
            ("127.0.0.1:5432", Some("Net(localhost:5432)")),
            ("203.0.113.1:443", None),
        ] {
            assert_eq!(format_net_rule(target).as_deref(), expected, "{target}");
        }
    }
}
