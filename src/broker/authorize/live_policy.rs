//! The run's policy, including the runtime rules that the launcher has sent.

use crate::policy::{Policy, RuntimeRule};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

pub struct LivePolicy {
    initial: Policy,
    /// None until the first runtime rule.
    amended: RwLock<Option<Arc<Policy>>>,
    /// Whether `amended` is set. Most runs have no runtime rule, and then take a snapshot without the lock.
    is_amended: AtomicBool,
    /// `Policy::has_runtime_read_restriction` of the current policy.
    has_read_restriction: AtomicBool,
}

/// The policy at one moment. A runtime rule replaces the live policy, and never modifies a snapshot.
pub struct PolicySnapshot<'a> {
    initial: &'a Policy,
    amended: Option<Arc<Policy>>,
}

impl LivePolicy {
    pub fn new(initial: Policy) -> Self {
        Self { initial, amended: RwLock::new(None), is_amended: false.into(), has_read_restriction: false.into() }
    }

    /// The policy at launch, without runtime rules.
    pub fn initial(&self) -> &Policy {
        &self.initial
    }

    /// Whether a runtime rule denies a read, or asks about one.
    pub fn has_read_restriction(&self) -> bool {
        self.has_read_restriction.load(Ordering::Acquire)
    }

    pub fn get_snapshot(&self) -> PolicySnapshot<'_> {
        let is_amended = self.is_amended.load(Ordering::Acquire);
        let amended =
            if is_amended { self.amended.read().unwrap_or_else(PoisonError::into_inner).clone() } else { None };
        PolicySnapshot { initial: &self.initial, amended }
    }

    pub fn is_current(&self, snapshot: &PolicySnapshot) -> bool {
        std::ptr::eq::<Policy>(&**snapshot, &*self.get_snapshot())
    }

    /// Only the broker's main thread calls this, so updates do not race.
    pub fn add_runtime_rule(&self, rule: &RuntimeRule) {
        let amended = Arc::new(self.get_snapshot().with_runtime_rule(rule));
        self.has_read_restriction.store(amended.has_runtime_read_restriction(), Ordering::Release);
        *self.amended.write().unwrap_or_else(PoisonError::into_inner) = Some(amended);
        self.is_amended.store(true, Ordering::Release);
    }
}

impl PolicySnapshot<'_> {
    /// The policy at launch, without runtime rules.
    pub fn initial(&self) -> &Policy {
        self.initial
    }
}

impl Deref for PolicySnapshot<'_> {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        self.amended.as_deref().unwrap_or(self.initial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_rule_makes_earlier_snapshots_stale() {
        let live_policy = LivePolicy::new(Policy::default());
        for _ in 0..2 {
            let snapshot = live_policy.get_snapshot();
            assert!(live_policy.is_current(&snapshot));
            live_policy.add_runtime_rule(&RuntimeRule::Remove("Write(file)".into()));
            assert!(!live_policy.is_current(&snapshot));
        }
    }
}
