//! Databases and a browser, as a test suite starts them.

use super::*;

#[test]
#[ignore = "slow: runs sqlite3"]
fn sqlite_writes_with_either_journal() {
    let script = "for mode in delete wal; do
        sqlite3 $mode.db \"pragma journal_mode=$mode; create table t(x); insert into t values (42); vacuum\"
        sqlite3 $mode.db 'select x from t'
    done";
    assert_tool_output(|_| {}, script, "delete\n42\nwal\n42\n");
}

#[test]
#[ignore = "slow: runs PostgreSQL"]
fn postgresql_serves_by_socket_and_by_tcp() {
    let programs = run_on_host("ls -d /usr/lib/postgresql/*/bin 2>/dev/null | tail -1 | grep . || pg_config --bindir");
    let script = format!(
        r#"PATH={programs}:$PATH; export PGDATA=data PGDATABASE=postgres PGUSER=test
        export PGPORT=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
        initdb --no-sync -A trust -U test >&2; pg_ctl -sw -l log -o "-k $TMPDIR" start || {{ cat log >&2; exit 1; }}
        psql -h "$TMPDIR" -qc 'create table t as select 42'; psql -h localhost -Atc 'table t'; pg_ctl -sw stop"#
    );
    // PostgreSQL refuses to run as root.
    let configurations = Vec::from_iter(list_configurations().into_iter().filter(|(uid, _)| *uid != 0));
    assert_tool_runs(&configurations, |_| {}, &script, "42\n", &[]);
}

#[test]
#[ignore = "slow: runs Chromium"]
fn headless_chromium_renders_a_page_from_a_loopback_server() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file(
            "browse.js",
            r#"const page = "<body><script>document.body.textContent = 6 * 7</script>";
            const server = require("http").createServer((_, reply) => reply.end(page)).listen(0, "127.0.0.1", () => {
              const flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--screenshot", "--dump-dom",
                "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", `http://127.0.0.1:${server.address().port}`];
              require("child_process").spawn("chromium", flags, {stdio: "inherit"}).on("exit", process.exit);
            });"#,
        );
    };
    assert_tool_output(setup, "timeout 120 node browse.js | grep -o '>42<'; test -s screenshot.png", ">42<\n");
}
