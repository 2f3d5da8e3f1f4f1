//! Kills the processes that a failed broker leaves behind, and holds the launcher's last actions.

use crate::launcher::run_table::{MAIN_RUN, RunId, RunTable};
use crate::launcher::signals::{InterruptScope, unblock_termination_signals};
use crate::launcher::termination::RunResult;
use crate::output::print_diagnostic;
use crate::sync::BackgroundSender;
use crate::sys::reap::kill_children;
use nix::unistd::{Pid, getsid};

/// The launcher is a child subreaper, so the processes of a dead broker become its children.
pub(super) struct ProcessReaper {
    /// A child of the launcher that must outlive the run.
    end_hook_pid: Option<Pid>,
}

impl ProcessReaper {
    pub fn new(end_hook_pid: Option<Pid>) -> Self {
        Self { end_hook_pid }
    }

    /// Kills every process of the outermost run and of its sub-runs. `message` says why.
    pub fn abort_run(&self, message: String) -> RunResult {
        self.kill_children_except(|_| false);
        RunResult::from_loss(message)
    }

    /// Kills the processes of a run whose broker has died or is unresponsive. `None` if the run has already ended.
    pub fn reap_lost_run(&self, run_id: RunId, runs: &RunTable) -> Option<RunResult> {
        let run = runs.get(run_id)?;
        let message = if run_id == MAIN_RUN {
            self.kill_children_except(|_| false);
            "the broker was killed, so every process of the run was ended"
        } else {
            // The processes are killed before the client is notified, so that none is left when the client exits.
            run.broker().kill_without_reaping();
            // Approvers are in the launcher's session, and the processes of a run never are.
            let launcher_session = getsid(None);
            let is_broker = |pid| runs.iter().any(|(_, run)| run.broker().pid() == pid);
            self.kill_children_except(|pid| is_broker(pid) || getsid(Some(pid)) == launcher_session);
            "the sub-run's broker was killed"
        };
        // A run that was being terminated keeps that outcome, whatever killed its broker.
        Some(match run.termination_reason() {
            Some(reason) => RunResult { is_incomplete: true, ..RunResult::from_termination(reason) },
            None => RunResult::from_loss(message.into()),
        })
    }

    /// Kills the sub-runs that are still in `runs` after the outermost run has ended.
    pub fn kill_remaining_sub_runs(&self, runs: &RunTable) {
        if runs.count_sub_runs() > 0 {
            self.kill_children_except(|pid| pid == runs.main_run().broker().pid());
        }
    }

    fn kill_children_except(&self, is_spared: impl Fn(Pid) -> bool) {
        kill_children(|pid| Some(pid) == self.end_hook_pid || is_spared(pid));
    }
}

/// The steps that can block indefinitely or kill the launcher, and so follow the end event and the cleanup.
pub(super) struct ExitActions {
    stderr: BackgroundSender<String>,
    lines: Vec<String>,
    interrupt: Option<InterruptScope>,
}

impl ExitActions {
    pub fn new(stderr: BackgroundSender<String>, lines: Vec<String>, interrupt: Option<InterruptScope>) -> Self {
        Self { stderr, lines, interrupt }
    }

    pub fn add_lines(&mut self, lines: Vec<String>) {
        self.lines.extend(lines);
    }

    /// Blocks until every line is on stderr. Returns the SIGINT that the caller must raise last.
    pub fn print_lines(mut self) -> Option<InterruptScope> {
        if self.stderr.count_pending_messages() > 0 || !self.lines.is_empty() {
            unblock_termination_signals();
        }
        self.stderr.flush_messages();
        for line in self.lines {
            print_diagnostic(line);
        }
        self.interrupt
    }
}
