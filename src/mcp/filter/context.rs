//! The state that the filter's threads share, and their output streams.

use super::continuations::Continuations;
use super::lock_verifier::{LockVerifier, ToolVerification};
use super::pending_requests::PendingRequests;
use crate::config::lockfile::LockedServer;
use crate::mcp::authority::PolicyAuthority;
use crate::mcp::message::Message;
use crate::output::{BlockingWriter, print_diagnostic, record_stdout_result};
use crate::sync::lock;
use crate::text::{Escaped, escape, truncate_middle};
use serde_json::Value;
use std::fs::File;
use std::sync::Mutex;

const MAX_WARNING_LENGTH: usize = 400;

pub(super) struct FilterContext {
    pub(super) server_name: String,
    pub(super) authority: PolicyAuthority,
    pub(super) pending_requests: PendingRequests,
    pub(super) continuations: Continuations,
    pub(super) lock_verifier: LockVerifier,
    client_writer: Mutex<File>,
    /// `None` once the client has closed its stream.
    server_writer: Mutex<Option<File>>,
}

impl FilterContext {
    pub(super) fn new(
        server_name: String,
        locked_server: Option<LockedServer>,
        authority: PolicyAuthority,
        client_writer: File,
        server_writer: File,
    ) -> Self {
        Self {
            server_name,
            authority,
            pending_requests: PendingRequests::default(),
            continuations: Continuations::default(),
            lock_verifier: LockVerifier::new(locked_server),
            client_writer: Mutex::new(client_writer),
            server_writer: Mutex::new(Some(server_writer)),
        }
    }

    pub(super) fn send_to_client(&self, message: &Message) {
        record_stdout_result(message.write_to(&mut BlockingWriter(&*lock(&self.client_writer))));
    }

    pub(super) fn send_to_server(&self, message: &Message) {
        let result = lock(&self.server_writer).as_mut().map(|writer| message.write_to(writer));
        if let Some(Err(error)) = result {
            log::debug!("cannot write to MCP server {}: {error}", self.server_name);
        }
    }

    pub(super) fn close_server_stdin(&self) {
        lock(&self.server_writer).take();
    }

    pub(super) fn print_warning(&self, warning: impl std::fmt::Display) {
        let warning = truncate_middle(escape(warning.to_string()), MAX_WARNING_LENGTH);
        print_diagnostic(format_args!("mcp {}: {warning}", Escaped(&self.server_name)));
    }

    /// Returns whether the lockfile permits `definition`, and warns when a tool starts to differ.
    pub(super) fn verify_listed_tool(&self, name: &str, definition: Value) -> bool {
        let verification = self.lock_verifier.verify_tool(name, definition);
        if verification == ToolVerification::NewMismatch {
            self.print_warning(format_args!(
                "{name} is withheld: its definition differs from sandrun.lock; see `sandrun lock --check`"
            ));
        }
        verification == ToolVerification::Accepted
    }
}
