//! pjdfstest, a POSIX conformance suite, gives the same results through the broker as without it.

use crate::support::*;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

const CONFIGURATION: &str = "[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [['daemon', 'daemon'], ['bin', 'bin']]
";

/// The cases that switch users.
const USER_SWITCHING_CASES: [&str; 12] = [
    "::uid_gid_eq_euid_egid",
    "::unchanged_ctime_failed",
    "chmod::clear_isgid_bit",
    "chmod::failed_chmod_unchanged_ctime",
    "ftruncate::affected_create_flags_only",
    "link::unchanged_ctime_fails",
    "posix_fallocate::affected_only_create_flags",
    "rename::write_access_required_subdir",
    "utimensat::nobody",
    "utimensat::utime_now_nobody",
    "utimensat::utime_now_write_perm",
    "utimensat::write_perm",
];

fn find_or_install_pjdfstest() -> PathBuf {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pjdfstest");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        std::env::split_paths(&path).chain([root.join("bin")]).map(|directory| directory.join("pjdfstest"));
    candidates.find(|candidate| candidate.is_file()).unwrap_or_else(|| {
        let mut install = Command::new(env!("CARGO"));
        assert!(
            install
                .args(["install", "-q", "--debug", "pjdfstest@0.2.2", "--root"])
                .arg(&root)
                .status()
                .unwrap()
                .success()
        );
        root.join("bin/pjdfstest")
    })
}

/// Maps the name of each case to its status and message.
fn parse_results(run: &RunOutput) -> BTreeMap<String, String> {
    let (cases, _) =
        run.stdout.split_once("\nSummary").unwrap_or_else(|| panic!("pjdfstest printed no summary: {run:?}"));
    let cases = cases.replace("\n\t", " ").replace("\n ", " ");
    let named_results = cases.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| name.contains("::"));
    named_results.map(|(name, rest)| (name.into(), rest.trim().into())).collect()
}

/// The privilege that a case needs and that a confined root lacks, if that explains its result.
fn find_dropped_privilege(name: &str, result: &str) -> Option<&'static str> {
    let is_eperm = result.ends_with("EPERM");
    if (name.ends_with("::block") || name.ends_with("::char")) && (is_eperm || result.contains("failed: mknod(")) {
        Some("making a device node")
    } else if is_eperm && USER_SWITCHING_CASES.iter().any(|suffix| name.contains(suffix)) {
        Some("changing uid or gid")
    } else {
        (result.starts_with("skipped") && result.contains("to mount")).then_some("mounting")
    }
}

#[test]
#[ignore = "slow: installs and runs pjdfstest"]
fn pjdfstest_differs_only_for_dropped_privileges() {
    let program = find_or_install_pjdfstest();
    for_each_user(|test_env| {
        assert!(Command::new("cp").arg(&program).arg(test_env.resolve_path("pjdfstest")).status().unwrap().success());
        test_env.write_file("pjdfstest.toml", CONFIGURATION);
        let script = "mkdir -p t; NO_COLOR=1 ./pjdfstest -c pjdfstest.toml -p \"$PWD/t\"";
        let (unconfined, confined) = (
            parse_results(&test_env.run_unconfined(script)),
            parse_results(&test_env.run_confined(BROKERED_READS, script)),
        );
        assert!(unconfined.keys().eq(confined.keys()));
        let count_passed = |results: &BTreeMap<_, String>| results.values().filter(|result| *result == "ok").count();
        assert!(count_passed(&unconfined) > 200, "too few cases ran: {unconfined:?}");
        let (mut privilege_counts, mut unexplained) = (BTreeMap::<_, usize>::new(), Vec::new());
        for (name, result) in
            confined.iter().filter(|(name, result)| result.split(' ').next() != unconfined[*name].split(' ').next())
        {
            match find_dropped_privilege(name, result).filter(|_| test_env.uid == 0) {
                Some(kind) => *privilege_counts.entry(kind).or_default() += 1,
                None => unexplained.push(format!("{name}: unconfined {}, confined {result}", unconfined[name])),
            }
        }
        assert!(unexplained.is_empty(), "uid {}: {unexplained:#?}", test_env.uid);
        println!(
            "uid {}: {} pass unconfined, {} confined; dropped privileges: {privilege_counts:?}",
            test_env.uid,
            count_passed(&unconfined),
            count_passed(&confined)
        );
    });
}
