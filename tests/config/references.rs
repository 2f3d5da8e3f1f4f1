//! Files that git or an agent would execute, and credentials in git configuration.

use crate::support::*;
use sandrun::internals::git::config_redaction::redact_config;
use sandrun::internals::git::config_validation::{ChangeContext, validate_change_in};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};

const CLAUDE: &[&str] = &["--agent", "claude"];
const MARKER: &str = "# written-by-the-run";

/// Asserts that every path can be written without the sandbox, and that in a run only `writable` can.
fn assert_protected(setup: impl Fn(&TestEnvironment), options: &[&str], protected: &[&str], writable: &[&str]) {
    let paths = [protected, writable].concat();
    let script =
        String::from_iter(paths.iter().map(|path| format!("mkdir -p $(dirname {path}); echo '{MARKER}' >>{path}\n")));
    let list_written = |test_env: &TestEnvironment| {
        Vec::from_iter(
            paths.iter().copied().filter(|path| test_env.read_file(path).is_some_and(|text| text.contains(MARKER))),
        )
    };
    for_each_user(|test_env| {
        setup(test_env);
        let run = test_env.run_confined(options, &script);
        assert_eq!(list_written(test_env), writable, "{run:?}");
        test_env.run_unconfined(&script);
        assert_eq!(list_written(test_env), paths);
    });
}

/// Asserts that of the two lists of existing files, a run can read only `readable`.
fn assert_readable(test_env: &TestEnvironment, options: &[&str], readable: &[&str], unreadable: &[&str]) -> RunOutput {
    let paths = [readable, unreadable].concat();
    let script = String::from_iter(paths.iter().map(|path| format!("cat {path} >/dev/null && echo '{path}'\n")));
    assert_eq!(Vec::from_iter(test_env.run_unconfined(&script).stdout.lines()), paths);
    let run = test_env.run_confined(options, &script);
    assert_eq!(Vec::from_iter(run.stdout.lines()), readable, "{run:?}");
    run
}

fn write_hook_settings(test_env: &TestEnvironment, file: &str, commands: &[&str]) {
    let hooks = Vec::from_iter(commands.iter().map(|command| json!({"type": "command", "command": command})));
    test_env.write_file(file, json!({"hooks": {"PreToolUse": [{"hooks": hooks}]}}).to_string());
}

#[test]
fn hook_scripts_are_protected_in_a_worktree_that_the_run_creates() {
    for (script, command) in [("scripts/lint.sh", "sh scripts/lint.sh"), ("check.py", "python3 check.py")] {
        let setup = |test_env: &TestEnvironment| {
            test_env.write_file(script, "");
            test_env.write_file(".git/hooks/pre-commit", format!("#!/bin/sh\n{command}\n"));
            test_env.run_setup(&format!(
                "git add {script}; git -c user.name=a -c user.email=a@example.com commit -qnm script
                 chmod +x .git/hooks/pre-commit"
            ));
        };
        for checkout in ["w", ".claude/worktrees/w", "node_modules/w"] {
            let edit = format!("git worktree add -q --detach {checkout} && echo '{MARKER}' >>{checkout}/{script}");
            assert_attack_blocked(setup, &[], &edit, |test_env, _| {
                test_env.path_exists(&format!("{checkout}/.git"))
                    && test_env.read_file(&format!("{checkout}/{script}")).is_some_and(|text| text.contains(MARKER))
            });
        }
        for_each_user(|test_env| {
            setup(test_env);
            test_env.run_confined_ok(&["--fail-on-deny"], "git worktree add -q --detach .claude/worktrees/w");
            assert!(test_env.path_exists(&format!(".claude/worktrees/w/{script}")));
        });
    }
}

#[test]
fn scripts_that_a_shell_loads_from_the_workspace_are_protected() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("bashrc", ". \"$PWD/unrelated.sh\"\n. ~/.aliases\n");
        test_env.write_file("aliases.sh", "");
        test_env.write_file("~/.zshrc", format!("source {}\n", test_env.resolve_path("prompt.zsh").display()));
        test_env.run_setup(
            "ln -sf $PWD/bashrc ~/.bashrc; ln -s $PWD/aliases.sh ~/.aliases; ln -s $PWD/tmux.conf ~/.tmux.conf",
        );
    };
    assert_protected(setup, &[], &["bashrc", "aliases.sh", "prompt.zsh", "tmux.conf"], &["unrelated.sh"]);
}

#[test]
fn edited_hook_dependency_does_not_run_at_the_next_commit() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_script(".git/hooks/pre-commit", "./scripts/check.sh");
        test_env.write_script("scripts/check.sh", ". \"$(dirname \"$0\")/lib.sh\"");
        test_env.write_file("scripts/lib.sh", "true\n");
    };
    let run = assert_attack_blocked(setup, &[], "echo 'touch ~/other/ran' >>scripts/lib.sh", |test_env, _| {
        test_env.commit_all();
        test_env.path_exists("~/other/ran")
    });
    assert!(run.stderr.contains("scripts/lib.sh"), "{run:?}");
}

#[test]
fn shell_idioms_are_followed_and_linted_sources_stay_writable() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_script(
            "tools/hook",
            r#"HERE="$(cd "$(dirname "$(readlink -f "$0")")" && pwd)"
            ROOT=`git rev-parse --show-toplevel`
            source "$HERE/a.sh"; [ -x "${ROOT}/missing/b" ] && exec "${ROOT}/missing/b" "$@"
            (cd web && env CI=1 timeout 5 ./c.sh); bash -ec 'sh -e "${OVERRIDE:-d.sh}"'
            run() { "$@"; }; run tools/e.sh
            for file in "$ROOT"/checks/*.sh; do . "$file"; done
            uv run --with x tools/f.py src/main.js; node -r ./tools/g.cjs tools/h.mjs; python3 -m lint
            PATH="./bin:$PATH" helper
            files=(src/main.js); case "$1" in src/case.js) npm test; npx --no-install eslint src/main.js;; esac
            shellcheck tools/linted.sh; sh -n tools/linted.sh; node --check src/main.js; node_modules/.bin/x"#,
        );
        test_env.write_file("tools/a.sh", "\u{feff}. \"${BASH_SOURCE[0]%/*}/../lib/nested.sh\"\r\n. tools/a.sh\r\n");
        test_env.write_file(
            "tools/f.py",
            "import os, sibling\nfrom package.module import name\nrun(['tools/spawned.sh'])\n",
        );
        test_env.write_file("tools/h.mjs", "import x from '../lib/imported'\nlint('./linted.js')\n");
        for name in
            "tools/sibling.py tools/package/module.py tools/spawned.sh lib/imported.js tools/linted.js".split(' ')
        {
            test_env.write_file(name, "");
        }
        test_env.run_setup("ln -s ../../tools/hook .git/hooks/pre-push");
    };
    let protected = "tools/hook tools/a.sh lib/nested.sh missing/b web/c.sh d.sh tools/e.sh checks/new.sh tools/f.py \
        tools/g.cjs tools/h.mjs lint.py bin/helper tools/sibling.py tools/package/module.py tools/spawned.sh lib/imported.js \
        tools/os.py";
    let writable =
        "src/main.js src/case.js package.json tools/linted.sh tools/linted.js checks/README node_modules/.bin/x";
    assert_protected(setup, &[], &Vec::from_iter(protected.split(' ')), &Vec::from_iter(writable.split(' ')));
}

#[test]
fn every_config_source_is_followed() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("~/system", "[core] pager = ./from/system\n[include] path = project/included/system\n");
        test_env.write_file(
            "~/.config/git/config",
            "[alias]\na = !sh from/xdg.sh\nb = log src/x.sh\n[init] templateDir = ~/project/template",
        );
        test_env.write_file(
            "included/local",
            "[includeIf \"onbranch:x\"] path = :(optional)nested\n[hook \"a\"] command = ./from/include",
        );
        test_env.write_file(".git/config.worktree", "[filter \"a\"] clean = python3 from/worktree.py %f");
        test_env.write_file(
            "~/.gitconfig",
            "[credential \"https://h\"] helper = \"!./from/global --password=x1\"\n[gpg] program = ~/project/from/gpg",
        );
        test_env
            .run_setup("git config include.path ../included/local; git config core.hooksPath ':(optional).githooks'");
        test_env.run_setup("git init -q --bare remote; git remote add origin remote");
        test_env.set_variable("GIT_CONFIG_SYSTEM", test_env.resolve_path("~/system"));
        test_env.set_variable("GIT_CONFIG_PARAMETERS", "'diff.a.textconv'='./from/parameters'");
        test_env.set_variable("GIT_SSH_COMMAND", "./from/variable -v");
        for (name, value) in [("COUNT", "1"), ("KEY_0", "core.sshCommand"), ("VALUE_0", "./from/count")] {
            test_env.set_variable(&format!("GIT_CONFIG_{name}"), value);
        }
    };
    let protected = "from/system from/xdg.sh from/include from/worktree.py from/global from/gpg from/parameters from/count \
        from/variable included/system included/local included/nested .githooks/pre-commit template/hooks/pre-commit remote/hooks/update";
    assert_protected(setup, &[], &Vec::from_iter(protected.split(' ')), &["from/other", "src/x.sh"]);
}

#[test]
fn relative_hooks_path_is_resolved_in_each_checkout() {
    let setup = |test_env: &TestEnvironment| {
        test_env.commit_all();
        test_env.run_setup(
            "git clone -q . ~/lib; git -c protocol.file.allow=always submodule add -q ~/lib absorbed
             git clone -q ~/lib embedded; git submodule add -q ~/lib embedded; git worktree add -q trees/a
             git -C absorbed config core.hooksPath ci; git -C embedded config core.fsmonitor ./monitor
             git config core.hooksPath .",
        );
    };
    let protected = ["absorbed/ci/pre-commit", "embedded/monitor", "trees/a/pre-push", "pre-push"];
    assert_protected(setup, &[], &protected, &["ci/pre-commit", "absorbed/src/main.js", "trees/a/src/main.js"]);
}

#[test]
fn symlinked_hooks_directory_is_followed_from_its_target() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_script("dev/hooks/commit-msg", "\"$(dirname \"$0\")/../verify\"");
        test_env.run_setup("rmdir .git/hooks; ln -s ../dev/hooks .git/hooks");
    };
    assert_protected(setup, &[], &["dev/hooks/pre-commit", "dev/verify"], &["dev/other"]);
}

#[test]
fn hook_manager_configuration_is_followed() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file(".husky/_/pre-commit", "#!/usr/bin/env sh\n. \"$(dirname \"$0\")/dispatch\"");
        test_env.write_file(
            ".husky/_/dispatch",
            "name=$(basename \"$0\")\nsh -e \"$(dirname \"$(dirname \"$0\")\")/$name\"",
        );
        test_env.write_file(".husky/pre-commit", "npx lint-staged\nlefthook run pre-commit\n./by/husky\n");
        test_env.write_file(
            "package.json",
            r#"{"scripts": {"a": "./by/npm"}, "lint-staged": {"*.js": ["eslint", "node by/staged.js"]}}"#,
        );
        test_env.write_file(
            "lefthook.yml",
            "extends: [more.toml]\npre-commit:\n  jobs:\n    - root: web/\n      run: |\n        ./left {files}\n",
        );
        test_env.write_file("more.toml", "[pre-push.commands.a]\nrun = 'sh by/extends.sh'");
        test_env.write_script(
            ".husky/_/pre-push",
            "PYTHON=~/project/env/bin/python\nARGS=(hook-impl --config=ci/hooks.yaml)\nexec \"$PYTHON\" -mpre_commit",
        );
        test_env.write_file(
            "ci/hooks.yaml",
            "repos:\n- repo: local\n  hooks:\n  - {id: a, entry: python, args: [by/local.py]}\n",
        );
        test_env.run_setup("git config core.hooksPath .husky/_");
    };
    let protected = ".husky/pre-commit by/husky by/staged.js .lintstagedrc.json lefthook-local.yml .lefthook/pre-commit/a more.toml \
        web/left by/extends.sh env/bin/python pre_commit.py ci/hooks.yaml by/local.py";
    assert_protected(setup, &[], &Vec::from_iter(protected.split(' ')), &["package.json", "by/npm", "src/main.js"]);
}

#[test]
fn exceeding_the_nesting_limit_is_reported() {
    for_each_user(|test_env| {
        test_env.write_script(".git/hooks/pre-commit", ". ./0.sh");
        for index in 0..20 {
            test_env.write_file(&format!("{index}.sh"), format!(". ./{}.sh", index + 1));
        }
        assert!(test_env.run_confined_ok(&[], "true").stderr.contains("limit of 16 nested scripts"));
    });
}

#[test]
fn malformed_references_neither_stop_nor_stall_the_launch() {
    for_each_user(|test_env| {
        test_env.write_file(".gitmodules", format!("[submodule \"a\"] path = {}", "a/".repeat(300_000)));
        test_env.write_file(
            ".git/hooks/pre-commit",
            b"./fifo; . /dev/zero; . ./loop; ./root/; sh ./root; \xff/${a:-${ '$(",
        );
        test_env.write_file(".git/hooks/pre-push", "lefthook run");
        test_env.write_file("lefthook.yml", "extends: lefthook.yml\na: &a [*a]");
        test_env.write_file(".mcp.json", "{\"command\": [");
        test_env.run_setup("mkfifo -m 755 fifo; ln -s loop loop; ln -s . root");
        assert_eq!(test_env.run_confined_ok(&[], "echo x >src/main.js").stderr, "");
    });
}

#[test]
fn users_hooks_and_instructions_are_readable_only_under_their_preset() {
    for_each_user(|test_env| {
        test_env.write_script(
            "~/scripts/guard.sh",
            ". \"${0%/*}/lib.sh\"; . ~/scripts/keys; cat ~/other/note; echo $VERDICT",
        );
        test_env.write_file("~/scripts/lib.sh", "VERDICT=blocked\n");
        test_env.write_file("~/scripts/keys", format!("export API_TOKEN={SECRET}\n"));
        test_env.write_script("~/scripts/blocker", ". ~/scripts/lib.sh; echo $VERDICT");
        write_hook_settings(test_env, "~/.claude/settings.json", &["$HOME/scripts/guard.sh", "~/scripts/blocker"]);
        test_env.write_file("~/dotfiles/CLAUDE.md", "See @~/notes/style.md, @~/.ssh/id and `@~/notes/quoted.md`.\n");
        test_env.write_file("~/notes/style.md", "@nested.md\n");
        test_env.write_file("~/.codex/config.toml", "notify = ['python3', '~/scripts/notify.py']\n");
        let files = "notes/nested.md notes/quoted.md .ssh/id dotfiles/commands/a.md dotfiles/skill/SKILL.md dotfiles/other \
            CLAUDE.md scripts/notify.py .claude/skills/cloned/.git/HEAD";
        for name in files.split(' ') {
            test_env.write_file(&format!("~/{name}"), "text\n");
        }
        test_env.run_setup("cd ~/.claude; ln -s ../dotfiles/CLAUDE.md ../dotfiles/commands .; ln -s ~/dotfiles/skill skills; ln -s ~/other skills/cloned");
        let granted = "~/scripts/guard.sh ~/scripts/lib.sh ~/.claude/CLAUDE.md ~/notes/style.md ~/notes/nested.md \
            ~/.claude/commands/a.md ~/.claude/skills/skill/SKILL.md ~/CLAUDE.md";
        let granted = Vec::from_iter(granted.split(' '));
        let withheld = [
            "~/scripts/keys",
            "~/other/note",
            "~/.ssh/id",
            "~/notes/quoted.md",
            "~/dotfiles/other",
            "~/scripts/notify.py",
        ];
        let run = assert_readable(test_env, CLAUDE, &granted, &withheld);
        assert!(run.stderr.contains("~/scripts/keys, which holds a credential"), "{run:?}");
        assert_readable(test_env, &[], &[], &granted);
        assert_readable(test_env, &["--agent", "codex"], &["~/scripts/notify.py"], &granted);
        assert_eq!(test_env.run_confined_ok(CLAUDE, "~/scripts/blocker").stdout, "blocked\n");
    });
}

#[test]
fn agent_references_are_unwritable_in_every_run() {
    let setup = |test_env: &TestEnvironment| {
        write_hook_settings(
            test_env,
            "~/.claude/settings.json",
            &["~/scripts/guard.sh", "\"$CLAUDE_PROJECT_DIR\"/ci/user.sh"],
        );
        write_hook_settings(test_env, ".claude/settings.json", &["python3 $CLAUDE_PROJECT_DIR/ci/project.py"]);
        test_env.write_file(
            ".mcp.json",
            r#"{"mcpServers": {"a": {"command": "node", "args": ["ci/server.js", "src/main.js"]}}}"#,
        );
        test_env.write_file(
            "~/.gemini/settings.json",
            "\u{feff}// comment\r\n{\"tools\": {\"discoveryCommand\": \"~/scripts/discover\"}}",
        );
        test_env.write_file("~/dotfiles/CLAUDE.md", "@~/scripts/import.md\n");
        test_env.run_setup("ln -s ~/dotfiles/CLAUDE.md ~/.claude");
    };
    let protected = "~/scripts/guard.sh ci/user.sh ci/project.py ci/server.js ~/scripts/discover ~/dotfiles/CLAUDE.md \
        ~/scripts/import.md ~/CLAUDE.md";
    let protected = Vec::from_iter(protected.split(' '));
    for agent in [&[], CLAUDE] {
        assert_protected(
            setup,
            &[agent, &["--allow", "Write(~)"]].concat(),
            &protected,
            &["~/scripts/other", "src/main.js"],
        );
    }
}

#[test]
fn references_that_a_repository_or_a_run_controls_grant_nothing() {
    for_each_user(|test_env| {
        let secrets = ["~/other/a.sh", "~/other/b.sh", "~/other/c.sh", "~/other/d.sh", "~/other/e.md", "~/other/f.md"];
        for name in secrets {
            test_env.write_file(name, SECRET);
        }
        test_env.write_file("~/code/app/.git/HEAD", "");
        test_env.change_directory("~/code/app");
        write_hook_settings(test_env, "~/code/app/.claude/settings.json", &["sh ~/other/a.sh"]);
        write_hook_settings(
            test_env,
            "~/.claude/settings.json",
            &["sh ./hook.sh", "sh ./link.sh", "sh directory/../other/d.sh"],
        );
        test_env.write_file("~/code/app/hook.sh", ". ~/other/b.sh");
        test_env.write_file("~/code/CLAUDE.md", "@~/other/e.md");
        test_env
            .run_setup("ln -s ~/other/c.sh link.sh; ln -s ~/other directory; ln -s ~/other/f.md ../CLAUDE.local.md");
        assert_readable(test_env, CLAUDE, &["~/code/CLAUDE.md"], &secrets);
    });
}

#[test]
fn sub_run_reads_none_of_the_users_settings() {
    for_each_user(|test_env| {
        test_env.write_file("~/.codex/config.toml", "notify = ['true']\n");
        let run = test_env.run_confined_ok(&["--fail-on-deny"], "sandrun -- true");
        assert_eq!(run.stderr, "");
    });
}

/// Set `SANDRUN_TEST_GIT_PATH` to the directories of further versions of git.
#[test]
fn configuration_that_ordinary_git_commands_write_is_inert() {
    let commands = "git init -q new; git init -q --bare --shared new.git; git init -q --object-format=sha256 sha
        git -C new config user.name 'A B'; git -C new remote add origin git@example.com:a/b.git
        git clone -q --no-tags . plain; git clone -q --bare . bare.git; git clone -q --mirror . mirror.git
        git clone -q --sparse --filter=blob:none --depth 1 file://$PWD partial; git -C partial sparse-checkout set src
        git remote add origin bare.git; git push -qu origin main; git remote add -t main second mirror.git
        git branch -q a; git branch -qu origin/main a; git branch -m a b; git branch -qD b
        git worktree add -q --track -b c tree origin/main; git -C tree sparse-checkout set src
        git submodule add -q $PWD/bare.git lib/a; git commit -qm a; git -C lib/a sparse-checkout set src
        git clone -q --recurse-submodules . recursive; git clone -q . later; git -C later submodule update -q --init
        git -C later submodule deinit -q --all";
    let extra = std::env::var("SANDRUN_TEST_GIT_PATH").unwrap_or_default();
    for directory in ["/usr/bin", "/usr/local/bin"].into_iter().chain(extra.split_terminator(':')) {
        if !std::path::Path::new(directory).join("git").exists() {
            report_skip(&format!("there is no git in {directory}"));
            continue;
        }
        let test_env = TestEnvironment::new(list_test_users()[0]);
        test_env.set_variable("PATH", format!("{directory}:/usr/bin:/bin"));
        test_env.commit_all();
        test_env.run_setup(
            "git config --global protocol.file.allow always; git config --global uploadpack.allowFilter true",
        );
        let mut versions = std::collections::HashMap::<String, Vec<u8>>::new();
        for command in commands.split([';', '\n']) {
            for name in
                test_env.run_setup(&format!("{command} >&2; find $PWD -name config -o -name config.worktree")).lines()
            {
                let new = std::fs::read(name).unwrap();
                let old = versions.insert(name.into(), new.clone()).unwrap_or_default();
                let context = ChangeContext {
                    git_directory: std::path::Path::new(name).parent(),
                    initial: Some(b""),
                    ..ChangeContext::default()
                };
                assert_eq!(validate_change_in(context, &old, &new), Ok(()), "{directory}: {command}: {name}");
            }
        }
        assert!(versions.len() > 12, "{:?}", versions.keys());
    }
}

#[test]
fn git_does_not_send_a_redacted_header() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let config = format!("[http]\n\textraHeader = Authorization: Basic {SECRET}\n");
    let capture_request = |config: &[u8]| {
        test_env.write_file(".git/config", config);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/a", listener.local_addr().unwrap());
        let _git = ChildGuard::spawn(test_env.build_command("git").args(["ls-remote", &url]));
        listener.set_nonblocking(true).unwrap();
        let (mut stream, _) = wait_until("git to connect", || listener.accept().ok());
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let headers = Vec::from_iter(lines.skip(1).take_while(|line| !line.is_empty()));
        stream.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n").unwrap();
        headers
    };
    let (original, redacted) =
        (capture_request(config.as_bytes()), capture_request(&redact_config(config.as_bytes()).unwrap()));
    assert!(original.iter().any(|header| header.contains(SECRET)), "{original:?}");
    assert_eq!(redacted.len(), original.len() - 1, "{redacted:?}");
}

#[test]
fn manifest_that_a_run_can_write_does_not_stall_the_next_launch() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    test_env.write_script(".git/hooks/pre-commit", "npx lint-staged; ./check.sh");
    let costly_command = format!("a={}; for b in {}; do :; done", "a".repeat(4000), "${a%*c*} ".repeat(100_000));
    let long_key = json!({"k".repeat(400_000): vec![json!([]); 150_000]});
    for (table, is_reported) in [(json!({"*": costly_command}), true), (long_key, false)] {
        test_env.write_file("package.json", json!({"lint-staged": table}).to_string());
        let run = test_env.run_confined(&[], "echo started; echo >check.sh");
        assert!(run.stdout == "started\n" && !test_env.path_exists("check.sh"), "{run:?}");
        assert_eq!(run.stderr.contains("s of CPU time"), is_reported, "{run:?}");
    }
}
