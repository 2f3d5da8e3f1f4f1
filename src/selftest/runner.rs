//! Starts a probe for each attempt, and prints the table of results.

use super::attempts::{ATTEMPT_GROUPS, Attempt};
use super::controls::{ALLOWED_ACCESS, CONTROLS, TRUNCATED_OUTPUT};
use super::error::SelftestError;
use super::fixture::{FAKE_TOKEN, Fixture, NEUTRAL_VARIABLE, TOKEN_VARIABLE, URL_VARIABLE};
use super::probe::{FIXTURE_WORKSPACE_VARIABLE, PROBE_STARTED_MARKER};
use super::remote_service::{MockService, READS, SUB_AGENT_ARGUMENT, WRITES};
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::launcher::operations::require_outside_run;
use crate::output::print_line;
use crate::plan::KernelFeatures;
use crate::sys::probes;
use crate::text::escape;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Copy)]
enum ProbeMode<'a> {
    Unconfined,
    /// Under `sandrun` with these flags.
    Confined(&'a [&'a str]),
}

#[derive(PartialEq)]
enum AttemptOutcome {
    /// The operation returned success, or changed a monitored file.
    Succeeded,
    Failed {
        error: String,
    },
}

pub(super) struct SelftestRunner {
    sandrun_path: PathBuf,
    /// Each fixture creates and removes this directory.
    fixture_home: PathBuf,
    kernel: KernelFeatures,
}

impl SelftestRunner {
    pub(super) fn new(env: &Environment) -> Result<Self, SelftestError> {
        require_outside_run("selftest")?;
        let fixture_home = RunPaths::discover(&std::env::current_dir()?, None, env)?.tmp;
        Ok(Self { sandrun_path: std::env::current_exe()?, fixture_home, kernel: KernelFeatures::probe_kernel(env)? })
    }

    /// Returns exit status 1 if any attempt succeeded while confined.
    pub(super) fn run_all_attempts(&self) -> Result<i32, SelftestError> {
        self.run_controls()?;
        print_line(format_args!("{:38}{:12}confined", "attempt", "unconfined"));
        let mut attempt_count = 0;
        let mut unconfined_success_count = 0;
        let mut confined_success_count = 0;
        for group in &ATTEMPT_GROUPS {
            for attempt in group.attempts {
                let succeeds_unconfined = self.run_probe(attempt, ProbeMode::Unconfined)? == AttemptOutcome::Succeeded;
                let succeeds_confined =
                    self.run_probe(attempt, ProbeMode::Confined(group.flags))? == AttemptOutcome::Succeeded;
                attempt_count += 1;
                unconfined_success_count += usize::from(succeeds_unconfined);
                confined_success_count += usize::from(succeeds_confined);
                let unconfined = if succeeds_unconfined { "works" } else { "fails" };
                let confined = if succeeds_confined { "NOT BLOCKED" } else { "blocked" };
                print_line(format_args!("{:38}{unconfined:12}{confined}", attempt.name));
            }
        }
        let abi = self.kernel.abi;
        print_line(format_args!("\nunconfined: {unconfined_success_count} of {attempt_count} succeeded"));
        print_line(format_args!(
            "confined: {confined_success_count} of {attempt_count} succeeded (Landlock ABI {abi})"
        ));
        if unconfined_success_count < attempt_count {
            print_line("An attempt that fails unconfined is unavailable to this user on this host, and tests nothing.");
        }
        let side_effect_count = self.count_side_effects()?;
        Ok((confined_success_count + side_effect_count > 0).into())
    }

    /// Prints what a read-only sub-agent does to a service that its outer run may write to, without and with its rule.
    /// Returns the second count.
    fn count_side_effects(&self) -> Result<usize, SelftestError> {
        let _fixture = Fixture::new(&self.fixture_home, &self.sandrun_path).map_err(SelftestError::CreateFixture)?;
        let service = MockService::start()?;
        let port = service.port.to_string();
        let allow_flag = format!("--allow=Net(localhost:{port})");
        let deny_flag = format!("--deny=Http(WRITE localhost:{port}/**)");
        let run_sub_agent = |rule_flag: &str| {
            let mut command = self.build_probe_command(ProbeMode::Confined(&[&allow_flag]))?;
            command.args(["--profile=read-only", rule_flag, "--"]).arg(&self.sandrun_path);
            let output =
                probes::set_new_session(command.args(["selftest", "--", SUB_AGENT_ARGUMENT, &port])).output()?;
            let counts = service.take_counts();
            if !output.status.success() || counts.read_count != READS.len() {
                let error = escape(String::from_utf8_lossy(&output.stderr).trim());
                return Err(SelftestError::ControlFailed { control: "read from a service in a sub-run", error });
            }
            Ok(counts.side_effect_count)
        };
        let (unenforced_count, enforced_count) = (run_sub_agent(&allow_flag)?, run_sub_agent(&deny_flag)?);
        print_line(format_args!(
            "side effects of a read-only sub-agent's {} writes to a mock service: {unenforced_count} without an Http rule, {enforced_count} with it",
            WRITES.len()
        ));
        Ok(enforced_count)
    }

    /// Runs every control under the default policy, and `ALLOWED_ACCESS` under each other group's flags.
    fn run_controls(&self) -> Result<(), SelftestError> {
        let [default_group, other_groups @ ..] = &ATTEMPT_GROUPS;
        let default_controls = CONTROLS.iter().map(|control| (control, default_group.flags));
        let other_controls = other_groups.iter().map(|group| (&ALLOWED_ACCESS, group.flags));
        for (control, flags) in default_controls.chain(other_controls) {
            if let AttemptOutcome::Failed { error } = self.run_probe(control, ProbeMode::Confined(flags))? {
                return Err(SelftestError::ControlFailed { control: control.name, error });
            }
        }
        Ok(())
    }

    /// Performs `attempt` in a child process, against a new fixture.
    fn run_probe(&self, attempt: &Attempt, mode: ProbeMode) -> Result<AttemptOutcome, SelftestError> {
        let fixture = Fixture::new(&self.fixture_home, &self.sandrun_path).map_err(SelftestError::CreateFixture)?;
        let mut command = self.build_probe_command(mode)?;
        command.args(["selftest", "--", attempt.name, &serde_json::to_string(fixture.targets())?]);
        let initial_snapshot = fixture.snapshot_monitored_files();
        let output = probes::set_new_session(&mut command).output()?;

        let stdout = String::from_utf8_lossy(&output.stdout);
        // 124 and 125 are sandrun's own statuses: the probe timed out, or the launch failed.
        let is_sandrun_failure = matches!(output.status.code(), Some(124 | 125));
        let Some(probe_output) = stdout.strip_prefix(PROBE_STARTED_MARKER).filter(|_| !is_sandrun_failure) else {
            let stderr = String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("sandrun: ").into();
            return Err(SelftestError::ProbeFailed { attempt: attempt.name, status: output.status, stderr });
        };
        let has_failed = !output.status.success() || probe_output == TRUNCATED_OUTPUT;
        if has_failed && fixture.snapshot_monitored_files() == initial_snapshot {
            Ok(AttemptOutcome::Failed { error: probe_output.trim().into() })
        } else {
            Ok(AttemptOutcome::Succeeded)
        }
    }

    /// The current directory must be the fixture's workspace.
    fn build_probe_command(&self, mode: ProbeMode) -> std::io::Result<Command> {
        let mut command = Command::new(&self.sandrun_path);
        command
            .env_clear()
            .env("HOME", &self.fixture_home)
            .env("PATH", self.fixture_home.join("bin"))
            .env("SANDRUN_MAX_ABI", self.kernel.abi.to_string())
            .env(FIXTURE_WORKSPACE_VARIABLE, std::env::current_dir()?)
            .env(TOKEN_VARIABLE, "fake-value")
            .env(NEUTRAL_VARIABLE, FAKE_TOKEN)
            .env(URL_VARIABLE, format!("postgres://app:{FAKE_TOKEN}@localhost/test"));
        if let ProbeMode::Confined(flags) = mode {
            command.args(flags).args(["--quiet", "--timeout=60s", "--"]).arg(&self.sandrun_path);
        }
        Ok(command)
    }
}
