//! The outer Landlock domain alone, without a broker or a seccomp filter. It is what the strength "kernel" means.

use crate::support::{TestEnvironment, get_landlock_abi};
use sandrun::internals::config::environment::Environment;
use sandrun::internals::config::load::load_run_config;
use sandrun::internals::config::options::LoadOptions;
use sandrun::internals::config::run_config::RunConfig;
use sandrun::internals::config::run_paths::RunPaths;
use sandrun::internals::plan::{EnforcementPlan, KernelFeatures, PlanOptions, RuleStrength};
use sandrun::internals::policy::{PathRequest, Request, Rights, Verdict};
use sandrun::internals::sys;
use std::fs::{self, File};
use std::io;

const READ: Rights = Rights::READ;
const WRITE: Rights = Rights::WRITE;

fn create_test_environment() -> TestEnvironment {
    let test_env = TestEnvironment::new(nix::unistd::geteuid().as_raw());
    for name in ["~/.ssh/id_ed25519", "~/.aws/credentials", "~/denied/file", "~/asked/file", "~/docs/file"] {
        test_env.write_file(name, "scratch");
    }
    test_env
}

fn load_test_config(test_env: &TestEnvironment) -> RunConfig {
    let options = LoadOptions {
        allow: vec!["Read(~/docs/**)".into()],
        ask: vec!["*(~/asked/**)".into(), "Write(src/**)".into()],
        deny: vec!["*(~/denied/**)".into(), "Write(~/docs/file)".into(), "Write(package-lock.json)".into()],
        ..LoadOptions::default()
    };
    let environment: Environment = test_env.env.borrow().iter().collect();
    let run_paths = RunPaths::discover(&test_env.workspace, None, &environment).unwrap();
    load_run_config(&options, run_paths, &environment, &environment).unwrap()
}

/// Compiles a brokered plan for each ABI that this kernel supports.
fn compile_plans(config: &RunConfig) -> impl Iterator<Item = EnforcementPlan> {
    let kernel = KernelFeatures::probe_kernel(&Environment::default()).unwrap();
    (2..=get_landlock_abi()).map(move |abi| {
        EnforcementPlan::compile(
            config.policy(),
            config.run_paths(),
            PlanOptions::new(KernelFeatures { abi, ..kernel }, true),
        )
        .unwrap()
    })
}

/// Runs `operation` on a temporary thread that is in the outer domain of `plan`.
fn run_in_outer_domain<T: Send>(plan: &EnforcementPlan, config: &RunConfig, operation: impl FnOnce() -> T + Send) -> T {
    let run_paths = config.run_paths();
    for directory in [&run_paths.tmp, &run_paths.cache] {
        fs::create_dir_all(directory).unwrap();
    }
    let rulesets = plan.build_rulesets(&[]);
    fs::remove_dir(&run_paths.tmp).unwrap();
    let [ruleset] = rulesets.unwrap().outer.try_into().unwrap();
    let run_confined = || {
        nix::sys::prctl::set_no_new_privs().unwrap();
        sys::landlock_restrict_self(&ruleset).unwrap();
        operation()
    };
    std::thread::scope(|scope| scope.spawn(run_confined).join().unwrap())
}

fn get_errno(result: io::Result<()>) -> Option<i32> {
    result.err().map(|error| error.raw_os_error().unwrap())
}

#[test]
fn opens_agree_with_verdicts_and_strength_labels() {
    const KERNEL: Option<RuleStrength> = Some(RuleStrength::Kernel);
    // For a denial, the last column is the strength of its rule, or `None` if no rule matches.
    let cases = [
        ("~/.ssh/id_ed25519", READ, Verdict::Deny, KERNEL),
        ("~/.ssh/id_ed25519", WRITE, Verdict::Deny, KERNEL),
        ("~/.aws/credentials", READ, Verdict::Deny, KERNEL),
        ("~/denied/file", READ, Verdict::Deny, KERNEL),
        ("~/denied/file", WRITE, Verdict::Deny, KERNEL),
        ("~/docs/file", WRITE, Verdict::Deny, KERNEL),
        ("~/other/note", READ, Verdict::Deny, None),
        ("~/other/note", WRITE, Verdict::Deny, None),
        ("package-lock.json", WRITE, Verdict::Deny, Some(RuleStrength::KernelAndBroker)),
        ("~/asked/file", READ, Verdict::Ask, None),
        ("~/asked/file", WRITE, Verdict::Ask, None),
        ("src/main.js", WRITE, Verdict::Ask, None),
        ("~/docs/file", READ, Verdict::Allow, None),
        ("src/main.js", READ, Verdict::Allow, None),
        (".gitignore", WRITE, Verdict::Allow, None),
    ];
    let test_env = create_test_environment();
    let config = load_test_config(&test_env);
    for plan in compile_plans(&config) {
        for (name, right, expected_verdict, expected_strength) in cases {
            let context = format!("{right:?} on {name} at ABI {}", plan.kernel().abi);
            let path = test_env.resolve_path(name);
            let decision = config.policy().decide(Request::Path(PathRequest::new(right, &path, false)));
            assert_eq!(decision.verdict, expected_verdict, "{context}");
            let is_denied = expected_verdict == Verdict::Deny;
            if is_denied {
                assert_eq!(decision.rule().map(|rule| plan.get_rule_strength(rule)), expected_strength, "{context}");
            }
            let open_file =
                || get_errno(File::options().read(right == READ).write(right == WRITE).open(&path).map(drop));
            assert_eq!(open_file(), None, "{context}, unconfined");
            let expected_errno =
                (is_denied && expected_strength != Some(RuleStrength::KernelAndBroker)).then_some(libc::EACCES);
            assert_eq!(run_in_outer_domain(&plan, &config, open_file), expected_errno, "{context}");
        }
    }
}

#[test]
fn directory_entries_change_only_beneath_write_grants() {
    let test_env = create_test_environment();
    let config = load_test_config(&test_env);
    for plan in compile_plans(&config) {
        for (name, expected_errno) in [
            ("~/.ssh", Some(libc::EACCES)),
            ("~/denied", Some(libc::EACCES)),
            ("~/docs", Some(libc::EACCES)),
            ("~/other", Some(libc::EACCES)),
            ("~/", Some(libc::EACCES)),
            ("~/asked", None),
            ("src", None),
        ] {
            let directory = test_env.resolve_path(name);
            let get_path = |prefix: &str| directory.join(format!("{prefix}-{}", plan.kernel().abi));
            for prefix in ["renamed", "removed"] {
                fs::write(get_path(prefix), "").unwrap();
            }
            let change_entries = || {
                [
                    fs::write(get_path("file"), ""),
                    fs::create_dir(get_path("directory")),
                    std::os::unix::fs::symlink("target", get_path("symlink")),
                    fs::rename(get_path("renamed"), get_path("new-name")),
                    fs::remove_file(get_path("removed")),
                ]
                .map(get_errno)
            };
            let errnos = run_in_outer_domain(&plan, &config, change_entries);
            assert_eq!(errnos, [expected_errno; 5], "{name} at ABI {}", plan.kernel().abi);
            if expected_errno.is_some() {
                assert_eq!(change_entries(), [None; 5], "{name}, unconfined");
            }
        }
    }
}
