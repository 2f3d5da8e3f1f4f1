//! Receives the proxy's events, and answers its calls.

use super::process::send_to_proxy;
use super::root_certificates::RootSources;
use crate::launcher::run_table::{MAIN_RUN, RunId};
use crate::policy::{HostPattern, RuleSubject};
use crate::protocol::channel::Channel;
use crate::protocol::host_usage::HostUsage;
use crate::proxy::async_channel::AsyncReceiver;
use crate::proxy::messages::{CallReply, LauncherCall, ProxyCommand, ProxyEvent};
use crate::proxy::policy_client::ServiceRequest;
use crate::proxy::system::SystemAccess;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};

pub(super) type RequestSender = mpsc::Sender<(RunId, ServiceRequest)>;

/// Runs until the proxy has drained or exited. Returns the hosts that it has reached.
pub(super) async fn serve_proxy_events(
    channel: Arc<Channel>,
    requests: RequestSender,
    root_sources: Arc<RootSources>,
) -> Option<Vec<HostUsage>> {
    let receiver = AsyncReceiver::new(channel.clone()).ok()?;
    let mut tasks = JoinSet::new();
    let mut tasks_by_call: FxHashMap<u64, AbortHandle> = FxHashMap::default();
    loop {
        let event = tokio::select! {
            Some(result) = tasks.join_next() => {
                if let Ok((call_id, reply)) = result {
                    tasks_by_call.remove(&call_id);
                    send_to_proxy(&channel, &ProxyCommand::Reply { call_id, reply }, &[]);
                }
                continue;
            }
            result = receiver.receive() => match result {
                Ok((event, _)) => event,
                Err(_) => break,
            },
        };
        // A send fails only after the event loop has exited.
        match event {
            ProxyEvent::Denied { run_id, event } => {
                _ = requests.send((run_id, ServiceRequest::ReportDenial(*event))).await
            }
            ProxyEvent::Notice { run_id, message } => {
                _ = requests.send((run_id, ServiceRequest::ShowNotice(message))).await
            }
            ProxyEvent::Call { call_id, call } => {
                let reply = answer_call(call, requests.clone(), root_sources.clone());
                tasks_by_call.insert(call_id, tasks.spawn(async move { (call_id, reply.await) }));
            }
            ProxyEvent::CancelCall(call_id) => {
                if let Some(task) = tasks_by_call.remove(&call_id) {
                    task.abort();
                }
            }
            ProxyEvent::Drained(hosts) => return Some(hosts),
        }
    }
    let message = "the proxy has exited, so connections through it fail".into();
    _ = requests.send((MAIN_RUN, ServiceRequest::ShowNotice(message))).await;
    None
}

async fn answer_call(call: LauncherCall, requests: RequestSender, root_sources: Arc<RootSources>) -> CallReply {
    match call {
        LauncherCall::Approval { run_id, event } => {
            // An answer can add `exact_subject` or `missing_rule` to the policy, and a proxy asks only about hosts.
            let host = event.exact_subject.as_ref().and_then(RuleSubject::as_host_pattern);
            let host_rule = host.and_then(HostPattern::build_example).map(|endpoint| endpoint.format_allow_rule());
            if host_rule.is_none() || event.missing_rule.is_some() && event.missing_rule != host_rule {
                return CallReply::Approval(false);
            }
            let (sender, receiver) = oneshot::channel();
            _ = requests.send((run_id, ServiceRequest::RequestApproval(*event, sender))).await;
            CallReply::Approval(receiver.await.unwrap_or(false))
        }
        LauncherCall::Barrier { run_id } => {
            let (sender, receiver) = oneshot::channel();
            _ = requests.send((run_id, ServiceRequest::Barrier(sender))).await;
            _ = receiver.await;
            CallReply::Barrier
        }
        LauncherCall::Addresses(endpoint) => CallReply::Addresses(
            SystemAccess::default().resolve_endpoint(&endpoint).await.map_err(|error| error.to_string()),
        ),
        LauncherCall::RootCertificates => {
            if let Some(warning) = root_sources.format_warning() {
                _ = requests.send((MAIN_RUN, ServiceRequest::ShowNotice(warning))).await;
            }
            let certificates = spawn_blocking(move || root_sources.load_certificates()).await.unwrap_or_default();
            CallReply::RootCertificates(
                certificates.iter().map(|certificate| BASE64_STANDARD.encode(certificate)).collect(),
            )
        }
    }
}
