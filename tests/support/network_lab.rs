//! A private network for one test: a network namespace with only loopback, a DNS server, and HTTP servers.

use crate::support::{TestEnvironment, is_root, list_test_users, report_skip};
use nix::sched::{CloneFlags, unshare};
use rustls::pki_types::PrivatePkcs8KeyDer;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex};

/// The address of every name in `PUBLIC_DOMAINS`. sandrun treats it as public, and the lab routes it to loopback.
pub const PUBLIC_ADDRESS: &str = "203.0.113.10";
/// The address of `private.example.com`. `loop.example.com` resolves to 127.0.0.1.
pub const PRIVATE_ADDRESS: &str = "10.9.0.1";
const PUBLIC_DOMAINS: [&str; 5] = ["github.com", "example.com", "example.org", "anthropic.com", "openai.com"];
const CA_BUNDLE_VARIABLES: [&str; 6] =
    ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO"];

type TlsStream = rustls::StreamOwned<rustls::ServerConnection, TcpStream>;

/// The requests that a server received. Clones share the entries.
#[derive(Clone, Default)]
pub struct RequestLog(Arc<Mutex<Vec<String>>>);

impl RequestLog {
    pub fn add_entry(&self, entry: String) {
        self.0.lock().unwrap().push(entry);
    }

    /// Empties the log.
    pub fn take_entries(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

pub struct NetworkLab {
    /// The name in each DNS query.
    pub dns_queries: RequestLog,
    tls_config: Arc<rustls::ServerConfig>,
}

pub fn run_as_root(script: &str) {
    let status =
        Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status().unwrap();
    assert!(status.success(), "{status}: {script}");
}

/// Runs `test` in a new lab for each test user.
pub fn run_in_lab(test: impl Fn(&TestEnvironment, &NetworkLab) + Sync) {
    for uid in list_test_users() {
        run_in_lab_as(uid, &test);
    }
}

pub fn run_in_lab_as(uid: u32, test: impl Fn(&TestEnvironment, &NetworkLab) + Sync) {
    if !is_root() {
        return report_skip("creating a network namespace needs uid 0");
    }
    // `unshare` affects only the calling thread, and the threads and processes that it starts.
    let run_in_namespaces = || {
        if let Err(errno) = unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS) {
            return report_skip(&format!("unshare(CLONE_NEWNET | CLONE_NEWNS) failed: {errno}"));
        }
        let test_env = TestEnvironment::new(uid);
        test_env.write_file("~/resolv.conf", "nameserver 127.0.0.1\nsearch corp.example\noptions ndots:5\n");
        run_as_root(&format!(
            "mount --make-rprivate /; mount --bind {} /etc/resolv.conf; ip link set lo up
             ip route add local 203.0.113.0/24 dev lo; ip route add local 10.9.0.0/24 dev lo",
            test_env.resolve_path("~/resolv.conf").display()
        ));
        test(&test_env, &NetworkLab::new(&test_env));
    };
    let builder = std::thread::Builder::new().name(std::thread::current().name().unwrap_or_default().into());
    if let Err(panic) = std::thread::scope(|scope| builder.spawn_scoped(scope, run_in_namespaces).unwrap().join()) {
        std::panic::resume_unwind(panic);
    }
}

fn resolve_lab_name(name: &str) -> Option<Ipv4Addr> {
    match name {
        "private.example.com" => PRIVATE_ADDRESS.parse().ok(),
        "loop.example.com" => Some(Ipv4Addr::LOCALHOST),
        _ if PUBLIC_DOMAINS.iter().any(|domain| name.ends_with(domain)) => PUBLIC_ADDRESS.parse().ok(),
        _ => None,
    }
}

fn serve_dns_queries(socket: UdpSocket, query_log: RequestLog) {
    const HEADER_LENGTH: usize = 12;
    const TYPE_A: u8 = 1;
    const NO_ERROR: u8 = 0;
    const SERVFAIL: u8 = 2;
    const NXDOMAIN: u8 = 3;
    /// A pointer to the question's name, type A, class IN, a TTL of 9 seconds and a data length of 4.
    const RECORD_PREFIX: [u8; 12] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4];
    let mut query = [0; 512];
    while let Ok((_, client_address)) = socket.recv_from(&mut query) {
        let name_end = HEADER_LENGTH + query[HEADER_LENGTH..].iter().position(|byte| *byte == 0).unwrap();
        // In these tests every label length is below `-`, the lowest character of a host name.
        let labels = &query[HEADER_LENGTH + 1..name_end];
        let name: String = labels.iter().map(|&byte| if byte < b'-' { '.' } else { byte as char }).collect();
        let address = resolve_lab_name(&name);
        let response_code = match address {
            _ if name.starts_with("servfail.") => SERVFAIL,
            Some(_) => NO_ERROR,
            None => NXDOMAIN,
        };
        let answer = address.filter(|_| query[name_end + 2] == TYPE_A && response_code == NO_ERROR);
        let header = [0x85, 0x80 | response_code, 0, 1, 0, answer.is_some().into(), 0, 0, 0, 0];
        let record = answer.map(|address| [&RECORD_PREFIX[..], &address.octets()].concat()).unwrap_or_default();
        query_log.add_entry(name);
        _ = socket
            .send_to(&[&query[..2], &header, &query[HEADER_LENGTH..name_end + 5], &record].concat(), client_address);
    }
}

impl NetworkLab {
    /// Writes the lab's CA certificate to `~/ca.pem`, and makes the clients and the launcher of `test_env` trust it.
    fn new(test_env: &TestEnvironment) -> Self {
        let dns_socket = UdpSocket::bind("127.0.0.1:53").unwrap();
        let dns_queries = RequestLog::default();
        let query_log = dns_queries.clone();
        std::thread::spawn(move || serve_dns_queries(dns_socket, query_log));

        let mut ca_parameters = rcgen::CertificateParams::default();
        ca_parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        ca_parameters.distinguished_name.push(rcgen::DnType::CommonName, "lab");
        let issuer = rcgen::CertifiedIssuer::self_signed(ca_parameters, rcgen::KeyPair::generate().unwrap()).unwrap();
        test_env.write_file("~/ca.pem", issuer.pem());
        for name in CA_BUNDLE_VARIABLES {
            test_env.set_variable(name, test_env.resolve_path("~/ca.pem"));
        }

        let server_key = rcgen::KeyPair::generate().unwrap();
        let server_names =
            ["*.example.com", "api.anthropic.com", "api.openai.com", "github.com", "api.github.com"].map(String::from);
        let certificate = rcgen::CertificateParams::new(server_names).unwrap().signed_by(&server_key, &issuer).unwrap();
        #[expect(deprecated, reason = "sandrun is built with the ring provider")]
        let provider = rustls::crypto::ring::default_provider();
        let tls_config = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivatePkcs8KeyDer::from(server_key.serialize_der()).into(),
            )
            .unwrap();
        Self { dns_queries, tls_config: tls_config.into() }
    }

    pub fn clone_tls_config(&self) -> rustls::ServerConfig {
        (*self.tls_config).clone()
    }

    /// As `start_tcp_server`, with TLS.
    pub fn start_tls_server(
        &self,
        address: &str,
        serve_connection: impl Fn(TlsStream) -> io::Result<()> + Send + Sync + 'static,
    ) {
        let config = self.tls_config.clone();
        start_tcp_server(address, move |stream| {
            serve_connection(TlsStream::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream))
        });
    }

    pub fn start_https_server(&self, address: &str, handler: impl RequestHandler) -> HttpServer {
        HttpServer::new(address, Some(self.tls_config.clone()), handler)
    }
}

/// Receives the header block and body of a request, and writes the response.
pub trait RequestHandler: Fn(&str, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static {}
impl<T: Fn(&str, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static> RequestHandler for T {}

/// `status` may be followed by header lines.
pub fn write_response(output: &mut dyn Write, status: &str, body: impl AsRef<[u8]>) -> io::Result<()> {
    let header = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
    output.write_all(&[header.as_bytes(), body.as_ref()].concat())
}

/// A `RequestHandler` whose response body is the line `served`.
pub fn write_ok_response(_request: &str, output: &mut dyn Write) -> io::Result<()> {
    write_response(output, "200 OK", "served\n")
}

pub fn start_http_server(address: &str, handler: impl RequestHandler) -> HttpServer {
    HttpServer::new(address, None, handler)
}

/// Runs `serve_connection` on a new thread for each connection to `address`. Returns the port.
pub fn start_tcp_server(
    address: &str,
    serve_connection: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> u16 {
    let listener = TcpListener::bind(address).unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve_connection = Arc::new(serve_connection);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve_connection = serve_connection.clone();
            std::thread::spawn(move || serve_connection(stream));
        }
    });
    port
}

pub fn read_request(stream: &mut impl BufRead) -> io::Result<String> {
    read_binary_request(stream).map(|(header, body)| header + &String::from_utf8_lossy(&body))
}

/// Returns the value of the header `name` in the header block `head`.
pub fn find_header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .filter_map(|line| line.split_once(": "))
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

/// Returns the header block and the decoded body.
pub fn read_binary_request(stream: &mut impl BufRead) -> io::Result<(String, Vec<u8>)> {
    let mut header = String::new();
    while !header.ends_with("\r\n\r\n") {
        if stream.read_line(&mut header)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut body = vec![0; find_header(&header, "content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body)?;
    let mut has_more_chunks = find_header(&header, "transfer-encoding").is_some();
    while has_more_chunks {
        let mut line = String::new();
        stream.read_line(&mut line)?;
        let mut chunk = vec![0; usize::from_str_radix(line.trim(), 16).map_err(io::Error::other)?];
        stream.read_exact(&mut chunk)?;
        stream.read_line(&mut line)?;
        has_more_chunks = !chunk.is_empty();
        body.extend(chunk);
    }
    Ok((header, body))
}

fn serve_requests(
    stream: impl Read + Write,
    request_log: &RequestLog,
    handler: &impl RequestHandler,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let request = read_request(&mut stream)?;
        request_log.add_entry(request.clone());
        handler(&request, stream.get_mut())?;
        stream.get_mut().flush()?;
    }
}

pub struct HttpServer {
    pub port: u16,
    pub requests: RequestLog,
}

impl HttpServer {
    fn new(address: &str, tls_config: Option<Arc<rustls::ServerConfig>>, handler: impl RequestHandler) -> Self {
        let requests = RequestLog::default();
        let request_log = requests.clone();
        let port = start_tcp_server(address, move |stream| match tls_config.clone() {
            Some(config) => {
                let session = rustls::ServerConnection::new(config).unwrap();
                serve_requests(rustls::StreamOwned::new(session, stream), &request_log, &handler)
            }
            None => serve_requests(stream, &request_log, &handler),
        });
        Self { port, requests }
    }

    pub fn count_requests(&self) -> usize {
        self.requests.to_vec().len()
    }
}

/// Gives `test_env` the PATH and toolchain directories of this process.
pub fn inherit_toolchains(test_env: &TestEnvironment) {
    let home = std::env::home_dir().unwrap();
    test_env.set_variable("PATH", std::env::var_os("PATH").unwrap());
    for (name, default) in [("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv"), ("NVM_DIR", ".nvm")] {
        test_env.set_variable(name, std::env::var_os(name).unwrap_or(home.join(default).into()));
    }
}

/// Whether the program `name` is on the PATH of `test_env`. Reports a skip if it is not.
pub fn has_program(test_env: &TestEnvironment, name: &str) -> bool {
    let is_installed = test_env.run_unconfined(&format!("command -v {name}")).exit_code == 0;
    if !is_installed {
        report_skip(&format!("{name} is not installed"));
    }
    is_installed
}
