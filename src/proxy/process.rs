//! The main function of the proxy process: it confines itself, and then serves what the launcher passes to it.

use super::async_channel::AsyncReceiver;
use super::certificate_authority::CertificateAuthority;
use super::confinement::{ConfinementError, enter_landlock_domain, install_seccomp_filter};
use super::launcher_link::LauncherLink;
use super::messages::{CallReply, LauncherCall, ProxyCommand, ProxyConfig, ProxyEvent};
use super::policy_client::{PolicyClient, ServiceRequest};
use super::server::{ProxyServer, RunContext};
use super::synthetic_addresses::SyntheticAddressTable;
use super::system::SystemAccess;
use crate::config::run_paths::RunPaths;
use crate::policy::Policy;
use crate::protocol::channel::Channel;
use crate::run_log::debug_log::register_secret_values;
use crate::sys;
use rustc_hash::FxHashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};

/// The first argument that makes this program the proxy. Its stdin is the channel to the launcher.
pub const PROXY_FLAG: &str = "--proxy-of-a-run";
const REQUEST_QUEUE_CAPACITY: usize = 64;

#[derive(Debug, thiserror::Error)]
enum ProxyStartError {
    #[error(transparent)]
    Confinement(#[from] ConfinementError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Returns the exit status, once the launcher has closed the channel.
pub fn run_proxy() -> i32 {
    let Ok(channel) = sys::duplicate_descriptor(libc::STDIN_FILENO, 3).map(Channel::from) else { return 1 };
    let channel = Arc::new(channel);
    let Err(error) = confine_and_serve(&channel) else { return 0 };
    let message = format!("the proxy cannot start: {error}");
    _ = channel.send(&ProxyEvent::Notice { run_id: 0, message }, &[]);
    1
}

fn confine_and_serve(channel: &Arc<Channel>) -> Result<(), ProxyStartError> {
    // The kernel has named this process after `/proc/self/exe`.
    _ = nix::sys::prctl::set_name(c"sandrun-proxy");
    let max_fd_count = enter_landlock_domain()?;
    let link = Arc::new(LauncherLink::new(channel.clone())?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    install_seccomp_filter()?;
    let (config, _) = channel.receive::<ProxyConfig>()?;
    let endpoint_secrets = config.credential_endpoints.iter().flat_map(|endpoint| &endpoint.secrets);
    register_secret_values(&Vec::from_iter(endpoint_secrets.chain(&config.host_secrets).map(|secret| &secret.value)));
    runtime.block_on(async {
        let (request_sender, requests) = mpsc::channel(REQUEST_QUEUE_CAPACITY);
        tokio::spawn(relay_service_requests(requests, link.clone()));
        let mut proxy = ProxyProcess {
            run_paths: config.run_paths.clone().into(),
            server: ProxyServer::new(config, SystemAccess::from_link(link.clone()), max_fd_count).into(),
            link,
            request_sender,
            runs: FxHashMap::default(),
        };
        let receiver = AsyncReceiver::new(channel.clone())?;
        while let Ok((command, mut fds)) = receiver.receive().await {
            proxy.handle_command(command, fds.pop());
        }
        Ok(())
    })
}

#[derive(Default)]
struct RunState {
    /// Denies everything until the first `SetPolicy`.
    policy: watch::Sender<Arc<Policy>>,
    address_table: SyntheticAddressTable,
    authority: Option<Arc<CertificateAuthority>>,
}

struct ProxyProcess {
    server: Arc<ProxyServer>,
    link: Arc<LauncherLink>,
    run_paths: Arc<RunPaths>,
    request_sender: mpsc::Sender<(u64, ServiceRequest)>,
    runs: FxHashMap<u64, RunState>,
}

impl ProxyProcess {
    fn handle_command(&mut self, command: ProxyCommand, fd: Option<OwnedFd>) {
        match command {
            ProxyCommand::SetPolicy { run_id, policy } => {
                self.runs.entry(run_id).or_default().policy.send_replace(policy.into());
            }
            ProxyCommand::AddSyntheticName { run_id, address, name } => {
                self.runs.entry(run_id).or_default().address_table.insert(address, name);
            }
            ProxyCommand::RemoveRun(run_id) => _ = self.runs.remove(&run_id),
            ProxyCommand::ServeConnection { run_id, authority_run_id, destination, process } => {
                let (Some(socket), Some(run)) = (fd, self.runs.get(&run_id)) else { return };
                let requests = self.request_sender.clone();
                let context = RunContext {
                    policy_client: PolicyClient::new(run_id, run.policy.subscribe(), self.run_paths.clone(), requests),
                    address_table: run.address_table.clone(),
                    authority: self.runs.get(&authority_run_id).and_then(|run| run.authority.clone()),
                };
                self.server.serve_connection(socket, destination, process, context);
            }
            ProxyCommand::CreateAuthority { run_id, hosts } => match CertificateAuthority::new(hosts) {
                Ok(authority) => {
                    if let Some(channel) = fd.map(Channel::from) {
                        _ = channel.send(&authority.certificate(), &[]);
                    }
                    self.runs.entry(run_id).or_default().authority = Some(authority.into());
                }
                // The requester sees its channel closed, and fails the launch.
                Err(error) => log::debug!("cannot create the CA of run {run_id}: {error}"),
            },
            ProxyCommand::Reply { call_id, reply } => self.link.deliver_reply(call_id, reply),
            ProxyCommand::Drain => {
                let (server, link) = (self.server.clone(), self.link.clone());
                tokio::spawn(async move { link.send_event(ProxyEvent::Drained(server.drain_connections().await)) });
            }
        }
    }
}

/// Passes the requests of every `PolicyClient` to the launcher, in order.
async fn relay_service_requests(mut requests: mpsc::Receiver<(u64, ServiceRequest)>, link: Arc<LauncherLink>) {
    while let Some((run_id, request)) = requests.recv().await {
        match request {
            ServiceRequest::ReportDenial(event) => link.send_event(ProxyEvent::Denied { run_id, event: event.into() }),
            ServiceRequest::ShowNotice(message) | ServiceRequest::ReportLimitExceeded(message) => {
                link.send_event(ProxyEvent::Notice { run_id, message });
            }
            ServiceRequest::RequestApproval(event, mut answer_sender) => {
                let pending_reply = link.send_call(LauncherCall::Approval { run_id, event: event.into() });
                tokio::spawn(async move {
                    tokio::select! {
                        reply = pending_reply => {
                            _ = answer_sender.send(matches!(reply, Some(CallReply::Approval(true))));
                        }
                        () = answer_sender.closed() => {}
                    }
                });
            }
            ServiceRequest::Barrier(sender) => {
                let pending_reply = link.send_call(LauncherCall::Barrier { run_id });
                tokio::spawn(async move {
                    pending_reply.await;
                    drop(sender);
                });
            }
        }
    }
}
