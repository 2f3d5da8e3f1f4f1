//! The HTTP side of the bridge: requests to the endpoint, and the messages in their responses.

use super::error::{BoxError, RemoteError};
use crate::config::secrets::PROXY_ADDRESS;
use crate::mcp::message::{MAX_MESSAGE_BYTES, Message, MessageError};
use crate::policy::{Endpoint, Host};
use crate::proxy::tls::create_crypto_provider;
use crate::text::truncate_middle;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::TokioExecutor;
use sse_stream::SseByteStream;
use std::cell::Cell;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ERROR_BODY_CHARS: usize = 400;

/// The position in an event stream, from which a later GET can resume it.
#[derive(Default)]
pub(super) struct StreamCursor {
    pub(super) last_event_id: Option<HeaderValue>,
    pub(super) retry_delay: Option<Duration>,
}

type RequestSender = Box<dyn Fn(Request<Full<Bytes>>) -> ResponseFuture + Send + Sync>;

/// It follows no redirect, so the headers reach only `uri`.
pub(super) struct HttpTransport {
    sender: RequestSender,
    uri: Uri,
    headers: HeaderMap,
}

impl HttpTransport {
    pub(super) fn new(uri: Uri, mut headers: HeaderMap) -> Result<Self, RemoteError> {
        let mut tcp_connector = HttpConnector::new();
        tcp_connector.enforce_http(false);
        tcp_connector.set_nodelay(true);
        tcp_connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let builder = HttpsConnectorBuilder::new().with_provider_and_native_roots(create_crypto_provider());
        let builder = builder.map_err(RemoteError::Start)?.https_or_http().enable_http1();
        let client_builder = Client::builder(TokioExecutor::new());
        // A name in `/etc/hosts` would resolve to an address that no rule allows, so the proxy resolves each name.
        let host = Endpoint::from_uri(&uri, 0)?.host;
        let sender: RequestSender = if matches!(host, Host::Name(_)) && !host.is_loopback() {
            let proxy_uri = format!("http://{PROXY_ADDRESS}").parse::<Uri>().map_err(RemoteError::from_transport)?;
            let client = client_builder.build(builder.wrap_connector(Tunnel::new(proxy_uri, tcp_connector)));
            Box::new(move |request| client.request(request))
        } else {
            let client = client_builder.build(builder.wrap_connector(tcp_connector));
            Box::new(move |request| client.request(request))
        };
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        Ok(Self { sender, uri, headers })
    }

    pub(super) async fn send_request(
        &self,
        method: Method,
        headers: HeaderMap,
        message: Option<&Message>,
    ) -> Result<Response<Incoming>, RemoteError> {
        let body = message.map(serde_json::to_vec).transpose().map_err(RemoteError::from_transport)?;
        let mut request = Request::new(Full::from(body.unwrap_or_default()));
        *request.method_mut() = method;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().extend(headers);
        if message.is_some() {
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        (self.sender)(request).await.map_err(RemoteError::from_transport)
    }
}

/// Passes each message in `response` to `handle_message`, until that returns true or the body ends. Returns whether
/// it returned true.
pub(super) async fn read_messages(
    response: Response<Incoming>,
    cursor: &mut StreamCursor,
    mut handle_message: impl FnMut(Message) -> bool,
) -> Result<bool, RemoteError> {
    let status = response.status();
    let content_type = response.headers().get(CONTENT_TYPE).map(|value| value.as_bytes().to_ascii_lowercase());
    if status.is_success() && content_type.is_some_and(|value| value.starts_with(b"text/event-stream")) {
        return read_event_stream(response.into_body(), cursor, handle_message).await;
    }
    let body = Limited::new(response.into_body(), MAX_MESSAGE_BYTES).collect().await;
    let body = body.map_err(RemoteError::Transport)?.to_bytes();
    match Message::parse_bytes(body.to_vec()) {
        _ if status == StatusCode::UNAUTHORIZED => Err(RemoteError::Unauthorized),
        Some(Ok(message)) if status.is_success() || message.error.is_some() => Ok(handle_message(message)),
        Some(Err(error)) if status.is_success() => Err(error.into()),
        None if status.is_success() => Ok(false),
        _ => {
            let body = truncate_middle(String::from_utf8_lossy(body.trim_ascii()).into_owned(), MAX_ERROR_BODY_CHARS);
            Err(RemoteError::Status { status, body })
        }
    }
}

async fn read_event_stream(
    body: Incoming,
    cursor: &mut StreamCursor,
    mut handle_message: impl FnMut(Message) -> bool,
) -> Result<bool, RemoteError> {
    let bytes_since_event = Cell::new(0);
    let chunks = body.into_data_stream().err_into::<BoxError>().map(|chunk| {
        let chunk = chunk.map_err(RemoteError::Transport)?;
        bytes_since_event.update(|count| count + chunk.len());
        if bytes_since_event.get() > MAX_MESSAGE_BYTES {
            Err(RemoteError::from(MessageError::TooLong))
        } else {
            Ok(chunk)
        }
    });
    let mut events = std::pin::pin!(SseByteStream::new(chunks));
    while let Some(event) = events.try_next().await.map_err(RemoteError::from_transport)? {
        bytes_since_event.set(0);
        if let Some(id) = &event.id {
            cursor.last_event_id = HeaderValue::try_from(id).ok().filter(|id| !id.is_empty());
        }
        cursor.retry_delay = event.retry.map(Duration::from_millis).or(cursor.retry_delay);
        if matches!(event.event.as_deref(), None | Some("message"))
            && let Some(message) = Message::parse_bytes(event.data.unwrap_or_default().into())
            && handle_message(message?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
