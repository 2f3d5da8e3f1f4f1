//! The run's UDP sockets, and the ports to which they are bound.

use crate::broker::net::address::InetBinding;
use crate::broker::net::udp::socket::{DatagramHeader, UdpSocket};
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::ops::Range;

/// The kernel's default `ip_local_port_range`.
const EPHEMERAL_PORTS: Range<u16> = 32_768..61_000;
/// Each socket takes up to two descriptors of the broker.
const MAX_SOCKET_COUNT: usize = 4096;

/// A socket is identified by the inode of its substitute.
#[derive(Default)]
pub(super) struct PortTable {
    sockets: FxHashMap<u64, UdpSocket>,
    /// In the order of binding.
    inodes_by_port: FxHashMap<u16, Vec<u64>>,
}

impl PortTable {
    pub fn count_sockets(&self) -> usize {
        self.sockets.len()
    }

    pub fn add_socket(&mut self, inode: u64, socket: UdpSocket) -> nix::Result<()> {
        if self.sockets.len() >= MAX_SOCKET_COUNT {
            return Err(Errno::ENOBUFS);
        }
        // Inode numbers wrap around.
        self.remove_socket(inode);
        self.sockets.insert(inode, socket);
        Ok(())
    }

    pub fn remove_socket(&mut self, inode: u64) {
        self.release_port(inode);
        self.sockets.remove(&inode);
    }

    /// Makes the port of socket `inode` available. The socket can still send from it.
    pub fn release_port(&mut self, inode: u64) {
        let Some(binding) = self.sockets.get(&inode).and_then(|socket| socket.binding) else { return };
        let port = binding.address.port();
        let inodes = self.inodes_by_port.entry(port).or_default();
        inodes.retain(|other| *other != inode);
        if inodes.is_empty() {
            self.inodes_by_port.remove(&port);
        }
    }

    /// Fails with EPIPE for a socket that has been shut down in both directions.
    pub fn get_socket(&mut self, inode: u64) -> nix::Result<&mut UdpSocket> {
        self.sockets.get_mut(&inode).ok_or(Errno::EPIPE)
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.inodes_by_port.contains_key(&port)
    }

    fn iter_bound_sockets(&self, port: u16) -> impl Iterator<Item = (u64, &UdpSocket)> {
        let inodes = self.inodes_by_port.get(&port).into_iter().flatten();
        inodes.filter_map(|inode| Some((*inode, self.sockets.get(inode)?)))
    }

    /// Port 0 in `address` selects a random free port.
    pub fn bind_socket(&mut self, inode: u64, mut address: SocketAddr) -> nix::Result<()> {
        let socket = self.sockets.get(&inode).filter(|socket| socket.binding.is_none()).ok_or(Errno::EINVAL)?;
        if address.port() == 0 {
            let offset = RandomState::new().hash_one(inode) as usize % EPHEMERAL_PORTS.len();
            let mut ports = EPHEMERAL_PORTS.skip(offset).chain(EPHEMERAL_PORTS);
            address.set_port(ports.find(|port| !self.has_port(*port)).ok_or(Errno::EADDRINUSE)?);
        }
        let binding = InetBinding { address, is_dual_stack: !socket.options.is_ipv6_only() };
        let has_conflict = self.iter_bound_sockets(address.port()).any(|(_, other)| {
            other.binding.is_some_and(|other| other.overlaps(binding)) && !other.options.can_share_port(&socket.options)
        });
        if has_conflict {
            return Err(Errno::EADDRINUSE);
        }
        self.get_socket(inode)?.binding = Some(binding);
        self.inodes_by_port.entry(address.port()).or_default().push(inode);
        Ok(())
    }

    /// Binds an unbound socket to the wildcard address, as the first `connect` or send does.
    pub fn ensure_binding(&mut self, inode: u64) -> nix::Result<&mut UdpSocket> {
        let socket = self.get_socket(inode)?;
        if socket.binding.is_none() {
            let address = socket.get_wildcard_address();
            self.bind_socket(inode, address)?;
        }
        self.get_socket(inode)
    }

    /// The socket that receives a datagram with `header`. As in the kernel, the most specific match has precedence,
    /// and then the latest binding, except that SO_REUSEPORT distributes senders.
    pub fn find_receiver(&self, header: DatagramHeader) -> Option<u64> {
        let get_specificity = |socket: &UdpSocket| {
            let is_wildcard = socket.binding.is_none_or(|binding| binding.address.ip().is_unspecified());
            (socket.peer.is_some(), !is_wildcard, socket.family == libc::AF_INET)
        };
        let mut candidates: Vec<_> = self.iter_bound_sockets(header.destination.port()).collect();
        candidates.retain(|(_, socket)| socket.accepts_datagram(header));
        let max_specificity = candidates.iter().map(|(_, socket)| get_specificity(socket)).max()?;
        candidates.retain(|(_, socket)| get_specificity(socket) == max_specificity);
        let (latest_inode, latest) = *candidates.last()?;
        if latest.options.is_enabled((libc::SOL_SOCKET, libc::SO_REUSEPORT)) {
            return Some(candidates[usize::from(header.source.port()) % candidates.len()].0);
        }
        Some(latest_inode)
    }
}
