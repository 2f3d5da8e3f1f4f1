//! Combines the rules that match one request. The precedence is deny, ask, allow, then the profiles.

use crate::policy::decision::{Decision, DecisionReason};
use crate::policy::rule::{Layer, Role, Rule, Verdict};
use crate::policy::rule_set::RuleSet;

/// Whether a rule's pattern matches a request. A restriction is matched more broadly than a grant.
#[derive(Clone, Copy)]
pub struct RuleMatch {
    pub as_restriction: bool,
    pub as_grant: bool,
}

impl From<bool> for RuleMatch {
    fn from(is_match: bool) -> Self {
        Self { as_restriction: is_match, as_grant: is_match }
    }
}

/// The first matching rule of each category.
#[derive(Default)]
struct FirstMatches<'a> {
    deny: Option<&'a Rule>,
    ask: Option<&'a Rule>,
    /// An ask that applies even if no allow matches.
    granting_ask: Option<&'a Rule>,
    allow: Option<&'a Rule>,
    approval: Option<&'a Rule>,
    profile: Option<&'a Rule>,
    world_readable: Option<&'a Rule>,
}

pub struct DecisionBuilder<'a> {
    rule_set: &'a RuleSet,
    is_created_by_run: bool,
    matches: FirstMatches<'a>,
    /// The bit mask of the profiles that grant the request.
    granting_profiles: u8,
    is_unreported: bool,
}

impl<'a> DecisionBuilder<'a> {
    pub fn new(rule_set: &'a RuleSet, is_created_by_run: bool) -> Self {
        Self {
            rule_set,
            is_created_by_run,
            matches: FirstMatches::default(),
            granting_profiles: 0,
            is_unreported: false,
        }
    }

    /// Must be called in ascending order of `rule_index`.
    pub fn add_match(&mut self, rule_index: u32, rule_match: RuleMatch) {
        self.add_match_as(rule_index, self.rule_set.get_effective_verdict(rule_index), rule_match);
    }

    /// As `add_match`, for a rule that counts as having `verdict` for this request.
    pub fn add_match_as(
        &mut self,
        rule_index: u32,
        verdict: Verdict,
        RuleMatch { as_restriction, as_grant }: RuleMatch,
    ) {
        let rule = self.rule_set.get_rule(rule_index);
        let keep_first = |slot: &mut Option<&'a Rule>, is_match: bool| *slot = slot.or(is_match.then_some(rule));
        match (verdict, rule.role) {
            (Verdict::Deny, _) => keep_first(&mut self.matches.deny, as_restriction),
            (Verdict::Ask, role) => {
                keep_first(&mut self.matches.ask, as_restriction);
                keep_first(&mut self.matches.granting_ask, as_grant && role == Role::Plain);
            }
            (_, Role::Plain) => keep_first(&mut self.matches.allow, as_grant),
            (_, Role::Approval) => keep_first(&mut self.matches.approval, as_grant),
            (_, Role::Unreported) => self.is_unreported |= as_grant,
            (_, Role::WorldReadable) => keep_first(&mut self.matches.world_readable, as_grant),
            (_, Role::CreatedByRun(_)) if !self.is_created_by_run => {}
            (_, Role::Profile(mask) | Role::CreatedByRun(mask)) if as_grant => {
                keep_first(&mut self.matches.profile, true);
                self.granting_profiles |= mask;
            }
            _ => {}
        }
    }

    /// If no rule decides, the reason is `default_reason`, and only `DefaultAllow` allows the request.
    pub fn build_decision(self, default_reason: DecisionReason<'a>) -> Decision<'a> {
        let FirstMatches { deny, ask, granting_ask, allow, approval, profile, world_readable } = self.matches;
        let all_profiles_grant =
            self.granting_profiles.trailing_ones() as usize >= self.rule_set.settings.profiles.len();
        let allow = allow.or(profile.filter(|_| all_profiles_grant)).or(world_readable);
        let is_granted = allow.is_some() || matches!(default_reason, DecisionReason::DefaultAllow);
        let ask = if is_granted { ask } else { granting_ask.map(|granting_ask| ask.unwrap_or(granting_ask)) };
        let (verdict, rule) = match (deny, ask, approval) {
            (Some(deny), ..) => (Verdict::Deny, Some(deny)),
            (_, Some(_), Some(approval)) => (Verdict::Allow, Some(approval)),
            (_, Some(ask), None) => (Verdict::Ask, Some(ask)),
            _ if is_granted => (Verdict::Allow, allow),
            _ => (Verdict::Deny, None),
        };
        Decision {
            verdict,
            reason: rule.map_or(default_reason, DecisionReason::Rule),
            suppress_report: self.is_unreported && rule.is_none_or(|rule| rule.source.layer == Layer::BuiltIn),
        }
    }
}
