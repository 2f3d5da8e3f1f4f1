//! Posts each message on stdin to the remote server, and writes the server's messages to stdout.

use super::endpoint::RemoteServer;
use super::error::RemoteError;
use super::headers::{PROTOCOL_VERSION_HEADER, ToolSchemas};
use super::transport::{HttpTransport, StreamCursor, read_messages};
use crate::config::environment::Environment;
use crate::mcp::message::{ErrorCode, Message, parse_raw_json};
use crate::output::{print_diagnostic, record_stdout_result};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use hyper::body::Incoming;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

const SESSION_HEADER: &str = "mcp-session-id";
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long later messages wait for `initialize` or a notification, to keep their order.
const ORDERING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the pending requests, and then the end of the session, may take after stdin has closed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

struct Bridge {
    transport: HttpTransport,
    /// The session id and protocol version, in a revision before 2026-07-28.
    session_headers: RefCell<HeaderMap>,
    tool_schemas: RefCell<ToolSchemas>,
    session_expiry: Notify,
}

/// Returns once stdin has closed.
pub fn run_bridge(server: &RemoteServer, env: &Environment) -> Result<(), RemoteError> {
    let bridge = Rc::new(Bridge {
        transport: HttpTransport::new(server.parse_url()?, server.expand_headers(env)?)?,
        session_headers: RefCell::default(),
        tool_schemas: RefCell::default(),
        session_expiry: Notify::new(),
    });
    let (sender, receiver) = mpsc::channel(1);
    // The filter writes only valid messages.
    std::thread::spawn(move || {
        let mut stdin = std::io::stdin().lock();
        for message in std::iter::from_fn(|| Message::read_from(&mut stdin)).flatten() {
            if sender.blocking_send(message).is_err() {
                break;
            }
        }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(RemoteError::Start)?;
    LocalSet::new().block_on(&runtime, async {
        tokio::select! {
            () = bridge.forward_client_messages(receiver) => Ok(()),
            // Only the client can start a new session, which it does when it restarts the server.
            () = bridge.session_expiry.notified() => Err(RemoteError::SessionExpired),
        }
    })
}

fn write_message(message: &Message) {
    record_stdout_result(message.write_to(&mut std::io::stdout().lock()));
}

impl Bridge {
    async fn forward_client_messages(self: &Rc<Self>, mut receiver: mpsc::Receiver<Message>) {
        let mut pending_tasks = FxHashMap::<Value, JoinHandle<()>>::default();
        while let Some(message) = receiver.recv().await {
            pending_tasks.retain(|_, task| !task.is_finished());
            let method = message.method.clone().unwrap_or_default();
            let request_id = message.id.clone().filter(|_| message.method.is_some());
            if method == "notifications/cancelled" {
                let params: Value = parse_raw_json(message.params.as_ref()).unwrap_or_default();
                pending_tasks.remove(&params["requestId"]).inspect(|task| task.abort());
                // Without a session, closing the request's stream is the cancellation.
                if self.session_headers.borrow().is_empty() {
                    continue;
                }
            }
            let task = spawn_local(self.clone().forward_message(message, request_id.clone()));
            match request_id {
                Some(request_id) if method != "initialize" => _ = pending_tasks.insert(request_id, task),
                _ => _ = timeout(ORDERING_TIMEOUT, task).await,
            }
            if method == "notifications/initialized" {
                spawn_local(self.clone().listen_for_server_messages());
            }
        }
        _ = timeout(SHUTDOWN_TIMEOUT, futures_util::future::join_all(pending_tasks.into_values())).await;
        if self.session_headers.borrow().contains_key(SESSION_HEADER) {
            _ = timeout(SHUTDOWN_TIMEOUT, self.send_request(Method::DELETE, HeaderMap::new(), None)).await;
        }
    }

    /// `request_id` is `None` unless `message` is a request. A request always gets a response.
    async fn forward_message(self: Rc<Self>, message: Message, request_id: Option<Value>) {
        let Err(error) = self.post_message(&message, request_id.as_ref()).await else { return };
        match request_id {
            Some(request_id) => write_message(&Message::new_error(request_id, ErrorCode::InternalError, &error)),
            None => print_diagnostic(&error),
        }
        if matches!(error, RemoteError::SessionExpired) {
            self.session_expiry.notify_one();
        }
    }

    async fn post_message(&self, message: &Message, request_id: Option<&Value>) -> Result<(), RemoteError> {
        let method = message.method.as_deref().unwrap_or_default();
        let params = parse_raw_json(message.params.as_ref()).unwrap_or_default();
        let headers = self.tool_schemas.borrow().derive_headers(method, &params);
        let mut response = self.send_request(Method::POST, headers, Some(message)).await?;
        if let Some(session_id) = response.headers().get(SESSION_HEADER).filter(|_| method == "initialize") {
            self.session_headers.borrow_mut().insert(SESSION_HEADER, session_id.clone());
        }
        let handle_message = |mut message: Message| {
            let is_response = message.method.is_none() && (message.id.is_none() || message.id.as_ref() == request_id);
            if is_response {
                // A server that rejects a request at the HTTP level omits its id.
                message.id = request_id.cloned();
                self.record_result(method, &message);
            }
            write_message(&message);
            is_response
        };
        let mut cursor = StreamCursor::default();
        loop {
            let result = read_messages(response, &mut cursor, handle_message).await;
            if matches!(result, Ok(true)) || request_id.is_none() {
                return result.map(drop);
            }
            // A stream is resumed only if it has made progress.
            let Some(event_id) = cursor.last_event_id.take() else { return result.and(Err(RemoteError::NoResponse)) };
            sleep(cursor.retry_delay.unwrap_or(DEFAULT_RETRY_DELAY)).await;
            response = self.open_event_stream(Some(event_id)).await?;
        }
    }

    fn record_result(&self, method: &str, response: &Message) {
        let parse_result = || parse_raw_json::<Value>(response.result.as_ref()).unwrap_or_default();
        if method == "tools/list" {
            self.tool_schemas.borrow_mut().record_tool_list(&parse_result());
        } else if method == "initialize"
            && let Some(Ok(version)) = parse_result()["protocolVersion"].as_str().map(HeaderValue::try_from)
        {
            self.session_headers.borrow_mut().insert(PROTOCOL_VERSION_HEADER, version);
        }
    }

    /// Forwards the messages that belong to no request. A server need not offer that stream.
    async fn listen_for_server_messages(self: Rc<Self>) {
        let mut cursor = StreamCursor::default();
        while let Ok(response) = self.open_event_stream(cursor.last_event_id.clone()).await
            && response.status() == StatusCode::OK
        {
            let handle_message = |message| {
                write_message(&message);
                false
            };
            if let Err(error) = read_messages(response, &mut cursor, handle_message).await {
                log::debug!("the remote MCP server's event stream failed: {error}");
            }
            sleep(cursor.retry_delay.unwrap_or_default().max(DEFAULT_RETRY_DELAY)).await;
        }
    }

    async fn open_event_stream(&self, last_event_id: Option<HeaderValue>) -> Result<Response<Incoming>, RemoteError> {
        let mut headers = HeaderMap::new();
        if let Some(event_id) = last_event_id {
            headers.insert("last-event-id", event_id);
        }
        self.send_request(Method::GET, headers, None).await
    }

    async fn send_request(
        &self,
        method: Method,
        extra_headers: HeaderMap,
        message: Option<&Message>,
    ) -> Result<Response<Incoming>, RemoteError> {
        let mut headers = self.session_headers.borrow().clone();
        let has_session = headers.contains_key(SESSION_HEADER);
        headers.extend(extra_headers);
        let response = self.transport.send_request(method, headers, message).await?;
        if has_session && response.status() == StatusCode::NOT_FOUND {
            Err(RemoteError::SessionExpired)
        } else {
            Ok(response)
        }
    }
}
