//! Hosts the tasks that evaluate a run's policy inside the launcher, such as the MCP filter, and the proxy process.

use crate::config::environment::Environment;
use crate::config::run_config::RunConfig;
use crate::launcher::proxy_host::ProxyHost;
use crate::launcher::run_table::{MAIN_RUN, RunId, RunTable};
use crate::protocol::host_usage::HostUsage;
use crate::protocol::messages::{ProcessInfo, RedirectDestination};
use crate::proxy::policy_client::{LauncherService, PolicyClient, ServiceRequest};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

/// How long each service has after the run to relay the command's last output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ServiceHost<'a> {
    run_config: &'a RunConfig,
    /// The launcher's environment, which holds the secret values and the upstream proxy settings.
    env: &'a Environment,
    request_sender: mpsc::Sender<(RunId, ServiceRequest)>,
    proxy: ProxyHost,
    tasks: Vec<JoinHandle<()>>,
}

impl<'a> ServiceHost<'a> {
    pub fn new(
        run_config: &'a RunConfig,
        env: &'a Environment,
        request_sender: mpsc::Sender<(RunId, ServiceRequest)>,
        proxy: ProxyHost,
    ) -> Self {
        Self { run_config, env, request_sender, proxy, tasks: Vec::new() }
    }

    /// Returns `None` if the run has ended.
    pub fn create_policy_client(&self, run_id: RunId, runs: &mut RunTable) -> Option<PolicyClient> {
        let policy = runs.subscribe_to_policy(run_id)?;
        Some(PolicyClient::new(run_id, policy, self.run_config.run_paths().clone().into(), self.request_sender.clone()))
    }

    /// Spawns each of `services` with a client for the outermost run's policy.
    pub fn spawn_services(&mut self, services: Vec<LauncherService>, runs: &mut RunTable) {
        for service in services {
            if let Some(client) = self.create_policy_client(MAIN_RUN, runs) {
                self.tasks.push(tokio::spawn(service(client)));
            }
        }
    }

    /// Passes a connection that the broker of `run_id` has redirected to the proxy.
    pub fn proxy_connection(
        &mut self,
        run_id: RunId,
        socket: OwnedFd,
        destination: RedirectDestination,
        process: ProcessInfo,
        runs: &mut RunTable,
    ) -> io::Result<()> {
        self.start_proxy()?;
        self.proxy.pass_connection(run_id, (socket, destination, process), runs, &self.request_sender);
        Ok(())
    }

    /// Has the proxy create a CA for the sub-run `run_id`. Its broker sees `reply_channel` closed if that fails.
    pub fn create_authority(&mut self, run_id: RunId, reply_channel: &OwnedFd, runs: &RunTable) {
        if let (Ok(()), Some(run)) = (self.start_proxy(), runs.get(run_id)) {
            self.proxy.create_authority(run_id, &run.config().policy, reply_channel.as_fd());
        }
    }

    /// A run with a secret that is bound to hosts has started the proxy before its command.
    fn start_proxy(&mut self) -> io::Result<()> {
        self.proxy.start_process(self.run_config, self.env, Vec::new())
    }

    pub fn proxy_mut(&mut self) -> &mut ProxyHost {
        &mut self.proxy
    }

    /// Waits until the proxy and the services have relayed what the command sent before it exited. Returns the hosts
    /// that the proxy has reached, or `None` if it has failed.
    pub async fn drain_services(&mut self) -> Option<Vec<HostUsage>> {
        let reached_hosts = self.proxy.drain_connections().await;
        for task in self.tasks.drain(..) {
            _ = tokio::time::timeout(DRAIN_TIMEOUT, task).await;
        }
        reached_hosts
    }
}
