//! Name resolution and root certificates. Both read files, so the confined proxy has the launcher perform them.

use super::launcher_link::LauncherLink;
use super::messages::{CallReply, LauncherCall, ResolvedAddress};
use crate::policy::host::is_internal;
use crate::policy::{Endpoint, Host};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use tokio::task::spawn_blocking;

/// The messages of glibc and musl for `EAI_NONAME` and `EAI_NODATA`. `std` does not expose the error code.
const NO_ADDRESS_MESSAGES: [&str; 4] = [
    "Name or service not known",
    "No address associated with hostname",
    "Name does not resolve",
    "Name has no usable address",
];

/// The default resolves names in the calling process.
#[derive(Clone, Default)]
pub struct SystemAccess {
    link: Option<Arc<LauncherLink>>,
}

impl SystemAccess {
    pub(super) fn from_link(link: Arc<LauncherLink>) -> Self {
        Self { link: Some(link) }
    }

    /// Returns no address for a name that does not exist, and an error if the resolver has failed.
    pub async fn resolve_endpoint(&self, endpoint: &Endpoint) -> io::Result<Vec<ResolvedAddress>> {
        let port = endpoint.port;
        let classify_address = move |ip: IpAddr, local_addresses: &[IpAddr]| ResolvedAddress {
            address: SocketAddr::new(ip, port),
            is_internal: is_internal(ip) || local_addresses.contains(&ip),
        };
        let name = match &endpoint.host {
            Host::Address(address) => return Ok(vec![classify_address(*address, &[])]),
            host if host.is_loopback() => {
                let addresses = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                return Ok(addresses.map(|ip| classify_address(ip, &[])).into());
            }
            Host::Name(name) => name.clone(),
        };
        if let Some(link) = &self.link {
            return match link.send_call(LauncherCall::Addresses(endpoint.clone())).await {
                Some(CallReply::Addresses(result)) => result.map_err(io::Error::other),
                _ => Err(io::ErrorKind::BrokenPipe.into()),
            };
        }
        let resolve_name = move || {
            let addresses = match (name.as_str(), port).to_socket_addrs() {
                Err(error) if NO_ADDRESS_MESSAGES.iter().any(|message| error.to_string().ends_with(message)) => {
                    return Ok(Vec::new());
                }
                result => result?,
            };
            let local_addresses = list_interface_addresses();
            Ok(addresses.map(|address| classify_address(address.ip().to_canonical(), &local_addresses)).collect())
        };
        spawn_blocking(resolve_name).await?
    }

    /// Returns the root certificates that the launcher has selected.
    pub(super) async fn load_root_certificates(&self) -> io::Result<Vec<CertificateDer<'static>>> {
        let link = self.link.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let Some(CallReply::RootCertificates(texts)) = link.send_call(LauncherCall::RootCertificates).await else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        texts.iter().map(|text| BASE64_STANDARD.decode(text).map(Into::into).map_err(io::Error::other)).collect()
    }
}

fn list_interface_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| {
            let address = interface.address?;
            address
                .as_sockaddr_in()
                .map(|ipv4| ipv4.ip().into())
                .or(address.as_sockaddr_in6().map(|ipv6| ipv6.ip().into()))
        })
        .collect()
}
