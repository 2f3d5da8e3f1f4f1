//! The broker's main thread: it reaps processes, handles the launcher's messages, and enforces deadlines.

use crate::broker::config::CommandPty;
use crate::broker::dispatch::Broker;
use crate::broker::shutdown::Shutdown;
use crate::broker::worker_pool::TICK_INTERVAL;
use crate::protocol::messages::{BrokerMessage, ExitStatus, LauncherMessage};
use crate::sync::BackgroundSender;
use crate::sys;
use crate::sys::reap::kill_children_and_tracees;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg, raise};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpgid, getpid, tcsetpgrp};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

/// The time between SIGTERM and SIGKILL after a timeout or a cancellation.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// Orphans can stop or exit faster than they are reaped, which must not starve messages and deadlines.
const MAX_WAITS_PER_ITERATION: usize = 64;
/// The command can stop repeatedly, so `Stopped` messages are dropped beyond this backlog.
const MAX_MESSAGE_BACKLOG: usize = 1024;
/// The signals that terminate the whole run when the launcher receives them.
const TERMINATION_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// Why the loop has ended.
#[derive(PartialEq)]
enum LoopExit {
    AllProcessesReaped,
    /// The remaining processes must be killed now.
    KillRequired,
    LauncherDisconnected,
}

struct Readiness {
    has_signal: bool,
    has_message: bool,
    has_worker_wakeup: bool,
}

pub(super) struct BrokerEventLoop {
    broker: &'static Broker,
    /// Sends from another thread, so that a stopped launcher cannot block this one.
    sender: BackgroundSender<BrokerMessage>,
    command_pid: Pid,
    pty: Option<CommandPty>,
    signal_fd: SignalFd,
    /// When `limits.timeout` expires.
    timeout_deadline: Option<Instant>,
    /// When `GRACE_PERIOD` ends.
    kill_deadline: Option<Instant>,
    /// When the workers are next monitored. `None` while they are idle.
    next_tick: Option<Instant>,
    /// When one of `TERMINATION_SIGNALS` was last forwarded to the command.
    last_termination_signal: Option<Instant>,
    /// Set once the command is reaped. From then on `command_pid` can belong to another process.
    exit_status: Option<ExitStatus>,
    /// Set if other processes have outlived the command.
    shutdown: Option<Shutdown>,
    has_children: bool,
}

impl BrokerEventLoop {
    pub(super) fn new(
        broker: &'static Broker,
        command_pid: Pid,
        pty: Option<CommandPty>,
        signal_fd: SignalFd,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            broker,
            sender: BackgroundSender::new(|message| broker.reporter().send_message(&message)),
            command_pid,
            pty,
            signal_fd,
            timeout_deadline: timeout.map(|timeout| Instant::now() + timeout),
            kill_deadline: None,
            next_tick: None,
            last_termination_signal: None,
            exit_status: None,
            shutdown: None,
            has_children: true,
        }
    }

    /// Returns once no process of the run is left, with the command's status, or `None` if the launcher has exited.
    pub(super) fn run_to_completion(mut self) -> Option<ExitStatus> {
        let loop_exit = loop {
            if let Some(loop_exit) = self.run_iteration() {
                break loop_exit;
            }
        };
        if let Some(notice) = self.shutdown.take().and_then(Shutdown::into_notice) {
            self.send_message(BrokerMessage::Notice(notice));
        }
        if self.has_children {
            kill_children_and_tracees();
        }
        self.sender.flush_messages();
        let exit_status = self.exit_status.unwrap_or(ExitStatus::Signaled(libc::SIGKILL));
        (loop_exit != LoopExit::LauncherDisconnected).then_some(exit_status)
    }

    fn run_iteration(&mut self) -> Option<LoopExit> {
        let readiness = self.wait_for_events();
        if readiness.has_signal {
            self.handle_signal();
        }
        if !self.has_children {
            return Some(LoopExit::AllProcessesReaped);
        }
        if readiness.has_message
            && let Some(loop_exit) = self.receive_messages()
        {
            return Some(loop_exit);
        }
        let now = Instant::now();
        if readiness.has_worker_wakeup {
            self.broker.worker_pool().clear_wakeup();
            self.broker.tracer().run_queued_tasks();
            self.next_tick.get_or_insert(now + TICK_INTERVAL);
        }
        self.handle_deadlines(now)
    }

    /// Blocks until a descriptor is readable or the earliest deadline expires.
    fn wait_for_events(&self) -> Readiness {
        let shutdown_step = self.shutdown.as_ref().map(Shutdown::next_step);
        let deadlines = [self.timeout_deadline, self.kill_deadline, self.next_tick, shutdown_step];
        let timeout = deadlines.into_iter().flatten().min().map_or(PollTimeout::NONE, |deadline| {
            // `poll` takes whole milliseconds, so this rounds up.
            let remaining = deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
            remaining.try_into().unwrap_or(PollTimeout::MAX)
        });
        let mut poll_fds =
            [self.signal_fd.as_fd(), self.broker.reporter().channel().as_fd(), self.broker.worker_pool().wakeup_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        _ = poll(&mut poll_fds, timeout);
        let [has_signal, has_message, has_worker_wakeup] = poll_fds.map(|poll_fd| poll_fd.any() == Some(true));
        Readiness { has_signal, has_message, has_worker_wakeup }
    }

    fn receive_messages(&mut self) -> Option<LoopExit> {
        loop {
            match self.broker.reporter().channel().try_receive() {
                Ok((LauncherMessage::Kill, _)) => return Some(LoopExit::KillRequired),
                Ok((LauncherMessage::AdoptTerminal, fds)) => self.broker.adopt_terminals(&fds),
                Ok((message, _)) => self.handle_message(message),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) => {
                    log::debug!("cannot receive from the launcher: {}", error.kind());
                    return Some(LoopExit::LauncherDisconnected);
                }
            }
        }
    }

    fn handle_deadlines(&mut self, now: Instant) -> Option<LoopExit> {
        if self.kill_deadline.is_some_and(|deadline| deadline <= now) {
            return Some(LoopExit::KillRequired);
        }
        if self.timeout_deadline.take_if(|deadline| *deadline <= now).is_some() {
            // If the command has exited in time and only idle processes are left, its status is kept.
            if self.shutdown.as_ref().is_none_or(Shutdown::has_active_writer) {
                self.send_message(BrokerMessage::TimedOut);
            }
            self.handle_message(LauncherMessage::Cancel);
        }
        if self.shutdown.as_mut().is_some_and(|shutdown| shutdown.advance_phase(self.broker.has_pending_approval())) {
            return Some(LoopExit::KillRequired);
        }
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.next_tick = self.broker.monitor_workers().then_some(now + TICK_INTERVAL);
            for message in self.broker.reporter().drain_pending_reports() {
                self.send_message(message);
            }
        }
        None
    }

    fn send_message(&mut self, message: BrokerMessage) {
        self.sender.send(message, Duration::ZERO);
    }

    /// Handles SIGCHLD, or during a shutdown the SIGINT or SIGQUIT of a terminal key.
    fn handle_signal(&mut self) {
        if let (Ok(Some(signal_info)), Some(shutdown)) = (self.signal_fd.read_signal(), &mut self.shutdown)
            && signal_info.ssi_signo != libc::SIGCHLD as u32
        {
            shutdown.terminate_processes();
        }
        self.reap_children();
        if self.exit_status.is_some() && self.shutdown.is_none() && self.has_children {
            self.start_shutdown();
        }
    }

    fn reap_children(&mut self) {
        for _ in 0..MAX_WAITS_PER_ITERATION {
            let result = sys::wait_for_any_child(libc::WNOHANG | libc::WUNTRACED);
            self.has_children = result != Err(Errno::ECHILD);
            let Ok(Some((pid, status))) = result else { return };
            if let Some(status) = self.broker.tracer().handle_wait_status(pid.as_raw(), status)
                && pid == self.command_pid
                && self.exit_status.is_none()
            {
                self.handle_command_status(status);
            }
        }
        // More statuses may be pending, so the next iteration must wait again.
        _ = raise(Signal::SIGCHLD);
    }

    fn handle_command_status(&mut self, status: std::process::ExitStatus) {
        let is_in_background = self.pty.as_ref().is_some_and(|pty| !pty.is_foreground);
        match status.stopped_signal() {
            None => {
                let signaled = ExitStatus::Signaled(status.signal().unwrap_or(0));
                self.exit_status = Some(status.code().map_or(signaled, ExitStatus::Exited));
            }
            Some(_) if self.sender.count_pending_messages() > MAX_MESSAGE_BACKLOG => {}
            Some(libc::SIGTTIN | libc::SIGTTOU) if is_in_background => {
                self.send_message(BrokerMessage::TerminalRequested)
            }
            Some(signal) => self.send_message(BrokerMessage::Stopped(signal)),
        }
    }

    fn start_shutdown(&mut self) {
        // A key that is typed into the command's pty bypasses the launcher, so only the exit status shows it.
        let is_interrupted = self.kill_deadline.is_some()
            || self.last_termination_signal.is_some_and(|sent_at| sent_at.elapsed() < GRACE_PERIOD)
            || matches!(self.exit_status, Some(ExitStatus::Signaled(libc::SIGHUP | libc::SIGINT | libc::SIGQUIT)));
        self.shutdown = Some(Shutdown::new(is_interrupted));
        // The broker becomes the foreground process group, as a shell would, so that it receives Ctrl-C.
        if let Some(pty) = &self.pty {
            _ = tcsetpgrp(&pty.fd, getpid());
            _ = self.signal_fd.set_mask(&SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGQUIT]));
        }
    }

    /// The command's process group, or its pid if it has joined the broker's group.
    fn get_command_group(&self) -> Pid {
        getpgid(Some(self.command_pid)).ok().filter(|group| *group != getpid()).unwrap_or(self.command_pid)
    }

    fn signal_command_group(&self, signal: Signal) {
        _ = killpg(self.get_command_group(), signal);
    }

    fn handle_message(&mut self, message: LauncherMessage) {
        match message {
            LauncherMessage::Signal { signal, to_process_group: group } => self.forward_signal(signal, group),
            LauncherMessage::DenialShown => self.broker.reporter().acknowledge_denial(),
            LauncherMessage::Answer { id, is_approved: yes } => self.broker.answer_approval(id, yes),
            LauncherMessage::ApplyRule(runtime_rule) => {
                self.broker.add_runtime_rule(&runtime_rule);
                self.send_message(BrokerMessage::RuleApplied);
            }
            LauncherMessage::KnownContents(digests) => self.broker.known_contents().record_reply(digests),
            LauncherMessage::AdoptTerminal => {}
            LauncherMessage::SetForeground => self.move_command_to_foreground(),
            LauncherMessage::Cancel | LauncherMessage::Kill => self.cancel_run(),
        }
    }

    fn forward_signal(&mut self, signal_number: i32, is_for_group: bool) {
        let is_termination = TERMINATION_SIGNALS.contains(&signal_number);
        if let Some(shutdown) = &mut self.shutdown {
            if is_termination {
                shutdown.terminate_processes();
            }
            return;
        }
        if is_termination {
            self.last_termination_signal = Some(Instant::now());
        }
        match Signal::try_from(signal_number) {
            Ok(signal) if is_for_group => self.signal_command_group(signal),
            Ok(signal) => _ = kill(self.command_pid, signal),
            Err(_) => log::debug!("cannot forward unknown signal {signal_number}"),
        }
    }

    fn move_command_to_foreground(&mut self) {
        if self.shutdown.is_some() {
            return;
        }
        let command_group = self.get_command_group();
        if let Some(pty) = self.pty.as_mut().filter(|pty| !pty.is_foreground) {
            pty.is_foreground = tcsetpgrp(&pty.fd, command_group).is_ok();
            self.signal_command_group(Signal::SIGCONT);
        }
    }

    fn cancel_run(&mut self) {
        if let Some(shutdown) = &mut self.shutdown {
            return shutdown.terminate_processes();
        }
        self.kill_deadline.get_or_insert(Instant::now() + GRACE_PERIOD);
        self.signal_command_group(Signal::SIGTERM);
        self.signal_command_group(Signal::SIGCONT);
    }
}
