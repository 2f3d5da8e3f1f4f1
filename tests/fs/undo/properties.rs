//! Seeded random file operations, with and without SIGKILL, are followed by an undo that gives the original tree.

use super::helpers::*;
use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::PathBuf;

const SCRIPT: &str = include_str!("../../probes/random_changes.py");
const OPERATION_COUNT: usize = 80;

struct Scenario {
    test_env: TestEnvironment,
    seed: u64,
    features: &'static str,
    original: TreeSnapshot,
    link_groups: BTreeSet<Vec<PathBuf>>,
    _other_filesystem: Option<tempfile::TempDir>,
}

impl Scenario {
    /// A copy of a file cannot restore its link to a path that the run never named. So the scenarios in which removed
    /// files are copied have no hard links.
    fn new(seed: u64) -> Self {
        let users = list_test_users();
        let test_env = TestEnvironment::new(users[seed as usize / 4 % users.len()]);
        let features = ["links", "moves", "links modes", "other-filesystem"][seed as usize % 4];
        let other_filesystem = (features == "other-filesystem").then(|| tempfile::tempdir_in("/dev/shm").unwrap());
        if let Some(directory) = &other_filesystem {
            lchown(directory, Some(test_env.uid), None).unwrap();
            test_env.set_variable("XDG_STATE_HOME", directory.path());
        }
        test_env.write_file("random_changes.py", SCRIPT);
        let setup_features = features.replace("modes", "");
        test_env
            .run_setup(&format!("mkdir tree; python3 -BS random_changes.py {} 70 additive {setup_features}", !seed));
        let original = take_snapshot(&test_env.workspace);
        let link_groups = list_link_groups(&original);
        Self { test_env, seed, features, original, link_groups, _other_filesystem: other_filesystem }
    }

    fn format_command(&self, run_index: u64) -> String {
        format!("python3 -BS random_changes.py {} {OPERATION_COUNT} {}", self.seed * 10 + run_index, self.features)
    }

    #[track_caller]
    fn assert_restored(&self, arguments: &[&str], expected: &TreeSnapshot) {
        let run = self.test_env.run_cli(arguments);
        let description = format!("seed {}, {arguments:?}, {run:?}", self.seed);
        assert_eq!(run.exit_code, 0, "{description}");
        assert_tree(&self.test_env.workspace, expected, &description);
    }

    #[track_caller]
    fn assert_original_restored(&self, arguments: &[&str]) {
        self.assert_restored(arguments, &self.original);
        assert_eq!(list_link_groups(&self.original), self.link_groups, "seed {}", self.seed);
    }
}

/// Groups the paths of `snapshot` by the inode that they have now.
fn list_link_groups(snapshot: &TreeSnapshot) -> BTreeSet<Vec<PathBuf>> {
    let mut groups = BTreeMap::<u64, Vec<PathBuf>>::new();
    for path in snapshot.keys() {
        groups.entry(path.symlink_metadata().unwrap().ino()).or_default().push(path.clone());
    }
    groups.into_values().filter(|group| group.len() > 1).collect()
}

/// `SANDRUN_TEST_SEEDS=START..END` selects other seeds.
fn list_seeds() -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("SANDRUN_TEST_SEEDS") else { return 0..if is_emulated() { 4 } else { 8 } };
    let (start, end) = range.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn random_changes_are_undone_and_redone() {
    for scenario in list_seeds().map(Scenario::new) {
        scenario.test_env.run_confined_ok(&[], &scenario.format_command(0));
        let changed = take_snapshot(&scenario.test_env.workspace);
        assert!(changed != scenario.original);
        scenario.assert_original_restored(&["undo"]);
        scenario.assert_restored(&["undo", "--redo"], &changed);
        scenario.assert_restored(&["undo"], &scenario.original);
    }
}

#[test]
fn random_changes_of_concurrent_processes_and_a_sub_run_are_undone() {
    for scenario in list_seeds().map(Scenario::new).filter(|scenario| scenario.features != "moves") {
        let [first, second, third] = [1, 2, 3].map(|run_index| scenario.format_command(run_index));
        scenario.test_env.run_confined_ok(&[], &format!("{first} & {second} & sandrun -- {third}; wait"));
        scenario.assert_original_restored(&["undo"]);
    }
}

#[test]
fn random_changes_are_undone_to_a_checkpoint() {
    for scenario in list_seeds().map(Scenario::new) {
        let script = format!("{} >/dev/null; sandrun checkpoint middle", scenario.format_command(4));
        let run = start_and_pause(&scenario.test_env, &script, &scenario.format_command(5));
        let middle = take_snapshot(&scenario.test_env.workspace);
        resume_and_wait(run);
        scenario.assert_restored(&["undo", "--to", "middle"], &middle);
        scenario.assert_restored(&["undo"], &scenario.original);
    }
}

#[test]
fn random_changes_are_undone_after_sigkill() {
    for scenario in list_seeds().map(Scenario::new) {
        let mut generator = fastrand::Rng::with_seed(scenario.seed);
        let command = scenario.format_command(6).replace(&format!(" {OPERATION_COUNT} "), " 5000 ");
        let mut run = scenario.test_env.start_confined(&[], &format!("echo $PPID; echo $$; exec {command}"));
        let [broker_pid, command_pid] = [(); 2].map(|()| run.read_line().parse::<u32>().unwrap());
        for _ in 0..generator.usize(5..OPERATION_COUNT) {
            run.read_line();
        }
        // The delay is the random instant, and synchronizes nothing.
        std::thread::sleep(std::time::Duration::from_micros(generator.u64(..2000)));
        let launcher_pid = run.0.id();
        let victims = [vec![launcher_pid], vec![broker_pid], vec![broker_pid, launcher_pid]];
        for pid in &victims[scenario.seed as usize % victims.len()] {
            kill(Pid::from_raw(*pid as i32), Signal::SIGKILL).unwrap();
        }
        run.wait_for_output();
        wait_until("the run to end", || (!is_alive(broker_pid) && !is_alive(command_pid)).then_some(()));
        scenario.assert_original_restored(&["undo"]);
        // It removes the TMPDIR of the killed run.
        run_expecting(&scenario.test_env, "ps", 0);
    }
}

#[test]
fn an_undo_resumes_after_sigkill() {
    for scenario in list_seeds().map(Scenario::new).filter(|scenario| scenario.features != "other-filesystem") {
        let test_env = &scenario.test_env;
        test_env.run_confined_ok(&[], &scenario.format_command(7));
        let changed = take_snapshot(&test_env.workspace);
        let journal = list_run_directories(test_env)[0].join("journal");
        let kill_length = journal.metadata().unwrap().len() + fastrand::Rng::with_seed(scenario.seed).u64(1..2000);
        let mut undo = ChildGuard::spawn(test_env.build_command(&test_env.binary).arg("undo"));
        while journal.metadata().unwrap().len() < kill_length && undo.0.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        drop(undo);
        scenario.assert_original_restored(&["undo"]);
        scenario.assert_restored(&["undo", "--redo"], &changed);
    }
}
