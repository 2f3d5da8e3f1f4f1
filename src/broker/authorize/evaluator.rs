//! Policy queries on resolved paths. None of them reports a denial or requests an approval.

use crate::broker::authorize::live_policy::PolicySnapshot;
use crate::broker::authorize::overrides::{Override, Restriction, apply_override};
use crate::broker::authorize::permit::Permit;
use crate::broker::path::ownership::OwnershipTracker;
use crate::broker::path::resolved::AccessTarget;
use crate::broker::protection::git_layout;
use crate::plan::{build_path_request, is_case_insensitive};
use crate::policy::{CaseMode, Decision, PathDecision, PathRequest, Policy, Rights, Rule, Verdict};
use std::path::Path;

/// The result of `find` with exact names. Failing that, its result with folded names, if the filesystem of one of
/// `paths` is case-insensitive.
pub fn find_in_either_case<T>(paths: &[&Path], find: impl Fn(CaseMode) -> Option<T>) -> Option<T> {
    find(CaseMode::Exact)
        .or_else(|| find(CaseMode::Folded).filter(|_| paths.iter().any(|path| is_case_insensitive(path))))
}

#[derive(Clone, Copy)]
pub struct PathEvaluator<'a> {
    policy: &'a Policy,
    initial_policy: &'a Policy,
    ownership: &'a OwnershipTracker,
}

impl<'a> PathEvaluator<'a> {
    pub fn new(snapshot: &'a PolicySnapshot, ownership: &'a OwnershipTracker) -> Self {
        Self { policy: snapshot, initial_policy: snapshot.initial(), ownership }
    }

    pub fn policy(self) -> &'a Policy {
        self.policy
    }

    /// This evaluator, with `policy` in place of the live policy.
    pub fn with_policy(self, policy: &'a Policy) -> Self {
        Self { policy, ..self }
    }

    pub fn is_owned(self, target: AccessTarget) -> bool {
        self.ownership.is_owned(target)
    }

    /// The decision on the single right `right`.
    pub fn evaluate_path(self, right: Rights, target: AccessTarget<'a>) -> PathDecision<'a> {
        let request = build_path_request(right, target.path(), target.is_dir());
        let result = self.policy.decide_path(request, target.aliases(), || self.is_owned(target), is_case_insensitive);
        if right == Rights::WRITE
            && result.is_allowed()
            && let Some(decision) = git_layout::decide_by_layout(self.policy, request.path)
        {
            return PathDecision { request, decision: Restriction::GitLayout(decision).to_decision() };
        }
        result
    }

    /// The decision on a connect to `target`, a Unix socket on which the run listens.
    pub fn evaluate_own_socket(self, target: AccessTarget<'a>) -> Decision<'a> {
        let request = PathRequest { is_own_socket: true, ..build_path_request(Rights::CONNECT, target.path(), false) };
        self.policy.decide_path(request, target.aliases(), || self.is_owned(target), is_case_insensitive).decision
    }

    /// The permit for a write that is allowed, or whose verdict `fallback` overrides.
    pub fn authorize_write<'t>(self, target: AccessTarget<'t>, fallback: Option<Override>) -> Option<Permit<'t>> {
        let decision = self.evaluate_path(Rights::WRITE, target).decision;
        if decision.verdict == Verdict::Allow {
            return Some(Permit::new(Rights::WRITE, target.path()));
        }
        Some(Permit::from_waiver(apply_override(fallback?, &decision)?, target.path()))
    }

    /// The permit for a write that is allowed even without runtime rules, which a hard link would outlast.
    pub fn authorize_permanent_write(self, target: AccessTarget<'_>) -> Option<Permit<'_>> {
        let permit = self.authorize_write(target, None)?;
        if std::ptr::eq(self.policy, self.initial_policy) {
            return Some(permit);
        }
        Self { policy: self.initial_policy, ..self }.authorize_write(target, None)
    }

    pub fn is_permanently_writable(self, target: AccessTarget) -> bool {
        self.authorize_permanent_write(target).is_some()
    }

    /// A deny or ask rule whose pattern passes through `path` to something beneath it. Prefers one that is no
    /// built-in protection.
    pub fn find_descendant_restriction(self, path: &Path) -> Option<&'a Rule> {
        find_in_either_case(&[path], |case| {
            let cursors = self.policy.iter_chain().map(|policy| policy.create_cursor(path, true, case));
            cursors.filter_map(|cursor| cursor.find_descendant_restriction()).min_by_key(|rule| rule.is_protection())
        })
    }

    /// Whether writing `target` is an ask, and only because of built-in protections. No exception to a protection
    /// applies to a rule that the user wrote.
    pub fn is_only_protected(self, target: AccessTarget) -> bool {
        self.evaluate_path(Rights::WRITE, target).decision.verdict == Verdict::Ask
            && self.has_only_asks(target, Rule::is_protection)
    }

    /// Whether every ask rule that matches `target` or one of its aliases satisfies `predicate`.
    pub fn has_only_asks(self, target: AccessTarget, predicate: impl Fn(&Rule) -> bool) -> bool {
        let mut paths = [target.path()].into_iter().chain(target.aliases().iter().map(|alias| &**alias));
        paths.all(|path| {
            let find_other_ask = |case| {
                self.policy.iter_chain().find(|policy| {
                    let cursor = policy.create_cursor(path, target.is_dir(), case);
                    cursor.list_restrictions().any(|(_, rule)| rule.verdict == Verdict::Ask && !predicate(rule))
                })
            };
            find_in_either_case(&[path], find_other_ask).is_none()
        })
    }
}
