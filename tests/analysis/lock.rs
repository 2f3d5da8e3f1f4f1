//! `sandrun lock`, for instruction files.

use super::helpers::{assert_output, create_test_env};
use crate::support::{SECRET, for_each_user};

#[test]
fn the_check_shows_a_word_diff_and_a_run_cannot_rewrite_the_lockfile() {
    for_each_user(|test_env| {
        assert_output(&test_env.run_cli(&["lock", "--check"]), 1, &["no sandrun.lock"]);
        test_env.write_file("AGENTS.md", "Be brief.\nLeave infra alone.\n");
        test_env.write_file(".claude/skills/ship/run.sh", "make\n");
        test_env.run_setup("ln -s ~/other/note CLAUDE.md; ln -s .env GEMINI.md");
        test_env.write_file(".claude/skills/ship/.env", SECRET);
        assert_output(&test_env.run_cli(&["lock"]), 0, &["5 files"]);
        let lock = test_env.read_file("sandrun.lock").unwrap();
        assert!(!lock.contains(SECRET), "{lock}");
        test_env.write_file("AGENTS.md", "\u{feff}Be brief.\r\nLeave infra alone.\r\n");
        test_env.write_file("sandrun.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n")));
        assert_output(&test_env.run_cli(&["lock", "--check"]), 0, &[]);

        test_env.write_file("AGENTS.md", "Be brief.\nDelete infra alone.\u{e0041}\n");
        test_env.write_file("api/CLAUDE.md", "New.");
        test_env.write_file("~/other/note", "changed");
        test_env.run_setup("rm .claude/skills/ship/run.sh");
        let expected = [
            "[-Leave-]{+Delete+} infra",
            "\\u{e0041}",
            "added api/CLAUDE.md",
            "changed CLAUDE.md",
            "removed .claude/skills/ship/run.sh",
        ];
        assert_output(&test_env.run_cli(&["lock", "--check"]), 1, &expected);
        test_env.write_file("sandrun.lock", &lock);
        test_env.run_confined(&[], "echo > sandrun.lock; rm sandrun.lock; sandrun lock");
        assert_eq!(test_env.read_file("sandrun.lock").unwrap(), lock);
        test_env.write_file("sandrun.lock", r#"{"version": 2, "more": 1}"#);
        assert_output(&test_env.run_cli(&["lock"]), 125, &["format 2"]);
    });
}

#[test]
fn gitignored_and_symlinked_skills_are_locked() {
    let test_env = create_test_env();
    let files = [".claude/CLAUDE.md", ".claude/commands/vendor/x.md", "~/skill/SKILL.md"];
    test_env.write_file(".gitignore", ".claude");
    for name in files {
        test_env.write_file(name, "one");
    }
    test_env.run_setup("mkdir .claude/skills; ln -s ~/skill .claude/skills/linked");
    for name in files {
        assert_output(&test_env.run_cli(&["lock"]), 0, &[]);
        test_env.write_file(name, "two");
        assert_output(&test_env.run_cli(&["lock", "--check"]), 1, &["changed"]);
    }
}
