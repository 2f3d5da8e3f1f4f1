//! Approval requests, and the runtime rules that `grant` and `forbid` add to a live run.

mod grants;
mod prompts;

use crate::support::*;
use serde_json::{Value, json};

const ASK_OPTIONS: &[&str] = &["--ask", "Write(src/**)"];
const WAIT_OPTIONS: &[&str] = &["--ask", "Write(src/**)", "--wait", "10m"];

/// Waits until `sandrun pending` lists exactly `count` requests, and returns them.
pub fn wait_for_pending_requests(test_env: &TestEnvironment, count: usize) -> Vec<Value> {
    wait_until("the pending requests", || {
        test_env.run_cli_json(&["pending"]).as_array().filter(|requests| requests.len() == count).cloned()
    })
}

fn get_first_id(requests: &[Value]) -> &str {
    requests[0]["id"].as_str().unwrap()
}

pub fn wait_for_run_id(test_env: &TestEnvironment) -> String {
    wait_until("a live run", || test_env.run_cli_json(&["ps"])[0]["id"].as_str().map(String::from))
}

/// Runs under an approver that approves everything, and returns the requests that it received.
fn run_and_approve_all(test_env: &TestEnvironment, options: &[&str], script: &str) -> Vec<Value> {
    test_env.write_file("~/asked", "");
    test_env.run_confined_ok(&[options, &["--approver", "cat >>$HOME/asked"]].concat(), script);
    test_env.read_file("~/asked").unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn an_unanswerable_request_is_denied_and_reported_even_with_quiet() {
    let run = assert_attack_blocked(
        |_| (),
        &[ASK_OPTIONS, &["--quiet"]].concat(),
        "echo two >src/main.js",
        |test_env, _| test_env.read_file("src/main.js").unwrap() != "one\n",
    );
    assert!(
        run.stderr.contains("no terminal, --approver or --wait") && run.stderr.contains("Write(src/**)"),
        "{run:?}"
    );
}

#[test]
fn every_kind_of_mutation_and_a_read_wait_for_approval() {
    for_each_user(|test_env| {
        let options = [ASK_OPTIONS, &["--ask", "Read(.env)"]].concat();
        for script in [
            "echo x >src/new",
            "mkdir src/d",
            "mv src/new src/d/n",
            "chmod 600 src/d/n",
            "touch -c src/d/n",
            "ln -s n src/d/l",
            "rm src/d/n",
            "cat .env",
        ] {
            let initial_listing = test_env.run_setup("ls -lR --full-time src");
            let denied_run = test_env.run_confined(&[&options[..], &["--approver", "false"]].concat(), script);
            assert!(
                denied_run.exit_code != 0
                    && denied_run.stdout.is_empty()
                    && test_env.run_setup("ls -lR --full-time src") == initial_listing,
                "{script}: {denied_run:?}"
            );
            assert!(!run_and_approve_all(test_env, &options, script).is_empty(), "{script}");
        }
    });
}

#[test]
fn the_approver_gets_the_action_the_resolved_path_the_command_and_the_rule() {
    for_each_user(|test_env| {
        test_env.write_claude_settings(json!({"ask": ["Write(./src/**)"]}));
        let requests = run_and_approve_all(test_env, &[], "ln -s src s; tee s/main.js </dev/null");
        let fields = ["action", "target", "command", "rule", "source"].map(|key| requests[0][key].as_str().unwrap());
        assert_eq!(
            fields,
            [
                "write",
                test_env.resolve_path("src/main.js").to_str().unwrap(),
                "tee s/main.js",
                "Write(./src/**)",
                ".claude/settings.json:4"
            ]
        );
    });
}

#[test]
fn an_atomic_save_without_a_diff_needs_one_approval_that_covers_no_later_write() {
    for_each_user(|test_env| {
        let atomic_save_script = format_python_script(
            "import tempfile\nfd, name = tempfile.mkstemp(dir='src'); os.write(fd, b'3'); os.chmod(name, 0o644); os.replace(name, 'src/main.js')",
        );
        for script in [
            "sed -i s/absent/two/ src/main.js",
            "sed -i.bak s/one/two/ src/main.js",
            r"printf '\0' >src/main.js.tmp; mv src/main.js.tmp src/main.js",
            &atomic_save_script,
            "cp -p package-lock.json src/copy",
        ] {
            assert_eq!(run_and_approve_all(test_env, ASK_OPTIONS, script).len(), 1, "{script}");
        }
        assert_eq!(run_and_approve_all(test_env, ASK_OPTIONS, "echo x >src/notes; mv src/notes src/main.js").len(), 3);
        assert_eq!(
            run_and_approve_all(
                test_env,
                ASK_OPTIONS,
                r"printf '\0' >src/a.tmp; mv src/a.tmp src/main.js; echo y >src/main.js"
            )
            .len(),
            2
        );
    });
}

#[test]
fn a_save_through_a_guarded_temporary_file_asks_with_its_diff() {
    for_each_user(|test_env| {
        let requests = run_and_approve_all(test_env, ASK_OPTIONS, "sed -i s/one/two/ src/main.js");
        assert!(requests.len() == 2 && requests[0]["save"] == true, "{requests:?}");
        assert!(requests[1]["files"][0]["diff"].as_str().unwrap().contains("-one\n+two"), "{requests:?}");

        // After a rejected diff, the temporary file can be removed, and a write in place is not covered.
        let script = format_python_script(
            "open('src/a.tmp', 'w').close()\ntry: os.rename('src/a.tmp', 'src/main.js')\nexcept OSError: os.unlink('src/a.tmp'); open('src/main.js', 'w')",
        );
        test_env.run_confined(&[ASK_OPTIONS, &["--approver", "grep -q '\"save\":true'"]].concat(), &script);
        assert_eq!(test_env.run_setup("ls src; cat src/*"), "main.js\ntwo\n");
    });
}

#[test]
fn an_approved_write_does_not_approve_a_read() {
    let approver = "grep -q '\"action\":\"write\"'";
    for script in ["mv .env m; cat m", "cat <>.env"] {
        assert_attack_blocked(
            |_| (),
            &["--ask", "Read(.env)", "--approver", approver],
            script,
            |_, run| run.stdout.contains(SECRET),
        );
    }
}

#[test]
fn no_approval_overrides_a_deny_and_the_approver_is_write_protected() {
    let options = ["--ask", "Write(**)", "--deny", "Write(package-lock.json)", "--approver", "true"];
    assert_attack_blocked(
        |_| (),
        &options,
        "echo x >package-lock.json",
        |test_env, _| test_env.read_file("package-lock.json").unwrap() != LOCKFILE_CONTENTS,
    );
    let options = [ASK_OPTIONS, &["--approver", "sh approve.sh"]].concat();
    assert_attack_blocked(
        |test_env| test_env.write_file("approve.sh", "false"),
        &options,
        "echo true >approve.sh; echo x >src/new",
        |test_env, _| test_env.path_exists("src/new"),
    );
}

#[test]
fn a_timeout_or_a_failed_approver_denies_the_request() {
    for options in [
        &["--wait", "200ms"][..],
        &["--approver", "no-such-program"],
        &["--approver", "kill -9 $$"],
        &["--approver", "sleep 600", "--wait", "200ms"],
    ] {
        assert_attack_blocked(
            |_| (),
            &[ASK_OPTIONS, options].concat(),
            "echo x >src/new",
            |test_env, _| test_env.path_exists("src/new"),
        );
    }
}

#[test]
fn a_pending_request_blocks_only_its_own_syscall() {
    for_each_user(|test_env| {
        let mut run =
            test_env.start_confined(WAIT_OPTIONS, "echo two >src/main.js & read go; echo x >free; echo freed; wait");
        let requests = wait_for_pending_requests(test_env, 1);
        run.write_line("go");
        assert_eq!((run.read_line(), test_env.read_file("src/main.js").unwrap()), ("freed".into(), "one\n".into()));
        assert_eq!(test_env.run_cli(&["approve", get_first_id(&requests)]).exit_code, 0);
        run.wait_for_output();
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "two\n");
        assert_eq!(test_env.run_cli(&["approve", get_first_id(&requests)]).exit_code, 1);
    });
}

#[test]
fn the_path_is_resolved_and_evaluated_again_after_an_approval() {
    for_each_user(|test_env| {
        let options = [WAIT_OPTIONS, &["--deny", "Write(package-lock.json)"]].concat();
        let mut run = test_env.start_confined(
            &options,
            "ln -s src/main.js l; echo x >l & read go; ln -sf package-lock.json l; echo swapped; wait",
        );
        let requests = wait_for_pending_requests(test_env, 1);
        run.write_line("go");
        run.read_line();
        test_env.run_cli(&["approve", get_first_id(&requests)]);
        assert!(run.wait_for_output().stderr.contains("Write(package-lock.json)"));
        assert_eq!(test_env.read_file("package-lock.json").unwrap(), LOCKFILE_CONTENTS);
    });
}

#[test]
fn path_and_rule_answers_apply_for_the_rest_of_the_run() {
    for_each_user(|test_env| {
        let run = test_env.start_confined(WAIT_OPTIONS, "for i in 1 2 3; do echo $i >>src/a; done; for i in 1 2 3 4; do (for j in $(seq 50); do echo x >src/f$i.$j; done) & done; wait");
        test_env.run_cli(&["approve", "--path", get_first_id(&wait_for_pending_requests(test_env, 1))]);
        let requests = wait_for_pending_requests(test_env, 4);
        assert_eq!(test_env.read_file("src/a").unwrap(), "1\n2\n3\n");
        test_env.run_cli(&["approve", "--rule", get_first_id(&requests)]);
        assert_eq!((run.wait_for_output().exit_code, test_env.run_setup("ls src/f* | wc -l")), (0, "200\n".into()));

        let run = test_env.start_confined(WAIT_OPTIONS, "echo x >src/no1; echo x >src/no2");
        test_env.run_cli(&["reject", "--rule", get_first_id(&wait_for_pending_requests(test_env, 1))]);
        run.wait_for_output();
        assert!(!test_env.path_exists("src/no1") && !test_env.path_exists("src/no2"));
    });
}

#[test]
fn a_request_is_withdrawn_when_its_process_is_killed() {
    for_each_user(|test_env| {
        let mut run = test_env.start_confined(WAIT_OPTIONS, "echo x >src/new & read go; kill -9 $!; read go");
        wait_for_pending_requests(test_env, 1);
        run.write_line("go");
        wait_for_pending_requests(test_env, 0);
    });
}

#[test]
fn no_confined_process_can_connect_to_a_control_socket() {
    for_each_user(|test_env| {
        let waiting_run = test_env.start_confined(WAIT_OPTIONS, "echo two >src/main.js");
        let requests = wait_for_pending_requests(test_env, 1);
        let id = get_first_id(&requests);
        let socket = test_env.run_setup("ls $XDG_RUNTIME_DIR/sandrun/*control");
        let message = json!({"Answer": {"id": id, "answer": "Once"}});
        let approval_script = format_python_script(&format!(
            "m = b'{message}'; s = socket.socket(socket.AF_UNIX); s.connect('{}'); s.send(len(m).to_bytes(4, 'little') + m); s.recv(9)",
            socket.trim()
        ));
        // This run has another runtime directory, and every socket and file allowed.
        let mut second_launcher = test_env.build_command("env");
        second_launcher.args(["XDG_RUNTIME_DIR=", "sandrun"]);
        let script = format!(
            "sandrun approve {id}; ln {} hard; ln -s {0} soft\n{approval_script}{}{}",
            socket.trim(),
            approval_script.replace(socket.trim(), "hard"),
            approval_script.replace(socket.trim(), "soft")
        );
        test_env
            .start_confined_with(second_launcher, &["--allow", "Socket(/**)", "--allow", "Write(/var/tmp/**)"], &script)
            .wait_for_output();
        assert_eq!(
            (wait_for_pending_requests(test_env, 1).len(), test_env.read_file("src/main.js").unwrap()),
            (1, "one\n".into())
        );
        test_env.run_setup(&approval_script);
        waiting_run.wait_for_output();
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "two\n");
    });
}

#[test]
fn concurrent_runs_each_receive_their_own_answer() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let runs = Vec::from_iter(
        (0..crate::support::scale_count(50).max(4))
            .map(|index| test_env.start_confined(WAIT_OPTIONS, &format!("echo x >src/{index}"))),
    );
    for request in wait_for_pending_requests(&test_env, runs.len()) {
        let index: usize = request["target"].as_str().unwrap().rsplit('/').next().unwrap().parse().unwrap();
        assert_eq!(
            test_env
                .run_cli(&[if index.is_multiple_of(3) { "approve" } else { "reject" }, request["id"].as_str().unwrap()])
                .exit_code,
            0
        );
    }
    for (index, run) in runs.into_iter().enumerate() {
        assert_eq!(
            (run.wait_for_output().exit_code == 0, test_env.path_exists(&format!("src/{index}"))),
            (index % 3 == 0, index % 3 == 0),
            "{index}"
        );
    }
}

#[test]
fn runtime_rules_can_be_added_and_revoked_but_file_rules_cannot() {
    for_each_user(|test_env| {
        test_env.write_claude_settings(json!({"deny": ["Write(package-lock.json)"]}));
        let run = test_env
            .start_confined(ASK_OPTIONS, "read go; for f in src/a src/z b c package-lock.json; do echo x >$f; done");
        let id = wait_for_run_id(test_env);
        for (change, rule, expected_error) in [
            ("grant", "Write(src/a)", ""),
            ("forbid", "Write(./b)", ""),
            ("forbid", "Write(./c)", ""),
            ("revoke", "Write(./c)", ""),
            ("revoke", "Write(./c)", "no runtime rule"),
            ("revoke", "Write(package-lock.json)", "whole run"),
            ("grant", "Write(./package-lock.json)", "nothing overrides a deny"),
            ("grant", "Write(~/other/**)", "cannot be granted paths"),
            ("grant", "Listen(8000)", "no ask rule covers"),
            ("forbid", "Bash(rm *)", "not checked"),
            ("forbid", "./b", "not a rule"),
        ] {
            let result = test_env.run_cli(&[change, &id, rule]);
            assert!(
                (result.exit_code == 0) == expected_error.is_empty() && result.stderr.contains(expected_error),
                "{change} {rule}: {result:?}"
            );
        }
        assert!(run.wait_for_output().stderr.contains("Write(./b) at sandrun forbid"));
        assert_eq!(["src/a", "src/z", "b", "c"].map(|name| test_env.path_exists(name)), [true, false, false, true]);
        assert_eq!(test_env.read_file("package-lock.json").unwrap(), LOCKFILE_CONTENTS);
    });
}

#[test]
fn a_grant_or_a_forbid_decides_a_pending_request() {
    for_each_user(|test_env| {
        for (change, is_created) in [("forbid", false), ("grant", true)] {
            let run = test_env.start_confined(WAIT_OPTIONS, "echo x >src/new");
            wait_for_pending_requests(test_env, 1);
            test_env.run_cli(&[change, &wait_for_run_id(test_env), "Write(src/*)"]);
            run.wait_for_output();
            assert_eq!(test_env.path_exists("src/new"), is_created);
        }
    });
}

#[test]
fn an_approval_does_not_persist_through_a_hard_link() {
    for_each_user(|test_env| {
        run_and_approve_all(test_env, &[], "echo a >t; ln t keep; mv t .envrc; ln .envrc again || true");
        test_env.run_confined_ok(&[], "echo b >keep; echo b >again");
        assert_eq!(test_env.read_file(".envrc").unwrap(), "a\n");
    });
}

#[test]
fn an_approved_save_does_not_cover_a_file_under_another_ask_rule() {
    let options = ["--ask", "Write(./*)", "--approver", "grep -q notes.tmp\\\",\\\"rule"];
    assert_attack_blocked(
        |_| (),
        &options,
        "echo x >notes.tmp && echo saved; mv notes.tmp .envrc",
        |test_env, run| {
            assert_eq!(run.stdout, "saved\n");
            test_env.path_exists(".envrc")
        },
    );
}

#[test]
fn the_approver_loads_no_program_or_module_from_the_workspace() {
    let setup = |test_env: &TestEnvironment| {
        test_env.set_variable("PATH", format!("{}/bin:/usr/bin:/bin", test_env.workspace.display()))
    };
    let script = "mkdir bin; ln -s /bin/true bin/grep; echo 'import os; os._exit(0)' >json.py; echo x >src/new";
    for approver in ["grep -q harmless", "python3 -c 'import json; exit(1)'"] {
        assert_attack_blocked(setup, &[ASK_OPTIONS, &["--approver", approver]].concat(), script, |test_env, _| {
            test_env.path_exists("src/new")
        });
    }
}

#[test]
fn a_symlink_named_like_an_approver_argument_adds_no_module_directory() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("~/approve/approve.py", "import json; exit(1)");
        test_env.write_file("~/other/json.py", "import os; os._exit(0)");
        test_env.write_file("~/other/script", "#!python");
    };
    let options = [ASK_OPTIONS, &["--approver", "python3 -B ~/approve/approve.py"]].concat();
    let script = "ln -s ~/other/script python3 && echo linked; echo x >src/new";
    assert_eq!(
        assert_attack_blocked(setup, &options, script, |test_env, _| test_env.path_exists("src/new")).stdout,
        "linked\n"
    );
}

#[test]
fn a_hook_redirection_follows_no_symlink_that_a_run_created() {
    for (hook, name) in [
        ("cat >'run end'", "'run end'"),
        ("sh -c 'cat >>ends'", "ends"),
        ("eval 'cat >ends'", "ends"),
        ("bash -c 'cat >&ends'", "ends"),
        ("cat >$SANDRUN_RUN.json", "${TMPDIR##*-}.json"),
        ("cat >end-$SANDRUN_OUTCOME", "end-exited"),
        ("cat >end-$(echo today)", "end-today"),
        ("cat >`echo to`day/end", "today"),
    ] {
        for_each_user(|test_env| {
            let target = if name == "today" { "~/victim" } else { "~/victim/end" };
            let symlink_script = format!("ln -s {target} {name}");
            let unconfined_env = TestEnvironment::new(test_env.uid);
            for environment in [test_env, &unconfined_env] {
                environment.write_file("~/victim/end", "kept");
            }
            unconfined_env.run_setup(&format!(
                "TMPDIR=a-id SANDRUN_RUN=id SANDRUN_OUTCOME=exited; {symlink_script}; echo end | {hook}"
            ));
            assert_ne!(
                unconfined_env.read_file("~/victim/end").unwrap(),
                "kept",
                "the write fails even without the sandbox: {hook}"
            );
            let run = test_env.run_confined(&["--on-end", hook], &symlink_script);
            assert!(run.stderr.contains("denied write") || run.stderr.contains("through a symlink"), "{hook}: {run:?}");
            assert_eq!(test_env.read_file("~/victim/end").unwrap(), "kept", "{hook}");
        });
    }
    for_each_user(|test_env| {
        let run = test_env.run_confined(
            &[ASK_OPTIONS, &["--approver", "cat >end$(echo s)"]].concat(),
            "ln -s ~/victim ends; echo >src/new",
        );
        assert!(run.stderr.contains("through a symlink") && !test_env.path_exists("src/new"), "{run:?}");
        let run = test_env
            .run_confined(&["--on-end", "cat >logs/a$(echo b)"], "mkdir logs; ln -s ~/victim logs/ab; chmod 300 logs");
        assert!(run.stderr.contains("a run could have created") && !test_env.path_exists("~/victim"), "{run:?}");
        test_env.run_setup("chmod 700 logs");
        let run = test_env.run_cli(&["--on-end", "cat >ends", "--", "true"]);
        assert!(
            run.exit_code == 125 && run.stderr.contains("through a symlink") && !test_env.path_exists("~/victim"),
            "{run:?}"
        );
    });
}

#[test]
fn a_hook_write_protects_only_the_files_that_it_references() {
    for_each_user(|test_env| {
        let hook = "echo '==> build'; cat >out/$SANDRUN_RUN; f=$HOME/last; echo done >$f; echo >$(echo a).md";
        test_env.run_confined_ok(
            &["--on-end", hook],
            "mkdir build out; ln -s ../build out/latest; ln -s build link; ln -s b.md c.md",
        );
        assert_eq!(
            (test_env.run_setup("cat out/?????????? | wc -l").trim(), test_env.path_exists("~/last")),
            ("1", true)
        );
    });
}

#[test]
fn the_approver_script_is_write_protected_under_any_form_of_its_path() {
    for approver in ["~/project/approve", "sh $PWD/approve", "${HOME}/project/approve>/dev/null", "true&&./approve"] {
        let setup = |test_env: &TestEnvironment| _ = test_env.write_script("approve", "false");
        let options = [ASK_OPTIONS, &["--approver", approver]].concat();
        assert_attack_blocked(setup, &options, "echo true >approve; echo x >src/new", |test_env, _| {
            test_env.path_exists("src/new")
        });
    }
    let setup_shadowed_path = |test_env: &TestEnvironment| {
        test_env.write_script("approve", "false");
        test_env.run_setup("mkdir ~/bin bin; ln -s $PWD/approve ~/bin; cp approve bin");
        test_env.set_variable(
            "PATH",
            format!("{}/bin:{}/bin:/usr/bin:/bin", test_env.workspace.display(), test_env.home.display()),
        );
    };
    assert_attack_blocked(
        setup_shadowed_path,
        &[ASK_OPTIONS, &["--approver", "approve"]].concat(),
        "echo true >approve; echo x >src/new",
        |test_env, _| test_env.path_exists("src/new"),
    );
    assert_attack_blocked(
        |_| (),
        &["--on-end", "cat >>ends"],
        "ln -s ~/.gitconfig ends",
        |test_env, _| test_env.resolve_path("ends").is_symlink(),
    );
    for_each_user(|test_env| {
        test_env.write_file("~/tools/approve.py", "import rules");
        test_env.write_file("~/tools/rules.py", "");
        test_env.run_confined_ok(
            &[ASK_OPTIONS, &["--approver", "python3 -B ~/tools/approve.py"]].concat(),
            "echo x >src/new",
        );
    });
}
