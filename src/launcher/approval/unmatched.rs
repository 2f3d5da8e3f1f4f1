//! Keeps the prompts for unmatched hosts and access requests rare: each is asked once, and their rate is limited.

use crate::launcher::run_table::RunId;
use crate::protocol::access_event::AccessEvent;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// At most this many prompts that were not approved can open within `RATE_WINDOW`.
const MAX_UNAPPROVED_COUNT: usize = 5;
const RATE_WINDOW: Duration = Duration::from_secs(60);

/// Requests with equal keys share one answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnmatchedKey {
    /// The run to which the answer applies.
    scope_id: RunId,
    pub rule_text: String,
    /// After a connection was rejected, the command can still explain it once with `sandrun request`.
    is_access_request: bool,
}

impl UnmatchedKey {
    /// Returns `None` if a rule matches `event`.
    pub fn new(scope_id: RunId, event: &AccessEvent) -> Option<Self> {
        Some(Self { scope_id, rule_text: event.missing_rule.clone()?, is_access_request: event.is_access_request() })
    }
}

#[derive(Default)]
pub struct UnmatchedHistory {
    rejected_keys: BTreeSet<UnmatchedKey>,
    /// The recent prompts that are open, rejected or withdrawn, with the time at which each was queued.
    unapproved_prompts: Vec<(UnmatchedKey, Instant)>,
}

impl UnmatchedHistory {
    /// A rejected `sandrun request` also rejects the connections that its rule would allow.
    pub fn is_rejected(&self, key: &UnmatchedKey) -> bool {
        self.rejected_keys.contains(key)
            || self.rejected_keys.contains(&UnmatchedKey { is_access_request: true, ..key.clone() })
    }

    /// Counts a prompt for `key` at `now`. Returns false if the rate limit forbids it.
    pub fn try_count_prompt(&mut self, key: &UnmatchedKey, now: Instant) -> bool {
        self.unapproved_prompts.retain(|(_, time)| now.duration_since(*time) < RATE_WINDOW);
        let has_capacity = self.unapproved_prompts.len() < MAX_UNAPPROVED_COUNT;
        self.unapproved_prompts.extend(has_capacity.then(|| (key.clone(), now)));
        has_capacity
    }

    pub fn record_answer(&mut self, key: UnmatchedKey, is_approved: bool) {
        if is_approved {
            self.unapproved_prompts.retain(|(other_key, _)| *other_key != key);
        } else {
            self.rejected_keys.insert(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_unapproved_prompts_count_against_the_limit() {
        let create_key =
            |index: usize| UnmatchedKey { scope_id: 0, rule_text: index.to_string(), is_access_request: false };
        let (mut history, now) = (UnmatchedHistory::default(), Instant::now());
        assert!((0..MAX_UNAPPROVED_COUNT).all(|index| history.try_count_prompt(&create_key(index), now)));
        assert!(!history.try_count_prompt(&create_key(100), now));
        history.record_answer(create_key(0), true);
        history.record_answer(create_key(1), false);
        assert!(history.try_count_prompt(&create_key(101), now) && !history.try_count_prompt(&create_key(102), now));
        assert!(history.try_count_prompt(&create_key(103), now + RATE_WINDOW));
    }
}
