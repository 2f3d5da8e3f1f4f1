//! Hosts, endpoints, and the patterns of `Net` rules.

use crate::policy::error::ParseError;
use crate::policy::url::{UrlError, parse_origin, split_authority};
use crate::policy::wildcard;
use http::Uri;
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
const MAX_LABEL_LENGTH: usize = 63;
const MAX_NAME_LENGTH: usize = 253;

/// The addresses that the broker's DNS server assigns to host names. RFC 2544 reserves the range, and it is not routed.
pub const SYNTHETIC_ADDRESS_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Host {
    /// Lower case, without a trailing dot.
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = unbracketed.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if !text.is_ascii() {
            return Err(ParseError::NonAsciiHost(text.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LENGTH).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // getaddrinfo would parse `127.1` or `0x7f000001` as an address.
        let last_label = name.rsplit('.').next().unwrap_or_default();
        let is_numeric = last_label.starts_with("0x") || last_label.bytes().all(|byte| byte.is_ascii_digit());
        if name.len() > MAX_NAME_LENGTH || !name.split('.').all(is_label) || is_numeric {
            return Err(ParseError::InvalidHost(text.into()));
        }
        Ok(Self::Name(name))
    }
}

impl Host {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }
}

/// The loopback, link-local, private, multicast and reserved IPv4 networks.
pub const INTERNAL_IPV4_NETWORKS: [Ipv4Net; 9] = [
    Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8),
    // Shared address space: carrier-grade NAT, VPNs and some cloud metadata services.
    Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
    // IETF protocol assignments.
    Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 0), 24),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
];

/// The networks of cloud metadata services, which issue the machine's credentials to any client.
const METADATA_NETWORKS: [IpNet; 7] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0)), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
];

/// Whether `address` is outside the public internet, so that only a rule that names it can grant it.
pub fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => INTERNAL_IPV4_NETWORKS.iter().any(|network| network.contains(&address)),
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 addresses embed an IPv4 address.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_internal(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            // Global unicast is 2000::/3.
            [first_segment, ..] => first_segment & 0xe000 != 0x2000,
        },
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = ParseError;

    /// Parses `host:port`, or `host` for port 443.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse_with_default_port(text, HTTPS_PORT)
    }
}

impl Endpoint {
    /// The endpoint of an absolute URL. The default port is 80 for `http`, and 443 for any other scheme.
    pub fn from_url(url: &str) -> Result<Self, UrlError> {
        let uri = parse_origin(url)?;
        Self::from_uri(&uri, if uri.scheme_str() == Some("http") { HTTP_PORT } else { HTTPS_PORT })
    }

    /// The endpoint in the authority of `uri`. The scheme and userinfo are ignored.
    pub fn from_uri(uri: &Uri, default_port: u16) -> Result<Self, UrlError> {
        Self::parse_with_default_port(split_authority(uri)?.host_and_port, default_port).map_err(|error| match error {
            ParseError::InvalidPort(_) => UrlError::InvalidPort,
            _ => UrlError::InvalidHost,
        })
    }

    /// Returns the rule that a user would write for this endpoint: without a web port, and by name for loopback.
    pub fn format_allow_rule(&self) -> String {
        match (&self.host, self.port) {
            (host, port) if host.is_loopback() => format!("Net(localhost:{port})"),
            (Host::Name(name), 80 | 443) => format!("Net({name})"),
            _ => format!("Net({self})"),
        }
    }

    fn parse_with_default_port(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let (host, port) = split_port(text);
        Ok(Self { host: host.parse()?, port: port.map_or(Ok(default_port), parse_port)? })
    }

    /// Formats the value of a `Host` header, which omits the scheme's default port.
    pub fn format_authority(&self, uses_tls: bool) -> String {
        let host_and_port = self.to_string();
        host_and_port.strip_suffix(if uses_tls { ":443" } else { ":80" }).unwrap_or(&host_and_port).into()
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip().to_canonical()), port: address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

pub fn parse_port(text: &str) -> Result<u16, ParseError> {
    text.parse().ok().filter(|port| *port > 0).ok_or_else(|| ParseError::InvalidPort(text.into()))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostSet {
    Any,
    Name(String),
    /// `*.example.com`, stored as `.example.com`.
    Subdomains(String),
    Network(IpNet),
    /// Lower case, with `*` for any text at any position. Only imported denies and asks have one.
    Glob(String),
}

impl HostSet {
    /// A host of the set. `None` for `Any` and `Glob`.
    pub fn build_member(&self) -> Option<Host> {
        match self {
            Self::Name(name) => Some(Host::Name(name.clone())),
            Self::Subdomains(suffix) => Some(Host::Name(format!("x{suffix}"))),
            Self::Network(network) => Some(Host::Address(network.addr())),
            Self::Any | Self::Glob(_) => None,
        }
    }

    pub fn contains(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Any, _) => true,
            (Self::Name(expected), Host::Name(name)) => expected == name,
            (Self::Name(expected), Host::Address(address)) => expected == "localhost" && address.is_loopback(),
            (Self::Subdomains(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Self::Network(network), Host::Address(address)) => network.contains(address),
            (Self::Glob(glob), Host::Name(name)) => wildcard::matches(glob, name),
            (Self::Glob(glob), Host::Address(address)) => wildcard::matches(glob, address.to_string()),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PortSet {
    /// Ports 80 and 443 in an allow, and every port in a deny or ask.
    Unspecified,
    All,
    One(u16),
}

fn parse_ports(text: Option<&str>) -> Result<PortSet, ParseError> {
    Ok(match text {
        None => PortSet::Unspecified,
        Some("*") => PortSet::All,
        Some(port) => PortSet::One(parse_port(port)?),
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostPattern {
    pub hosts: HostSet,
    pub ports: PortSet,
}

impl FromStr for HostPattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Some((_, rest)) = text.split_once("://") {
            return Err(ParseError::UrlAsHost { authority: rest.split('/').next().unwrap_or(rest).into() });
        }
        let (host, port) = split_port(text);
        let ports = parse_ports(port)?;
        let hosts = match (host.strip_prefix("*."), host.trim_matches(['[', ']']).parse::<IpNet>()) {
            _ if host == "*" => HostSet::Any,
            (_, Ok(IpNet::V6(network))) if network.prefix_len() >= 96 && network.addr().to_ipv4_mapped().is_some() => {
                HostSet::Network(IpNet::new_assert(network.addr().to_canonical(), network.prefix_len() - 96).trunc())
            }
            (_, Ok(network)) => HostSet::Network(network.trunc()),
            (parent_domain, _) => match (parent_domain, parent_domain.unwrap_or(host).parse()?) {
                (None, Host::Name(name)) => HostSet::Name(name),
                (None, Host::Address(address)) => HostSet::Network(address.into()),
                (Some(_), Host::Name(name)) => HostSet::Subdomains(format!(".{name}")),
                (Some(_), Host::Address(_)) => return Err(ParseError::WildcardAddress),
            },
        };
        Ok(Self { hosts, ports })
    }
}

impl HostPattern {
    /// As `from_str`, but `*` may occur anywhere in the host.
    pub fn parse_glob(text: &str) -> Result<Self, ParseError> {
        text.parse().or_else(|error: ParseError| {
            let (host, port) = split_port(text);
            if !host.contains('*') || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"*.-_".contains(&byte))
            {
                return Err(error);
            }
            let glob = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
            Ok(Self { hosts: HostSet::Glob(glob), ports: parse_ports(port)? })
        })
    }

    pub fn from_exact(endpoint: &Endpoint) -> Self {
        let hosts = match &endpoint.host {
            Host::Name(name) => HostSet::Name(name.clone()),
            Host::Address(address) => HostSet::Network((*address).into()),
        };
        Self { hosts, ports: PortSet::One(endpoint.port) }
    }

    /// An endpoint that the pattern matches, or `None` if it matches several hosts or every port.
    pub fn build_example(&self) -> Option<Endpoint> {
        let host = match &self.hosts {
            HostSet::Name(name) => Host::Name(name.clone()),
            HostSet::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                Host::Address(network.addr())
            }
            _ => return None,
        };
        match self.ports {
            PortSet::One(port) => Some(Endpoint { host, port }),
            PortSet::Unspecified => Some(Endpoint { host, port: HTTPS_PORT }),
            PortSet::All => None,
        }
    }

    /// Whether the pattern has an address of a cloud metadata service. No name or `*` grants an internal address.
    pub fn names_metadata_service(&self) -> bool {
        let HostSet::Network(network) = &self.hosts else { return false };
        METADATA_NETWORKS.iter().any(|metadata| metadata.contains(network) || network.contains(metadata))
    }

    /// Matches as a deny or ask.
    pub fn matches_restriction(&self, endpoint: &Endpoint) -> bool {
        self.hosts.contains(&endpoint.host) && !matches!(self.ports, PortSet::One(port) if port != endpoint.port)
    }

    /// Matches as an allow, in which `*` excludes loopback and internal addresses.
    pub fn matches_grant(&self, endpoint: &Endpoint) -> bool {
        let is_internal_host =
            endpoint.host.is_loopback() || matches!(endpoint.host, Host::Address(address) if is_internal(address));
        self.matches_restriction(endpoint)
            && !matches!(self.hosts, HostSet::Glob(_))
            && !(is_internal_host && self.hosts == HostSet::Any)
            && self.matches_granted_port(endpoint.port)
    }

    pub fn matches_granted_port(&self, port: u16) -> bool {
        match self.ports {
            PortSet::Unspecified => matches!(port, HTTP_PORT | HTTPS_PORT),
            PortSet::All => true,
            PortSet::One(granted_port) => granted_port == port,
        }
    }

    /// Whether the pattern names an address of `localhost`, and `host` is that name. A client that connects to such an
    /// address calls it `localhost` in its requests.
    fn is_localhost_alias(&self, host: &Host) -> bool {
        let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        matches!((&self.hosts, host), (HostSet::Network(network), Host::Name(name))
            if name == "localhost" && addresses.iter().any(|address| network.contains(address)))
    }

    /// A loopback address stands for all of them, because a server that is bound to a wildcard address accepts each.
    pub fn contains_http_host(&self, host: &Host) -> bool {
        self.hosts.contains(host)
            || self.is_localhost_alias(host)
            || host.is_loopback() && matches!(&self.hosts, HostSet::Network(network) if network.addr().is_loopback())
    }

    /// As `matches_restriction`, for the endpoint of an HTTP request.
    pub fn matches_http_restriction(&self, endpoint: &Endpoint) -> bool {
        self.contains_http_host(&endpoint.host) && !matches!(self.ports, PortSet::One(port) if port != endpoint.port)
    }

    /// As `matches_grant`, for the endpoint of an HTTP request.
    pub fn matches_http_grant(&self, endpoint: &Endpoint) -> bool {
        self.matches_grant(endpoint)
            || self.is_localhost_alias(&endpoint.host) && self.matches_granted_port(endpoint.port)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            HostSet::Any => formatter.write_str("*"),
            HostSet::Name(text) | HostSet::Glob(text) => formatter.write_str(text),
            HostSet::Subdomains(suffix) => write!(formatter, "*{suffix}"),
            HostSet::Network(network) => {
                let is_single = network.prefix_len() == network.max_prefix_len();
                let text = if is_single { network.addr().to_string() } else { network.to_string() };
                if network.addr().is_ipv6() { write!(formatter, "[{text}]") } else { formatter.write_str(&text) }
            }
        }?;
        match self.ports {
            PortSet::Unspecified => Ok(()),
            PortSet::All => formatter.write_str(":*"),
            PortSet::One(port) => write!(formatter, ":{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_granted(pattern: &str, endpoint: &str) -> bool {
        HostPattern::parse_glob(pattern).unwrap().matches_grant(&endpoint.parse().unwrap())
    }

    fn is_restricted(pattern: &str, endpoint: &str) -> bool {
        HostPattern::parse_glob(pattern).unwrap().matches_restriction(&endpoint.parse().unwrap())
    }

    #[test]
    fn wildcard_grants_no_internal_address_in_any_notation() {
        let internal_hosts = "localhost 127.0.0.2 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.169.254 100.100.100.200 \
            224.0.0.1 ::1 :: fe80::1 fd00:ec2::254 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a9fe:a9fe:: ::10.0.0.1";
        assert_eq!(internal_hosts.split(' ').find(|host| is_granted("*", host)), None);
        let public_hosts = "example.com 203.0.113.7 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::cb00:7107";
        assert_eq!(public_hosts.split(' ').find(|host| !is_granted("*", host)), None);
    }

    #[test]
    fn unspecified_port_grants_web_ports_and_restricts_all() {
        assert!(is_granted("a.test", "A.Test.:80"));
        assert!(!is_granted("a.test", "a.test:22"));
        assert!(is_restricted("a.test", "a.test:22"));
        assert!(is_granted("a.test:*", "a.test:22"));
        assert!(!is_restricted("a.test:22", "a.test:23"));
    }

    #[test]
    fn subdomain_pattern_excludes_its_parent_domain() {
        assert!(is_granted("*.a.test", "x.y.a.test"));
        assert!(!is_granted("*.a.test", "a.test"));
        assert!(!is_granted("*.a.test", "xa.test"));
    }

    #[test]
    fn glob_restricts_but_never_grants() {
        assert!(is_restricted("api-*.test", "api-1.test"));
        assert!(!is_granted("api-*.test", "api-1.test"));
    }

    #[test]
    fn ipv4_mapped_network_matches_ipv4_addresses() {
        assert!(is_restricted("::ffff:203.0.113.0/120", "203.0.113.7"));
    }

    #[test]
    fn invalid_patterns_are_rejected() {
        for (text, expected) in [
            ("127.1", ParseError::InvalidHost("127.1".into())),
            ("bücher.test", ParseError::NonAsciiHost("bücher.test".into())),
            ("a.test:0", ParseError::InvalidPort("0".into())),
            ("https://a.test/x", ParseError::UrlAsHost { authority: "a.test".into() }),
            ("*.10.0.0.1", ParseError::WildcardAddress),
        ] {
            assert_eq!(text.parse::<HostPattern>(), Err(expected));
        }
    }

    #[test]
    fn url_endpoint_ignores_user_info_and_path() {
        for (url, expected) in [
            (" http://A.test/a b ", Ok("a.test:80")),
            ("https://user:secret@[::1]:8443?q", Ok("[::1]:8443")),
            ("https://a.test\\@b.test/", Ok("a.test:443")),
            ("a.test/path", Err(UrlError::MissingScheme)),
            ("https://user:pass/word@a.test", Err(UrlError::InvalidPort)),
            ("https://127.1", Err(UrlError::InvalidHost)),
        ] {
            assert_eq!(
                Endpoint::from_url(url).map(|endpoint| endpoint.to_string()),
                expected.map(String::from),
                "{url}"
            );
        }
    }
}
