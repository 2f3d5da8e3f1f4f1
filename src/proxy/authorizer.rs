//! Every policy check of a proxy connection.

use super::async_fd::register_async_fd;
use super::error::ProxyError;
use super::messages::ResolvedAddress;
use super::policy_client::PolicyClient;
use crate::policy::http::HttpRequest;
use crate::policy::{Decision, DecisionReason, Endpoint, Policy, Request, Verdict};
use crate::protocol::access_event::{AccessEvent, ProcessInfo};
use crate::sync::lock;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A client that has only closed its sending side cannot be told from one that has exited, so it gets this long.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How many of a host name's addresses must be authorized.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RequiredAddresses {
    /// The proxy connects directly, and only to authorized addresses.
    AtLeastOne,
    /// An upstream proxy chooses the address.
    All,
}

/// Authorizes the requests of one connection, and attributes denials to the process that opened it.
pub(super) struct ConnectionAuthorizer {
    policy_client: PolicyClient,
    process: ProcessInfo,
    /// A duplicate of the client's socket, while an HTTP server reads from it.
    client_socket: Mutex<Option<OwnedFd>>,
}

impl ConnectionAuthorizer {
    pub(super) fn new(policy_client: PolicyClient, process: ProcessInfo) -> Self {
        Self { policy_client, process, client_socket: Mutex::default() }
    }

    /// Withdraws the later asks of this connection when `socket` is closed by its peer.
    pub(super) fn monitor_client(&self, socket: impl AsFd) {
        *lock(&self.client_socket) = socket.as_fd().try_clone_to_owned().ok();
    }

    pub(super) fn release_client(&self) {
        lock(&self.client_socket).take();
    }

    async fn wait_until_client_closed(&self) {
        tokio::time::sleep(HALF_CLOSE_TIMEOUT).await;
        let registration = lock(&self.client_socket).as_ref().map(register_async_fd);
        while let Some(Ok(socket)) = &registration
            && let Ok(mut readiness) = socket.readable().await
        {
            if readiness.ready().is_read_closed() {
                return;
            }
            readiness.clear_ready();
        }
        std::future::pending().await
    }

    async fn authorize_request(&self, request: Request<'_>) -> Result<(), ProxyError> {
        tokio::select! {
            biased;
            result = self.policy_client.authorize_request(request, &self.process) => result.map_err(ProxyError::Denied),
            () = self.wait_until_client_closed() => Err(ProxyError::Abandoned),
        }
    }

    /// Authorizes all of `requests`. Nothing is asked for if one of them is denied.
    pub(super) async fn authorize_requests(&self, requests: &[Request<'_>]) -> Result<(), ProxyError> {
        let find_denied = || {
            let policy = self.policy();
            requests.iter().find(|request| policy.decide(**request).verdict == Verdict::Deny)
        };
        for request in find_denied().into_iter().chain(requests) {
            self.authorize_request(*request).await?;
        }
        // A runtime rule may have denied an earlier one while a later one waited for its approval.
        match find_denied() {
            Some(request) => self.authorize_request(*request).await,
            None => Ok(()),
        }
    }

    pub(super) fn policy(&self) -> Arc<Policy> {
        self.policy_client.policy()
    }

    /// Authorizes `endpoint` before its name is resolved. For `localhost` without a rule, only the addresses decide.
    pub(super) async fn authorize_endpoint(&self, endpoint: &Endpoint) -> Result<(), ProxyError> {
        if self.policy().is_decided_by_address(endpoint) {
            return Ok(());
        }
        self.authorize_request(Request::Net(endpoint)).await
    }

    /// Returns the authorized subset of `addresses`, to which the authorized `endpoint` resolved.
    pub(super) async fn authorize_addresses(
        &self,
        endpoint: &Endpoint,
        addresses: Vec<ResolvedAddress>,
        required: RequiredAddresses,
    ) -> Result<Vec<SocketAddr>, ProxyError> {
        let policy = self.policy();
        let mut authorized = Vec::new();
        let mut restricted = Vec::new();
        for ResolvedAddress { address, is_internal } in addresses {
            if policy.has_other_request_rules(endpoint, &address.into()) {
                let reason = format!("it resolves to {}, which has HTTP rules of its own", address.ip());
                return Err(ProxyError::Denied(self.report_denied_tunnel(endpoint, reason).await));
            }
            match policy.decide_resolved_address(endpoint, address, is_internal) {
                Some(decision) if decision.verdict != Verdict::Allow => restricted.push((address, decision)),
                _ => authorized.push(address),
            }
        }
        // Asks sort before denies, so an address that can be approved is tried first.
        restricted.sort_by_key(|(_, decision)| decision.verdict);
        if required == RequiredAddresses::AtLeastOne {
            restricted.truncate(usize::from(authorized.is_empty()));
        }
        for (address, decision) in restricted {
            if decision.verdict == Verdict::Deny {
                return Err(self.report_denied_address(endpoint, address, decision).await);
            }
            self.authorize_request(Request::Net(&address.into())).await?;
            authorized.push(address);
        }
        Ok(authorized)
    }

    async fn report_denied_address(
        &self,
        endpoint: &Endpoint,
        address: SocketAddr,
        decision: Decision<'_>,
    ) -> ProxyError {
        let mut event = self.policy_client.build_event(Request::Net(&address.into()), decision, &self.process);
        event.display_target = format!("{endpoint} at {}", address.ip());
        if !decision.is_explicit() {
            event.advice =
                Some(format!("an internal address needs a rule of its own; {} would allow it", event.exact_rule_text));
        }
        ProxyError::Denied(self.policy_client.report_denial(event).await)
    }

    /// Reports that a tunnel or request to the authorized `endpoint` was rejected for `reason`.
    pub(super) async fn report_denied_tunnel(&self, endpoint: &Endpoint, reason: String) -> Box<AccessEvent> {
        let decision = Decision::deny(DecisionReason::DefaultDeny);
        let mut event = self.policy_client.build_event(Request::Net(endpoint), decision, &self.process);
        event.advice = Some(reason);
        event.missing_rule = None;
        self.policy_client.report_denial(event).await
    }

    pub(super) async fn show_notice(&self, message: String) {
        self.policy_client.show_notice(message).await;
    }

    /// Shows a connection failure to the user, for a client that cannot report the cause itself.
    pub(super) async fn report_if_unreachable(&self, error: &ProxyError) {
        if matches!(error, ProxyError::Unreachable { .. }) {
            self.policy_client.show_notice(error.to_string()).await;
        }
    }

    /// Completes when a runtime rule denies `endpoint`, or restricts the requests that a tunnel to it would hide.
    pub(super) async fn wait_until_tunnel_denied(&self, endpoint: &Endpoint) {
        self.wait_for_policy(|policy| {
            policy.decide(Request::Net(endpoint)).is_explicit_deny() || policy.has_request_rules(endpoint)
        })
        .await;
    }

    /// Completes when a runtime rule denies the upgrade `request`, which is `None` if `endpoint` had no request rules.
    pub(super) async fn wait_until_request_denied(&self, endpoint: &Endpoint, request: Option<&HttpRequest>) {
        match request {
            Some(request) => {
                self.wait_for_policy(|policy| policy.decide(Request::Http(request)).is_explicit_deny()).await
            }
            None => self.wait_until_tunnel_denied(endpoint).await,
        }
    }

    async fn wait_for_policy(&self, predicate: impl Fn(&Policy) -> bool) {
        let mut policy_updates = self.policy_client.subscribe_to_policy();
        while policy_updates.changed().await.is_ok() {
            if predicate(&self.policy()) {
                return;
            }
        }
        std::future::pending().await
    }
}
