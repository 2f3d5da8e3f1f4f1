//! `sandrun checkpoint` and `undo --to`.

use super::helpers::*;
use crate::support::*;

#[test]
fn a_descriptor_and_a_mapping_that_stay_open_are_saved_at_the_checkpoint() {
    for_each_user(|test_env| {
        let source = "log = os.open('log', os.O_CREAT | os.O_WRONLY, 0o644); os.write(log, b'before')
libc.mmap.restype = ctypes.c_void_p
with open('src/main.js', 'r+b') as file: address = libc.mmap(None, 4, 3, 1, file.fileno(), 0)
ctypes.memmove(address, b'two', 3)
assert os.system('sandrun checkpoint middle') == 0
os.write(log, b' after'); ctypes.memmove(address, b'six', 3)";
        test_env.run_confined_ok(&[], &format_python_script(source));
        run_expecting(test_env, "undo --to middle", 0);
        assert_eq!(test_env.run_setup("cat src/main.js log"), "two\nbefore");
    });
}

#[test]
fn a_checkpoint_outside_a_run_spans_the_later_runs() {
    for_each_user(|test_env| {
        test_env.run_confined_ok(&[], "echo two >src/main.js");
        run_expecting(test_env, "checkpoint good", 0);
        let original = take_snapshot(&test_env.workspace);
        test_env.run_confined_ok(&[], "echo three >src/main.js; mkdir new; echo x >new/first");
        let run = test_env.run_confined(&[], "rm -r src; echo x >new/second; sandrun checkpoint good");
        assert!(run.exit_code != 0 && run.stderr.contains("created outside a run"), "{run:?}");
        let changed = take_snapshot(&test_env.workspace);
        run_expecting(test_env, "undo --to good", 0);
        assert_tree(&test_env.workspace, &original, "undo");
        run_expecting(test_env, "undo --redo", 0);
        assert_tree(&test_env.workspace, &changed, "redo");

        assert!(run_expecting(test_env, "undo --to other", 1).stderr.contains("no checkpoint named other"));
        assert!(run_expecting(test_env, "checkpoint ../name", 125).stderr.contains("not a checkpoint name"));
    });
}

#[test]
fn an_edit_between_two_runs_is_a_conflict() {
    for_each_user(|test_env| {
        run_expecting(test_env, "checkpoint start", 0);
        test_env.run_confined_ok(&[], "echo two >src/main.js");
        test_env.write_file("src/main.js", "edited\n");
        test_env.run_confined_ok(&[], "echo three >src/main.js");
        assert!(run_expecting(test_env, "undo --to start", 1).stderr.contains("src/main.js"));
        assert_eq!(test_env.read_file("src/main.js").unwrap(), "three\n");
    });
}

#[test]
fn a_live_run_is_rewound_and_continues() {
    for_each_user(|test_env| {
        let original = take_snapshot(&test_env.workspace);
        let remainder =
            "echo three >src/main.js; sandrun -- touch new; echo paused; read line; echo four >>src/main.js";
        let mut run = start_and_pause(test_env, "echo two >src/main.js", remainder);
        run_expecting(test_env, "checkpoint middle", 0);
        run.write_line("");
        assert_eq!(run.read_line(), "paused");
        run_expecting(test_env, "undo --to middle", 0);
        resume_and_wait(run);
        assert_eq!((&*test_env.read_file("src/main.js").unwrap(), test_env.path_exists("new")), ("two\nfour\n", false));
        assert!(run_expecting(test_env, "undo --redo", 1).stderr.contains("since the undo"));
        run_expecting(test_env, "undo", 0);
        assert_tree(&test_env.workspace, &original, "undo");
    });
}

#[test]
fn a_checkpoint_is_restored_after_earlier_runs_were_undone_or_redone() {
    for_each_user(|test_env| {
        let scripts = ["echo two >src/main.js; echo x >new", "echo three >src/main.js", "rm -r src", "rm new"];
        let snapshots = Vec::from_iter(scripts.iter().enumerate().map(|(index, script)| {
            run_expecting(test_env, &format!("checkpoint {index}"), 0);
            let snapshot = take_snapshot(&test_env.workspace);
            test_env.run_confined_ok(&[], script);
            snapshot
        }));
        for index in [0, 2, 1, 3, 0, 1, 2, 0, 3, 1] {
            run_expecting(test_env, &format!("undo --to {index}"), 0);
            assert_tree(&test_env.workspace, &snapshots[index], &format!("checkpoint {index}"));
        }
        run_expecting(test_env, "checkpoint undone", 0);
        run_expecting(test_env, "undo --redo", 0);
        test_env.run_confined_ok(&[], "echo later >new");
        run_expecting(test_env, "undo --to undone", 0);
        assert_tree(&test_env.workspace, &snapshots[1], "after a redo");
        assert!(run_expecting(test_env, "undo --to other", 1).stderr.contains("the newest are undone, "));
    });
}
