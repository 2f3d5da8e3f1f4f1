//! Routes the filter's policy queries to the launcher that owns the server's policy.

use crate::config::run_paths::RunPaths;
use crate::launcher::LauncherClient;
use crate::launcher::sub_run::messages::ClientRequest;
use crate::launcher::tool_run::client::send_tool_request;
use crate::launcher::tool_run::messages::ToolRequest;
use crate::launcher::tool_service::{ToolQuery, ToolResponse, answer_tool_query};
use crate::proxy::policy_client::PolicyClient;
use std::path::PathBuf;
use std::time::Duration;

const POLICY_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLICY_POLL_COUNT: usize = 1000;

pub(super) enum PolicyAuthority {
    /// The filter runs in the server's launcher.
    LocalLauncher { policy_client: PolicyClient, runtime: tokio::runtime::Handle },
    /// The filter runs inside a run, and the server is the sub-run whose TMPDIR is `sub_run_tmp`.
    OuterLauncher { sub_run_tmp: PathBuf },
    /// The server is a call in the tool run of an agent, whose policy applies.
    AgentRun,
}

impl PolicyAuthority {
    /// For the sub-run that this process is about to start inside the run that has `outer_run_paths`.
    pub(super) fn for_sub_run(outer_run_paths: &RunPaths) -> Self {
        Self::OuterLauncher { sub_run_tmp: outer_run_paths.get_sub_run_temp_directory() }
    }

    /// Blocks while an approval is pending. Returns `None` if the launcher is unreachable.
    pub(super) fn send_query(&self, query: ToolQuery) -> Option<ToolResponse> {
        let sub_run_tmp = match self {
            Self::LocalLauncher { policy_client, runtime } => {
                return Some(runtime.block_on(answer_tool_query(policy_client, query, false)));
            }
            Self::AgentRun => return send_tool_request(ToolRequest::Query(query)).ok()?,
            Self::OuterLauncher { sub_run_tmp } => sub_run_tmp,
        };
        // The launcher responds with `None` until the sub-run has loaded its policy, and the client can write earlier.
        let request = ClientRequest::QueryTools(sub_run_tmp.into(), query);
        for _ in 0..MAX_POLICY_POLL_COUNT {
            match LauncherClient::connect()?.send_request(&request).ok()? {
                None => std::thread::sleep(POLICY_POLL_INTERVAL),
                response => return response,
            }
        }
        log::debug!("the MCP server's sub-run loaded no policy after {MAX_POLICY_POLL_COUNT} polls");
        None
    }
}
