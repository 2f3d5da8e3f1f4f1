//! One connection from inside a run. The peer is untrusted, so its use of the launcher's resources is bounded.

use crate::launcher::sub_run::messages::ClientRequest;
use crate::protocol::channel::Channel;
use crate::proxy::async_channel::AsyncReceiver;
use serde::Serialize;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit};

/// Bounds the descriptors that open connections hold.
static CONNECTION_PERMITS: Semaphore = Semaphore::const_new(256);
/// Bounds the memory of requests that are not yet in the event queue.
static READ_PERMITS: Semaphore = Semaphore::const_new(4);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves one request, and holds a connection permit until it is dropped.
pub struct ClientConnection {
    channel: Arc<Channel>,
    _permit: SemaphorePermit<'static>,
}

impl ClientConnection {
    /// Returns `None`, and closes `socket`, if too many connections are open.
    pub fn try_new(socket: OwnedFd) -> Option<Self> {
        Some(Self { _permit: CONNECTION_PERMITS.try_acquire().ok()?, channel: Channel::from(socket).into() })
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    /// The caller holds the returned read permit until the request is in the event queue.
    pub async fn receive_request(&self) -> io::Result<(ClientRequest, Vec<OwnedFd>, SemaphorePermit<'static>)> {
        let read_permit = READ_PERMITS.acquire().await.map_err(io::Error::other)?;
        let receiver = AsyncReceiver::new(self.channel.clone())?;
        let (request, fds) = tokio::time::timeout(REQUEST_TIMEOUT, receiver.receive()).await??;
        Ok((request, fds, read_permit))
    }

    /// Sends from a blocking thread, because the client may never read the reply.
    pub fn send_reply(self, message: impl Serialize + Send + 'static) {
        tokio::task::spawn_blocking(move || {
            _ = self.channel.send_with_timeout(&message, REPLY_TIMEOUT, &[]);
            // Captures all of `self`, so that the permit is held until here.
            drop(self);
        });
    }
}
