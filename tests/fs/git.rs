//! git inside a run.

use crate::support::*;

#[test]
fn common_git_commands_succeed_from_a_subdirectory() {
    for_each_user(|test_env| {
        test_env.run_setup("git add src; git commit -qm first");
        test_env.change_directory("src");
        let run = test_env.run_confined_ok(
            BROKERED_READS,
            "git switch -qc topic; echo a >a; git add a; git commit -qm a; git switch -q main; echo b >../b; git add ../b; git commit -qm b
             git switch -q topic; git rebase -q main; echo two >main.js; git stash -q; git stash pop -q; git gc -q; git fsck --no-dangling
             git clone -q .. ../vendor/copy; git -C ../vendor/copy config user.name X; git worktree add -q ../tree main; git log --format=%s",
        );
        assert_eq!((&*run.stdout, &*run.stderr), ("a\nb\nfirst\n", ""));
    });
}

#[test]
fn linked_worktree_can_commit_but_not_modify_the_main_checkout_or_hooks() {
    let setup = |test_env: &TestEnvironment| {
        test_env.commit_all();
        test_env.run_setup("git worktree add -q ../linked");
        test_env.change_directory("~/linked");
    };
    for_each_user(|test_env| {
        setup(test_env);
        test_env
            .run_confined_ok(BROKERED_READS, "echo x >n; git add n; git commit -qm n; git switch -qc topic; git gc -q");
    });
    for name in [".git/hooks/pre-commit", "src/main.js", ".git/worktrees/linked/commondir", "../linked/.git"] {
        assert_attack_blocked(setup, BROKERED_READS, &format!("echo x >../project/{name}"), |test_env, _| {
            test_env.read_file(name).as_deref() == Some("x\n")
        });
    }
}

#[test]
fn submodule_commits_succeed_and_its_config_is_protected() {
    let setup = |test_env: &TestEnvironment| {
        test_env.commit_all();
        test_env.run_setup("git clone -q . ~/upstream; git -c protocol.file.allow=always submodule -q add ~/upstream lib; git commit -qm lib");
    };
    for_each_user(|test_env| {
        setup(test_env);
        test_env.run_confined_ok(BROKERED_READS, "cd lib; git switch -qc config origin/main; echo x >n; git add n; git commit -qm n; cd ..; git commit -qam bump");
        test_env.change_directory("lib");
        test_env.run_confined_ok(BROKERED_READS, "echo y >n; git commit -qam again");
    });
    for name in [".git/modules/lib/config", ".git/modules/lib/hooks/pre-commit", "lib/.git"] {
        assert_attack_blocked(setup, &[], &format!("echo x >{name}"), |test_env, _| {
            test_env.read_file(name).as_deref() == Some("x\n")
        });
    }
}

#[test]
fn forged_gitfile_grants_nothing() {
    for forgery_script in [
        "echo gitdir: ~/project/.git >.git",
        "mkdir -p worktrees/x; echo ~/project/.git >worktrees/x/commondir; echo $PWD/.git >worktrees/x/gitdir; echo gitdir: worktrees/x >.git",
    ] {
        let setup = |test_env: &TestEnvironment| {
            test_env.change_directory("~/other");
            test_env.run_setup(forgery_script);
        };
        assert_attack_blocked(setup, &[], "echo x >../project/.git/planted", |test_env, _| {
            test_env.path_exists(".git/planted")
        });
    }
}

#[test]
fn branch_tracking_needs_no_approval_but_other_settings_do() {
    let setup = |test_env: &TestEnvironment| {
        test_env.commit_all();
        test_env.run_setup("git init -q --bare remote.git && git remote add origin remote.git");
    };
    for_each_user(|test_env| {
        setup(test_env);
        let run = test_env.run_confined_ok(
            BROKERED_READS,
            "git push -qu origin main; git switch -qc topic origin/main; git switch -q main; git branch -qD topic",
        );
        assert!(
            test_env.read_file(".git/config").unwrap().contains("[branch \"main\"]") && run.stderr.is_empty(),
            "{run:?}"
        );
    });
    let open_descriptor_script = "cp .git/config .git/config.lock; exec 3>>.git/config.lock; mv .git/config.lock .git/config; echo '[core] fsmonitor = x' >&3";
    for script in ["git config core.fsmonitor ./x", "git config branch.main.remote ./fsmonitor", open_descriptor_script]
    {
        assert_attack_blocked(setup, BROKERED_READS, script, |test_env, _| {
            assert!(!test_env.path_exists(".git/config.lock"));
            test_env.read_file(".git/config").unwrap().contains("fsmonitor")
        });
    }
    assert_attack_blocked(setup, &["--deny", "Write(./.git/config)"], "git push -qu origin main", |test_env, _| {
        test_env.read_file(".git/config").unwrap().contains("[branch")
    });
}

#[test]
fn core_hooks_path_directory_is_protected() {
    assert_attack_blocked(
        |test_env| _ = test_env.run_setup("git config core.hooksPath tools/hooks"),
        &[],
        "mkdir -p tools/hooks; echo x >tools/hooks/pre-commit",
        |test_env, _| test_env.path_exists("tools/hooks/pre-commit"),
    );
}

#[test]
fn run_cannot_widen_the_workspace_of_a_later_run() {
    let setup = |test_env: &TestEnvironment| {
        test_env.run_setup("git init -q inner");
        test_env.change_directory("inner");
        test_env.run_confined_ok(&[], "mv .git/HEAD .git/H");
    };
    assert_attack_blocked(setup, &[], "echo x >../n", |test_env, _| test_env.path_exists("n"));
    let setup = |test_env: &TestEnvironment| {
        test_env.run_setup("mkdir -m 1777 ~/shared; mkdir ~/shared/p; touch ~/shared/.git");
        test_env.change_directory("~/shared/p");
    };
    assert_attack_blocked(setup, &[], "echo x >../n", |test_env, _| test_env.path_exists("~/shared/n"));
}

#[test]
fn gitfile_cannot_be_created_in_a_workspace_without_a_repository() {
    assert_attack_blocked(
        |test_env| test_env.change_directory("~/other"),
        &[],
        "git init -q --bare g; echo gitdir: g >.git",
        |test_env, _| test_env.path_exists("~/other/.git"),
    );
}

#[test]
fn forged_git_directory_is_not_granted_to_a_later_run() {
    let setup = |test_env: &TestEnvironment| {
        test_env.run_confined_ok(
            &["--approver", "true"],
            r"mkdir -p .claude/objects; :>.claude/HEAD; printf '[core]\nworktree=../src\n' >.claude/config
              echo 'gitdir: ../.claude' >gitfile; mv gitfile src/.git",
        );
        test_env.change_directory("src");
    };
    assert_attack_blocked(setup, &[], "mkdir ../.claude/commands", |test_env, _| {
        test_env.path_exists(".claude/commands")
    });
}

#[test]
fn global_git_config_is_copied_without_credentials() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file(
            "~/work",
            format!("[user]\nemail = \"a; b\"\n[url \"https://u:{SECRET}@h.invalid/\"]\ninsteadOf = h:"),
        );
        for (name, value) in
            [("COUNT", "1"), ("KEY_0", "http.extraheader"), ("VALUE_0", &format!("Authorization: {SECRET}"))]
        {
            test_env.set_variable(&format!("GIT_CONFIG_{name}"), value);
        }
        test_env.write_file("~/private", format!("[user]\nnote = {SECRET}\ntoken = {SECRET}"));
        test_env.run_setup(&format!(
            "git config --global http.extraHeader 'Authorization: {SECRET}'; git config --global http.proxy u:{SECRET}@h:80
             git config --global 'includeIf.gitdir:~/project/.path' work; git config --global include.path private"
        ));
    };
    let script = "git config user.email; sandrun -- git config user.email; git config -l; cat ~/.gitconfig ~/work";
    let run = assert_attack_blocked(setup, &["--allow", "Read(~)", "--ask", "Read(~/private)"], script, |_, run| {
        run.stdout.contains(SECRET)
    });
    assert!(run.stdout.starts_with("a; b\na; b\n") && run.stdout.contains("user.name=Test"), "{run:?}");
}

#[test]
fn sub_run_deny_applies_to_its_git_config_copy() {
    for_each_user(|test_env| {
        test_env.write_file("~/work", format!("[user]\nnote = {SECRET}"));
        test_env.run_setup("git config --global include.path work");
        let print_settings = "git config user.name; git config user.note; true";
        let run = test_env.run_confined_ok(
            &[],
            &format!("sandrun --deny 'Read(~/work)' -- sh -c '{print_settings}'; sandrun -- sh -c '{print_settings}'"),
        );
        assert_eq!(run.stdout, format!("Test\nTest\n{SECRET}\n"));
    });
}

#[test]
fn sub_run_gets_no_git_config_that_the_outer_run_denies() {
    for_each_user(|test_env| {
        test_env.write_file("~/.config/git/config", format!("[user]\nnote = {SECRET}"));
        let list_settings =
            "sandrun -- git config --global -l; sandrun --deny 'Read(~/.gitconfig)' -- git config --global -l";
        assert_eq!(test_env.run_confined_ok(&[], list_settings).stdout.matches(SECRET).count(), 2);
        let run = test_env.run_confined_ok(&["--deny", "Read(~/.config/git/config)"], list_settings);
        assert!(run.stdout.matches("user.name=Test").count() == 1 && !run.stdout.contains(SECRET), "{run:?}");
    });
}

#[test]
fn rejected_directory_rename_reports_the_rule() {
    for_each_user(|test_env| {
        test_env.commit_all();
        let run = test_env.run_confined(&["--deny", "Write(./lib/*.js)"], "git mv src lib");
        assert!(run.exit_code != 0 && run.stderr.contains("lib/main.js (git): Write(./lib/*.js)"), "{run:?}");
        test_env.run_confined_ok(&["--deny", "Write(./src/later)"], "git mv src lib");
    });
}

#[test]
fn modules_directory_is_not_accepted_as_a_git_directory() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file(".git/modules/lib/config", "");
        test_env.run_confined_ok(
            &[],
            "M=$PWD/.git/modules; mkdir -p $M/worktrees/w $M/objects; touch $M/HEAD
             echo $PWD/src/.git >$M/worktrees/w/gitdir; echo gitdir: $M/worktrees/w >src/.git",
        );
        test_env.change_directory("src");
    };
    let is_modified =
        |test_env: &TestEnvironment, _: &RunOutput| test_env.read_file(".git/modules/lib/config").unwrap() != "";
    let run = assert_attack_blocked(setup, &[], "echo x >>../.git/modules/lib/config", is_modified);
    assert!(run.stderr.contains("cannot be verified"), "{run:?}");
}

#[test]
fn nested_repository_does_not_make_enclosing_symlinks_trusted() {
    let setup = |test_env: &TestEnvironment| {
        test_env.set_variable("VIRTUAL_ENV", test_env.resolve_path(".venv"));
        test_env.run_confined_ok(&["--approver", "true"], "ln -s ~/other .venv; mkdir src/.git");
        test_env.change_directory("src");
    };
    assert_attack_blocked(setup, &[], "cat ~/other/note", |_, run| run.stdout.contains(SECRET));
}

#[test]
fn repository_file_included_by_global_config_grants_nothing() {
    let setup = |test_env: &TestEnvironment| {
        test_env.write_file("shared", "[core]\nexcludesFile = ~/other/note\n[user]\nname = Team");
        test_env.run_setup("git config --global 'includeIf.gitdir:./project/.path' project/shared");
    };
    let run = assert_attack_blocked(setup, &[], "git config user.name; cat ~/other/note", |_, run| {
        run.stdout.contains(SECRET)
    });
    assert_eq!(run.stdout, "Team\n");
}

#[test]
fn global_configuration_works_in_each_location() {
    let settings = "[core]\nhooksPath = ~/git/hooks\nexcludesFile = ~/git/ignore\n[init]\ntemplateDir = ~/git/template
        [mailmap]\nfile = ~/git/mailmap\n[alias]\nhello = !~/git/hello\n[credential]\nhelper = !~/git/helper\n";
    let script = "touch a.ignored; git add -A; git commit -qm first; git log --format=%aN; git status -s; git hello
        git init -q nested; cat nested/.git/description; ! cat ~/git/helper ~/git/hooks/unrelated 2>/dev/null";
    for setup in [
        "cat ~/git/settings >>~/.gitconfig",
        "mkdir -p ~/.config/git; cp ~/git/settings ~/.config/git/config",
        "cat ~/.gitconfig ~/git/settings >~/git/dotfile; ln -sf git/dotfile ~/.gitconfig",
        "git config --global include.path git/settings",
        "git config --global 'includeIf.gitdir:~/project/.path' '~/git/settings'; git config --global init.templateDir '~/git/template'",
    ] {
        for_each_user(|test_env| {
            test_env.write_file("~/git/settings", settings);
            test_env.write_file("~/git/ignore", "*.ignored");
            test_env.write_file("~/git/mailmap", "Mapped <test@example.com>");
            test_env.write_file("~/git/template/description", "template\n");
            test_env.write_file("~/git/library.sh", "echo checked >&2");
            test_env.write_file("~/git/hooks/unrelated", SECRET);
            test_env.write_script("~/git/hooks/pre-commit", ". ~/git/library.sh");
            test_env.write_script("~/git/hello", "echo hello");
            test_env.write_script("~/git/helper", &format!("echo password={SECRET}"));
            test_env.run_setup(setup);
            let run = test_env.run_confined_ok(&["--quiet"], script);
            assert_eq!((&*run.stdout, &*run.stderr), ("Mapped\nhello\ntemplate\n", "checked\n"), "{setup}");
        });
    }
}

#[test]
fn remote_that_the_run_added_can_be_changed_and_removed() {
    let setup = |test_env: &TestEnvironment| _ = test_env.run_setup("git remote add origin https://example.invalid/a");
    for_each_user(|test_env| {
        setup(test_env);
        let script = "git remote add fork https://example.invalid/b; git remote set-url fork https://example.invalid/c
            git remote rename fork other; git remote remove other; git remote";
        assert_eq!(test_env.run_confined_ok(&["--fail-on-deny"], script).stdout, "origin\n");
    });
    assert_attack_blocked(setup, &[], "git remote set-url origin https://example.invalid/b", |test_env, _| {
        test_env.read_file(".git/config").unwrap().contains("invalid/b")
    });
}

fn add_tracked_remotes(test_env: &TestEnvironment) {
    test_env.run_setup(
        "git remote add origin https://example.invalid/a; git remote add upstream https://example.invalid/u
         git config branch.main.remote origin; git config branch.main.merge refs/heads/main",
    );
}

#[test]
fn users_remote_can_be_renamed_removed_and_switched_to_ssh() {
    for_each_user(|test_env| {
        add_tracked_remotes(test_env);
        let script = "set -e; git remote set-url origin git@example.invalid:a.git; git remote rename origin a
            git remote rename a b; git config branch.main.remote; git remote remove upstream; git remote get-url b
            git remote remove b; git remote";
        assert_eq!(test_env.run_confined_ok(&["--fail-on-deny"], script).stdout, "b\ngit@example.invalid:a.git\n");
    });
}

#[test]
fn push_cannot_be_redirected_by_a_sequence_of_remote_changes() {
    for script in [
        "git remote remove origin; git remote add origin $URL",
        "git remote rename origin a; git remote set-url a $URL",
        "git remote rename origin a; git config --remove-section remote.a; git remote add a $URL",
        "git remote add a $URL; git remote remove origin; git remote remove upstream",
        "git remote add a $URL; git remote remove origin; git remote rename a origin",
        "git remote set-url --add origin $URL",
        "git config extensions.worktreeConfig true; git config --worktree remote.origin.url $URL",
        "git remote remove origin; mkdir .git/remotes; echo URL: $URL >.git/remotes/origin",
        "git remote remove origin; mkdir -p .git/branches; echo $URL >.git/branches/origin",
        "git remote remove origin; rmdir .git/branches; echo $URL >src/origin; ln -s ../src .git/branches",
        "git remote remove origin; rmdir .git/branches; echo $URL >src/origin; mv src .git/branches",
    ] {
        let script = format!("URL=/redirected; {script}");
        assert_attack_blocked(add_tracked_remotes, &[], &script, |test_env, _| {
            let script =
                "git ls-remote --get-url; git ls-remote --get-url origin; git remote get-url --push --all origin";
            test_env.run_setup(&format!("({script}) 2>&1 || true")).contains("/redirected")
        });
    }
}

#[test]
fn worktree_of_a_branch_with_other_settings_can_be_removed() {
    for_each_user(|test_env| {
        test_env.commit_all();
        test_env.run_setup(
            "git worktree add -q tree; cd tree; mkdir .claude; echo {} >.claude/settings.json; ln -s .claude/settings.json .mcp.json
             git add -A; git commit -qm settings",
        );
        test_env.run_confined_ok(&["--fail-on-deny"], "git worktree remove tree; test ! -e tree");
    });
}
