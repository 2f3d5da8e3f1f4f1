//! The SOCKS5 wire protocol (RFC 1928 and RFC 1929), server and client side. Only CONNECT is supported.

use super::error::ConnectError;
use crate::policy::{Endpoint, Host};
use std::io;
use std::net::IpAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(super) const SOCKS_VERSION: u8 = 5;
const PASSWORD_AUTH_VERSION: u8 = 1;
const COMMAND_CONNECT: u8 = 1;
const METHOD_NO_AUTH: u8 = 0;
const METHOD_PASSWORD: u8 = 2;
const METHOD_UNACCEPTABLE: u8 = 0xff;
const ADDRESS_IPV4: u8 = 1;
const ADDRESS_NAME: u8 = 3;
const ADDRESS_IPV6: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReplyCode {
    Succeeded = 0,
    NotAllowed = 2,
    HostUnreachable = 4,
    CommandNotSupported = 7,
    AddressNotSupported = 8,
}

/// A request or a reply, which have the same layout.
pub struct SocksMessage {
    /// The command of a request, or the reply code.
    pub code: u8,
    /// `None` if the address type is unknown or the host name is invalid.
    pub endpoint: Option<Endpoint>,
}

/// The percent-decoded userinfo of an upstream proxy's URL.
pub(super) struct ProxyCredentials {
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_length_prefixed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

fn encode_length_prefixed(bytes: &[u8]) -> Result<Vec<u8>, ConnectError> {
    let length = u8::try_from(bytes.len()).map_err(|_| ConnectError::SocksFieldTooLong)?;
    Ok([&[length], bytes].concat())
}

pub async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<SocksMessage> {
    let [_version, code, _reserved, address_type] = read_array(stream).await?;
    let host = match address_type {
        ADDRESS_IPV4 => Some(Host::Address(IpAddr::from(read_array::<4>(stream).await?))),
        ADDRESS_IPV6 => Some(Host::Address(IpAddr::from(read_array::<16>(stream).await?).to_canonical())),
        ADDRESS_NAME => String::from_utf8_lossy(&read_length_prefixed(stream).await?).parse().ok(),
        _ => return Ok(SocksMessage { code, endpoint: None }),
    };
    let port = stream.read_u16().await?;
    Ok(SocksMessage { code, endpoint: host.map(|host| Endpoint { host, port }) })
}

/// Negotiates the method with a client and reads its request. The inner error is the reply to an unsupported request.
pub(super) async fn read_connect_request(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<Result<Endpoint, ReplyCode>> {
    let _version = client.read_u8().await?;
    if !read_length_prefixed(client).await?.contains(&METHOD_NO_AUTH) {
        client.write_all(&[SOCKS_VERSION, METHOD_UNACCEPTABLE]).await?;
        return Err(io::ErrorKind::Unsupported.into());
    }
    client.write_all(&[SOCKS_VERSION, METHOD_NO_AUTH]).await?;
    Ok(match read_message(client).await? {
        SocksMessage { code: COMMAND_CONNECT, endpoint } => endpoint.ok_or(ReplyCode::AddressNotSupported),
        _ => Err(ReplyCode::CommandNotSupported),
    })
}

pub(super) async fn write_reply(client: &mut (impl AsyncWrite + Unpin), code: ReplyCode) -> io::Result<()> {
    client.write_all(&[SOCKS_VERSION, code as u8, 0, ADDRESS_IPV4, 0, 0, 0, 0, 0, 0]).await
}

/// Requests a tunnel to `target` from the upstream proxy at the other end of `proxy`.
pub(super) async fn request_tunnel(
    proxy: &mut (impl AsyncRead + AsyncWrite + Unpin),
    target: &Endpoint,
    credentials: Option<&ProxyCredentials>,
) -> Result<(), ConnectError> {
    let method_offer: &[u8] = match credentials {
        Some(_) => &[SOCKS_VERSION, 2, METHOD_NO_AUTH, METHOD_PASSWORD],
        None => &[SOCKS_VERSION, 1, METHOD_NO_AUTH],
    };
    proxy.write_all(method_offer).await?;
    match (read_array(proxy).await?, credentials) {
        ([SOCKS_VERSION, METHOD_NO_AUTH], _) => {}
        ([SOCKS_VERSION, METHOD_PASSWORD], Some(ProxyCredentials { user, password })) => {
            let fields =
                [vec![PASSWORD_AUTH_VERSION], encode_length_prefixed(user)?, encode_length_prefixed(password)?];
            proxy.write_all(&fields.concat()).await?;
            let [_version, status] = read_array(proxy).await?;
            if status != 0 {
                return Err(ConnectError::SocksCredentialsRejected);
            }
        }
        _ => return Err(ConnectError::SocksMethodRejected),
    }
    let (address_type, address) = match &target.host {
        Host::Name(name) => (ADDRESS_NAME, encode_length_prefixed(name.as_bytes())?),
        Host::Address(IpAddr::V4(address)) => (ADDRESS_IPV4, address.octets().into()),
        Host::Address(IpAddr::V6(address)) => (ADDRESS_IPV6, address.octets().into()),
    };
    let header = [SOCKS_VERSION, COMMAND_CONNECT, 0, address_type];
    proxy.write_all(&[&header, &address[..], &target.port.to_be_bytes()].concat()).await?;
    match read_message(proxy).await?.code {
        code if code == ReplyCode::Succeeded as u8 => Ok(()),
        code => Err(ConnectError::SocksConnectRejected(code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn server_reads_the_endpoint_that_the_client_requests() {
        for (target, reply) in [
            ("example.com:443", ReplyCode::Succeeded),
            ("203.0.113.7:80", ReplyCode::Succeeded),
            ("[2001:db8::1]:8080", ReplyCode::NotAllowed),
        ] {
            let target: Endpoint = target.parse().unwrap();
            let (mut client, mut server) = tokio::io::duplex(64);
            let (result, ()) = tokio::join!(request_tunnel(&mut client, &target, None), async {
                assert_eq!(read_connect_request(&mut server).await.unwrap(), Ok(target.clone()));
                write_reply(&mut server, reply).await.unwrap();
            });
            assert_eq!(result.is_ok(), reply == ReplyCode::Succeeded, "{result:?}");
        }
    }
}
