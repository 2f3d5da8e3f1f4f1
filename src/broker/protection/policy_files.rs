//! The one exception to the built-in deny on policy files: new contents that widen the policy of no later run.

use crate::broker::authorize::evaluator::PathEvaluator;
use crate::broker::path::resolved::AccessTarget;
use crate::broker::protection::state::ProtectionState;
use crate::config::policy_file::LOCK_FILE;
use crate::config::widening::{PolicyFileKind, Widening, WideningCheck};
use crate::policy::{Rights, RuleKind, Verdict};

/// The JSON and TOML parsers recurse for each level of nesting, up to their own limits.
const PARSER_STACK_BYTES: usize = 16 << 20;

/// Runs `parse` on a thread whose stack, unlike a worker's, suffices for any input. None if no thread can be started.
pub(super) fn run_parser<T: Send>(parse: impl FnOnce() -> T + Send) -> Option<T> {
    let builder = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
    std::thread::scope(|scope| builder.spawn_scoped(scope, parse).ok()?.join().ok())
}

/// Whether the built-in deny on policy files is the only reason that a write to `target` is denied.
pub fn is_only_policy_file(evaluator: PathEvaluator, target: AccessTarget) -> bool {
    let is_policy_file = || {
        let decision = evaluator.evaluate_path(Rights::WRITE, target).decision;
        decision.rule().is_some_and(|rule| rule.kind == RuleKind::PolicyFiles)
    };
    is_policy_file() && {
        let remaining_policy = evaluator.policy().without_rule_kind(RuleKind::PolicyFiles);
        evaluator.with_policy(&remaining_policy).evaluate_path(Rights::WRITE, target).decision.verdict != Verdict::Deny
    }
}

/// Fails if replacing `old_bytes` with `new_bytes` at `target` may widen the policy of a later run. An absent file is
/// empty. Succeeds if `target` is no policy file.
pub fn check_policy_change(
    evaluator: PathEvaluator,
    protection: &ProtectionState,
    target: AccessTarget,
    old_bytes: &[u8],
    new_bytes: &[u8],
) -> Result<(), Widening> {
    check_policy_change_as(evaluator, protection, target, None, old_bytes, new_bytes)
}

/// As [`check_policy_change`]. `default_kind` applies if `target` is outside the workspace, or its name is not that of a
/// policy file.
pub(super) fn check_policy_change_as(
    evaluator: PathEvaluator,
    protection: &ProtectionState,
    target: AccessTarget,
    default_kind: Option<PolicyFileKind>,
    old_bytes: &[u8],
    new_bytes: &[u8],
) -> Result<(), Widening> {
    let run_paths = protection.run_paths();
    let user_kind = default_kind.filter(|_| !target.path().starts_with(&run_paths.workspace));
    let Some(kind) = user_kind.or_else(|| PolicyFileKind::detect(target.path(), &run_paths.home)).or(default_kind)
    else {
        let is_policy_file = target.path().ends_with(LOCK_FILE) || is_only_policy_file(evaluator, target);
        return if is_policy_file && old_bytes != new_bytes { Err(Widening::UnverifiableFile) } else { Ok(()) };
    };
    let has_default_profile = evaluator.policy().iter_chain().all(|policy| policy.settings().allows_tools_by_default);
    let check = WideningCheck { path: target.path(), kind, run_paths, has_default_profile };
    run_parser(|| check.check_change(old_bytes, new_bytes)).unwrap_or(Err(Widening::UnverifiableFile))
}
