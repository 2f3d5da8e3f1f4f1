//! A proxy between an MCP client and a sandboxed server, which applies the policy and the lockfile to tools.
//!
//! One thread reads the client (`client_stream`) and one reads the server (`server_stream`). They share a
//! `FilterContext`. No two of its mutexes are held at the same time.

mod client_stream;
mod context;
mod continuations;
mod lock_verifier;
mod pending_requests;
mod server_stream;
mod tool_call;

use super::authority::PolicyAuthority;
use super::error::McpError;
use crate::broker::descriptors::CommandDescriptors;
use crate::config::lockfile::LockedServer;
use crate::launcher::LaunchError;
use crate::proxy::policy_client::LauncherService;
use context::FilterContext;
use nix::sys::signal::SigSet;
use std::fs::File;
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const READ_BUFFER_BYTES: usize = 1 << 16;

/// A filter that owns its streams and has not started its threads.
pub(super) struct McpFilter {
    server_name: String,
    locked_server: Option<LockedServer>,
    client_reader: File,
    client_writer: File,
    server_reader: File,
    server_writer: File,
    /// Dropped when all of the server's output has been forwarded.
    drain_sender: mpsc::Sender<()>,
}

/// Waits for the filter to forward the output that the server wrote before it exited.
pub(super) struct DrainHandle(mpsc::Receiver<()>);

impl DrainHandle {
    pub(super) fn wait_until_drained(self) {
        if self.0.recv_timeout(DRAIN_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            log::debug!("the MCP server's output was not drained within {DRAIN_TIMEOUT:?}");
        }
    }
}

impl McpFilter {
    /// Takes stdin and stdout from `descriptors` as the client's streams, and replaces them with pipes to the filter.
    pub(super) fn new(
        server_name: &str,
        locked_server: Option<LockedServer>,
        descriptors: &mut CommandDescriptors,
    ) -> Result<(Self, DrainHandle), McpError> {
        let (server_stdin, server_writer) = std::io::pipe().map_err(McpError::CreatePipe)?;
        let (server_reader, server_stdout) = std::io::pipe().map_err(McpError::CreatePipe)?;
        let (drain_sender, drain_receiver) = mpsc::channel();
        let filter = Self {
            server_name: server_name.into(),
            locked_server,
            client_reader: descriptors
                .replace(libc::STDIN_FILENO, server_stdin.into())
                .map_err(LaunchError::from)?
                .into(),
            client_writer: descriptors
                .replace(libc::STDOUT_FILENO, server_stdout.into())
                .map_err(LaunchError::from)?
                .into(),
            server_reader: OwnedFd::from(server_reader).into(),
            server_writer: OwnedFd::from(server_writer).into(),
            drain_sender,
        };
        Ok((filter, DrainHandle(drain_receiver)))
    }

    /// Defers `start_threads` to the launcher's runtime, because the launcher is single-threaded until it forks.
    pub(super) fn into_service(self) -> LauncherService {
        Box::new(|policy_client| {
            Box::pin(async {
                let runtime = tokio::runtime::Handle::current();
                self.start_threads(PolicyAuthority::LocalLauncher { policy_client, runtime });
            })
        })
    }

    pub(super) fn start_threads(self, authority: PolicyAuthority) {
        let Self { server_name, locked_server, client_reader, client_writer, server_reader, server_writer, .. } = self;
        let drain_sender = self.drain_sender;
        let context = Arc::new(FilterContext::new(server_name, locked_server, authority, client_writer, server_writer));
        let client_context = context.clone();
        spawn_with_signals_blocked(move || {
            client_stream::filter_client_stream(
                &client_context,
                BufReader::with_capacity(READ_BUFFER_BYTES, client_reader),
            );
        });
        spawn_with_signals_blocked(move || {
            server_stream::filter_server_stream(&context, BufReader::with_capacity(READ_BUFFER_BYTES, server_reader));
            drop(drain_sender);
        });
    }
}

/// Only the main thread may receive signals, because it forwards them to the server.
fn spawn_with_signals_blocked(task: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        _ = SigSet::all().thread_block();
        task();
    });
}
