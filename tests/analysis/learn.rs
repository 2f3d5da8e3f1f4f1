//! `sandrun learn`.

use super::helpers::{assert_output, create_test_env};
use crate::support::{SECRET, for_each_user};
use serde_json::json;

#[test]
fn the_patch_makes_the_command_succeed_and_grants_no_protected_path() {
    let task_script = "cat ~/.config/tool/a.conf ~/.config/tool/more/b.conf && echo 1 > ~/.cache/tool/x";
    let script = format!(
        "cat ~/.config/tool/more/b.conf ~/.ssh/id ~/.bashrc .env; echo > ~/.cache/tool/y; echo > ~/.zshrc; echo > ~/.cache/tool/x; {task_script}"
    );
    for policy in [
        None,
        Some("[permissions]\r\nallow = [\"Read(~/x)\"] # mine\r\n"),
        Some("permissions.deny = []"),
        Some("[permissions]\nask = []\n[limits]\n"),
    ] {
        let test_env = create_test_env();
        test_env.write_claude_settings(json!({"deny": ["Read(.env)"]}));
        if let Some(text) = policy {
            test_env.write_file("sandrun.toml", text);
        }
        let files =
            ["~/.config/tool/a.conf", "~/.config/tool/more/b.conf", "~/.cache/tool/old", "~/.ssh/id", "~/.bashrc"];
        for name in files {
            test_env.write_file(name, "text\n");
        }
        let run = test_env.run_cli(&["learn", "--", "sh", "-c", &script]);
        assert_eq!(test_env.read_file("sandrun.toml").as_deref(), policy);
        let added: Vec<_> = run
            .stdout
            .lines()
            .filter(|line| line.starts_with("+  \"") && !line.contains("~/x"))
            .map(str::trim_end)
            .collect();
        assert_eq!(added, ["+  \"Read(~/.config/tool)\",", "+  \"Write(~/.cache/tool)\","], "{run:?}");
        assert_output(&run, 1, &["not proposed: read .env", "not proposed: write ~/.zshrc"]);
        test_env.write_file("rules.patch", &run.stdout);
        test_env.run_setup("git apply rules.patch && sandrun trust");
        test_env.run_confined_ok(&[], task_script);
    }
}

#[test]
fn implicitly_denied_hosts_are_proposed_and_explicitly_denied_ones_are_not() {
    let test_env = create_test_env();
    // The proxy denies each host by name, before any DNS lookup.
    let fetch = "import urllib.request as r, sys; r.urlopen('https://' + sys.argv[1])";
    let script = format!("for host in needed.invalid denied.invalid; do python3 -BSc \"{fetch}\" $host; done");
    let run = test_env.run_cli(&["learn", "--deny", "Net(denied.invalid)", "--", "sh", "-c", &script]);
    assert!(run.stdout.contains("+  \"Net(needed.invalid)\",") && run.stdout.matches("Net(").count() == 1, "{run:?}");
}

#[test]
fn a_rule_that_only_lacks_trust_is_not_added_again() {
    let test_env = create_test_env();
    test_env
        .write_file("sandrun.toml", "[permissions]\n# never allow these\ndeny = []\nallow = ['Read(~/other/note)']");
    let run = test_env.run_cli(&["learn", "--", "sh", "-c", "cat ~/other/note"]);
    assert!(run.stdout.is_empty() && run.stderr.contains("has those rules already"), "{run:?}");
}

#[test]
fn a_denied_read_is_proposed_on_a_presets_first_run() {
    for agent in ["claude", "codex"] {
        for_each_user(|test_env| {
            let program = test_env.write_script(&format!("bin/{agent}"), "cat ~/other/note");
            let run = test_env.run_cli(&["learn", "--", &program]);
            assert!(run.stdout.contains("\"Read(~/other") && !run.stderr.contains(SECRET), "{agent}: {run:?}");
        });
    }
}
