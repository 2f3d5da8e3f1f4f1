//! Approval requests: their queue, and the terminal prompt, command or callback that answers them.

pub(super) mod access_request;
pub mod answer;
pub(super) mod answer_parser;
pub(super) mod approver;
pub mod callback;
pub mod prompt;
pub(super) mod queue;
pub(super) mod unmatched;
