//! Starts the proxy process on first use, and keeps it informed about each run that uses it.

use super::calls::{RequestSender, serve_proxy_events};
use super::process::{ProxyProcess, send_to_proxy};
use super::root_certificates::RootSources;
use crate::config::environment::Environment;
use crate::config::run_config::RunConfig;
use crate::config::secrets::{BoundSecret, is_proxy_variable};
use crate::launcher::run_table::{RunId, RunTable};
use crate::policy::{Policy, RuleSubject};
use crate::protocol::channel::Channel;
use crate::protocol::host_usage::HostUsage;
use crate::protocol::messages::{ProcessInfo, RedirectDestination};
use crate::proxy::messages::{ProxyCommand, ProxyConfig};
use crate::run_log::debug_log::FILTER_VARIABLE;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// Longer than the proxy's own limit on draining uploads.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Default)]
pub(in crate::launcher) struct ProxyHost {
    process: Option<ProxyProcess>,
    root_sources: Arc<RootSources>,
    /// Spawned for the first connection, when the launcher has an async runtime.
    event_task: Option<JoinHandle<Option<Vec<HostUsage>>>>,
    /// The runs whose policy the proxy has.
    registered_runs: FxHashSet<RunId>,
    /// The synthetic addresses of the other runs.
    unsent_names: FxHashMap<RunId, Vec<(IpAddr, String)>>,
}

impl ProxyHost {
    /// Does nothing if the process has been started before. `env` is the launcher's environment.
    pub fn start_process(
        &mut self,
        run_config: &RunConfig,
        env: &Environment,
        host_secrets: Vec<BoundSecret>,
    ) -> io::Result<()> {
        if self.process.is_none() {
            let config = ProxyConfig {
                environment: env.iter().filter(|(name, _)| is_proxy_variable(name)).collect(),
                run_paths: run_config.run_paths().clone(),
                credential_endpoints: run_config.read_secret_values(env).endpoints,
                host_secrets,
            };
            self.root_sources = RootSources::from_environment(env, run_config.to_write_scope()).into();
            self.process = Some(ProxyProcess::spawn(&config, env.get(FILTER_VARIABLE))?);
        }
        Ok(())
    }

    fn send_command(&self, command: &ProxyCommand, fds: &[BorrowedFd]) {
        if let Some(process) = &self.process {
            send_to_proxy(process.channel(), command, fds);
        }
    }

    /// Has the proxy create the CA of `run_id`, and send its certificate on `reply_channel`.
    pub fn create_authority(&self, run_id: RunId, policy: &Policy, reply_channel: BorrowedFd) {
        self.send_command(
            &ProxyCommand::CreateAuthority { run_id, hosts: policy.list_terminated_hosts() },
            &[reply_channel],
        );
    }

    pub fn add_synthetic_name(&mut self, run_id: RunId, address: IpAddr, name: String) {
        if self.registered_runs.contains(&run_id) {
            self.send_command(&ProxyCommand::AddSyntheticName { run_id, address, name }, &[]);
        } else {
            self.unsent_names.entry(run_id).or_default().push((address, name));
        }
    }

    pub fn remove_run(&mut self, run_id: RunId) {
        self.registered_runs.remove(&run_id);
        self.unsent_names.remove(&run_id);
        self.send_command(&ProxyCommand::RemoveRun(run_id), &[]);
    }

    /// Passes `socket` to the started process.
    pub fn pass_connection(
        &mut self,
        run_id: RunId,
        (socket, destination, process): (OwnedFd, RedirectDestination, ProcessInfo),
        runs: &mut RunTable,
        requests: &RequestSender,
    ) {
        let Some(channel) = self.process.as_ref().map(|process| process.channel().clone()) else { return };
        self.event_task.get_or_insert_with(|| {
            tokio::spawn(serve_proxy_events(channel.clone(), requests.clone(), self.root_sources.clone()))
        });
        let Some(mut policy_updates) = runs.subscribe_to_policy(run_id) else { return };
        if self.registered_runs.insert(run_id) {
            send_policy(&channel, run_id, &mut policy_updates);
            for (address, name) in self.unsent_names.remove(&run_id).unwrap_or_default() {
                self.add_synthetic_name(run_id, address, name);
            }
            tokio::spawn(async move {
                while policy_updates.changed().await.is_ok() {
                    send_policy(&channel, run_id, &mut policy_updates);
                }
            });
        }
        // A tool run has the TMPDIR of its agent, and so its CA.
        let temp_directory = runs.get(run_id).map(|run| &run.config().run_paths.tmp);
        let creator = runs.iter().find(|(_, run)| Some(&run.config().run_paths.tmp) == temp_directory);
        let authority_run_id = creator.map_or(run_id, |(creator_id, _)| creator_id);
        self.send_command(
            &ProxyCommand::ServeConnection { run_id, authority_run_id, destination, process },
            &[socket.as_fd()],
        );
    }

    /// Waits until the proxy has relayed what the command sent. Returns the hosts that it has reached, or `None` if it
    /// has failed.
    pub async fn drain_connections(&mut self) -> Option<Vec<HostUsage>> {
        let Some(event_task) = self.event_task.take() else { return Some(Vec::new()) };
        self.send_command(&ProxyCommand::Drain, &[]);
        tokio::time::timeout(DRAIN_TIMEOUT, event_task).await.ok()?.ok()?
    }
}

/// Omits the rules that the proxy does not evaluate, which are most of a policy.
fn send_policy(channel: &Channel, run_id: RunId, policy_updates: &mut watch::Receiver<Arc<Policy>>) {
    let is_needed =
        |subject: &RuleSubject| subject.as_host_pattern().is_some() || matches!(subject, RuleSubject::Env(_));
    let policy = Box::new(policy_updates.borrow_and_update().filter_rules(is_needed));
    send_to_proxy(channel, &ProxyCommand::SetPolicy { run_id, policy }, &[]);
}
