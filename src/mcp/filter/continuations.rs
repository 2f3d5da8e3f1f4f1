//! Calls that the server answered with `input_required`. The client repeats such a call with the input, and that
//! retry is the same call: it is not counted or approved again.

use crate::policy::tool::ToolCall;
use crate::sync::lock;
use serde_json::Value;
use std::collections::VecDeque;
use std::sync::Mutex;

const MAX_CONTINUATION_COUNT: usize = 64;
/// A later retry counts as a new call, so that a server cannot lift `limits.tool_calls`.
const MAX_ROUND_COUNT: u32 = 32;

/// A call that the policy has authorized.
pub(super) struct AuthorizedCall {
    pub(super) call: ToolCall,
    pub(super) sequence_number: u64,
    /// The number of retries so far.
    pub(super) round_count: u32,
}

struct Continuation {
    authorized: AuthorizedCall,
    /// The result's `requestState`, which the retry must repeat.
    request_state: Value,
}

#[derive(Default)]
pub(super) struct Continuations(Mutex<VecDeque<Continuation>>);

impl Continuations {
    /// Permits one retry of `authorized`.
    pub(super) fn insert_continuation(&self, authorized: AuthorizedCall, request_state: Value) {
        if authorized.round_count < MAX_ROUND_COUNT {
            let mut continuations = lock(&self.0);
            continuations.truncate(MAX_CONTINUATION_COUNT - 1);
            continuations.push_front(Continuation { authorized, request_state });
        }
    }

    /// Removes and returns the call that has the same tool, arguments and `request_state`.
    pub(super) fn take_continuation(&self, call: &ToolCall, request_state: &Value) -> Option<AuthorizedCall> {
        let mut continuations = lock(&self.0);
        let index = continuations.iter().position(|continuation| {
            let original = &continuation.authorized.call;
            (&original.tool, &original.arguments, &continuation.request_state)
                == (&call.tool, &call.arguments, request_state)
        })?;
        continuations.remove(index).map(|continuation| continuation.authorized)
    }
}
