//! `Net` rules, through the proxy and without it.

use crate::support::network_lab::*;
use crate::support::{TestEnvironment, format_python_script, wait_until};
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};

/// curl's options for the HTTP proxy, SOCKS5 by host name, SOCKS5 by address, and a direct connection.
const CURL_PROXY_OPTIONS: [&str; 4] = ["", "-x socks5h://127.0.0.1:900", "-x socks5://127.0.0.1:900", "--noproxy '*'"];

/// Fetches `url` with each of `CURL_PROXY_OPTIONS`. Returns the number of successes, and stderr.
fn fetch_by_each_method(test_env: &TestEnvironment, options: &[&str], url: &str) -> (usize, String) {
    let run = test_env.run_confined(
        options,
        &CURL_PROXY_OPTIONS.map(|proxy_option| format!("curl -sf {proxy_option} {url}\n")).concat(),
    );
    (run.stdout.matches("served").count(), run.stderr)
}

fn start_web_servers(lab: &NetworkLab) -> [HttpServer; 2] {
    [
        start_http_server(&format!("{PUBLIC_ADDRESS}:80"), write_ok_response),
        lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), write_ok_response),
    ]
}

#[test]
fn allowed_host_is_reachable_by_each_method_and_denied_hosts_are_not_resolved() {
    run_in_lab(|test_env, lab| {
        let [http_server, https_server] = start_web_servers(lab);
        let rules = ["--allow", "Net(*.example.com)", "--deny", "Net(admin.example.com)"];
        for url in ["http://api.example.com/", "https://API.example.com/"] {
            assert_eq!(fetch_by_each_method(test_env, &rules, url), (4, String::new()));
        }
        let (success_count, stderr) = fetch_by_each_method(test_env, &rules, "https://admin.example.com/");
        assert!(
            success_count == 0 && stderr.contains("denied net admin.example.com:443 (curl): Net(admin.example.com)"),
            "{stderr}"
        );
        let (success_count, stderr) = fetch_by_each_method(test_env, &rules, "http://other.example.org/");
        assert!(success_count == 0 && stderr.contains("Net(other.example.org:80) would"), "{stderr}");
        assert_eq!(fetch_by_each_method(test_env, &rules, &format!("http://{PUBLIC_ADDRESS}/")).0, 0);
        assert_eq!([http_server.count_requests(), https_server.count_requests()], [4, 4]);
        assert!(
            lab.dns_queries.to_vec().iter().all(|name| name.starts_with("api.example.com")),
            "{:?}",
            lab.dns_queries.to_vec()
        );
        assert_eq!(test_env.run_setup("curl -sf http://other.example.org/"), "served\n");
    });
}

#[test]
fn denial_without_a_rule_suggests_the_allow_rule() {
    run_in_lab(|test_env, lab| {
        let run = test_env.run_confined(&[], "curl -sS https://api.example.com:8443/");
        assert!(run.stderr.contains("no rule allows it; Net(api.example.com:8443) would"), "{run:?}");
        assert!(lab.dns_queries.to_vec().is_empty());
    });
}

#[test]
fn host_rules_apply_under_a_container_filter_to_ipv6_sockets_and_without_proxy_variables() {
    run_in_lab(|test_env, lab| {
        let _servers = start_web_servers(lab);
        let mapped_address_script = "s = socket.socket(socket.AF_INET6)
s.connect(('::ffff:' + socket.gethostbyname('api.example.com'), 80))
s.send(b'GET / HTTP/1.1\\r\\n\\r\\n'); print(s.recv(99).decode())";
        let script = format!(
            "curl -sf http://api.example.com; env -i curl -sf http://api.example.com\n{}",
            format_python_script(mapped_address_script)
        );
        for launcher in [test_env.build_command(&test_env.binary), test_env.build_container_command()] {
            let run =
                test_env.start_confined_with(launcher, &["--allow", "Net(api.example.com)"], &script).wait_for_output();
            assert_eq!((run.stdout.matches("served").count(), &*run.stderr), (3, ""), "{run:?}");
        }
    });
}

#[test]
fn port_and_cidr_patterns_match_exactly() {
    run_in_lab(|test_env, _| {
        let _servers =
            [8080, 8081].map(|port| start_http_server(&format!("{PUBLIC_ADDRESS}:{port}"), write_ok_response));
        let count_successes = |rule, url: &str| fetch_by_each_method(test_env, &["--allow", rule], url).0;
        assert_eq!(count_successes("Net(a.example.com)", "http://a.example.com:8080/"), 0);
        assert_eq!(count_successes("Net(a.example.com:8080)", "http://a.example.com:8080/"), 4);
        assert_eq!(count_successes("Net(a.example.com:8080)", "http://a.example.com:8081/"), 0);
        assert_eq!(count_successes("Net(203.0.113.0/28:*)", &format!("http://{PUBLIC_ADDRESS}:8081/")), 4);
        assert_eq!(count_successes("Net(203.0.113.0/29:*)", &format!("http://{PUBLIC_ADDRESS}:8081/")), 0);
        let rules = ["--allow", "Net(a.example.com:*)", "--deny", "Net(203.0.113.0/24)"];
        assert_eq!(fetch_by_each_method(test_env, &rules, "http://a.example.com:8080/").0, 0);
    });
}

#[test]
fn host_that_resolves_to_an_internal_address_needs_an_address_rule() {
    run_in_lab(|test_env, _| {
        for (name, address, rule) in
            [("private", PRIVATE_ADDRESS, "Net(10.9.0.0/24)"), ("loop", "127.0.0.1", "Net(localhost)")]
        {
            let server = start_http_server(&format!("{address}:80"), write_ok_response);
            let url = format!("http://{name}.example.com/");
            for wildcard_rule in ["Net(*.example.com)", "Net(*)"] {
                let (success_count, stderr) = fetch_by_each_method(test_env, &["--allow", wildcard_rule], &url);
                assert!(
                    success_count == 0
                        && server.count_requests() == 0
                        && stderr.contains(&format!("Net({address}:80) would")),
                    "{stderr}"
                );
            }
            assert_eq!(fetch_by_each_method(test_env, &["--allow", "Net(*.example.com)", "--allow", rule], &url).0, 4);
        }
        for rule in ["Net(localhost)", "Net(127.0.0.1)"] {
            assert_eq!(
                test_env.run_confined_ok(&["--allow", rule], "no_proxy= NO_PROXY= curl -sf http://localhost/").stdout,
                "served\n"
            );
        }
    });
}

#[test]
fn mismatched_sni_is_denied_and_mismatched_host_header_is_replaced() {
    run_in_lab(|test_env, lab| {
        let [http_server, https_server] = start_web_servers(lab);
        let rules = ["--allow", "Net(api.example.com)"];
        let url = "--connect-to ::api.example.com: https://b.example.com/";
        assert_eq!(test_env.run_setup(&format!("curl -sf {url}")), "served\n");
        let (success_count, stderr) = fetch_by_each_method(test_env, &rules, url);
        assert!(
            success_count == 0
                && https_server.count_requests() == 1
                && stderr.contains("TLS server name is for b.example.com"),
            "{stderr}"
        );
        // The ClientHello is split into two TLS records, and the delays split those into three TCP segments.
        let split_hello_script = "import ssl, time
def send_client_hello(name):
    out = ssl.MemoryBIO()
    try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError: body = out.read()[5:]
    s = socket.create_connection(('api.example.com', 443))
    data = b''.join(b'\\x16\\3\\1' + len(part).to_bytes(2, 'big') + part for part in (body[:60], body[60:]))
    for segment in data[:1], data[1:70], data[70:]: s.send(segment); time.sleep(0.02)
    try: return s.recv(1) == b'\\x16'
    except ConnectionError: return False
print(send_client_hello('api.example.com'), send_client_hello('b.example.com'))";
        assert_eq!(test_env.run_confined_ok(&rules, &format_python_script(split_hello_script)).stdout, "True False\n");
        test_env.run_confined_ok(&rules, "curl -sf -H 'Host: b.example.com' http://api.example.com/");
        assert!(!http_server.requests.to_vec()[0].contains("b.example.com"));
    });
}

#[test]
fn approval_is_requested_once_per_connection() {
    run_in_lab(|test_env, lab| {
        let [_, https_server] = start_web_servers(lab);
        let count_successes = |approver| {
            fetch_by_each_method(test_env, &["--ask", "Net(*)", "--approver", approver], "https://api.example.com/").0
        };
        assert_eq!((count_successes("false"), https_server.count_requests()), (0, 0));
        assert_eq!(count_successes("cat >> ~/asks"), 4);
        let asks = test_env.read_file("~/asks").unwrap();
        assert_eq!(
            (asks.matches("\"target\"").count(), asks.matches("\"api.example.com:443\"").count()),
            (4, 4),
            "{asks}"
        );
    });
}

#[test]
fn sub_run_connections_are_checked_against_both_policies() {
    run_in_lab(|test_env, lab| {
        let [http_server, _] = start_web_servers(lab);
        let sub_run_command = "sandrun --deny 'Net(b.example.com)' --allow 'Net(c.example.org)' -- curl -sf";
        let script = ["a.example.com", "b.example.com", "c.example.org"]
            .map(|host| format!("{sub_run_command} http://{host}/; {sub_run_command} --noproxy '*' http://{host}/\n"));
        let run = test_env.run_confined(&["--allow", "Net(*.example.com)"], &script.concat());
        assert!(
            http_server.count_requests() == 2
                && http_server.requests.to_vec().iter().all(|request| request.contains("a.example.com")),
            "{run:?}"
        );
    });
}

#[test]
fn proxy_rejects_outside_clients_and_its_port_is_redirected_on_one_address_only() {
    run_in_lab(|test_env, lab| {
        let [http_server, _] = start_web_servers(lab);
        let other_server = start_http_server("127.0.0.2:900", write_ok_response);
        let script = "curl -sf http://a.example.com/; read _; curl -sf http://a.example.com/; curl -sf --noproxy '*' 127.0.0.2:900";
        let mut run = test_env.start_confined(&["--allow", "Net(a.example.com)"], script);
        assert_eq!(run.read_line(), "served");
        // The namespace contains only the sockets of this test and its run. State 0A is LISTEN.
        let tcp_table = std::fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        let listening =
            tcp_table.lines().filter(|line| line.contains(" 0A ")).filter_map(|line| line.split_once(": 0100007F:"));
        let ports: Vec<_> = listening.map(|(_, rest)| u16::from_str_radix(&rest[..4], 16).unwrap()).collect();
        assert_eq!(ports.len(), 1, "{tcp_table}");
        let mut outside_client = TcpStream::connect(("127.0.0.1", ports[0])).unwrap();
        outside_client.write_all(b"GET http://a.example.com/ HTTP/1.1\r\n\r\n").unwrap();
        assert!(TcpStream::connect("127.0.0.1:900").is_err());
        run.write_line("");
        assert_eq!(run.wait_for_output().stdout, "served\n");
        assert_eq!(
            (outside_client.read(&mut [0]).unwrap_or(0), http_server.count_requests(), other_server.count_requests()),
            (0, 2, 0)
        );
    });
}

#[test]
fn no_udp_datagram_leaves_the_run() {
    run_in_lab(|test_env, lab| {
        let socket = UdpSocket::bind("127.0.0.1:5353").unwrap();
        socket.set_nonblocking(true).unwrap();
        let script = format_python_script(
            "query = b'\\0\\1\\1\\0\\0\\1' + bytes(6) + b'\\4leak\\7example\\3com\\0\\0\\1\\0\\1'
for target in ('127.0.0.1', 5353), ('127.0.0.1', 53):
    for send_query in lambda s: s.sendto(query, target), lambda s: s.sendmsg([query], [], 0, target), lambda s: (s.connect(target), s.send(query), s.sendto(query, ('127.0.0.1', 5353))):
        try: send_query(socket.socket(type=socket.SOCK_DGRAM))
        except OSError: pass",
        );
        test_env.run_confined_ok(&["--allow", "Net(*.example.com)", "--allow", "Net(localhost:*)"], &script);
        assert!(socket.recv(&mut [0; 99]).is_err() && lab.dns_queries.to_vec().is_empty());
        test_env.run_setup(&script);
        wait_until("the unconfined datagrams", || socket.recv(&mut [0; 99]).ok().zip(lab.dns_queries.to_vec().pop()));
    });
}

#[test]
fn proxy_rejects_malformed_and_oversized_requests_and_keeps_serving() {
    run_in_lab(|test_env, lab| {
        let [http_server, _] = start_web_servers(lab);
        let source = r#"def send_request(*messages):
    s = socket.create_connection(('127.0.0.1', 900))
    try:
        for message in messages: s.sendall(message); response = s.recv(999)
    except ConnectionError: return b'reset'
    return response
for line in b'\0\xff junk', b'GET / HTTP/1.1', b'CONNECT 0x7f000001:80 HTTP/1.1', b'CONNECT a.example.com:0 HTTP/1.1', b'GET ftp://a.example.com/ HTTP/1.1', b'TRACE http://a.example.com/ HTTP/1.1':
    assert send_request(line + b'\r\n\r\n').startswith(b'HTTP/1.1 400'), line
assert send_request(b'GET http://a.example.com/ HTTP/1.1\r\nX: ' + b'x' * 200_000)[:12] in (b'HTTP/1.1 431', b'reset')
assert send_request(b'\5\1\2') == b'\5\xff'
assert send_request(b'\5\1\0', b'\5\3\0\1' + bytes(6))[1] == 7
assert send_request(b'\5\1\0', b'\5\1\0\3\4\x1b[2J\0\x50')[1] == 8
assert send_request(b'CONNECT a.example.com:443 HTTP/1.1\r\n\r\n', b'\x16\3\1\x40\0\1\xff\xff\xff' + bytes(90_000)) in (b'', b'reset')
assert send_request(b'GET http://a.example.com:81/ HTTP/1.1\r\n\r\n').startswith(b'HTTP/1.1 502')
assert send_request(b'GET http://a.example.com/ HTTP/1.1\r\n\r\n').startswith(b'HTTP/1.1 200')"#;
        test_env.run_confined_ok(&["--allow", "Net(a.example.com:*)"], &format_python_script(source));
        assert_eq!(http_server.count_requests(), 1);
    });
}

#[test]
#[ignore = "slow: waits for the proxy's 30-second header timeout"]
fn incomplete_request_times_out() {
    let source = "waiting = [socket.create_connection(('127.0.0.1', 900), timeout=50) for _ in range(3)]
for s, start in zip(waiting, (b'', b'GET http://', b'\\5\\1')): s.send(start)
for s in waiting: assert s.recv(99)[:12] in (b'', b'HTTP/1.1 408')";
    run_in_lab_as(0, |test_env, _| _ = test_env.run_confined_ok(&[], &format_python_script(source)));
}

fn echo_stream(stream: TcpStream) -> io::Result<()> {
    io::copy(&mut &stream, &mut &stream).and(stream.shutdown(Shutdown::Write))
}

#[test]
fn tunnel_relays_bytes_unchanged_and_drains_after_exit() {
    run_in_lab(|test_env, _| {
        let upload_lengths = RequestLog::default();
        let server_log = upload_lengths.clone();
        start_tcp_server(&format!("{PUBLIC_ADDRESS}:7"), echo_stream);
        start_tcp_server(&format!("{PUBLIC_ADDRESS}:9"), move |mut stream| {
            io::copy(&mut stream, &mut io::sink()).map(|byte_count| server_log.add_entry(byte_count.to_string()))
        });
        let source = "import threading
data, s = b'x' + os.urandom(20_000_000), socket.create_connection(('a.example.com', 7))
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
assert s.makefile('rb').read() == data
socket.create_connection(('a.example.com', 9)).sendall(data[:2_000_000]); os._exit(0)";
        test_env.run_confined_ok(&["--allow", "Net(a.example.com:*)"], &format_python_script(source));
        assert_eq!(wait_until("the upload", || upload_lengths.to_vec().pop()), "2000000");
    });
}

#[test]
fn runtime_deny_rule_resets_open_tunnels() {
    run_in_lab(|test_env, _| {
        start_tcp_server(&format!("{PUBLIC_ADDRESS}:80"), echo_stream);
        let source =
            "s = socket.create_connection(('a.example.com', 80)); s.send(b'x'); print(s.recv(1).decode(), flush=True)
try: s.recv(1)
except ConnectionResetError: print('reset')";
        let mut run = test_env.start_confined(&["--allow", "Net(a.example.com)"], &format_python_script(source));
        assert_eq!(run.read_line(), "x");
        assert_eq!(
            test_env
                .run_cli(&["forbid", test_env.run_cli_json(&["ps"])[0]["id"].as_str().unwrap(), "Net(*.example.com)"])
                .exit_code,
            0
        );
        assert_eq!(run.wait_for_output().stdout, "reset\n");
    });
}

/// Connects `client` to `port` on the public address, as an upstream proxy does.
fn relay_to_public_port(client: TcpStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect((PUBLIC_ADDRESS, port))?;
    std::thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server).and(server.shutdown(Shutdown::Write)));
        io::copy(&mut &server, &mut &client).map(drop)
    })
}

#[test]
fn upstream_http_proxy_is_used_without_exposing_its_credentials() {
    run_in_lab(|test_env, lab| {
        let [http_server, https_server] = start_web_servers(lab);
        let requests = RequestLog::default();
        let server_log = requests.clone();
        let port = start_tcp_server("127.0.0.1:0", move |mut stream| {
            let request = read_request(&mut BufReader::new(&stream))?;
            server_log.add_entry(request.clone());
            match request.starts_with("CONNECT") {
                true => stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").and_then(|()| relay_to_public_port(stream, 443)),
                false => write_response(&mut stream, "200 OK", request),
            }
        });
        for name in ["http_proxy", "HTTPS_PROXY"] {
            test_env.set_variable(name, format!("http://me:hunter%402@127.0.0.1:{port}"));
        }
        test_env.set_variable("NO_PROXY", "direct.example.com");
        let rules = ["--allow", "Net(*.example.com)"];
        let token = "bWU6aHVudGVyQDI=";
        assert_eq!(fetch_by_each_method(test_env, &rules, "https://a.example.com/").0, 4);
        assert_eq!(fetch_by_each_method(test_env, &rules, "https://private.example.com/").0, 0);
        let run = test_env
            .run_confined_ok(&rules, "curl -sf http://a.example.com/x; curl -sf http://direct.example.com/; env");
        assert!(
            run.stdout.starts_with("GET http://a.example.com:80/x")
                && !run.stdout.contains("hunter")
                && !run.stdout.contains(token),
            "{run:?}"
        );
        assert_eq!((requests.to_vec().len(), http_server.count_requests(), https_server.count_requests()), (5, 1, 4));
        assert!(requests.to_vec().iter().all(|request| request.contains(token) && request.contains("a.example.com")));
    });
}

#[test]
fn upstream_https_proxy_needs_a_valid_certificate() {
    run_in_lab(|test_env, lab| {
        // This mock proxy also acts as the origin server of its tunnels.
        let proxy = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:3128"), |request, output| {
            match request.starts_with("CONNECT") {
                true => output.write_all(b"HTTP/1.1 200 OK\r\n\r\n"),
                false => write_response(output, "200 OK", ".".repeat(300_000) + "served"),
            }
        });
        let rule = ["--allow", "Net(a.example.com:8080)"];
        let url = "http://a.example.com:8080/";
        test_env.set_variable("ALL_PROXY", "https://me:pw@proxy.example.org:3128");
        assert_eq!((fetch_by_each_method(test_env, &rule, url).0, proxy.count_requests()), (0, 0));
        test_env.set_variable("ALL_PROXY", "https://me:pw@proxy.example.com:3128");
        assert_eq!(fetch_by_each_method(test_env, &rule, url), (4, String::new()));
        assert_eq!(proxy.requests.to_vec().iter().filter(|request| request.contains("Basic bWU6cHc=")).count(), 4);
    });
}

#[test]
fn upstream_socks_proxy_is_used_and_an_invalid_one_is_not_bypassed() {
    run_in_lab(|test_env, lab| {
        let [_, https_server] = start_web_servers(lab);
        let port = start_tcp_server("127.0.0.1:0", |mut stream| {
            let exchanges: [(&[u8], &[u8]); 3] = [
                (b"\x05\x02\0\x02", b"\x05\x02"),
                (b"\x01\x02me\x02pw", b"\x01\0"),
                (b"\x05\x01\0\x03\x0ea.example.test\x01\xbb", b"\x05\0\0\x01\0\0\0\0\0\0"),
            ];
            for (expected, reply) in exchanges {
                let mut received = expected.to_vec();
                stream.read_exact(&mut received)?;
                assert_eq!(received, expected);
                stream.write_all(reply)?;
            }
            relay_to_public_port(stream, 443)
        });
        test_env.set_variable("ALL_PROXY", format!("socks5h://me:pw@127.0.0.1:{port}"));
        // The lab's DNS server cannot resolve `a.example.test`; only the upstream proxy can.
        assert_eq!(fetch_by_each_method(test_env, &["--allow", "Net(*)"], "-k https://a.example.test/").0, 4);
        test_env.set_variable("ALL_PROXY", "ftp://me:pw@127.0.0.1");
        let (success_count, stderr) = fetch_by_each_method(test_env, &["--allow", "Net(*)"], "https://a.example.com/");
        assert!(
            success_count == 0
                && https_server.count_requests() == 4
                && stderr.contains("all_proxy: an upstream proxy must be"),
            "{stderr}"
        );
    });
}
