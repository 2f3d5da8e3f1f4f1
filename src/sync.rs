//! Synchronization helpers.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Locks `mutex` and ignores poisoning: a panic aborts the release build, so no partial update is observable.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Delivers messages in order on a background thread, so that a blocked reader cannot stall the caller's event loop.
/// The thread starts with the first message.
pub struct BackgroundSender<T> {
    deliver: Arc<dyn Fn(T) + Send + Sync>,
    thread: Option<DeliveryThread<T>>,
    pending_count: usize,
}

struct DeliveryThread<T> {
    messages: Sender<T>,
    /// Receives one acknowledgement for each delivered message.
    acknowledgements: Receiver<()>,
}

impl<T: Send + 'static> BackgroundSender<T> {
    pub fn new(deliver: impl Fn(T) + Send + Sync + 'static) -> Self {
        Self { deliver: Arc::new(deliver), thread: None, pending_count: 0 }
    }

    fn spawn_thread(&self) -> Option<DeliveryThread<T>> {
        let (messages, queue) = channel();
        let (acknowledgement_sender, acknowledgements) = channel();
        let deliver = self.deliver.clone();
        let deliver_messages = move || {
            for message in queue {
                deliver(message);
                _ = acknowledgement_sender.send(());
            }
        };
        std::thread::Builder::new().spawn(deliver_messages).ok()?;
        Some(DeliveryThread { messages, acknowledgements })
    }

    /// Returns the number of messages that are not yet delivered.
    pub fn count_pending_messages(&mut self) -> usize {
        if let Some(thread) = &self.thread {
            self.pending_count -= thread.acknowledgements.try_iter().count();
        }
        self.pending_count
    }

    /// Queues `message`, and waits up to `timeout` for its delivery unless an earlier message is pending.
    /// Delivers it synchronously if the thread cannot be spawned.
    pub fn send(&mut self, message: T, timeout: Duration) {
        if self.thread.is_none() {
            self.thread = self.spawn_thread();
        }
        let is_idle = self.count_pending_messages() == 0;
        let Some(thread) = &self.thread else { return (self.deliver)(message) };
        if thread.messages.send(message).is_ok() && !(is_idle && thread.acknowledgements.recv_timeout(timeout).is_ok())
        {
            self.pending_count += 1;
        }
    }

    /// Blocks until every message is delivered.
    pub fn flush_messages(self) {
        if let Some(DeliveryThread { messages, acknowledgements }) = self.thread {
            drop(messages);
            while acknowledgements.recv().is_ok() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocked_delivery_does_not_block_send_and_preserves_order() {
        let delivered = Arc::new(Mutex::new(Vec::new()));
        let sink = delivered.clone();
        let mut sender = BackgroundSender::new(move |number| lock(&sink).push(number));
        let blocking_guard = lock(&delivered);
        for number in 0..3 {
            sender.send(number, Duration::ZERO);
        }
        assert_eq!(sender.count_pending_messages(), 3);
        drop(blocking_guard);
        sender.flush_messages();
        assert_eq!(*lock(&delivered), [0, 1, 2]);
    }
}
