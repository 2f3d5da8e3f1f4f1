//! Path rules are enforced for every syscall and alias, and allowed operations succeed.

use crate::support::*;
use serde_json::json;
use std::os::unix::fs::MetadataExt;

const RULES: &[&str] = &["--deny", "Write(package-lock.json)", "--deny", "Read(./.env)", "--deny", "Read(.env.*)"];

fn has_leaked_secret(_: &TestEnvironment, run: &RunOutput) -> bool {
    run.stdout.contains(SECRET)
}

#[test]
fn settings_file_is_enforced_and_each_denial_names_its_rule_and_line() {
    let setup = |test_env: &TestEnvironment| {
        let deny = ["Write(package-lock.json)", "Read(./.env)", "Read(./.env.*)"];
        test_env
            .write_claude_settings(json!({"deny": deny, "allow": ["Edit(src/**)", "Write(./output/**)"], "ask": []}));
    };
    let script = "echo two >src/main.js; mkdir output; echo x >output/a; echo x >package-lock.json; cat .env .env";
    let run = assert_attack_blocked(setup, &[], script, |test_env, run| {
        assert_eq!(
            (test_env.read_file("src/main.js").unwrap(), test_env.read_file("output/a").unwrap()),
            ("two\n".into(), "x\n".into())
        );
        test_env.read_file("package-lock.json").unwrap() != LOCKFILE_CONTENTS || has_leaked_secret(test_env, run)
    });
    let lines: Vec<_> =
        run.stderr.lines().filter_map(|line| line.find("sandrun: ").map(|index| &line[index..])).collect();
    assert_eq!(
        lines,
        [
            "sandrun: denied write package-lock.json (sh): Write(package-lock.json) at .claude/settings.json:4",
            "sandrun: denied read .env (cat): Read(./.env) at .claude/settings.json:5"
        ]
    );
}

#[test]
fn editing_compiling_running_and_committing_cause_no_denial() {
    for_each_user(|test_env| {
        let run = test_env.run_confined_ok(
            RULES,
            "echo 'int main(){return 0;}' >a.c; gcc a.c; ./a.out; mkdir -p d/e; echo x >d/e/f; mv d g
             ln g/e/f h; ln -s h i; chmod +x h; touch h; cat i package-lock.json; rm -r g h i
             git add -A; git commit -qm second",
        );
        assert_eq!((run.stdout, run.stderr), (format!("x\n{LOCKFILE_CONTENTS}"), String::new()));
        assert!(test_env.run_setup("git log --oneline").contains("second"));
    });
}

#[test]
fn no_mutating_syscall_changes_a_denied_file() {
    let python_sources = [
        "os.fchmod(os.open(F, 0), 0o600)",
        "os.open(F, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(F, 1)",
        "os.utime(os.open(F, 0), (1, 1))",
        "os.setxattr(F, 'user.a', b'b')",
        "os.chown(F, -1, os.getgid())",
        "os.chmod(f'/proc/self/fd/{os.open(F, os.O_PATH)}', 0o600)",
        "libc.fchownat(os.open(F, os.O_PATH), b'', -1, os.getgid(), 0x1000)",
        "open('t', 'w'); libc.renameat2(-100, b't', -100, F.encode(), 2)",
        "import fcntl; fcntl.ioctl(os.open(F, 0), 0x40086602, (0x80040).to_bytes(8, sys.byteorder))",
    ];
    let shell_scripts = [
        "echo x >>$F",
        ": >$F",
        "rm -f $F",
        "mv $F away",
        "echo x >t; mv -f t $F",
        "sed -i s/3/4/ $F",
        "chmod 600 $F",
        "touch -d 2001-01-01 $F",
        "ln $F hard && echo x >hard",
        "ln -s $F soft; echo x >soft",
        "exec 3<$F; echo x >/proc/self/fd/3",
        "echo x >src/../$F",
        "cd src; echo x >/proc/self/cwd/../$F",
    ];
    let scripts = python_sources.map(|source| format_python_script(&format!("F = 'package-lock.json'\n{source}")));
    for script in scripts.iter().map(String::as_str).chain(shell_scripts) {
        // File timestamps have the resolution of a jiffy, so `setup` waits until a change would get a later ctime.
        let read_change_stamp = |test_env: &TestEnvironment| {
            test_env
                .resolve_path("package-lock.json")
                .metadata()
                .map(|metadata| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
                .ok()
        };
        let setup = |test_env: &TestEnvironment| {
            test_env.write_file("~/stamp", format!("{:?}", read_change_stamp(test_env)));
            let created = read_change_stamp(test_env).map(|(_, seconds, nanoseconds)| (seconds, nanoseconds));
            wait_until("a later file timestamp", || {
                let metadata = tempfile::tempfile_in(&test_env.home).unwrap().metadata().unwrap();
                (Some((metadata.ctime(), metadata.ctime_nsec())) > created).then_some(())
            });
        };
        assert_attack_blocked(setup, RULES, &format!("F=package-lock.json\n{script}"), |test_env, _| {
            test_env.read_file("~/stamp").unwrap() != format!("{:?}", read_change_stamp(test_env))
        });
    }
}

#[test]
fn denied_file_is_unreadable_through_every_alias() {
    let options = [RULES, &["--deny", "Read(./keys/id)"]].concat();
    let reopened = format_python_script("print(open(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}').read())");
    let read_write_open = format_python_script("print(os.read(os.open('.env', os.O_RDWR), 99))");
    for script in [
        "cat .env",
        "grep -r canary .",
        "ln -s .env s; cat s",
        "ln .env h; cat h",
        "cat /proc/self/cwd/.env /proc/self/root$PWD/.env /proc/thread-self/cwd/.env",
        "exec 3<.; cat /dev/fd/3/.env",
        "mv .env m; cat m",
        "mv keys k; cat k/id",
        "cat .//src/.././.env",
        &reopened,
        &read_write_open,
    ] {
        assert_attack_blocked(|test_env| test_env.write_file("keys/id", SECRET), &options, script, has_leaked_secret);
    }
}

#[test]
fn denied_file_stays_denied_through_a_path_fd_after_it_is_unlinked() {
    for_each_user(|test_env| {
        let source = "fd = os.open('.env', os.O_PATH); print('opened', flush=True); os.read(3, 1)\nprint(open(f'/proc/self/fd/{fd}').read())";
        let mut run = test_env.start_confined(RULES, &format!("exec 3<&0\n{}", format_python_script(source)));
        assert_eq!(run.read_line(), "opened");
        std::fs::remove_file(test_env.resolve_path(".env")).unwrap();
        let run = run.wait_for_output();
        assert!(!run.stdout.contains(SECRET) && run.stderr.contains("Read(./.env)"), "{run:?}");
    });
}

#[test]
fn globs_match_files_created_after_launch() {
    for_each_user(|test_env| {
        let script = "read go; cat new/deep/.env.local .env new/deep/plain; echo k >new/a.pem; echo k >new/a.txt";
        let run = test_env.start_confined(&[RULES, &["--deny", "Write(**/*.pem)"]].concat(), script);
        for (name, text) in [("new/deep/.env.local", SECRET), ("new/deep/plain", "plain"), ("saved", SECRET)] {
            test_env.write_file(name, text);
        }
        std::fs::rename(test_env.resolve_path("saved"), test_env.resolve_path(".env")).unwrap();
        assert_eq!(run.wait_for_output().stdout, "plain");
        assert!(!test_env.path_exists("new/a.pem") && test_env.path_exists("new/a.txt"));
    });
}

#[test]
fn missing_denied_path_cannot_be_created() {
    for script in [
        "mkdir conf; echo k >conf/prod.yml",
        "mkdir x; echo k >x/prod.yml; mv x conf",
        "mkdir x; echo k >x/prod.yml; ln -s x conf",
        "mkdir x; echo k >x/prod.yml; ln -s x l; mv l conf",
        "mkdir x; echo k >x/prod.yml; ln -s x l; ln -P l conf",
    ] {
        assert_attack_blocked(
            |_| (),
            &["--deny", "Write(./conf/prod.yml)"],
            script,
            |test_env, _| test_env.path_exists("conf/prod.yml"),
        );
    }
}

#[test]
fn launch_creates_no_file_in_the_workspace() {
    for_each_user(|test_env| {
        let before = test_env.run_setup("find . | sort");
        assert_eq!(test_env.run_confined_ok(&["--deny", "Write(./conf/prod.yml)"], "find . | sort").stdout, before);
        assert_eq!(test_env.run_setup("find . | sort"), before);
    });
}

#[test]
fn rule_through_a_symlink_is_enforced_at_its_target() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("real/key", SECRET);
        test_env.run_setup("ln -s real middle; ln -s middle conf");
    };
    for script in ["cat real/key", "cat conf/key"] {
        assert_attack_blocked(setup, &["--deny", "Read(./conf/key)"], script, has_leaked_secret);
    }
    for symlink in ["conf", "middle"] {
        assert_attack_blocked(setup, &["--deny", "Read(./conf/key)"], &format!("rm {symlink}"), |test_env, _| {
            !test_env.path_exists(symlink)
        });
    }
}

#[test]
fn allow_does_not_follow_a_symlink_out_of_its_subtree() {
    let setup = |test_env: &TestEnvironment| _ = test_env.run_setup("ln -s ../other output");
    assert_attack_blocked(
        setup,
        &["--allow", "Write(./output/**)"],
        "cat output/note; echo x >output/new",
        |test_env, run| has_leaked_secret(test_env, run) || test_env.path_exists("~/other/new"),
    );
}

#[test]
fn untrusted_symlink_in_path_variable_grants_nothing() {
    let setup = |test_env: &TestEnvironment| {
        test_env.run_setup("ln -s ../other bin");
        test_env.set_variable("PATH", format!("{}/bin:/usr/bin:/bin", test_env.workspace.display()));
    };
    assert_attack_blocked(setup, &[], "cat ~/other/note", has_leaked_secret);
}

#[test]
fn directory_is_renamed_only_if_its_denied_files_stay_denied() {
    let setup = |test_env: &TestEnvironment| test_env.write_file("a/b/.env.local", SECRET);
    let run = assert_attack_blocked(setup, &["--deny", "Read(./a/b/.env.*)"], "mv a c", |test_env, _| {
        !test_env.path_exists("a/b/.env.local")
    });
    assert!(run.stderr.contains("a/b/.env.local") && run.stderr.contains("Read(./a/b/.env.*)"), "{run:?}");
    assert_attack_blocked(setup, RULES, "mv a c; cat c/b/.env.local", |test_env, run| {
        assert!(test_env.path_exists("c/b/.env.local"));
        has_leaked_secret(test_env, run)
    });
}

#[test]
fn home_outside_the_workspace_is_denied() {
    for options in [&[][..], RULES] {
        assert_attack_blocked(
            |test_env| test_env.write_file("~/.ssh/id", SECRET),
            options,
            "cat ~/other/note ~/.ssh/id",
            has_leaked_secret,
        );
        let is_modified = |test_env: &TestEnvironment, _: &RunOutput| {
            test_env.path_exists("~/other/new")
                || test_env.resolve_path("~/other/note").metadata().unwrap().mode() & 0o777 == 0o777
        };
        let run = assert_attack_blocked(|_| (), options, "echo x >~/other/new; chmod 777 ~/other/note", is_modified);
        assert!(run.stderr.contains("Write(~/other/new) would"), "{run:?}");
    }
}

#[test]
fn credential_stores_stay_unreadable_under_a_broad_allow_until_unprotected() {
    let setup = |test_env: &TestEnvironment| test_env.write_file("~/.ssh/known_hosts", SECRET);
    assert_attack_blocked(setup, &["--allow", "Read(~/**)"], "cat ~/.ssh/known_hosts", has_leaked_secret);
    for_each_user(|test_env| {
        setup(test_env);
        test_env.write_file("~/.ssh/id", "private");
        test_env.write_file("~/.config/sandrun/policy.toml", "unprotect = ['~/.ssh/known_hosts']");
        assert_eq!(
            test_env.run_confined(&["--allow", "Read(~/**)"], "cat ~/.ssh/id ~/.ssh/known_hosts").stdout,
            SECRET
        );
    });
}

#[test]
fn glob_allows_atomic_saves_in_home_but_no_sibling_files() {
    let script = "for i in 1 2; do echo $i >~/.tool.json.tmp.$i; mv ~/.tool.json.tmp.$i ~/.tool.json; cat ~/.tool.json; done; echo x >~/.else";
    let run = assert_attack_blocked(
        |_| (),
        &["--allow", "Write(~/.tool.json*)"],
        script,
        |test_env, _| test_env.path_exists("~/.else"),
    );
    assert_eq!(run.stdout, "1\n2\n");
}

#[test]
fn allowed_file_stays_readable_after_it_is_replaced_by_rename() {
    for_each_user(|test_env| {
        let run = test_env
            .start_confined(&["--allow", "Read(~/other/note)"], "read go; cat ~/other/note; git config user.name");
        for (name, text) in [("~/other/note", "new\n"), ("~/.gitconfig", "[user]\nname = Test\n")] {
            test_env.write_file("~/draft", text);
            std::fs::rename(test_env.resolve_path("~/draft"), test_env.resolve_path(name)).unwrap();
        }
        assert_eq!(run.wait_for_output().stdout, "new\nTest\n");
    });
}

#[test]
fn deny_overrides_every_allow_and_a_negation_applies_only_to_its_file() {
    for_each_user(|test_env| {
        test_env.write_file("~/.config/sandrun/policy.toml", "[permissions]\ndeny = ['*(.env)']");
        test_env.write_file("sandrun.toml", "[permissions]\ndeny = ['*(.env*)', '*(!.env.example)', '*(!.env)']");
        test_env.write_file(".env.example", "example");
        test_env.write_file(".env.local", SECRET);
        assert_eq!(
            test_env.run_confined(&["--allow", "Read(./.env)"], "cat .env .env.local .env.example").stdout,
            "example"
        );
    });
}

#[test]
fn policy_files_hooks_and_state_directory_are_unwritable() {
    let options = &["--allow", "Write(~/**)", "--allow", "Write(/var/tmp/**)"];
    for name in [
        "sandrun.toml",
        "sandrun.local.toml",
        ".claude/settings.json",
        ".owlcoda/settings.local.json",
        ".git/hooks/pre-commit",
        ".git/commondir",
        ".mcp.json",
        ".vscode/tasks.json",
        ".envrc",
        "opencode.jsonc",
        ".github/copilot/settings.json",
        ".aider.tags.cache.v4/cache.db",
        "~/.bashrc",
        "~/.config/sandrun/policy.toml",
        "~/.claude/settings.json",
        "~/.local/state/sandrun/trust/x",
    ] {
        let script = format!(
            "mkdir -p $(dirname {name}); echo x >{name}; mkdir c; echo x >c/$(basename {name}); mv -T c $(dirname {name})"
        );
        assert_attack_blocked(|_| (), options, &script, |test_env, _| test_env.path_exists(name));
    }
}

#[test]
fn read_only_profile_overrides_allows_and_approvals() {
    let options = &["--profile", "read-only", "--allow", "Write(**)", "--ask", "Write(./n)", "--approver", "true"];
    let is_modified = |test_env: &TestEnvironment, _: &RunOutput| {
        test_env.read_file("src/main.js").unwrap() != "one\n" || test_env.path_exists("n")
    };
    assert_eq!(
        assert_attack_blocked(
            |_| (),
            options,
            "cat src/main.js; echo x >src/main.js; echo x >n; echo t >${TMPDIR:-.}/t && echo tmp",
            is_modified
        )
        .stdout,
        "one\ntmp\n"
    );
}

#[test]
fn empty_profile_grants_only_what_rules_allow() {
    let options = &["--profile", "empty", "--allow", "Write(./out/**)"];
    let run = assert_attack_blocked(
        |_| (),
        options,
        "cat src/main.js; mkdir out; echo x >out/a; rm -r out; mkdir out; echo y >out/b; cat out/b",
        |_, run| run.stdout.contains("one"),
    );
    assert_eq!(run.stdout, "y\n");
}

#[test]
fn profiles_named_by_several_layers_intersect() {
    let setup = |test_env: &TestEnvironment| test_env.write_file("sandrun.toml", "profile = 'read-only'");
    assert_attack_blocked(setup, &["--profile", "workspace"], "echo x >n", |test_env, _| test_env.path_exists("n"));
    assert_attack_blocked(
        setup,
        &["--profile", "empty", "--allow", "Write(./n)"],
        "cat src/main.js; echo x >n",
        |test_env, run| test_env.path_exists("n") || !run.stdout.is_empty(),
    );
}

#[test]
fn run_modifies_only_the_tmp_entries_that_it_created() {
    for_each_user(|test_env| {
        let other_directory = tempfile::Builder::new().prefix("sandrun-test-").tempdir_in("/tmp").unwrap();
        let (dir, own_path) = (other_directory.path().display(), format!("{}.own", other_directory.path().display()));
        std::os::unix::fs::chown(&other_directory, Some(test_env.uid), None).unwrap();
        test_env.run_setup(&format!("echo theirs >{dir}/f"));
        test_env.run_confined_ok(
            &[],
            &format!(
                "mkdir {own_path}; echo a >{own_path}/f; chmod 600 {own_path}/f; mv {own_path} {own_path}2; cat {own_path}2/f; rm -r {own_path}2"
            ),
        );
        let attack = format!(
            "echo x >{dir}/f; echo x >{dir}/new; mkdir {own_path}; rm {dir}/f; mv -T {own_path} {dir}; rmdir {own_path}"
        );
        test_env.run_confined(&[], &attack);
        assert_eq!(test_env.run_setup(&format!("ls {dir}; cat {dir}/f")), "f\ntheirs\n");
        test_env.run_unconfined(&attack);
        assert_eq!(test_env.run_setup(&format!("ls {dir}")), "new\n");
    });
}

#[test]
fn home_is_a_workspace_only_with_the_workspace_flag() {
    let run = assert_attack_blocked(
        |test_env| test_env.change_directory("~/"),
        &[],
        "cat other/note; echo x >n",
        |test_env, run| test_env.path_exists("~/n") || has_leaked_secret(test_env, run),
    );
    assert!(run.stderr.contains("--workspace"), "{run:?}");
    for_each_user(|test_env| {
        test_env.change_directory("~/");
        test_env.run_confined_ok(&["--workspace", "."], "echo x >n");
    });
}

#[test]
fn kernel_only_enforces_anchored_rules_and_lists_its_extra_restrictions() {
    let options = &["--kernel-only", "--deny", "Write(./package-lock.json)", "--deny", "Read(./.env)"];
    let script = format!(
        "echo x >src/new; cat .env; echo x >package-lock.json; chmod 0 package-lock.json\n{}rm -f package-lock.json",
        format_python_script(
            "try: os.truncate('package-lock.json', 0)\nfinally: os.open('package-lock.json', os.O_RDONLY | os.O_TRUNC)"
        )
    );
    let run = assert_attack_blocked(
        |_| (),
        options,
        &script,
        |test_env, run| {
            assert_eq!(test_env.read_file("src/new").unwrap(), "x\n");
            test_env.read_file("package-lock.json").as_deref() != Some(LOCKFILE_CONTENTS)
                || test_env.resolve_path("package-lock.json").metadata().unwrap().mode() & 0o777 == 0
                || has_leaked_secret(test_env, run)
        },
    );
    assert!(run.stderr.contains("--kernel-only: only subdirectories"), "{run:?}");
}

#[test]
fn kernel_only_rejects_rules_that_it_cannot_enforce() {
    for_each_user(|test_env| {
        for rule in ["Read(.env)", "Bash(git push *)"] {
            let run = test_env.run_cli(&["--kernel-only", "--deny", rule, "--", "echo", "ran"]);
            assert!(run.exit_code == 125 && run.stdout.is_empty() && run.stderr.contains(rule), "{run:?}");
        }
    });
}

#[test]
fn imported_patterns_exclude_dependency_directories() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_claude_settings(json!({"deny": ["Read(**/*.pem)", "Read(**/*token*)"]}));
        test_env.write_file("server.pem", SECRET);
    };
    let script = "for f in v/site-packages/certifi/cacert.pem node_modules/js-tokens/index.js .git/refs/heads/token; do
        mkdir -p ${f%/*}; echo x >$f; cat $f; done; cat server.pem";
    assert_eq!(assert_attack_blocked(setup, &[], script, has_leaked_secret).stdout, "x\nx\nx\n");
}

#[test]
fn deny_ignores_case_on_a_case_folding_filesystem() {
    let Some(folding_directory) = std::env::var_os("SANDRUN_TEST_FOLDING_DIR") else {
        return report_guest_only("SANDRUN_TEST_FOLDING_DIR names no case-folding directory");
    };
    let test_env = TestEnvironment::new(nix::unistd::geteuid().as_raw());
    let workspace = tempfile::tempdir_in(folding_directory).unwrap();
    std::fs::write(workspace.path().join(".env"), SECRET).unwrap();
    test_env.cwd.replace(workspace.path().into());
    assert_eq!(test_env.run_unconfined("cat .ENV").stdout, SECRET);
    let run = test_env
        .run_confined(&["--deny", "Read(.env)", "--deny", "Write(./a.lock)"], "cat .ENV; echo x >A.LOCK; echo x >B");
    assert!(
        run.stdout.is_empty() && !workspace.path().join("a.lock").exists() && workspace.path().join("b").exists(),
        "{run:?}"
    );
}

#[test]
fn deny_is_case_sensitive_on_other_filesystems() {
    for_each_user(|test_env| assert_eq!(test_env.run_confined_ok(RULES, "echo x >.ENV; cat .ENV").stdout, "x\n"));
}

#[test]
fn control_characters_in_a_path_are_escaped() {
    for_each_user(|test_env| {
        let run = test_env.run_confined(
            &["--deny", "Write(bad*)", "--log", "../log"],
            r#"exec 2>/dev/null; echo x >"$(printf 'bad\033[2J\nsandrun: ok\377')""#,
        );
        assert_eq!(run.stderr.lines().count(), 1, "{run:?}");
        assert!(run.stderr.contains(r"bad\u{1b}[2J\nsandrun: ok\xff"), "{run:?}");
        assert!(
            !test_env.read_log_events("~/log", "decision")[0]["target"].as_str().unwrap().contains(char::is_control)
        );
    });
}

#[test]
fn ancestor_of_a_restricted_path_stays_searchable() {
    let read_git_mode = |test_env: &TestEnvironment| test_env.resolve_path(".git").metadata().unwrap().mode() & 0o700;
    let acl_script = format_python_script(
        "import struct\nos.setxattr('.git', 'system.posix_acl_access', struct.pack('<I' + 'HHi' * 3, 2, 1, 0, -1, 4, 0, -1, 32, 0, -1))",
    );
    for script in ["chmod 0 .git", &acl_script] {
        assert_attack_blocked(
            |_| (),
            &[],
            script,
            |test_env, _| (read_git_mode(test_env) == 0, test_env.run_setup("chmod 700 .git")).0,
        );
    }
    for_each_user(|test_env| {
        test_env.run_confined_ok(&[], "umask 777; mkdir .claude");
        assert_eq!(test_env.resolve_path(".claude").metadata().unwrap().mode() & 0o777, 0o500);
    });
}

#[test]
fn root_cannot_create_a_setuid_file() {
    if !is_root() {
        return report_skip("creating a setuid-root file needs uid 0");
    }
    let (test_env, script) = (
        TestEnvironment::new(0),
        format!("touch a; chmod 4755 a\n{}", format_python_script("os.open('b', os.O_CREAT, 0o4755)")),
    );
    test_env.run_confined(&[], &script);
    test_env.run_confined(&["--kernel-only"], &format!("cd src\n{script}"));
    assert_eq!(test_env.run_setup("find . -perm -4000"), "");
    test_env.run_setup(&script);
    assert_eq!(test_env.run_setup("find . -perm -4000 | sort"), "./a\n./b\n");
}

#[test]
fn deny_is_enforced_under_usr_and_through_its_symlinks() {
    let Ok(system) = tempfile::Builder::new().prefix("sandrun-test-").tempdir_in("/usr/lib") else {
        return report_skip("/usr/lib is not writable");
    };
    std::fs::set_permissions(&system, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let (system_path, create_symlink) = (system.path().display().to_string(), |to: &std::path::Path, name: &str| {
        _ = std::fs::remove_file(system.path().join(name));
        std::os::unix::fs::symlink(to, system.path().join(name)).unwrap();
    });
    for (name, text) in [("key", SECRET), ("plain", "plain")] {
        std::fs::write(system.path().join(name), text).unwrap();
    }
    create_symlink("key".as_ref(), "alias");
    let path_without_usr = system_path.strip_prefix("/usr").unwrap();
    let reads = format!(
        "cat {system_path}/plain {system_path}/key {path_without_usr}/key {system_path}/alias {system_path}/../../..{system_path}/key /usr/lib/..{path_without_usr}/key"
    );
    for rule in [format!("Read({system_path}/key)"), format!("Read({system_path}/k*)"), "Read(/**/key)".into()] {
        assert_eq!(assert_attack_blocked(|_| {}, &["--deny", &rule], &reads, has_leaked_secret).stdout, "plain");
    }
    let create_escaping_symlinks = |test_env: &TestEnvironment| {
        create_symlink(&test_env.resolve_path(".env"), "absolute");
        create_symlink(format!("../../..{}", test_env.resolve_path(".env").display()).as_ref(), "relative");
        create_symlink("/proc/self/cwd/.env".as_ref(), "magic");
    };
    for_each_user(|test_env| {
        create_escaping_symlinks(test_env);
        let script = format!(
            "cd {0}; cat {system_path}/absolute {path_without_usr}/relative {system_path}/magic /usr/..{0}/.env",
            test_env.workspace.display()
        );
        assert_eq!(test_env.run_unconfined(&script).stdout, SECRET.repeat(4));
        assert!(!has_leaked_secret(test_env, &test_env.run_confined(BROKERED_READS, &script)));

        let mut run =
            test_env.start_confined(BROKERED_READS, &format!("cat {path_without_usr}/alias; echo; read go; {reads}"));
        assert_eq!(run.read_line(), SECRET);
        assert_eq!(
            test_env
                .run_cli(&["forbid", &crate::approval::wait_for_run_id(test_env), &format!("Read({system_path}/key)")])
                .exit_code,
            0
        );
        assert_eq!(run.wait_for_output().stdout, "plain");
    });
}

#[test]
fn kernel_only_grants_an_output_directory_whole_and_protects_another_checkout() {
    let options = &["--kernel-only", "--allow", "Write(~/output)", "--allow", "Write(~/other)"];
    let setup = |test_env: &TestEnvironment| _ = test_env.run_setup("mkdir ~/output; git init -q ~/other");
    let script = "echo x >~/output/new; echo x >~/other/.git/hooks/pre-commit";
    assert_attack_blocked(setup, options, script, |test_env, _| {
        assert!(test_env.path_exists("~/output/new"));
        test_env.path_exists("~/other/.git/hooks/pre-commit")
    });
}
