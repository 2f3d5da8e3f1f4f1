//! The launcher's handle on the proxy process.

use crate::protocol::channel::Channel;
use crate::proxy::messages::ProxyConfig;
use crate::proxy::process::PROXY_FLAG;
use crate::run_log::debug_log::FILTER_VARIABLE;
use nix::sys::socket::{Shutdown, shutdown};
use serde::Serialize;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

/// Long enough for the first start of a large binary on a slow disk.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it kills the process.
pub(super) struct ProxyProcess {
    child: Child,
    channel: Arc<Channel>,
}

impl ProxyProcess {
    /// Executes this program again, so that the proxy has no secret of the launcher but those in `config`.
    pub fn spawn(config: &ProxyConfig, debug_filter: Option<&OsStr>) -> io::Result<Self> {
        let (channel, proxy_channel) = Channel::create_pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sandrun").arg(PROXY_FLAG).current_dir("/");
        command.env_clear().envs(debug_filter.map(|filter| (FILTER_VARIABLE, filter)));
        command.stdin(proxy_channel.as_fd().try_clone_to_owned()?).stdout(Stdio::null());
        command.stderr(if debug_filter.is_some() { Stdio::inherit() } else { Stdio::null() });
        // In its own process group, it receives no signal from the terminal.
        let child = crate::sys::close_descriptors_on_exec(&mut command).process_group(0).spawn()?;
        drop((command, proxy_channel));
        send_to_proxy(&channel, config, &[]);
        Ok(Self { child, channel: channel.into() })
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        // This fails in a forked broker, and if the launcher has reaped the process with its other children.
        if matches!(self.child.try_wait(), Ok(None)) {
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }
}

/// Disconnects a proxy that does not read its channel, because a later message would follow a partial one.
pub(super) fn send_to_proxy(channel: &Channel, message: &impl Serialize, fds: &[BorrowedFd]) {
    if let Err(error) = channel.send_with_timeout(message, SEND_TIMEOUT, fds) {
        log::debug!("cannot send to the proxy: {error}");
        _ = shutdown(channel.as_fd().as_raw_fd(), Shutdown::Both);
    }
}
