//! `sandrun request`: a process in a run asks for a path, host, socket or HTTP request that no rule matches.

use crate::launcher::control::grants::{GrantError, GrantTarget, GrantValidator, parse_grant};
use crate::launcher::sub_run::connection::ClientConnection;
use crate::launcher::sub_run::messages::{AccessReply, AccessRequest};
use crate::policy::{Decision, DecisionReason, PathRequest, Request, UnmatchedMode};
use crate::protocol::access_event::{AccessEvent, ProcessInfo};
use crate::protocol::ask_details::AskDetails;
use crate::proxy::async_channel::AsyncReceiver;
use crate::text::{escape, truncate_middle};
use std::path::Path;
use tokio::sync::oneshot;

const ORIGIN: &str = "sandrun request";
const MAX_REPLY_CHARS: usize = 1000;
/// The prompt must show the whole rule.
const MAX_RULE_CHARS: usize = 400;

#[derive(Debug, thiserror::Error)]
enum RequestError {
    #[error(transparent)]
    Grant(#[from] GrantError),
    #[error("--reason is empty")]
    EmptyReason,
    #[error("the rule has more than {MAX_RULE_CHARS} characters, or one that a prompt cannot show")]
    Undisplayable,
}

/// Returns the event to ask about, or the reply if the request needs no approval or cannot get one.
pub(in crate::launcher) fn create_request_event(
    access_request: &AccessRequest,
    validator: &GrantValidator,
) -> Result<AccessEvent, AccessReply> {
    let format_reply = |text: String| truncate_middle(escape(text), MAX_REPLY_CHARS);
    match validate_request(access_request, validator) {
        Ok(Some(event)) => Ok(event),
        Ok(None) => Err(Ok(format_reply(format!("{} is already allowed", access_request.rule.trim())))),
        Err(error) => Err(Err(format_reply(format!("cannot request {}: {error}", access_request.rule.trim())))),
    }
}

fn validate_request(
    access_request: &AccessRequest,
    validator: &GrantValidator,
) -> Result<Option<AccessEvent>, RequestError> {
    if access_request.reason.trim().is_empty() {
        return Err(RequestError::EmptyReason);
    }
    let run_paths = validator.run_paths;
    let rule = parse_grant(&access_request.rule, ORIGIN, run_paths)?;
    let Some(target) = validator.check_request(&rule)? else { return Ok(None) };
    validator.check_grant(&rule)?;
    let request = match &target {
        GrantTarget::Path { right, path } => Request::Path(PathRequest::new(*right, path, false)),
        GrantTarget::Endpoint(endpoint) => Request::Net(endpoint),
        GrantTarget::Http(request) => Request::Http(request),
        GrantTarget::GitPush(update) => Request::GitPush(update),
    };
    // The event has the canonical text of the rule, so `..` or an escape cannot disguise the target.
    let event = AccessEvent::new(request, Decision::deny(DecisionReason::DefaultDeny), run_paths);
    let canonical_text = event.missing_rule.as_deref().unwrap_or_default();
    let is_equivalent = |path: &Path| {
        let canonical_rule = parse_grant(canonical_text, ORIGIN, run_paths);
        canonical_rule.is_ok_and(|rule| matches!(rule.as_path_rule(), Some((_, [pattern])) if pattern.root == *path))
    };
    if canonical_text.chars().count() > MAX_RULE_CHARS
        || matches!(&target, GrantTarget::Path { path, .. } if !is_equivalent(path))
        || matches!(&target, GrantTarget::GitPush(update) if update.ref_name.contains('$') || !update.ref_name.is_ascii())
    {
        return Err(RequestError::Undisplayable);
    }
    let details =
        AskDetails::default().with_operation(AccessEvent::GRANT_OPERATION).with_reason(access_request.reason.trim());
    let process = ProcessInfo { pid: 0, program: ORIGIN.into(), command: ORIGIN.into() };
    Ok(Some(event.with_details(details).with_process(process)))
}

/// Appends the `sandrun request` command to the advice of the denial `event`, if that command could be approved.
pub(in crate::launcher) fn add_request_hint(event: &mut AccessEvent, validator: &GrantValidator) {
    if validator.policy.get_unmatched_mode() != UnmatchedMode::Deny
        && let Some(rule_text) = &event.missing_rule
        && let Ok(rule) = parse_grant(rule_text, ORIGIN, validator.run_paths)
        && matches!(validator.check_request(&rule), Ok(Some(_)))
    {
        event.append_request_hint();
    }
}

/// Replies on `connection` once `answer` arrives. If the client exits first, its request is withdrawn.
pub(in crate::launcher) async fn reply_when_answered(
    connection: ClientConnection,
    rule_text: String,
    answer: oneshot::Receiver<bool>,
) {
    let Ok(receiver) = AsyncReceiver::new(connection.channel().clone()) else { return };
    let reply: AccessReply = tokio::select! {
        biased;
        is_approved = answer => match is_approved {
            Ok(true) => Ok(format!("granted {rule_text}")),
            _ => Err(format!("{rule_text} was not approved")),
        },
        _ = receiver.receive::<()>() => return,
    };
    connection.send_reply(reply);
}
