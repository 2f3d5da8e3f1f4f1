//! The upstream proxies that the launcher's environment configures. Their credentials never enter the sandbox.

use super::error::{ConnectError, UpstreamVariableError};
use super::limits::MAX_HEADER_BYTES;
use super::socks::{self, ProxyCredentials};
use super::tcp;
use super::tls::{ServerStream, TlsClient};
use crate::config::environment::Environment;
use crate::policy::{Endpoint, HostPattern, url};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Selects between `http_proxy` and `https_proxy`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TrafficKind {
    PlainHttp,
    Other,
}

/// An invalid variable is stored as its error, so that its connections fail instead of bypassing the proxy.
type UpstreamSetting = Option<Result<UpstreamProxy, UpstreamVariableError>>;

pub(super) struct UpstreamConfig {
    http_proxy: UpstreamSetting,
    https_proxy: UpstreamSetting,
    no_proxy: Vec<HostPattern>,
}

impl UpstreamConfig {
    pub(super) fn from_environment(environment: &Environment) -> Self {
        let get_variable = |name: &str| {
            let value = environment.get(name).or(environment.get(&name.to_ascii_uppercase()))?.to_string_lossy();
            Some(value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let parse_variable = |name| Some(UpstreamProxy::parse_url(name, &get_variable(name)?));
        // As in curl, a `no_proxy` entry also matches subdomains, with or without a leading dot.
        let no_proxy = get_variable("no_proxy")
            .unwrap_or_default()
            .split([',', ' '])
            .map(|entry| entry.trim_start_matches("*.").trim_start_matches('.'))
            .flat_map(|entry| [entry.parse(), format!("*.{entry}").parse()])
            .flatten()
            .collect();
        Self {
            http_proxy: parse_variable("http_proxy").or_else(|| parse_variable("all_proxy")),
            https_proxy: parse_variable("https_proxy").or_else(|| parse_variable("all_proxy")),
            no_proxy,
        }
    }

    /// Returns `None` if the connection to `endpoint` is direct.
    pub(super) fn select_proxy(
        &self,
        endpoint: &Endpoint,
        traffic: TrafficKind,
    ) -> Result<Option<&UpstreamProxy>, UpstreamVariableError> {
        if endpoint.host.is_loopback() || self.no_proxy.iter().any(|pattern| pattern.matches_restriction(endpoint)) {
            return Ok(None);
        }
        let setting = if traffic == TrafficKind::PlainHttp { &self.http_proxy } else { &self.https_proxy };
        setting.as_ref().map(|proxy| proxy.as_ref().map_err(|error| *error)).transpose()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum UpstreamProtocol {
    Http,
    Https,
    Socks5,
}

pub(super) struct UpstreamProxy {
    endpoint: Endpoint,
    protocol: UpstreamProtocol,
    credentials: Option<ProxyCredentials>,
}

impl UpstreamProxy {
    fn parse_url(variable: &'static str, text: &str) -> Result<Self, UpstreamVariableError> {
        let to_error = |cause| UpstreamVariableError::InvalidUrl { variable, cause };
        let uri = url::parse_uri(text).map_err(to_error)?;
        let (protocol, default_port) = match uri.scheme_str() {
            None | Some("http") => (UpstreamProtocol::Http, 80),
            Some("https") => (UpstreamProtocol::Https, 443),
            Some("socks5" | "socks5h") => (UpstreamProtocol::Socks5, 1080),
            Some(_) => return Err(UpstreamVariableError::UnsupportedScheme { variable }),
        };
        let credentials = url::split_authority(&uri).map_err(to_error)?.user_info.map(|user_info| {
            let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
            ProxyCredentials {
                user: percent_decode_str(user).collect(),
                password: percent_decode_str(password).collect(),
            }
        });
        Ok(Self { endpoint: Endpoint::from_uri(&uri, default_port).map_err(to_error)?, protocol, credentials })
    }

    pub(super) fn is_http_proxy(&self) -> bool {
        self.protocol != UpstreamProtocol::Socks5
    }

    /// Returns the token that follows `Basic` in `Proxy-Authorization`.
    pub(super) fn encode_basic_token(&self) -> Option<String> {
        let ProxyCredentials { user, password } = self.credentials.as_ref()?;
        Some(BASE64_STANDARD.encode([user, &b":"[..], password].concat()))
    }

    /// Opens a connection to the upstream proxy itself.
    pub(super) async fn open_connection(&self, tls: &TlsClient) -> Result<ServerStream, ConnectError> {
        let attempt = async {
            let addresses =
                tls.system().resolve_endpoint(&self.endpoint).await?.iter().map(|entry| entry.address).collect();
            let stream: ServerStream = Box::new(tcp::connect_to_any(addresses).await?);
            match self.protocol {
                UpstreamProtocol::Https => tls.start_session(stream, &self.endpoint.host).await,
                UpstreamProtocol::Http | UpstreamProtocol::Socks5 => Ok(stream),
            }
        };
        let result = attempt.await;
        result
            .map_err(|cause| ConnectError::UpstreamUnreachable { endpoint: self.endpoint.clone(), cause: cause.into() })
    }

    pub(super) async fn open_tunnel(&self, target: &Endpoint, tls: &TlsClient) -> Result<ServerStream, ConnectError> {
        let mut stream = self.open_connection(tls).await?;
        if self.is_http_proxy() {
            self.request_http_tunnel(&mut stream, target).await?;
        } else {
            socks::request_tunnel(&mut stream, target, self.credentials.as_ref()).await?;
        }
        Ok(stream)
    }

    async fn request_http_tunnel(&self, stream: &mut ServerStream, target: &Endpoint) -> Result<(), ConnectError> {
        const STATUS_CODE_RANGE: std::ops::Range<usize> = 9..12;
        let authorization = self
            .encode_basic_token()
            .map(|token| format!("Proxy-Authorization: Basic {token}\r\n"))
            .unwrap_or_default();
        stream
            .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n").as_bytes())
            .await?;
        stream.flush().await?;
        // One byte at a time, because the bytes after the header block are tunnel data and must stay in `stream`.
        let mut header = Vec::new();
        while !header.ends_with(b"\r\n\r\n") && header.len() < MAX_HEADER_BYTES {
            header.push(stream.read_u8().await?);
        }
        match header.get(STATUS_CODE_RANGE).and_then(|code| StatusCode::from_bytes(code).ok()) {
            Some(status) if status.is_success() && header.len() < MAX_HEADER_BYTES => Ok(()),
            Some(status) => Err(ConnectError::UpstreamStatus(status)),
            None => Err(ConnectError::UpstreamNotHttp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_proxy_endpoint(variables: &[(&str, &str)], target: &str, traffic: TrafficKind) -> Option<String> {
        let config = UpstreamConfig::from_environment(&variables.iter().copied().collect());
        config.select_proxy(&target.parse().unwrap(), traffic).unwrap().map(|proxy| proxy.endpoint.to_string())
    }

    #[test]
    fn specific_variable_overrides_all_proxy() {
        let variables = [("HTTP_PROXY", "plain.test:3128"), ("all_proxy", "socks5h://socks.test")];
        assert_eq!(select_proxy_endpoint(&variables, "a.test", TrafficKind::PlainHttp).unwrap(), "plain.test:3128");
        assert_eq!(select_proxy_endpoint(&variables, "a.test", TrafficKind::Other).unwrap(), "socks.test:1080");
    }

    #[test]
    fn no_proxy_matches_subdomains_and_loopback_is_always_direct() {
        let variables = [("all_proxy", "http://proxy.test"), ("no_proxy", ".corp.test, 10.0.0.0/8")];
        for target in ["corp.test", "git.corp.test", "10.1.2.3", "localhost", "127.0.0.1"] {
            assert_eq!(select_proxy_endpoint(&variables, target, TrafficKind::Other), None, "{target}");
        }
        assert_eq!(select_proxy_endpoint(&variables, "notcorp.test", TrafficKind::Other).unwrap(), "proxy.test:80");
    }

    #[test]
    fn invalid_variable_fails_without_revealing_the_password() {
        for value in ["ftp://me:hunter2@proxy.test", "http://me:hunter2@proxy.test:0", "http://me:hunter2 @proxy.test"]
        {
            let config = UpstreamConfig::from_environment(&[("https_proxy", value)].into_iter().collect());
            let message =
                config.select_proxy(&"a.test".parse().unwrap(), TrafficKind::Other).err().unwrap().to_string();
            assert!(message.starts_with("https_proxy: ") && !message.contains("hunter2"), "{message}");
        }
    }
}
