//! Runs syscall handlers in unit tests. There is no seccomp listener, and the test thread is its own tracee.

use crate::broker::authorize::approval::ApprovalKey;
use crate::broker::context::SyscallContext;
use crate::broker::dispatch::{Broker, BrokerSetup};
use crate::broker::fs::state::FilesystemState;
use crate::broker::reply::{HandlerError, HandlerResult};
use crate::broker::tracee::NotificationSource;
use crate::config::environment::Environment;
use crate::config::load::load_run_config;
use crate::config::options::LoadOptions;
use crate::config::run_paths::RunPaths;
use crate::plan::{EnforcementPlan, KernelFeatures, PlanOptions, open_path_fd};
use crate::policy::Verdict;
use crate::protocol::channel::Channel;
use crate::protocol::messages::BrokerMessage;
use crate::sys::{AddFdOptions, SeccompNotification};
use nix::errno::Errno;
use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use tempfile::TempDir;

#[derive(Default)]
struct MockListener {
    is_stale: Cell<bool>,
    added_fds: RefCell<Vec<OwnedFd>>,
}

impl NotificationSource for MockListener {
    fn is_id_valid(&self, _id: u64) -> bool {
        !self.is_stale.get()
    }

    fn add_fd(&self, _id: u64, fd: BorrowedFd, _close_on_exec: bool, _options: AddFdOptions) -> nix::Result<i32> {
        let duplicate = fd.try_clone_to_owned().or(Err(Errno::EMFILE))?;
        Ok(self.added_fds.borrow_mut().push_mut(duplicate).as_raw_fd())
    }
}

/// A broker for an empty workspace in a temporary directory, under the default profile.
pub struct HandlerFixture {
    broker: Broker,
    listener: MockListener,
    launcher_channel: Channel,
    approved_keys: RefCell<Vec<ApprovalKey>>,
    workspace: PathBuf,
    workspace_fd: OwnedFd,
    _root_directory: TempDir,
}

impl HandlerFixture {
    /// `rules` are added as if they were given on the command line.
    pub fn new(rules: &[(Verdict, &str)]) -> Self {
        let root_directory = tempfile::tempdir().unwrap();
        let [workspace, home] = ["workspace", "home"].map(|name| {
            let path = root_directory.path().canonicalize().unwrap().join(name);
            std::fs::create_dir(&path).unwrap();
            path
        });
        let mut options = LoadOptions::default();
        for (verdict, rule) in rules {
            let list = match verdict {
                Verdict::Allow => &mut options.allow,
                Verdict::Ask => &mut options.ask,
                Verdict::Deny => &mut options.deny,
            };
            list.push((*rule).into());
        }
        let environment: Environment = [("HOME", home)].into_iter().collect();
        let run_paths = RunPaths::discover(&workspace, Some(&workspace), &environment).unwrap();
        let config = load_run_config(&options, run_paths, &environment, &environment).unwrap();
        let plan_options = PlanOptions::new(KernelFeatures::probe_kernel(&environment).unwrap(), true);
        let (launcher_channel, broker_channel) = Channel::create_pair().unwrap();
        crate::undo::store::WorkspaceStore::new(config.run_paths()).create_directory().unwrap();
        let setup = BrokerSetup {
            plan: EnforcementPlan::compile(config.policy(), config.run_paths(), plan_options).unwrap(),
            policy: config.policy().clone(),
            run_paths: config.run_paths().clone(),
            filter: Vec::new(),
            channel: Arc::new(broker_channel),
            git_config: config.git_config_path().into(),
            names_lock: tempfile::tempfile().unwrap().into(),
            temp_entry_store: None,
            inherited_fds: Vec::new(),
            routes: Vec::new(),
        };
        Self {
            broker: Broker::from_setup(setup).unwrap(),
            listener: MockListener::default(),
            launcher_channel,
            approved_keys: RefCell::default(),
            workspace_fd: open_path_fd(&workspace).unwrap(),
            workspace,
            _root_directory: root_directory,
        }
    }

    pub fn filesystem(&self) -> &FilesystemState {
        self.broker.filesystem()
    }

    /// The absolute form of `relative_path` in the workspace.
    pub fn path(&self, relative_path: &str) -> PathBuf {
        self.workspace.join(relative_path)
    }

    /// An `O_PATH` descriptor of the workspace.
    pub fn workspace_fd(&self) -> i32 {
        self.workspace_fd.as_raw_fd()
    }

    /// Also creates the parent directories.
    pub fn write_file(&self, relative_path: &str, contents: &str) {
        let path = self.path(relative_path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    pub fn read_file(&self, relative_path: &str) -> String {
        std::fs::read_to_string(self.path(relative_path)).unwrap()
    }

    /// Simulates the death of the tracee.
    pub fn invalidate_notification(&self) {
        self.listener.is_stale.set(true);
    }

    pub fn finish_run(&self) {
        self.broker.finish_run();
    }

    /// The number of denials that were sent to the launcher since the previous call.
    pub fn count_denials(&self) -> usize {
        let messages = std::iter::from_fn(|| self.launcher_channel.try_receive().ok());
        messages.filter(|(message, _)| matches!(message, BrokerMessage::Denied(_))).count()
    }

    pub fn run_handler<T>(&self, number: i64, arguments: [u64; 6], handler: impl FnOnce(&SyscallContext) -> T) -> T {
        let notification = SeccompNotification { id: 1, tid: nix::unistd::gettid().as_raw(), number, args: arguments };
        self.broker.run_handler(&self.listener, notification, &self.approved_keys.borrow(), handler)
    }

    /// Runs one attempt of the handler for the syscall `number`.
    pub fn run_syscall(&self, number: i64, arguments: [u64; 6]) -> HandlerResult {
        self.run_handler(number, arguments, |context| self.broker.route_syscall(context))
    }

    /// Runs a syscall whose arguments are the workspace's descriptor, `path` and `values`.
    pub fn run_path_syscall(&self, number: i64, path: &CStr, values: [u64; 2]) -> HandlerResult {
        self.run_syscall(number, [self.workspace_fd() as u64, to_pointer(path), values[0], values[1], 0, 0])
    }

    /// Runs `linkat` or `renameat2` with both paths relative to the workspace.
    pub fn run_two_path_syscall(&self, number: i64, source: &CStr, destination: &CStr, flags: u64) -> HandlerResult {
        let directory_fd = self.workspace_fd() as u64;
        self.run_syscall(number, [directory_fd, to_pointer(source), directory_fd, to_pointer(destination), flags, 0])
    }
}

pub fn to_pointer(string: &CStr) -> u64 {
    string.as_ptr() as u64
}

/// None for a success. Panics if `result` is another error than an errno.
pub fn get_errno(result: HandlerResult) -> Option<Errno> {
    match result {
        Ok(_) => None,
        Err(HandlerError::Errno(errno)) => Some(errno),
        Err(error) => panic!("expected a reply or an errno, got {error:?}"),
    }
}

/// Asserts that `run_syscall` changes and records a path if it is allowed or approved, and changes nothing if `rule` is
/// a deny or an unanswered ask, or if the notification is stale.
pub fn check_authorization(
    rule: &str,
    prepare_workspace: impl Fn(&HandlerFixture),
    run_syscall: impl Fn(&HandlerFixture) -> HandlerResult,
    is_changed: impl Fn(&HandlerFixture) -> bool,
) {
    let create_fixture = |rules: &[(Verdict, &str)]| {
        let fixture = HandlerFixture::new(rules);
        prepare_workspace(&fixture);
        fixture
    };
    let assert_changed = |fixture: &HandlerFixture, expected: bool, case: &str| {
        assert_eq!(is_changed(fixture), expected, "{case}, with {rule}");
        assert_eq!(!fixture.broker.reporter().list_changed_paths().is_empty(), expected, "{case}, with {rule}");
    };

    let allowed = create_fixture(&[]);
    run_syscall(&allowed).unwrap();
    assert_changed(&allowed, true, "allowed");

    let stale = create_fixture(&[]);
    stale.invalidate_notification();
    assert_eq!(get_errno(run_syscall(&stale)), Some(Errno::ESRCH));
    assert_changed(&stale, false, "stale");

    let denied = create_fixture(&[(Verdict::Deny, rule)]);
    assert_eq!(get_errno(run_syscall(&denied)), Some(Errno::EACCES));
    assert_eq!(denied.count_denials(), 1);
    assert_changed(&denied, false, "denied");

    let asked = create_fixture(&[(Verdict::Ask, rule)]);
    let Err(HandlerError::NeedsApproval(request)) = run_syscall(&asked) else { panic!("{rule} requested no approval") };
    assert_changed(&asked, false, "unanswered");
    asked.approved_keys.borrow_mut().push(request.to_key());
    run_syscall(&asked).unwrap();
    assert_changed(&asked, true, "approved");
}
