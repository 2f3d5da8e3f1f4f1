//! The messages that sandrun's processes exchange, and the channel that carries them.

pub mod access_event;
pub mod approval;
pub mod ask_details;
pub mod channel;
pub mod host_usage;
pub mod messages;
