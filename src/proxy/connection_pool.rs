//! The outbound HTTP connections of one client connection.

use super::dial::{Dialer, HttpTransport};
use super::error::ProxyError;
use super::host_counter::HostCounter;
use super::limits::{HTTP2_CONNECTION_WINDOW_BYTES, HTTP2_STREAM_WINDOW_BYTES};
use super::origin::OriginServer;
use super::request_body::RequestBody;
use super::upstream::UpstreamProxy;
use crate::sync::lock;
use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderValue, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::sync::{Arc, Mutex};

enum RequestSender {
    Http1(http1::SendRequest<RequestBody>),
    Http2(http2::SendRequest<RequestBody>),
}

pub(super) struct OutboundConnection {
    origin: OriginServer,
    sender: RequestSender,
    /// Whether the peer is an upstream HTTP proxy, which takes absolute URLs.
    is_upstream_proxy: bool,
    /// The upstream proxy's Basic token.
    proxy_token: Option<String>,
}

impl OutboundConnection {
    pub(super) fn proxy_token(&self) -> Option<&String> {
        self.proxy_token.as_ref()
    }

    /// Sets the target, version and framing headers of `request` for this connection.
    pub(super) fn prepare_request(&self, request: &mut Request<RequestBody>) -> Result<(), hyper::http::Error> {
        let origin = &self.origin;
        let is_http2 = matches!(self.sender, RequestSender::Http2(_));
        let prefix = match (is_http2, self.is_upstream_proxy) {
            (true, _) => format!("https://{}", origin.authority),
            (_, true) => format!("http://{}", origin.endpoint),
            _ => String::new(),
        };
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        *request.uri_mut() = Uri::try_from(format!("{prefix}{}{query}", request.uri().path()))?;
        let client_version =
            std::mem::replace(request.version_mut(), if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 });
        let has_unknown_length = !request.body().is_end_stream() && request.body().size_hint().exact().is_none();
        let headers = request.headers_mut();
        headers.remove(TRANSFER_ENCODING);
        if is_http2 {
            headers.remove(HOST);
            // gRPC servers require it.
            headers.insert(TE, HeaderValue::from_static("trailers"));
            return Ok(());
        }
        // `Host` selects the virtual host, so it must match the URL that was authorized.
        headers.insert(HOST, HeaderValue::from_str(&origin.authority)?);
        if has_unknown_length {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        // HTTP/2 clients split the cookie header, and HTTP/1.1 permits only one.
        if client_version == Version::HTTP_2 && headers.contains_key(COOKIE) {
            let cookies = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes)).join(&b"; "[..]);
            headers.insert(COOKIE, HeaderValue::from_bytes(&cookies)?);
        }
        if let Some(token) = &self.proxy_token {
            headers.insert(PROXY_AUTHORIZATION, HeaderValue::from_str(&format!("Basic {token}"))?);
        }
        Ok(())
    }
}

pub(super) struct ConnectionPool {
    dialer: Dialer,
    host_counter: Arc<HostCounter>,
    /// All for one origin. An HTTP/1.1 connection is not listed while it waits for a response's head.
    connections: Mutex<Vec<OutboundConnection>>,
}

impl ConnectionPool {
    pub(super) fn new(dialer: Dialer, host_counter: Arc<HostCounter>) -> Self {
        Self { dialer, host_counter, connections: Mutex::default() }
    }

    /// Reuses or opens a connection to the authorized `origin`. It uses HTTP/2 only if the client does.
    pub(super) async fn acquire_connection(
        &self,
        origin: &OriginServer,
        client_version: Version,
    ) -> Result<OutboundConnection, ProxyError> {
        let is_multiplexed = client_version == Version::HTTP_2;
        while let Some(mut connection) = self.take_connection(origin, is_multiplexed) {
            let RequestSender::Http1(sender) = &mut connection.sender else { return Ok(connection) };
            if sender.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        let HttpTransport { stream, upstream } =
            self.dialer.open_authorized_transport(&origin.endpoint, origin.uses_tls, is_multiplexed).await?;
        let to_error = |cause| ProxyError::from_connect_error(&origin.endpoint, cause);
        let sender = if stream.is_http2() {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.initial_stream_window_size(HTTP2_STREAM_WINDOW_BYTES);
            builder.initial_connection_window_size(HTTP2_CONNECTION_WINDOW_BYTES);
            let (sender, driver) = builder.handshake(TokioIo::new(stream)).await.map_err(to_error)?;
            tokio::spawn(driver);
            RequestSender::Http2(sender)
        } else {
            let handshake = http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream));
            let (sender, driver) = handshake.await.map_err(to_error)?;
            tokio::spawn(driver.with_upgrades());
            RequestSender::Http1(sender)
        };
        self.host_counter.add_connection(&origin.endpoint);
        let proxy_token = upstream.and_then(UpstreamProxy::encode_basic_token);
        let connection =
            OutboundConnection { origin: origin.clone(), sender, is_upstream_proxy: upstream.is_some(), proxy_token };
        lock(&self.connections).extend(clone_multiplexed(&connection));
        Ok(connection)
    }

    /// A client that is not multiplexed has received the previous response, so its connection is about to be ready.
    fn take_connection(&self, origin: &OriginServer, is_multiplexed: bool) -> Option<OutboundConnection> {
        let mut connections = lock(&self.connections);
        connections.retain(|connection| {
            let is_closed = match &connection.sender {
                RequestSender::Http1(sender) => sender.is_closed(),
                RequestSender::Http2(sender) => sender.is_closed(),
            };
            connection.origin == *origin && !is_closed
        });
        let index = connections.iter().position(|connection| match &connection.sender {
            RequestSender::Http1(sender) => !is_multiplexed || sender.is_ready(),
            RequestSender::Http2(_) => true,
        })?;
        Some(clone_multiplexed(&connections[index]).unwrap_or_else(|| connections.swap_remove(index)))
    }

    /// Sends the prepared `request`, and returns `connection` to the pool.
    pub(super) async fn send_request(
        &self,
        mut connection: OutboundConnection,
        request: Request<RequestBody>,
    ) -> hyper::Result<Response<Incoming>> {
        self.host_counter.add_request(&connection.origin.endpoint);
        match &mut connection.sender {
            RequestSender::Http2(sender) => sender.send_request(request).await,
            RequestSender::Http1(sender) => {
                let response = sender.send_request(request).await?;
                lock(&self.connections).push(connection);
                Ok(response)
            }
        }
    }
}

/// Returns `None` for an HTTP/1.1 connection, which carries one request at a time.
fn clone_multiplexed(connection: &OutboundConnection) -> Option<OutboundConnection> {
    let RequestSender::Http2(sender) = &connection.sender else { return None };
    let sender = RequestSender::Http2(sender.clone());
    Some(OutboundConnection { origin: connection.origin.clone(), sender, is_upstream_proxy: false, proxy_token: None })
}
