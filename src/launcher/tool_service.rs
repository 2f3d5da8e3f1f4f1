//! Answers the policy queries of an MCP filter, which runs either in the launcher or inside the run.

use crate::policy::tool::ToolCall;
use crate::policy::{Request, Verdict};
use crate::protocol::messages::ProcessInfo;
use crate::proxy::policy_client::PolicyClient;
use crate::text::{escape, truncate_middle};
use serde::{Deserialize, Serialize};

/// The server name in an approval request is truncated to this many characters.
const MAX_PROGRAM_LENGTH: usize = 80;

/// A query may come from the sandbox, so it holds only the call: the launcher decides it and formats the prompt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToolQuery {
    /// Asks which of these tools the client may see.
    CheckVisibility(Vec<ToolCall>),
    Authorize {
        call: ToolCall,
        /// Counts the filter's calls from 1, for `limits.tool_calls`.
        call_number: u64,
        /// If false, an ask verdict is answered with `NeedsApproval` and no approval is requested.
        waits_for_approval: bool,
    },
    /// Terminates the run, after the client has been told that `limits.tool_calls` is exceeded.
    TerminateRun,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToolResponse {
    /// One entry for each tool of the query.
    Visibility(Vec<bool>),
    Allowed,
    NeedsApproval,
    /// Holds the reason for the client.
    Denied(String),
    /// Holds the limit as `limits.tool_calls = N`.
    LimitExceeded(String),
}

/// With `is_approved`, the user has already answered the call's ask in the agent.
pub async fn answer_tool_query(client: &PolicyClient, query: ToolQuery, is_approved: bool) -> ToolResponse {
    let policy = client.policy();
    let max_calls =
        policy.iter_chain().filter_map(|policy| policy.settings().limits.tool_calls).min().unwrap_or(u64::MAX);
    let get_verdict = |call| policy.decide(Request::Tool(call)).verdict;
    let format_limit = || format!("limits.tool_calls = {max_calls}");
    match &query {
        ToolQuery::CheckVisibility(tools) => {
            ToolResponse::Visibility(tools.iter().map(|tool| get_verdict(tool) != Verdict::Deny).collect())
        }
        ToolQuery::Authorize { call_number, .. } if *call_number > max_calls => {
            ToolResponse::LimitExceeded(format_limit())
        }
        ToolQuery::Authorize { call, .. } if is_approved && get_verdict(call) == Verdict::Ask => ToolResponse::Allowed,
        ToolQuery::Authorize { call, waits_for_approval: false, .. } if get_verdict(call) == Verdict::Ask => {
            ToolResponse::NeedsApproval
        }
        ToolQuery::Authorize { call, .. } => {
            let program = truncate_middle(escape(format!("mcp {}", call.server)), MAX_PROGRAM_LENGTH);
            let process = ProcessInfo { pid: 0, command: format!("sandrun {program}"), program };
            match client.authorize_request(Request::Tool(call), &process).await {
                Ok(()) => ToolResponse::Allowed,
                Err(event) => ToolResponse::Denied(event.format_reason()),
            }
        }
        ToolQuery::TerminateRun => {
            client.report_limit_exceeded(format_limit()).await;
            ToolResponse::LimitExceeded(format_limit())
        }
    }
}
