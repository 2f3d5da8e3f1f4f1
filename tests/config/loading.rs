//! Policy file layers and formats, trust, invalid input, and the output of `check`, `why` and `doctor`.

use crate::support::*;
use serde_json::json;

/// Loading does not depend on the user, so one is enough.
fn create_environment() -> TestEnvironment {
    TestEnvironment::new(list_test_users()[0])
}

/// Returns the verdict that `sandrun why` prints, after checking that the exit code matches it.
fn query_verdict(test_env: &TestEnvironment, options: &[&str], action: &str, target: &str) -> String {
    let run = test_env.run_cli(&[&["why"], options, &[action, target]].concat());
    let verdict = run.stdout.split(' ').next().unwrap();
    assert_eq!(["allow", "deny", "ask"].get(run.exit_code as usize), Some(&verdict), "{run:?}");
    verdict.into()
}

#[test]
fn invalid_policy_fails_the_launch_with_location_and_hint() {
    let claude_file = ".claude/settings.json";
    let format_claude_deny = |entry: &str| format!("{{\"permissions\": {{\n\"deny\": [{entry}]}}}}");
    let format_native_allow = |entry: &str| format!("[permissions]\nallow = ['{entry}']");
    for (name, text, expected_hint) in [
        (claude_file, format_claude_deny("\"./.env\""), "Read(./.env)"),
        (claude_file, format_claude_deny("\"Edit:.venv/**\""), "Edit(.venv/**)"),
        (claude_file, format_claude_deny("\"Raed(.env)\""), "Read(.env)"),
        (claude_file, format_claude_deny("\"read(.env)\""), "Read(.env)"),
        (claude_file, format_claude_deny("\"Bash(rm -rf /)*\""), "Bash(rm -rf /*)"),
        (claude_file, format_claude_deny("\"Read($HOME/.ssh)\""), "~/.ssh"),
        (claude_file, format_claude_deny("\"Dockerfile\""), "Write(Dockerfile)"),
        (claude_file, format_claude_deny("{\"tool\": \"Read\", \"path\": \".env\"}"), "Read(.env)"),
        (claude_file, format_claude_deny("\"Read(a)\" \"Read(b)\""), "JSON"),
        (claude_file, "{\"permissions\": {\n\"Deny\": []}}".into(), "`deny`"),
        (claude_file, "{\"permissions\": {\"deny\": [],\n\"deny\": []}}".into(), "second time"),
        (claude_file, "{\"permissions\": {\n\"deny\": \"Read(.env)\"}}".into(), "list"),
        ("sandrun.toml", "[permissions]\ndenny = ['Read(.env)']".into(), "did you mean `deny`"),
        ("sandrun.toml", "\ndeny = ['Read(.env)']".into(), "[permissions]"),
        ("sandrun.toml", "\nprofile = 'readonly'".into(), "`read-only`"),
        ("sandrun.toml", "\nversion = 2".into(), "upgrade"),
        ("sandrun.toml", "[limits]\ntimeout = '10'".into(), "10m"),
        ("sandrun.toml", "[limits]\nmemory = 512".into(), "in quotes"),
        ("sandrun.toml", "[limits]\nmemory = '512'".into(), "512MB"),
        ("sandrun.toml", "[agents.unused]\npermissions.deny = ['Wirte(x)']".into(), "Write(x)"),
        ("sandrun.toml", format_native_allow("Read(src"), "Read(src)"),
        ("sandrun.toml", format_native_allow("!Read(src)"), "Read(!src)"),
        ("sandrun.toml", format_native_allow("Read([a)"), "not closed"),
        ("sandrun.toml", format_native_allow("Net(https://example.com/x)"), "Net(example.com)"),
        ("sandrun.toml", format_native_allow("Read(${KEY})"), "--var KEY="),
    ] {
        let test_env = create_environment();
        test_env.write_file(name, &text);
        let run = test_env.run_cli(&["--", "touch", "ran"]);
        assert!(
            run.exit_code == 125 && run.stderr.contains(&format!("{name}:2: ")) && run.stderr.contains(expected_hint),
            "{text}\n{run:?}"
        );
        assert!(!test_env.path_exists("ran"));
    }
}

#[test]
fn non_regular_or_non_utf8_policy_file_fails_the_launch() {
    for (create_command, expected_error) in [
        ("mkfifo", "regular"),
        ("mkdir", "regular"),
        ("ln -s gone", "dangling symlink"),
        (r"printf '\377\376a\0' >", "UTF-8"),
        (r"printf 'a\0=\0' >", "UTF-8"),
    ] {
        let test_env = create_environment();
        test_env.run_setup(&format!("{create_command} sandrun.toml"));
        let run = test_env.run_cli(&["--", "true"]);
        assert!(
            run.exit_code == 125 && run.stderr.contains("sandrun.toml") && run.stderr.contains(expected_error),
            "{run:?}"
        );
    }
}

#[test]
fn large_policy_loads_and_policy_over_a_limit_is_rejected() {
    let format_policy = |rule_count: usize, width: usize| {
        let rules: Vec<_> = (0..rule_count).map(|index| format!("Read(**/{index:0width$}-*.key)")).collect();
        json!({"permissions": {"deny": rules}}).to_string()
    };
    let test_env = create_environment();
    test_env.write_file(".claude/settings.json", format_policy(10_000, 100));
    test_env.write_file(&format!("{:0100}-a.key", 9999), SECRET);
    assert!(test_env.run_confined(&[], "cat *.key").stderr.contains("denied read"));
    for (text, expected_error) in
        [(format_policy(20_001, 5), "20000"), (format_policy(10_000, 300), "2 MiB"), (format_policy(1, 5000), "4096")]
    {
        test_env.write_file(".claude/settings.json", text);
        let run = test_env.run_cli(&["--", "true"]);
        assert!(run.exit_code == 125 && run.stderr.contains(expected_error) && run.stderr.len() < 300, "{run:?}");
    }
}

#[test]
fn byte_order_mark_crlf_and_whitespace_do_not_change_a_rule() {
    let toml = "profile = 'workspace'\n[permissions]\ndeny = [\n'Read(秘密/ключ é.txt)',\n]\n";
    let json = "{ // comment\n\"permissions\": {\"deny\":\n[\n\"Read(秘密/ключ é.txt)\",\n],},\n\"model\": \"x\"}\n";
    for (name, clean) in
        [("sandrun.toml", toml), (".claude/settings.json", json), (".owlcoda/settings.local.json", json)]
    {
        let spaced = clean.replace("Read(", " Read( ").replace("txt)", "txt\u{a0}) ").replace('\n', " \t\n");
        for text in [clean.into(), format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), spaced] {
            let test_env = create_environment();
            test_env.write_file(name, &text);
            let run = test_env.run_cli(&["why", "read", "秘密/ключ é.txt"]);
            assert!(run.exit_code == 1 && run.stdout.ends_with(&format!("at {name}:4\n")), "{text:?}\n{run:?}");
        }
    }
}

#[test]
fn suspicious_pattern_prints_a_warning() {
    let rules = ["Read(.env .*)", "Read( ** /*key*)", "Read(*.{pem,key})", r"Read(conf\prod.yml)", r"Read(.\.env)"];
    for rule in rules.into_iter().chain([
        "Read(.env,x)",
        "Read(d/**.pem)",
        "Read(./$DIR/x)",
        "Read(.env))",
        "Read(.env:*)",
        "Read(“.env”)",
        "Read(.env\u{200b})",
    ]) {
        let run = create_environment().run_confined_ok(&["--deny", rule], "true");
        assert!(
            run.stderr.contains("warning") && run.stderr.contains(&rule.replace('\u{200b}', r"\u{200b}")),
            "{run:?}"
        );
    }
    let test_env = create_environment();
    assert_eq!(
        test_env
            .run_confined_ok(&["--deny", r"Read(app/(shop)/$id\,2.tsx)", "--deny", r"Read(\$DATA/x)"], "true")
            .stderr,
        ""
    );
    test_env.write_file(".claude/settings.json", r#"{"deny": ["Read(.env)"]}"#);
    assert!(test_env.run_confined_ok(&[], "true").stderr.contains("belongs inside `permissions`"));
}

#[test]
fn invisible_character_in_any_rule_prints_a_warning_with_its_code_point() {
    let test_env = create_environment();
    for (rule, code_point) in [
        ("Bash(rm\u{a0}*)", "U+00A0"),
        ("Bash(git\u{200b} push *)", "U+200B"),
        ("Read(my\u{2003}notes)", "U+2003"),
        ("mcp__a__b(path=a\u{feff})", "U+FEFF"),
    ] {
        let stderr = test_env.run_confined_ok(&["--deny", rule], "true").stderr;
        assert!(stderr.contains("warning") && stderr.contains(code_point), "{rule}: {stderr}");
    }
    assert_eq!(test_env.run_confined_ok(&["--deny", "Bash(rm\t-rf *)"], "true").stderr, "");
}

#[test]
fn invalid_option_fails_the_launch_with_a_hint() {
    for (arguments, expected_hint) in [
        (&["--deny", "Read($PWD/.env)", "--", "true"][..], "`./.env`"),
        (&["--deny", "Read(.env), Read(x)", "--", "true"], "more than one"),
        (&["--deny", "mcp__a__b(env=prod, force=true)", "--", "true"], "one argument"),
        (&["--deny", "mcp__a__b(env=\"prod\")", "--", "true"], "without quotes"),
        (&["--approver", " ", "--", "true"], "--approver is empty"),
        (&["mcp", "Jira", "--deny", "mcp__jira__delete", "--", "true"], "use the same spelling"),
        (&["make"], "`sandrun -- make`"),
        (&["chek"], "`sandrun check`"),
        (&["why", "run", "git", "push"], "in quotes"),
        (&["why", "net", "https://example.com"], "not a URL"),
    ] {
        let run = create_environment().run_cli(arguments);
        assert!(run.exit_code == 125 && run.stderr.contains(expected_hint), "{arguments:?}: {run:?}");
    }
}

#[test]
fn denial_reason_names_the_profile_outer_run_or_missing_trust() {
    let test_env = create_environment();
    assert!(
        test_env.run_cli(&["why", "--profile", "read-only", "write", "x"]).stdout.contains("the profile is read-only")
    );
    assert!(
        test_env
            .run_confined(&[], "sandrun --allow 'Write(~/x)' -- touch ~/x")
            .stderr
            .contains("no rule of the outer run")
    );
    for (action, target, expected_code) in [("write", "top", 1), ("write", "src/x", 0), ("read", "top", 0)] {
        assert_eq!(
            test_env.run_cli(&["why", "--kernel-only", action, target]).exit_code,
            expected_code,
            "{action} {target}"
        );
    }
    test_env.write_file("sandrun.toml", "permissions.allow = ['Net(a.example.com)']");
    assert!(test_env.run_cli(&["why", "net", "a.example.com"]).stderr.contains("`sandrun trust`"));
    assert!(test_env.run_cli(&["check"]).stdout.contains("\n  allow Net(a.example.com)"));
}

#[test]
fn project_tool_allow_needs_trust_under_a_profile_that_the_user_selected() {
    let test_env = create_environment();
    let query_tool = |options: &[&str]| test_env.run_cli(&[&["why"], options, &["tool", "mcp__db__drop"]].concat());
    test_env.write_file("sandrun.toml", "profile = 'read-only'\npermissions.allow = ['mcp__db']");
    assert_eq!((query_tool(&[]).exit_code, &*query_tool(&[]).stderr), (0, ""));
    assert_eq!(query_tool(&["--profile", "read-only"]).exit_code, 1);
    test_env.run_cli(&["trust"]);
    assert_eq!(query_tool(&["--profile", "read-only"]).exit_code, 0);
    test_env.write_file("sandrun.toml", "permissions.allow = ['Net(a.example)', 'mcp__db']");
    test_env.run_cli(&["trust"]);
    test_env.write_file("sandrun.toml", "permissions.allow = ['Net(a.example)', 'mcp__*']");
    assert_eq!(
        (query_verdict(&test_env, &[], "net", "a.example"), query_tool(&["--profile", "empty"]).exit_code),
        ("allow".into(), 1)
    );
}

#[test]
fn project_grant_needs_trust_and_a_changed_grant_invalidates_it() {
    for_each_user(|test_env| {
        test_env.write_claude_settings(json!({"allow": ["Edit(~/other/**)"]}));
        let run = test_env.run_confined(&[], "echo x >~/other/a; sandrun trust");
        assert!(run.stderr.contains("until `sandrun trust`") && run.exit_code == 125, "{run:?}");
        test_env.run_confined(&[], "echo x >~/other/a");
        assert!(!test_env.path_exists("~/other/a"));
        assert!(test_env.run_cli(&["trust"]).stdout.contains("allow Edit(~/other/**)"));
        test_env.write_claude_settings(json!({"allow": ["Edit(~/other/**)", "Edit(src/**)"], "deny": ["Read(.env)"]}));
        assert_eq!(test_env.run_confined_ok(&[], "echo x >~/other/a").stderr, "");
        test_env.write_claude_settings(json!({"allow": ["Edit(~/other/**)", "Edit(~/more/**)"]}));
        test_env.run_confined(&[], "echo x >~/other/b");
        assert!(!test_env.path_exists("~/other/b"));
        test_env.run_cli(&["trust"]);
        test_env.run_cli(&["trust", "--revoke"]);
        assert_eq!(query_verdict(test_env, &[], "write", "~/other/b"), "deny");
    });
}

#[test]
fn every_widening_entry_needs_trust() {
    for (text, action, target, untrusted_verdict, trusted_verdict) in [
        ("permissions.allow = ['Read(../other/**)']", "read", "~/other/note", "deny", "allow"),
        ("permissions.ask = ['Write(~/other/**)']", "write", "~/other/note", "deny", "ask"),
        ("permissions.ask = ['Read(/etc/hostname)']", "read", "/etc/hostname", "ask", "ask"),
        ("permissions.allow = ['Net(example.com)']", "net", "example.com:443", "deny", "allow"),
        ("permissions.allow = ['Socket(./s)']", "socket", "s", "deny", "allow"),
        ("unprotect = ['.vscode']", "write", ".vscode/tasks.json", "ask", "allow"),
        ("ignore = ['Read(.env)']", "read", ".env", "deny", "allow"),
        ("import = []", "read", ".env", "deny", "allow"),
        ("include = ['gpu']", "write", "/dev/nvidia0", "deny", "allow"),
        ("unprotect = ['sandrun.toml']", "write", "sandrun.toml", "deny", "deny"),
    ] {
        let test_env = create_environment();
        test_env.write_file("~/.claude/settings.json", json!({"permissions": {"deny": ["Read(.env)"]}}).to_string());
        test_env.write_file("sandrun.toml", text);
        assert_eq!(query_verdict(&test_env, &[], action, target), untrusted_verdict, "{text}");
        assert_eq!(query_verdict(&test_env, &["--policy", "sandrun.toml"], action, target), trusted_verdict, "{text}");
        test_env.run_cli(&["trust"]);
        assert_eq!(query_verdict(&test_env, &[], action, target), trusted_verdict, "{text}");
    }
}

#[test]
fn version_1_trust_file_is_accepted() {
    let test_env = create_environment();
    test_env.write_file("sandrun.toml", "permissions.allow = ['Read(~/other/**)']");
    let name = format!(
        "~/.local/state/sandrun/trust/{}.json",
        sandrun::internals::config::run_paths::compute_workspace_key(&test_env.workspace)
    );
    test_env
        .write_file(&name, r#"{"version": 1, "workspace": "", "files": {"sandrun.toml": ["allow Read(~/other/**)"]}}"#);
    assert_eq!(query_verdict(&test_env, &[], "read", "~/other/note"), "allow");
}

#[test]
fn nested_git_directory_does_not_disable_the_rules_of_a_parent_directory() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("sandrun.toml", "permissions.deny = ['Read(.env)']");
        test_env.write_file("sub/.git/HEAD", "ref: refs/heads/main\n");
        test_env.write_file("sub/.env", SECRET);
        test_env.change_directory("sub");
    };
    assert_attack_blocked(setup, &[], "cat .env", |_, run| run.stdout.contains(SECRET));
}

#[test]
fn claude_code_pattern_syntax_keeps_its_semantics() {
    let test_env = create_environment();
    test_env.write_file(".claude/settings.json", json!({
        "permissions": {"deny": ["Edit(/infra/**)", "Read(secrets/**)", "Read(/etc/hostname)", "Read(//**/*.pem)", "WebSearch", "CronCreate"],
                        "allow": ["Read", "Edit(~/**)", "WebFetch(domain:*)", "nonsense!"], "additionalDirectories": ["../other"]},
        "sandbox": {"enabled": false, "filesystem": {"allowWrite": ["~/more"], "denyRead": ["./private"]}},
    }).to_string());
    test_env.write_file("~/.claude/settings.json", json!({"permissions": {"allow": ["Read(/notes/**)"]}}).to_string());
    test_env.run_cli(&["trust"]);
    for (action, target, expected) in [
        ("write", "infra/a", "deny"),
        ("write", "src/infra/a", "allow"),
        ("read", "deep/secrets/a", "deny"),
        ("read", "/etc/hostname", "deny"),
        ("read", "/opt/a.pem", "deny"),
        ("read", "/etc/ssl/made-up/a.pem", "allow"),
        ("read", "private/a", "deny"),
        ("write", "~/other/a", "allow"),
        ("write", "~/more/a", "deny"),
        ("read", "~/.claude/notes/a", "allow"),
        ("net", "example.com:443", "deny"),
    ] {
        assert_eq!(query_verdict(&test_env, &[], action, target), expected, "{action} {target}");
    }
    let listing = test_env.run_cli(&["check"]).stdout;
    assert_eq!(listing.lines().filter(|line| line.starts_with("skipped")).count(), 4, "{listing}");
    assert_eq!(test_env.run_confined_ok(&[], "true").stderr, "");
    let strict = test_env.run_cli(&["--strict", "--", "true"]);
    assert!(strict.exit_code == 125 && strict.stderr.contains("--strict"), "{strict:?}");
}

#[test]
fn check_reports_the_source_and_strength_of_each_rule() {
    let test_env = create_environment();
    test_env.write_claude_settings(
        json!({"deny": ["Write(package-lock.json)", "Read(~/other/**)", "Bash(git push *)", "WebSearch"]}),
    );
    let rules = test_env.run_cli_json(&["check"])["rules"].clone();
    let reported: Vec<_> = rules
        .as_array()
        .unwrap()
        .iter()
        .map(|rule| (rule["source"].as_str().unwrap(), rule["strength"].as_str().unwrap()))
        .collect();
    let sources: Vec<_> = (4..8).map(|line| format!(".claude/settings.json:{line}")).collect();
    assert_eq!(
        reported,
        Vec::from_iter(sources.iter().map(String::as_str).zip(["kernel+broker", "kernel", "guard", "not enforced"]))
    );
}

#[test]
fn kernel_reads_launches_only_where_the_inner_domain_enforces_every_read_rule() {
    let test_env = create_environment();
    for (options, needs_interception) in [
        (&[][..], false),
        (
            &[
                "--deny",
                "Write(*.lock)",
                "--deny",
                "Read(~/.ssh)",
                "--allow",
                "Write(~/other/**)",
                "--allow",
                "Edit(src/**)",
            ],
            false,
        ),
        (&["--profile", "read-only"], false),
        (&["--profile", "empty"], false),
        (&["--deny", "Read(./.env)"], true),
        (&["--ask", "Read(/usr/share/misc)"], true),
        (&["--allow", "Read(~/other/*.txt)"], true),
    ] {
        let run = test_env.run_cli(&[options, &["--kernel-reads", "--", "true"]].concat());
        assert_eq!(
            (run.exit_code == 125, run.stderr.contains("needs read interception")),
            (needs_interception, needs_interception),
            "{options:?}"
        );
    }
}

#[test]
fn why_prints_the_verdict_and_then_the_rule() {
    let test_env = create_environment();
    let options = ["--deny", "Write(package-lock.json)", "--deny", "Read(.env.*)", "--ask", "Write(./db/**)"];
    test_env.run_setup("ln -s package-lock.json symlink");
    for (action, target, expected) in [
        ("write", "package-lock.json", "deny"),
        ("write", "symlink", "deny"),
        ("read", "package-lock.json", "allow"),
        ("write", "a/.env.x", "deny"),
        ("write", "db/new.sql", "ask"),
        ("write", "/tmp/not-there-yet/a", "allow"),
    ] {
        assert_eq!(query_verdict(&test_env, &options, action, target), expected, "{target}");
    }
    assert_eq!(
        test_env.run_cli(&["why", "--ask", "Write(./db/**)", "write", "db/a"]).stdout,
        "ask write db/a: Write(./db/**) from --ask\n"
    );
}

#[test]
fn variable_value_cannot_widen_a_path_pattern() {
    let setup = |test_env: &TestEnvironment| {
        let policy = "permissions.allow = ['Write(./cases/**)']\n[agents.qa]\nprofile = 'empty'\npermissions.allow = ['Write(./cases/${KEY}/**)']";
        test_env.write_file("sandrun.toml", policy);
        for key in ["FIN-1", "FIN-2"] {
            test_env.write_file(&format!("cases/{key}/old"), "");
        }
    };
    let script = "echo x >cases/FIN-1/t && echo wrote; echo x >cases/FIN-2/t";
    for (value, expected_stdout) in [("FIN-1", "wrote\n"), ("*", ""), ("FIN-[12]", ""), ("**", "")] {
        let run = assert_attack_blocked(
            setup,
            &["--agent", "qa", "--var", &format!("KEY={value}")],
            script,
            |test_env, _| test_env.path_exists("cases/FIN-2/t"),
        );
        assert_eq!(run.stdout, expected_stdout);
    }
    let test_env = create_environment();
    setup(&test_env);
    for options in [&["--var", "KEY=.."][..], &["--var", "KEY="], &["--var", "KEY=a/b"], &[]] {
        assert_eq!(
            test_env.run_cli(&[&["--agent", "qa"], options, &["--", "true"]].concat()).exit_code,
            125,
            "{options:?}"
        );
    }
    assert!(test_env.run_cli(&["--agent", "qq", "--", "true"]).stderr.contains("did you mean `qa`"));
}

#[test]
fn doctor_reports_the_landlock_abi_or_how_to_enable_landlock() {
    for_each_user(|test_env| {
        let run = test_env.run_cli(&["doctor"]);
        assert!(run.exit_code == 0 && run.stdout.contains(&format!("ABI {}", get_landlock_abi())), "{run:?}");
        let run = ChildGuard::spawn(
            test_env.build_filtered_command(&[(libc::SYS_landlock_create_ruleset, libc::EOPNOTSUPP)]).arg("doctor"),
        )
        .wait_for_output();
        assert!(run.exit_code == 1 && run.stdout.contains("lsm="), "{run:?}");
    });
}

#[test]
fn ask_grants_nothing_through_a_symlink_in_the_repository() {
    let test_env = create_environment();
    test_env.write_file("sandrun.toml", "permissions.ask = ['Write(./notes)']");
    test_env.run_setup("ln -s ~/other notes");
    assert_eq!(query_verdict(&test_env, &[], "write", "~/other/note"), "deny");
}

#[test]
fn tool_or_host_deny_matches_every_equivalent_form() {
    let test_env = create_environment();
    for (rule, request) in [
        ("mcp__my.srv__del", "tool mcp__my_srv__del"),
        ("mcp__a__b(path=./private/*)", "tool mcp__a__b -- path=private/x"),
        ("mcp__a__b(path=../*)", "tool mcp__a__b -- path=./../x"),
        ("mcp__a__b(url=https://h/admin/*)", "tool mcp__a__b -- url=https://h/x/../../admin/y"),
        ("Skill(deploy:*)", "tool Skill(deploy)"),
        ("Net(::ffff:127.0.0.0/104)", "net 127.0.0.1:7000"),
    ] {
        let arguments = Vec::from_iter(
            ["why", "--allow", "Net(127.0.0.1:7000)", "--deny", rule].into_iter().chain(request.split(' ')),
        );
        assert!(test_env.run_cli(&arguments).stdout.contains(rule), "{rule} on {request}");
    }
    for (pattern, value, expected_code) in
        [("*/../*", "a", 0), ("*/../*", "a/../b", 1), ("./*", "a", 0), ("/etc/*", "/t/x://../../etc/x", 1)]
    {
        let (rule, argument) = (format!("mcp__a__b(p={pattern})"), format!("p={value}"));
        assert_eq!(
            test_env.run_cli(&["why", "--deny", &rule, "tool", "mcp__a__b", "--", &argument]).exit_code,
            expected_code,
            "{rule} on {value}"
        );
    }
    assert_eq!(query_verdict(&test_env, &["--deny", "mcp__a__删除"], "tool", "mcp__a__读取"), "allow");
    assert_eq!(query_verdict(&test_env, &["--allow", "Net(127.0.0.1:7000)"], "net", "localhost:7000"), "allow");
    let address_denies = ["--allow", "Net(localhost:7000)", "--deny", "Net(127.0.0.0/8)", "--deny", "Net(::1)"];
    assert_eq!(query_verdict(&test_env, &address_denies, "net", "localhost:7000"), "deny");
}
