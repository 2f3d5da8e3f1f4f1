//! `request`: asks the launcher of the enclosing run for a grant.

use super::error::OperationError;
use crate::launcher::sub_run::client::LauncherClient;
use crate::launcher::sub_run::messages::{AccessReply, AccessRequest, ClientRequest};

/// Blocks until the request is answered.
pub fn request_access(rule: String, reason: String) -> Result<AccessReply, OperationError> {
    let client = LauncherClient::connect().ok_or(OperationError::RequestOutsideRun)?;
    Ok(client.send_request(&ClientRequest::RequestAccess(AccessRequest { rule, reason }))?)
}
