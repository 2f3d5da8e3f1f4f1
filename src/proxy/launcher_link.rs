//! The proxy process's end of its channel to the launcher.

use super::messages::{CallReply, LauncherCall, ProxyEvent};
use crate::protocol::channel::Channel;
use crate::sync::lock;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use tokio::sync::oneshot;

pub(super) struct LauncherLink {
    /// Each sending task waits for a reply before it sends more, which bounds this queue.
    events: mpsc::Sender<ProxyEvent>,
    next_call_id: AtomicU64,
    pending_calls: Mutex<FxHashMap<u64, oneshot::Sender<CallReply>>>,
}

impl LauncherLink {
    /// Starts the thread that writes to `channel`. If the runtime's thread wrote, both processes could block in `send`.
    pub(super) fn new(channel: Arc<Channel>) -> io::Result<Self> {
        let (events, queue) = mpsc::channel();
        std::thread::Builder::new().spawn(move || queue.iter().try_for_each(|event| channel.send(&event, &[])))?;
        Ok(Self { events, next_call_id: AtomicU64::new(0), pending_calls: Mutex::default() })
    }

    /// This fails only if the launcher has exited, and the proxy then exits too.
    pub(super) fn send_event(&self, event: ProxyEvent) {
        _ = self.events.send(event);
    }

    /// Sends `call` at once. Dropping the returned future cancels the call.
    pub(super) fn send_call(self: &Arc<Self>, call: LauncherCall) -> impl Future<Output = Option<CallReply>> + use<> {
        let call_id = self.next_call_id.fetch_add(1, Relaxed);
        let (sender, receiver) = oneshot::channel();
        lock(&self.pending_calls).insert(call_id, sender);
        self.send_event(ProxyEvent::Call { call_id, call });
        let guard = CancelGuard { link: self.clone(), call_id };
        async move {
            let _guard = guard;
            receiver.await.ok()
        }
    }

    pub(super) fn deliver_reply(&self, call_id: u64, reply: CallReply) {
        if let Some(sender) = lock(&self.pending_calls).remove(&call_id) {
            _ = sender.send(reply);
        }
    }
}

struct CancelGuard {
    link: Arc<LauncherLink>,
    call_id: u64,
}

impl Drop for CancelGuard {
    fn drop(&mut self) {
        if lock(&self.link.pending_calls).remove(&self.call_id).is_some() {
            self.link.send_event(ProxyEvent::CancelCall(self.call_id));
        }
    }
}
