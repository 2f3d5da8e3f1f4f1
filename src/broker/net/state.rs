//! The state that the socket handlers share.

use crate::broker::authorize::live_policy::LivePolicy;
use crate::broker::event_reporter::EventReporter;
use crate::broker::net::dns::DnsServer;
use crate::broker::net::listener_table::ListenerTable;
use crate::broker::net::pending_connects::PendingConnects;
use crate::broker::net::redirect_listener::RedirectListenerPool;
use crate::broker::net::socket_table::SocketTable;
use crate::broker::net::udp::UdpNetwork;
use crate::policy::Endpoint;
use crate::sync::lock;
use crate::sys::socket_access::SocketAccess;
use nix::errno::Errno;
use std::sync::{Arc, Mutex, MutexGuard};

pub struct NetState {
    sockets: Arc<SocketTable>,
    listeners: Arc<Mutex<ListenerTable>>,
    pending_connects: Arc<PendingConnects>,
    dns_server: Arc<DnsServer>,
    udp: Arc<UdpNetwork>,
    redirect_listeners: RedirectListenerPool,
    /// The servers to which the launcher sends secrets.
    credential_endpoints: Vec<Endpoint>,
}

impl NetState {
    pub fn new(
        credential_endpoints: Vec<Endpoint>,
        socket_access: SocketAccess,
        reporter: Arc<EventReporter>,
        policy: Arc<LivePolicy>,
    ) -> Self {
        let sockets = Arc::new(SocketTable::new(socket_access));
        let listeners = Arc::<Mutex<ListenerTable>>::default();
        let dns_server = Arc::new(DnsServer::new(reporter.clone(), policy.clone()));
        Self {
            udp: Arc::new(UdpNetwork::new(sockets.clone(), dns_server.clone(), reporter, policy)),
            pending_connects: Arc::new(PendingConnects::new(sockets.clone(), listeners.clone())),
            sockets,
            listeners,
            dns_server,
            redirect_listeners: RedirectListenerPool::default(),
            credential_endpoints,
        }
    }

    pub(super) fn sockets(&self) -> &SocketTable {
        &self.sockets
    }

    pub(super) fn lock_listeners(&self) -> MutexGuard<'_, ListenerTable> {
        lock(&self.listeners)
    }

    pub(super) fn pending_connects(&self) -> &Arc<PendingConnects> {
        &self.pending_connects
    }

    pub(super) fn dns_server(&self) -> &Arc<DnsServer> {
        &self.dns_server
    }

    pub fn udp(&self) -> &Arc<UdpNetwork> {
        &self.udp
    }

    pub(super) fn redirect_listeners(&self) -> &RedirectListenerPool {
        &self.redirect_listeners
    }

    pub(super) fn count_credential_endpoints(&self) -> usize {
        self.credential_endpoints.len()
    }

    /// Fails with EADDRINUSE if a secret is bound to a loopback server on `port`. While that server is down, a
    /// listener of the run on its port would receive the secret.
    pub(super) fn check_credential_port(&self, port: u16) -> nix::Result<()> {
        let is_reserved =
            self.credential_endpoints.iter().any(|endpoint| endpoint.host.is_loopback() && endpoint.port == port);
        if is_reserved { Err(Errno::EADDRINUSE) } else { Ok(()) }
    }
}
