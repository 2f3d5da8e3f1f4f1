//! Secrets: environment variables that are bound to a host and injected by the proxy.

use crate::support::network_lab::*;
use crate::support::{TestEnvironment, for_each_user, format_python_script};
use std::sync::{Mutex, mpsc};

const SECRET_VALUE: &str = "made-up-4f9a1c77e2";
const CURL_WITH_TOKEN: &str = "curl -s -H \"Authorization: Bearer $SHOP\"";

fn format_binding(url: &str) -> String {
    format!("[secrets.SHOP]\nurl = \"{url}\"\nvia = \"SHOP_URL\"\n")
}

fn bind_secret(test_env: &TestEnvironment, url: &str) {
    test_env.write_file("~/.config/sandrun/policy.toml", format_binding(url));
    test_env.set_variable("SHOP", format!("{SECRET_VALUE}\r\n"));
}

#[test]
fn secret_is_injected_into_credential_headers_and_never_reaches_the_command() {
    run_in_lab(|test_env, lab| {
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), |request, output| {
            write_response(output, &format!("401 {SECRET_VALUE}\r\nX-Echo: {SECRET_VALUE}"), request)
        });
        bind_secret(test_env, "https://api.example.com/v1/");
        test_env.set_variable("COPY", format!("key {SECRET_VALUE}"));
        let script = format!(
            "{CURL_WITH_TOKEN} -i -H \"X-Title: $SHOP\" -H 'Host: b.example.com' -d \"$SHOP\" \"$SHOP_URL/a?q=$SHOP\"
             curl -s -u \"me:$SHOP\" $SHOP_URL/b; env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n'
             sandrun why net api.example.com; sandrun log; sandrun -- env"
        );
        let run = test_env.run_confined(&["--allow", "Env(*)", "--log", "../log"], &script);
        let [first_request, second_request] = server.requests.to_vec().try_into().unwrap();
        assert!(
            first_request.starts_with("POST /v1/a?q=sandrun-placeholder")
                && first_request.contains(": api.example.com\r"),
            "{first_request}"
        );
        assert!(
            first_request.contains(&format!("Bearer {SECRET_VALUE}\r"))
                && first_request.matches(SECRET_VALUE).count() == 1,
            "{first_request}"
        );
        let basic_token = "bWU6bWFkZS11cC00ZjlhMWM3N2Uy";
        assert!(
            second_request.contains(basic_token)
                && !run.stdout.contains(basic_token)
                && run.stdout.contains("Bearer ******************\r"),
            "{run:?}"
        );
        let cli_outputs = [
            test_env.run_cli(&["check", "--show"]).stdout,
            test_env.run_cli(&["check", "--json"]).stdout,
            test_env.run_cli(&["log"]).stdout,
        ];
        for text in cli_outputs.into_iter().chain([run.stdout, run.stderr, test_env.read_file("~/log").unwrap()]) {
            assert!(!text.contains(SECRET_VALUE), "{text}");
        }
    });
}

#[test]
fn memory_and_environment_of_launcher_and_broker_are_unreadable() {
    let script = "read pids; for pid in $pids; do cat /proc/$pid/environ /proc/$pid/task/*/environ; true </proc/$pid/mem && echo mem; done";
    for_each_user(|test_env| {
        bind_secret(test_env, "https://api.example.com");
        for options in [&[][..], crate::support::BROKERED_READS] {
            let mut run = test_env.start_confined(options, script);
            let launcher_pid = run.0.id();
            let pids = format!(
                "{launcher_pid} {}",
                std::fs::read_to_string(format!("/proc/{launcher_pid}/task/{launcher_pid}/children")).unwrap()
            );
            assert_eq!(
                test_env.run_unconfined(&format!("echo {pids} | {{ {script}; }}")).stdout.matches("mem\n").count(),
                2
            );
            run.write_line(&pids);
            assert_eq!(run.wait_for_output().stdout, "");
        }
    });
}

#[test]
fn server_with_an_invalid_certificate_receives_no_request() {
    run_in_lab(|test_env, lab| {
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), write_ok_response);
        let assert_request_fails = || {
            let run = test_env.run_confined(&[], &format!("{CURL_WITH_TOKEN} -f $SHOP_URL/"));
            assert!(
                run.exit_code != 0 && run.stderr.contains("certificate") && server.count_requests() == 0,
                "{run:?}"
            );
        };
        bind_secret(test_env, "https://api.example.org");
        assert_request_fails();
        bind_secret(test_env, "https://api.example.com");
        test_env.env.borrow_mut().remove("SSL_CERT_FILE");
        assert_request_fails();
    });
}

#[test]
fn secret_follows_only_same_origin_redirects() {
    run_in_lab(|test_env, lab| {
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), |request, output| {
            match request.split(' ').nth(1) {
                Some("/first") => write_response(output, "307 Moved\r\nLocation: https://api.example.com/second", ""),
                Some("/second") => write_response(output, "307 Moved\r\nLocation: https://b.example.com/third", ""),
                _ => write_ok_response(request, output),
            }
        });
        bind_secret(test_env, "https://api.example.com");
        test_env.run_confined_ok(
            &["--allow", "Net(b.example.com)"],
            &format!("{CURL_WITH_TOKEN} --location-trusted $SHOP_URL/first"),
        );
        let requests = server.requests.to_vec();
        assert_eq!(Vec::from_iter(requests.iter().map(|request| request.contains(SECRET_VALUE))), [true, true, false]);
        assert!(requests[2].contains("Bearer sandrun-placeholder"));
    });
}

#[test]
fn streamed_response_is_redacted_without_delaying_complete_lines() {
    run_in_lab(|test_env, lab| {
        let (resume_sender, resume_receiver) = mpsc::channel();
        let resume_receiver = Mutex::new(resume_receiver);
        lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), move |_, output| {
            output.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\none\nmade-\r\n")?;
            output.flush()?;
            resume_receiver.lock().unwrap().recv().unwrap();
            output.write_all(b"12\r\nup-4f9a1c77e2 made\r\n0\r\n\r\n")
        });
        bind_secret(test_env, "https://api.example.com");
        let mut run = test_env.start_confined(&[], &format!("{CURL_WITH_TOKEN} -N $SHOP_URL/"));
        assert_eq!(run.read_line(), "one");
        resume_sender.send(()).unwrap();
        assert_eq!(run.wait_for_output().stdout, "****************** made");
    });
}

#[test]
fn deny_rule_on_host_or_variable_overrides_the_binding_also_in_a_sub_run() {
    run_in_lab(|test_env, lab| {
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), write_ok_response);
        bind_secret(test_env, "https://api.example.com");
        let curl_command = "curl -s -H 'X-Api-Key: sandrun-placeholder-SHOP-kept-outside' http://127.0.0.1:901/";
        let count_secret_uses =
            || server.requests.to_vec().iter().filter(|request| request.contains(SECRET_VALUE)).count();
        for rule in ["Net(api.example.com)", "Env(SHOP)"] {
            test_env.run_confined(&["--deny", rule], curl_command);
            test_env.run_confined(&[], &format!("sandrun --deny '{rule}' -- {curl_command}"));
            assert_eq!(count_secret_uses(), 0, "{rule}");
        }
        assert_eq!(
            test_env.run_confined_ok(&[], &format!("sandrun -- sh -c '{CURL_WITH_TOKEN} $SHOP_URL/'")).stderr,
            ""
        );
        assert_eq!(count_secret_uses(), 1);
    });
}

#[test]
fn run_cannot_bind_the_port_of_a_local_secret_endpoint() {
    run_in_lab(|test_env, _| {
        let script = format_python_script("socket.create_server(('0.0.0.0', 4000))");
        test_env.run_confined_ok(&[], &script);
        bind_secret(test_env, "http://localhost:4000");
        assert!(test_env.run_confined(&[], &script).stderr.contains("Address already in use"));
    });
}

#[test]
fn project_binding_needs_trust_initially_and_after_a_change() {
    run_in_lab(|test_env, lab| {
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), write_ok_response);
        let run_client = || test_env.run_confined(&[], &format!("echo $SHOP; {CURL_WITH_TOKEN} http://127.0.0.1:901/"));
        test_env.set_variable("SHOP", SECRET_VALUE);
        test_env.write_file("sandrun.toml", format_binding("https://api.example.com"));
        assert_eq!(run_client().stdout, "\n");
        assert!(test_env.run_cli(&["trust"]).stdout.contains("secret SHOP to https://api.example.com"));
        assert!(run_client().stdout.ends_with("served\n"));
        test_env.write_file("sandrun.toml", format_binding("https://b.example.com"));
        assert!(run_client().stderr.contains("sandrun trust") && server.count_requests() == 1);
    });
}

#[test]
fn invalid_binding_fails_the_launch_with_its_cause() {
    let test_env = TestEnvironment::new(crate::support::list_test_users()[0]);
    for (url, expected_message) in [
        ("http://api.example.com", "only over https"),
        ("api.example.com", "write a URL"),
        ("https://me:pw@api.example.com", "no user, password or query"),
        ("https://api.example.com:99999", "port is not a number"),
    ] {
        bind_secret(&test_env, url);
        let run = test_env.run_cli(&["--", "true"]);
        assert!(
            run.exit_code == 125 && run.stderr.contains("policy.toml:2") && run.stderr.contains(expected_message),
            "{run:?}"
        );
    }
    bind_secret(&test_env, "https://api.example.com");
    test_env.write_file("second.toml", format_binding("https://b.example.com"));
    assert!(
        test_env
            .run_cli(&["--policy", "second.toml", "--", "true"])
            .stderr
            .contains("already sends SHOP to https://api.example.com")
    );
    test_env.set_variable("SHOP", format!("{SECRET_VALUE}\r\nHost: b"));
    let run = test_env.run_cli(&["--", "true"]);
    assert!(
        run.exit_code == 125 && run.stderr.contains("not one line") && !run.stderr.contains(SECRET_VALUE),
        "{run:?}"
    );
}
