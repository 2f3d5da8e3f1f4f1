//! Real clients connect to an allowed host, with and without the proxy variables, and through TLS termination.

use crate::support::network_lab::*;
use crate::support::{TestEnvironment, wait_until};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;

const UNSET_PROXY_VARIABLES: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY";
const ALLOW_OPTIONS: [&str; 2] = ["--allow", "Net(files.example.com)"];

/// Serves `~/site`, which `setup` populates, and asserts that `script` prints `served` only with a rule for the host.
fn assert_client_fetches(program: &str, setup: &str, script: &str) {
    run_in_lab_as(0, |test_env: &TestEnvironment, lab| {
        inherit_toolchains(test_env);
        if !has_program(test_env, program) {
            return;
        }
        test_env.write_file("~/site/index.html", "served\n");
        test_env.run_setup(&format!("cd ~/site\n{setup}"));
        let document_root = test_env.resolve_path("~/site");
        let server = lab.start_https_server(&format!("{PUBLIC_ADDRESS}:443"), move |request, output| {
            let path = request.split([' ', '?']).nth(1).unwrap();
            match std::fs::read(document_root.join(&path[1..]))
                .or_else(|_| std::fs::read(document_root.join(&path[1..]).join("index.html")))
            {
                Ok(bytes) => write_response(output, "200 OK\r\nContent-Type: text/html", bytes),
                Err(_) => write_response(output, "404 Not Found", ""),
            }
        });
        let run = test_env.run_confined(&[], &format!("mkdir denied; cd denied\n{script}"));
        assert!(server.count_requests() == 0 && run.stderr.contains("Net(files.example.com:443) would"), "{run:?}");
        for (directory, preamble, options) in [
            ("proxied", "", ALLOW_OPTIONS),
            ("direct", UNSET_PROXY_VARIABLES, ALLOW_OPTIONS),
            ("terminated", "", ["--allow", "Http(READ files.example.com/**)"]),
        ] {
            let previous_count = server.count_requests();
            let run =
                test_env.run_confined_ok(&options, &format!("mkdir {directory}; cd {directory}; {preamble}\n{script}"));
            assert!(
                run.stdout.contains("served")
                    && server.count_requests() > previous_count
                    && !run.stderr.contains("denied net"),
                "{run:?}"
            );
        }
    });
}

#[test]
fn git_clones_over_https() {
    let setup = "git init -q; git add .; git commit -qm first; git update-server-info";
    assert_client_fetches("git", setup, "git clone -q https://files.example.com/.git copy; cat copy/index.html");
}

#[test]
fn git_over_ssh_exchanges_version_banners() {
    run_in_lab(|test_env, _| {
        if !has_program(test_env, "ssh") {
            return;
        }
        let client_banners = RequestLog::default();
        let server_log = client_banners.clone();
        start_tcp_server(&format!("{PUBLIC_ADDRESS}:22"), move |mut stream| {
            stream.write_all(b"SSH-2.0-lab\r\n")?;
            let mut line = String::new();
            BufReader::new(stream).read_line(&mut line).map(|_| server_log.add_entry(line))
        });
        let script = "GIT_SSH_COMMAND='ssh -v -F none' git ls-remote git@files.example.com:repository";
        assert!(test_env.run_confined(&ALLOW_OPTIONS, script).stderr.contains("Net(files.example.com:22) would"));
        let run = test_env.run_confined(&["--allow", "Net(files.example.com:22)"], script);
        assert!(run.stderr.contains("remote software version lab"), "{run:?}");
        assert!(
            wait_until("the client's version banner", || client_banners.to_vec().pop()).starts_with("SSH-2.0-OpenSSH")
        );
    });
}

#[test]
#[ignore = "slow: needs OpenSSH's server, which no script installs, because installing it starts it"]
fn git_clones_and_pushes_over_ssh() {
    run_in_lab_as(0, |test_env, _| {
        if !has_program(test_env, "/usr/sbin/sshd") {
            return;
        }
        test_env.commit_all();
        test_env.run_setup(
            "git clone -q --bare . ~/served.git; for key in ~/host key; do ssh-keygen -qt ed25519 -N '' -f $key; done",
        );
        run_as_root("mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd");
        let home = test_env.home.display().to_string();
        let authorized_keys = test_env.resolve_path("key.pub").display().to_string();
        let config = format!(
            "HostKey {home}/host\nAuthorizedKeysFile {authorized_keys}\nStrictModes no\nPermitUserRC no\nSetEnv HOME={home}"
        );
        test_env.write_file("~/sshd_config", config);
        let remote_url = format!("root@files.example.com:{home}/served.git");
        start_tcp_server(&format!("{PUBLIC_ADDRESS}:22"), move |stream| {
            let mut server = std::process::Command::new("/usr/sbin/sshd");
            server.args(["-i", "-f", &format!("{home}/sshd_config")]).env_clear();
            server.stdin(OwnedFd::from(stream.try_clone()?)).stdout(OwnedFd::from(stream)).status().map(drop)
        });
        let script = format!(
            "export GIT_SSH_COMMAND=\"ssh -F none -i $PWD/key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null\"
             git clone -q {remote_url} copy; cd copy; git commit -q --allow-empty -m pushed; git push -q"
        );
        test_env.run_confined_ok(&["--allow", "Net(files.example.com:22)"], &script);
        assert_eq!(test_env.run_setup("git -C ~/served.git log -1 --format=%s"), "pushed\n");
    });
}

#[test]
fn python_fetches_over_https() {
    let source = "from urllib.request import urlopen; print(urlopen('https://files.example.com/').read())";
    assert_client_fetches("python3", "", &format!("python3 -B -c \"{source}\""));
}

#[test]
fn node_fetches_over_https() {
    assert_client_fetches(
        "node",
        "",
        "node -e 'fetch(\"https://files.example.com/\").then(response => response.text()).then(console.log)'",
    );
}

#[test]
#[ignore = "slow: runs npm"]
fn npm_installs_a_package() {
    let setup = r#"mkdir package; echo '{"name":"sample","version":"1.0.0"}' >package/package.json; cp index.html package; tar czf sample.tgz package
echo '{"name":"sample","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"sample","version":"1.0.0","dist":{"tarball":"https://files.example.com/sample.tgz"}}}}' >sample"#;
    // The machine's npmrc can name a `cafile`, which replaces `NODE_EXTRA_CA_CERTS`.
    let options = "--registry https://files.example.com --cache cache --cafile ${npm_config_cafile:-$SSL_CERT_FILE} --fetch-retries 0";
    assert_client_fetches(
        "npm",
        setup,
        &format!("echo {{}} >package.json; npm install {options} sample; cat node_modules/sample/index.html"),
    );
}

#[test]
#[ignore = "slow: runs pip"]
fn pip_installs_a_wheel() {
    let setup = r#"mkdir sample sample-1.dist-info; cp index.html sample.txt; touch sample-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: sample\nVersion: 1\n' >sample-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >sample-1.dist-info/WHEEL
python3 -m zipfile -c sample-1-py3-none-any.whl sample.txt sample-1.dist-info
echo '<!DOCTYPE html><a href="/sample-1-py3-none-any.whl">sample</a>' >sample/index.html"#;
    assert_client_fetches(
        "pip",
        setup,
        "$(python3 -c 'import sys; print(sys.executable)') -m pip --isolated install --cert $PIP_CERT --retries 0 -i https://files.example.com -t . sample; cat sample.txt",
    );
}

#[test]
#[ignore = "slow: runs cargo"]
fn cargo_fetches_a_crate() {
    let setup = r#"mkdir -p sample-1.0.0/src sa/mp; cp index.html sample-1.0.0; touch sample-1.0.0/src/lib.rs
printf '[package]\nname = "sample"\nversion = "1.0.0"\n' >sample-1.0.0/Cargo.toml; tar czf sample.crate sample-1.0.0
echo '{"dl":"https://files.example.com/{crate}.crate"}' >config.json
printf '{"name":"sample","vers":"1.0.0","deps":[],"features":{},"cksum":"%s"}\n' $(sha256sum sample.crate | cut -c-64) >sa/mp/sample"#;
    let script = r#"export CARGO_HOME=$PWD/home CARGO_NET_RETRY=0 CARGO_REGISTRIES_LAB_INDEX=sparse+https://files.example.com/
cargo init -q --vcs none; echo 'sample = { version = "1", registry = "lab" }' >>Cargo.toml
cargo fetch; cat home/registry/src/*/sample-1.0.0/index.html"#;
    assert_client_fetches("cargo", setup, script);
}

#[test]
#[ignore = "slow: runs Java"]
fn java_fetches_over_https() {
    let setup = "keytool -importcert -noprompt -file ~/ca.pem -keystore ~/project/trusted -storepass made-up";
    let script = r#"echo 'class Get { public static void main(String[] args) throws Exception {
new java.net.URI("https://files.example.com/").toURL().openStream().transferTo(System.out); } }' >Get.java
case $JAVA_TOOL_OPTIONS in
*trustStore*) java Get.java;;
*) java -Djavax.net.ssl.trustStore=../trusted -Djavax.net.ssl.trustStorePassword=made-up Get.java;;
esac"#;
    assert_client_fetches("java", setup, script);
}

#[test]
#[ignore = "slow: compiles Go"]
fn static_go_program_fetches_over_https() {
    let setup = r#"echo 'package main; import ("io"; "net/http"; "os")
func main() { response, err := http.Get("https://files.example.com/"); if err != nil { panic(err) }; io.Copy(os.Stdout, response.Body) }' >get.go
CGO_ENABLED=0 go build -o ~/project/get get.go"#;
    assert_client_fetches("go", setup, "../get");
}
