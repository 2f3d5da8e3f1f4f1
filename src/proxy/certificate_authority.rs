//! The certificate authority of one run. Its key exists only in the memory of the proxy process.

use super::tls::{ALPN_HTTP1, ALPN_HTTP2, create_crypto_provider};
use crate::policy::host::HostSet;
use crate::policy::{Endpoint, Host, HostPattern};
use crate::sync::lock;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustc_hash::FxHashMap;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

const CLOCK_SKEW_TOLERANCE: Duration = Duration::from_hours(24);
const VALIDITY_PERIOD: Duration = Duration::from_hours(365 * 24);
/// A wildcard rule lets the command choose any number of host names.
const MAX_CACHED_CONFIGS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub(super) enum CertificateError {
    #[error(transparent)]
    Generation(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

pub(super) struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    hosts: Vec<HostPattern>,
    configs_by_host: Mutex<FxHashMap<Host, Arc<ServerConfig>>>,
}

impl CertificateAuthority {
    /// Creates a CA whose name constraints permit only `hosts`.
    pub(super) fn new(hosts: Vec<HostPattern>) -> Result<Self, CertificateError> {
        let mut parameters = create_parameters("sandrun temporary CA", Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters.name_constraints = build_name_constraints(&hosts);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?;
        Ok(Self { issuer, hosts, configs_by_host: Mutex::default() })
    }

    /// The CA's certificate, in DER.
    pub(super) fn certificate(&self) -> &[u8] {
        self.issuer.der()
    }

    pub(super) fn covers_host(&self, endpoint: &Endpoint) -> bool {
        self.hosts.iter().any(|pattern| pattern.contains_http_host(&endpoint.host))
    }

    /// Returns a TLS configuration with a certificate for `host`.
    pub(super) fn get_server_config(&self, host: &Host) -> Result<Arc<ServerConfig>, CertificateError> {
        let mut configs_by_host = lock(&self.configs_by_host);
        if let Some(config) = configs_by_host.get(host) {
            return Ok(config.clone());
        }
        let name = match host {
            Host::Name(name) => name.clone(),
            Host::Address(address) => address.to_string(),
        };
        let mut parameters = create_parameters("sandrun proxy", vec![name])?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = parameters.signed_by(&key, &self.issuer)?;
        let mut config = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![ALPN_HTTP2.into(), ALPN_HTTP1.into()];
        if configs_by_host.len() == MAX_CACHED_CONFIGS {
            configs_by_host.clear();
        }
        Ok(configs_by_host.entry(host.clone()).or_insert(config.into()).clone())
    }
}

fn create_parameters(common_name: &str, subject_names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(subject_names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    let now =
        rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    parameters.not_before = now - CLOCK_SKEW_TOLERANCE;
    parameters.not_after = now + VALIDITY_PERIOD;
    Ok(parameters)
}

/// Returns `None` if one of `hosts` matches names under every top-level domain.
fn build_name_constraints(hosts: &[HostPattern]) -> Option<NameConstraints> {
    let create_subnet = |address, length| GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, length));
    // A kind of name without any permitted subtree would be unconstrained.
    let mut permitted_subtrees = vec![
        GeneralSubtree::DnsName("invalid".into()),
        create_subnet(Ipv4Addr::UNSPECIFIED.into(), 32),
        create_subnet(Ipv6Addr::UNSPECIFIED.into(), 128),
    ];
    for pattern in hosts {
        let mut subtrees = vec![match &pattern.hosts {
            HostSet::Any => return None,
            HostSet::Name(name) => GeneralSubtree::DnsName(name.clone()),
            HostSet::Subdomains(text) | HostSet::Glob(text) => {
                GeneralSubtree::DnsName(text.rsplit('*').next()?.split_once('.')?.1.into())
            }
            HostSet::Network(network) => create_subnet(network.addr(), network.prefix_len()),
        }];
        if pattern.contains_http_host(&Host::Name("localhost".into())) {
            subtrees.push(GeneralSubtree::DnsName("localhost".into()));
            subtrees.push(create_subnet(Ipv4Addr::new(127, 0, 0, 0).into(), 8));
            subtrees.push(create_subnet(Ipv6Addr::LOCALHOST.into(), 128));
        }
        for subtree in subtrees {
            if !permitted_subtrees.contains(&subtree) {
                permitted_subtrees.push(subtree);
            }
        }
    }
    Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() })
}
