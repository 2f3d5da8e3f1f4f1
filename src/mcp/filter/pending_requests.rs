//! The requests that await a response from the server. A response with any other id is dropped, so that it cannot
//! bypass the filter.

use super::continuations::AuthorizedCall;
use crate::mcp::message::Message;
use crate::sync::lock;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::sync::{Mutex, mpsc};

const MAX_PENDING_REQUESTS: usize = 4096;

/// What the filter does with the response to a request.
pub(super) enum ResponseAction {
    Forward,
    FilterInstructions,
    FilterToolList,
    /// Forwards the response, and permits a retry if it is `input_required`.
    CompleteCall(AuthorizedCall),
    /// The filter sent the request itself, and waits on this channel.
    DeliverInternally(mpsc::Sender<Message>),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RegistrationError {
    #[error("the request id is already in use")]
    DuplicateId,
    #[error("the limit of {MAX_PENDING_REQUESTS} pending requests is reached")]
    TableFull,
}

#[derive(Default)]
pub(super) struct PendingRequests(Mutex<FxHashMap<Value, ResponseAction>>);

impl PendingRequests {
    pub(super) fn register_client_request(&self, id: &Value, action: ResponseAction) -> Result<(), RegistrationError> {
        let mut actions = lock(&self.0);
        if actions.len() >= MAX_PENDING_REQUESTS {
            return Err(RegistrationError::TableFull);
        }
        if actions.contains_key(id) {
            return Err(RegistrationError::DuplicateId);
        }
        actions.insert(id.clone(), action);
        Ok(())
    }

    /// If the client already uses `id`, its entry is kept and the returned channel is disconnected.
    pub(super) fn register_internal_request(&self, id: &Value) -> mpsc::Receiver<Message> {
        let (sender, receiver) = mpsc::channel();
        lock(&self.0).entry(id.clone()).or_insert(ResponseAction::DeliverInternally(sender));
        receiver
    }

    /// Returns false if the request is no longer pending.
    pub(super) fn replace_action(&self, id: &Value, action: ResponseAction) -> bool {
        lock(&self.0).get_mut(id).map(|pending_action| *pending_action = action).is_some()
    }

    pub(super) fn remove_request(&self, id: &Value) -> Option<ResponseAction> {
        lock(&self.0).remove(id)
    }

    /// Removes every request, and returns the ids of the client's.
    pub(super) fn remove_all_requests(&self) -> Vec<Value> {
        let actions = std::mem::take(&mut *lock(&self.0));
        let client_requests =
            actions.into_iter().filter(|(_, action)| !matches!(action, ResponseAction::DeliverInternally(_)));
        client_requests.map(|(id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_id_cannot_replace_the_pending_action() {
        let requests = PendingRequests::default();
        let id = Value::from("sandrun-0");
        requests.register_client_request(&id, ResponseAction::FilterToolList).unwrap();
        let result = requests.register_client_request(&id, ResponseAction::Forward);
        assert!(matches!(result, Err(RegistrationError::DuplicateId)));
        assert!(requests.register_internal_request(&id).recv().is_err());
        assert!(matches!(requests.remove_request(&id), Some(ResponseAction::FilterToolList)));
    }

    #[test]
    fn the_table_is_bounded_and_internal_ids_are_not_reported() {
        let requests = PendingRequests::default();
        let _receiver = requests.register_internal_request(&"internal".into());
        let accepted_count = (0..=MAX_PENDING_REQUESTS)
            .filter(|id| requests.register_client_request(&(*id).into(), ResponseAction::Forward).is_ok())
            .count();
        assert_eq!(accepted_count, MAX_PENDING_REQUESTS - 1);
        assert_eq!(requests.remove_all_requests().len(), accepted_count);
    }
}
