//! Receives from a [`Channel`] on an async runtime.

use super::async_fd::register_async_fd;
use crate::protocol::channel::Channel;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct AsyncReceiver {
    channel: Arc<Channel>,
    registration: AsyncFd<OwnedFd>,
}

impl AsyncReceiver {
    /// Registers `channel` with the current runtime.
    pub fn new(channel: Arc<Channel>) -> io::Result<Self> {
        let registration = register_async_fd(&channel)?;
        Ok(Self { channel, registration })
    }

    /// Cancel-safe: a partly received message stays buffered in the channel.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.registration.async_io(Interest::READABLE, |_| self.channel.try_receive()).await
    }
}
