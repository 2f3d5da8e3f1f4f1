//! The events that tasks send to the launcher's event loop.

use crate::launcher::approval::answer::{Answer, AnswerSource};
use crate::launcher::control::socket::Command;
use crate::launcher::run_table::RunId;
use crate::launcher::signals::ForwardedSignal;
use crate::launcher::sub_run::connection::ClientConnection;
use crate::launcher::sub_run::messages::ClientRequest;
use crate::launcher::tool_run::messages::CallEnd;
use crate::protocol::channel::Channel;
use crate::protocol::messages::BrokerMessage;
use crate::proxy::async_channel::AsyncReceiver;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(super) type EventSender = tokio::sync::mpsc::Sender<Event>;

pub(super) enum Event {
    BrokerMessage {
        run_id: RunId,
        message: Box<BrokerMessage>,
        fds: Vec<OwnedFd>,
    },
    /// The broker's channel was closed, or carried an invalid message.
    BrokerDisconnected(RunId),
    ControlCommand {
        command: Command,
        channel: Arc<Channel>,
    },
    ClientRequest(ReceivedRequest),
    /// The `sandrun` process that started the sub-run `run_id` has received a signal.
    ClientSignal {
        run_id: RunId,
        signal: ForwardedSignal,
    },
    /// The `sandrun` process that started this sub-run has closed its connection, or sent an invalid message.
    ClientDisconnected(RunId),
    /// A shim has sent its last message, or has exited.
    ToolCallEnded {
        call_id: u64,
        end: CallEnd,
    },
    ApprovalAnswered {
        approval_id: String,
        answer: Answer,
        source: AnswerSource,
    },
}

/// A request from a `sandrun` process inside the run `run_id`.
pub(super) struct ReceivedRequest {
    pub run_id: RunId,
    pub request: ClientRequest,
    pub fds: Vec<OwnedFd>,
    pub connection: ClientConnection,
}

/// Spawns a task that sends an event for each message on a broker's `channel`.
pub(super) fn spawn_broker_reader(run_id: RunId, channel: Arc<Channel>, events: EventSender) -> io::Result<()> {
    let receiver = AsyncReceiver::new(channel)?;
    tokio::spawn(async move {
        let error = loop {
            match receiver.receive().await {
                Ok((message, fds)) => _ = events.send(Event::BrokerMessage { run_id, message, fds }).await,
                Err(error) => break error,
            }
        };
        log::debug!("cannot read from the broker of run {run_id}: {}", error.kind());
        _ = events.send(Event::BrokerDisconnected(run_id)).await;
    });
    Ok(())
}
