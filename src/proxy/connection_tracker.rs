//! Limits the number of proxy connections, and drains their uploads at the end of a run.

use crate::sync::lock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

/// Draining stops after an interval in which no byte is uploaded, or after `MAX_DRAIN_INTERVALS`.
const DRAIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_DRAIN_INTERVALS: usize = 30;

pub(super) struct ConnectionTracker {
    max_connections: usize,
    permits: Arc<Semaphore>,
    /// Has one receiver for each connection whose upload is unfinished.
    active_uploads: watch::Sender<()>,
    uploaded_bytes: Arc<AtomicU64>,
}

impl ConnectionTracker {
    pub(super) fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            permits: Arc::new(Semaphore::new(max_connections)),
            active_uploads: watch::Sender::default(),
            uploaded_bytes: Arc::default(),
        }
    }

    pub(super) fn max_connections(&self) -> usize {
        self.max_connections
    }

    /// Returns `None` if `max_connections` are already open.
    pub(super) fn try_acquire_permit(&self) -> Option<ConnectionPermit> {
        Some(ConnectionPermit {
            _permit: self.permits.clone().try_acquire_owned().ok()?,
            active_upload: Mutex::new(Some(self.active_uploads.subscribe())),
            uploaded_bytes: self.uploaded_bytes.clone(),
        })
    }

    /// Waits until every upload has finished or stalled.
    pub(super) async fn drain_uploads(&self) {
        for _ in 0..MAX_DRAIN_INTERVALS {
            let previous_bytes = self.uploaded_bytes.load(Relaxed);
            let is_finished = timeout(DRAIN_INTERVAL, self.active_uploads.closed()).await.is_ok();
            if is_finished || self.uploaded_bytes.load(Relaxed) == previous_bytes {
                return;
            }
        }
    }
}

/// Counts as one open connection until it is dropped.
pub(super) struct ConnectionPermit {
    _permit: OwnedSemaphorePermit,
    active_upload: Mutex<Option<watch::Receiver<()>>>,
    uploaded_bytes: Arc<AtomicU64>,
}

impl ConnectionPermit {
    pub(super) fn add_uploaded_bytes(&self, byte_count: usize) {
        self.uploaded_bytes.fetch_add(byte_count as u64, Relaxed);
    }

    /// Stops `drain_uploads` from waiting for this connection.
    pub(super) fn finish_upload(&self) {
        lock(&self.active_upload).take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permit_counts_against_the_limit_until_it_is_dropped() {
        let tracker = ConnectionTracker::new(1);
        let permit = tracker.try_acquire_permit().unwrap();
        assert!(!tracker.active_uploads.is_closed());
        permit.finish_upload();
        assert!(tracker.active_uploads.is_closed() && tracker.try_acquire_permit().is_none());
        drop(permit);
        assert!(tracker.try_acquire_permit().is_some());
    }
}
