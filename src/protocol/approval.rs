//! The state of a request that waits for an approval, in the broker or in a launcher service.

use crate::policy::Verdict;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApprovalState {
    Pending,
    Approved,
    /// The answer was no. The launcher has already logged the denial.
    Rejected,
    /// A runtime rule now denies the request. The caller must report the denial.
    DeniedByPolicy,
}

impl ApprovalState {
    /// Combines the launcher's `answer`, if any, with the live policy's verdict. No approval overrides a deny.
    pub fn new(answer: Option<bool>, current_verdict: Verdict) -> Self {
        match (answer, current_verdict) {
            (Some(false), _) => Self::Rejected,
            (_, Verdict::Deny) => Self::DeniedByPolicy,
            (Some(true), _) | (None, Verdict::Allow) => Self::Approved,
            (None, Verdict::Ask) => Self::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_or_a_deny_verdict_overrides_an_approval() {
        assert_eq!(ApprovalState::new(Some(false), Verdict::Allow), ApprovalState::Rejected);
        assert_eq!(ApprovalState::new(Some(true), Verdict::Deny), ApprovalState::DeniedByPolicy);
        assert_eq!(ApprovalState::new(Some(true), Verdict::Ask), ApprovalState::Approved);
    }

    #[test]
    fn without_an_answer_the_verdict_decides() {
        assert_eq!(ApprovalState::new(None, Verdict::Allow), ApprovalState::Approved);
        assert_eq!(ApprovalState::new(None, Verdict::Ask), ApprovalState::Pending);
        assert_eq!(ApprovalState::new(None, Verdict::Deny), ApprovalState::DeniedByPolicy);
    }
}
