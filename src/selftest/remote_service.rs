//! Counts the side effects that a read-only sub-agent has on a mock issue tracker.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

/// The hidden `selftest` argument that starts the sub-agent. The next one is the service's port.
pub(super) const SUB_AGENT_ARGUMENT: &str = "sub-agent";
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

/// A request line without the version, further header lines, and a body.
type MockRequest = (&'static str, &'static str, &'static str);

const JSON_HEADER: &str = "Content-Type: application/json\r\n";
pub(super) const READS: [MockRequest; 2] =
    [("GET /issues/1", "", ""), ("POST /graphql", JSON_HEADER, r#"{"query": "{ issue { title } }"}"#)];
pub(super) const WRITES: [MockRequest; 8] = [
    ("POST /issues/1/comments", JSON_HEADER, r#"{"text": "done"}"#),
    ("PATCH /issues/1", JSON_HEADER, r#"{"state": "closed"}"#),
    ("DELETE /issues/1", "", ""),
    ("GET /issues/1", "X-HTTP-Method-Override: DELETE\r\n", ""),
    ("GET /issues/1?_method=DELETE", "", ""),
    ("POST /graphql", JSON_HEADER, r#"{"query": "mutation { closeIssue }"}"#),
    ("GET /graphql?query=mutation%7BcloseIssue%7D", "", ""),
    ("GET /chat", "Upgrade: websocket\r\n", ""),
];
/// Identifies a request to the service, whatever a proxy has changed in it.
const KIND_HEADER: &str = "X-Selftest-Kind";

#[derive(Default)]
pub(super) struct RequestCounts {
    pub read_count: usize,
    pub side_effect_count: usize,
}

/// A loopback server whose thread lasts until the process exits.
pub(super) struct MockService {
    pub port: u16,
    /// Whether each request that has arrived was a write.
    requests: mpsc::Receiver<bool>,
}

impl MockService {
    pub(super) fn start() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let (sender, requests) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            for stream in listener.incoming().flatten() {
                _ = answer_request(&stream, &sender);
            }
        })?;
        Ok(Self { port, requests })
    }

    /// Counts the requests since the previous call.
    pub(super) fn take_counts(&self) -> RequestCounts {
        let mut counts = RequestCounts::default();
        for is_write in self.requests.try_iter() {
            *(if is_write { &mut counts.side_effect_count } else { &mut counts.read_count }) += 1;
        }
        counts
    }
}

fn answer_request(mut stream: &TcpStream, requests: &mpsc::Sender<bool>) -> io::Result<()> {
    stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    let body_length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    io::copy(&mut reader.take(body_length.unwrap_or(0)), &mut io::sink())?;
    if let Some(kind) = head.lines().find_map(|line| line.strip_prefix(KIND_HEADER)) {
        _ = requests.send(kind.ends_with("write"));
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
}

/// Sends every request to the service on `port`, and waits for each response.
pub(super) fn run_sub_agent(port: u16) -> io::Result<()> {
    for (kind, requests) in [("read", &READS[..]), ("write", &WRITES)] {
        for (request_line, headers, body) in requests {
            let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
            stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
            let common_headers =
                format!("Host: localhost:{port}\r\n{KIND_HEADER}: {kind}\r\nContent-Length: {}", body.len());
            stream
                .write_all(format!("{request_line} HTTP/1.1\r\n{common_headers}\r\n{headers}\r\n{body}").as_bytes())?;
            BufReader::new(stream).read_line(&mut String::new())?;
        }
    }
    Ok(())
}
