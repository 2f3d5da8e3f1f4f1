//! The URL to which a secret may be sent.

use crate::policy::url::{parse_uri, split_authority};
use crate::policy::{Endpoint, UrlError};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// No variant contains any part of the URL, which may have a password.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BaseUrlError {
    #[error(transparent)]
    InvalidUrl(#[from] UrlError),
    #[error("the scheme must be https or http; write a URL, as in https://api.example.com")]
    UnsupportedScheme,
    #[error("a base URL must have no user, password or query")]
    UnexpectedComponent,
    #[error("a secret is sent to a non-loopback host only over https")]
    InsecureScheme,
}

/// The `url` of a secret binding: scheme, host, port and path prefix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BaseUrl {
    pub uses_tls: bool,
    pub endpoint: Endpoint,
    /// Empty, or with a leading slash and no trailing slash.
    pub path: String,
}

impl FromStr for BaseUrl {
    type Err = BaseUrlError;

    fn from_str(text: &str) -> Result<Self, BaseUrlError> {
        let uri = parse_uri(text.trim())?;
        let (uses_tls, default_port) = match uri.scheme_str() {
            Some("https") => (true, HTTPS_PORT),
            Some("http") => (false, HTTP_PORT),
            _ => return Err(BaseUrlError::UnsupportedScheme),
        };
        if split_authority(&uri)?.user_info.is_some() || uri.query().is_some() {
            return Err(BaseUrlError::UnexpectedComponent);
        }
        let endpoint = Endpoint::from_uri(&uri, default_port)?;
        if !uses_tls && !endpoint.host.is_loopback() {
            return Err(BaseUrlError::InsecureScheme);
        }
        Ok(Self { uses_tls, endpoint, path: uri.path().trim_end_matches('/').into() })
    }
}

impl BaseUrl {
    pub fn format_origin(&self) -> String {
        format!("{}://{}", if self.uses_tls { "https" } else { "http" }, self.endpoint.format_authority(self.uses_tls))
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.format_origin(), self.path)
    }
}
