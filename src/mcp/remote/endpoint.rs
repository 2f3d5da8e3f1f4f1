//! The `--url` and `--header` of a remote server.

use super::error::RemoteError;
use crate::config::environment::Environment;
use crate::mcp::expansion::expand_variables;
use crate::policy::Endpoint;
use crate::policy::url::{parse_uri, split_authority};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use std::ffi::OsString;

pub const BRIDGE_SUBCOMMAND: &str = "mcp-bridge";

pub struct RemoteServer {
    pub url: String,
    /// `NAME: VALUE`, with unexpanded references to the sandbox's variables.
    pub headers: Vec<String>,
}

impl RemoteServer {
    pub(super) fn parse_url(&self) -> Result<Uri, RemoteError> {
        let uri = parse_uri(&self.url)?;
        if !matches!(uri.scheme_str(), Some("http" | "https")) || split_authority(&uri)?.user_info.is_some() {
            return Err(RemoteError::UnsupportedUrl);
        }
        Ok(uri)
    }

    pub(super) fn expand_headers(&self, env: &Environment) -> Result<HeaderMap, RemoteError> {
        let mut headers = HeaderMap::new();
        for (index, text) in self.headers.iter().enumerate() {
            let text = expand_variables(text, env)?;
            let header = text.to_str().and_then(|text| text.split_once(':')).and_then(|(name, value)| {
                Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value.trim()).ok()?))
            });
            let (name, value) = header.ok_or(RemoteError::InvalidHeader(index + 1))?;
            headers.append(name, value);
        }
        Ok(headers)
    }

    /// The allow rule for the server's host and port.
    pub(crate) fn format_allow_rule(&self) -> Result<String, RemoteError> {
        self.parse_url()?;
        Ok(format!("Net({})", Endpoint::from_url(self.url.trim())?))
    }

    /// The command that starts the bridge to this server.
    pub(crate) fn build_bridge_argv(&self) -> Result<Vec<OsString>, RemoteError> {
        let program = std::env::current_exe().map_err(RemoteError::Start)?;
        let mut argv = vec![program.into(), BRIDGE_SUBCOMMAND.into(), format!("--url={}", self.url).into()];
        argv.extend(self.headers.iter().map(|header| format!("--header={header}").into()));
        Ok(argv)
    }
}
