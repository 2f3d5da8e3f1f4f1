//! URL parsing for `Endpoint::from_url`, and for callers that also need the scheme, userinfo or path.

use http::Uri;

/// No variant holds any part of the URL: in `http://user:pass/word@host`, even the port is part of a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("the value is not a URL")]
    InvalidSyntax,
    #[error("the URL has no scheme")]
    MissingScheme,
    #[error("the URL has no host")]
    MissingHost,
    #[error("the URL's host is not a host name or address")]
    InvalidHost,
    #[error("the URL's port is not a number from 1 to 65535")]
    InvalidPort,
}

/// The authority of a URL, as written.
pub struct Authority<'a> {
    /// `user` or `user:password`, still percent-encoded.
    pub user_info: Option<&'a str>,
    pub host_and_port: &'a str,
}

/// Ignores whitespace around `text`. The scheme is optional.
pub fn parse_uri(text: &str) -> Result<Uri, UrlError> {
    text.trim().parse().or(Err(UrlError::InvalidSyntax))
}

pub fn split_authority(uri: &Uri) -> Result<Authority<'_>, UrlError> {
    let authority = uri.authority().ok_or(UrlError::MissingHost)?.as_str();
    Ok(match authority.rsplit_once('@') {
        Some((user_info, host_and_port)) => Authority { user_info: Some(user_info), host_and_port },
        None => Authority { user_info: None, host_and_port: authority },
    })
}

/// Parses only the scheme and authority of `url`, so that a path that `Uri` rejects is no error.
pub(super) fn parse_origin(url: &str) -> Result<Uri, UrlError> {
    let (scheme, remainder) = url.split_once("://").ok_or(UrlError::MissingScheme)?;
    // A WHATWG parser also ends the authority at a backslash.
    let authority = remainder.split(['/', '?', '#', '\\']).next().unwrap_or_default();
    parse_uri(&format!("{scheme}://{authority}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_info_ends_at_the_last_at_sign() {
        let uri = parse_uri(" http://user:p@ss@proxy.test:3128/ ").unwrap();
        let authority = split_authority(&uri).unwrap();
        assert_eq!(authority.user_info, Some("user:p@ss"));
        assert_eq!(authority.host_and_port, "proxy.test:3128");
    }

    #[test]
    fn origin_form_uri_has_no_authority() {
        assert_eq!(split_authority(&parse_uri("/path").unwrap()).err(), Some(UrlError::MissingHost));
    }
}
