//! Header rewriting: placeholders become secret values, and the redirects of a credential endpoint stay on its local URL.

use super::error::RequestError;
use super::origin::OriginServer;
use crate::config::placeholder::format_placeholder;
use crate::config::secrets::{BoundSecret, CredentialEndpoint, is_secret_allowed};
use crate::policy::Policy;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HeaderMap, HeaderName, LOCATION};

/// A secret that is bound to the origin of a request.
pub(super) struct InjectableSecret<'a> {
    name: &'a str,
    value: &'a str,
    placeholder: String,
}

impl<'a> InjectableSecret<'a> {
    fn new(secret: &'a BoundSecret, placeholder: String) -> Self {
        Self { name: &secret.name, value: &secret.value, placeholder }
    }

    /// Returns `endpoint_secrets`, and those of `host_secrets` that `policy` binds to `origin`. Only TLS proves that a
    /// server is the named host.
    pub(super) fn list_for_origin(
        policy: &Policy,
        origin: &OriginServer,
        host_secrets: &'a [BoundSecret],
        endpoint_secrets: &'a [BoundSecret],
    ) -> Vec<Self> {
        let bindings = policy.iter_host_secrets(&origin.endpoint).filter(|_| origin.uses_tls);
        let bound_secrets = bindings.filter_map(|binding| {
            Some(Self::new(
                host_secrets.iter().filter(|secret| secret.name == binding.name).nth(binding.value_index)?,
                binding.placeholder.clone(),
            ))
        });
        bound_secrets
            .chain(endpoint_secrets.iter().map(|secret| Self::new(secret, format_placeholder(&secret.name))))
            .collect()
    }
}

/// Replaces placeholders in the credential headers with each of `secrets` that `policy` permits. Returns the values to
/// redact from the response: every one of `secrets`, and each Basic token that encodes one.
pub(super) fn inject_secrets(
    headers: &mut HeaderMap,
    secrets: &[InjectableSecret],
    policy: &Policy,
) -> Result<Vec<String>, RequestError> {
    let mut secret_values: Vec<String> = secrets.iter().map(|secret| secret.value.into()).collect();
    for (_, value) in headers.iter_mut().filter(|(name, _)| is_credential_header(name)) {
        for secret in secrets.iter().filter(|secret| is_secret_allowed(policy, secret.name)) {
            let Some(text) = value.to_str().ok().and_then(|text| substitute_placeholder(text, secret)) else {
                continue;
            };
            secret_values.extend(text.strip_prefix("Basic ").map(String::from));
            *value = text.try_into().map_err(|_| RequestError::InvalidSecretValue(secret.name.into()))?;
            value.set_sensitive(true);
        }
    }
    Ok(secret_values)
}

/// Secrets go only in these headers, because a server may store or publish other headers, the URL and the body.
fn is_credential_header(name: &HeaderName) -> bool {
    ["auth", "key", "token", "secret"].iter().any(|keyword| name.as_str().contains(keyword))
}

/// Returns `header_value` with the placeholder of `secret` replaced, also inside a Basic token. `None` if it has none.
fn substitute_placeholder(header_value: &str, secret: &InjectableSecret) -> Option<String> {
    let placeholder = secret.placeholder.as_str();
    let replace_placeholder = |text: &str| text.contains(placeholder).then(|| text.replace(placeholder, secret.value));
    replace_placeholder(header_value).or_else(|| {
        let credentials = String::from_utf8(BASE64_STANDARD.decode(header_value.strip_prefix("Basic ")?).ok()?).ok()?;
        Some(format!("Basic {}", BASE64_STANDARD.encode(replace_placeholder(&credentials)?)))
    })
}

/// Rewrites a same-origin `Location` to the local URL of `endpoint`. Any other origin receives only the placeholder.
pub(super) fn rewrite_location(headers: &mut HeaderMap, endpoint: &CredentialEndpoint) {
    if let Some(location) = headers.get(LOCATION).and_then(|value| value.to_str().ok())
        && let Some(path) = location.strip_prefix(&endpoint.url.format_origin()).filter(|path| path.starts_with('/'))
        && let Ok(local_location) = format!("http://{}{path}", endpoint.local_address).try_into()
    {
        headers.insert(LOCATION, local_location);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholder_is_substituted_in_plain_text_and_in_basic_tokens() {
        let placeholder = format_placeholder("SHOP");
        let secret = InjectableSecret { name: "SHOP", value: "made-up-value", placeholder: placeholder.clone() };
        let encode_basic = |password: &str| format!("Basic {}", BASE64_STANDARD.encode(format!("me:{password}")));
        assert_eq!(substitute_placeholder(&format!("Bearer {placeholder}"), &secret).unwrap(), "Bearer made-up-value");
        assert_eq!(
            substitute_placeholder(&encode_basic(&placeholder), &secret).unwrap(),
            encode_basic("made-up-value")
        );
        assert_eq!(substitute_placeholder(&format_placeholder("OTHER"), &secret), None);
    }
}
