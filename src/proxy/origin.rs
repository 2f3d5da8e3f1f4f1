//! The server that a request is for.

use super::error::RequestError;
use crate::policy::{Endpoint, Host, url};
use hyper::Uri;
use hyper::header::{HOST, HeaderMap};

#[derive(Clone, PartialEq)]
pub struct OriginServer {
    pub endpoint: Endpoint,
    /// The value of the `Host` header.
    pub authority: String,
    pub uses_tls: bool,
}

impl OriginServer {
    pub fn new(endpoint: Endpoint, uses_tls: bool) -> Self {
        Self { authority: endpoint.format_authority(uses_tls), endpoint, uses_tls }
    }

    /// Parses the absolute request target of a forward-proxy request.
    pub fn from_absolute_target(target: &Uri) -> Result<Self, RequestError> {
        let uses_tls = match target.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(RequestError::RelativeTarget),
        };
        let authority = url::split_authority(target)?.host_and_port.into();
        Ok(Self { endpoint: Endpoint::from_uri(target, get_default_port(uses_tls))?, authority, uses_tls })
    }

    /// Returns the origin of a request on a connection to `endpoint`. Fails if `target` or `Host` names another.
    pub(super) fn from_connection(
        endpoint: &Endpoint,
        uses_tls: bool,
        target: &Uri,
        headers: &HeaderMap,
    ) -> Result<Self, RequestError> {
        let create_error = || RequestError::HostMismatch(endpoint.clone());
        let host_values = headers.get_all(HOST).iter().map(|value| value.as_bytes());
        let mut named_endpoint = None;
        for authority in
            target.authority().map(|authority| authority.as_str().as_bytes()).into_iter().chain(host_values)
        {
            let uri = Uri::try_from(authority).ok().filter(|uri| uri.scheme().is_none()).ok_or_else(create_error)?;
            let named = Endpoint::from_uri(&uri, get_default_port(uses_tls))?;
            let is_consistent = named_endpoint.as_ref().is_none_or(|earlier| *earlier == named);
            if named.port != endpoint.port || !is_name_of(&named.host, endpoint) || !is_consistent {
                return Err(create_error());
            }
            named_endpoint = Some(named);
        }
        Ok(Self::new(named_endpoint.unwrap_or_else(|| endpoint.clone()), uses_tls))
    }
}

fn get_default_port(uses_tls: bool) -> u16 {
    if uses_tls { 443 } else { 80 }
}

/// Whether a client that connected to `endpoint` may call it `host`. A client resolves `localhost` itself.
pub(super) fn is_name_of(host: &Host, endpoint: &Endpoint) -> bool {
    *host == endpoint.host || matches!(host, Host::Name(_)) && host.is_loopback() && endpoint.host.is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absolute_target_ignores_userinfo_and_requires_an_http_scheme() {
        let parse_target = |target: &str| OriginServer::from_absolute_target(&target.parse().unwrap());
        let origin = parse_target("http://allowed.test@other.test/path").unwrap();
        assert_eq!((&*origin.endpoint.to_string(), &*origin.authority), ("other.test:80", "other.test"));
        for target in ["/path", "ftp://a.test/"] {
            assert!(matches!(parse_target(target), Err(RequestError::RelativeTarget)), "{target}");
        }
    }
}
