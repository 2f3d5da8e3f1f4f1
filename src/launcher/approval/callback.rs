//! Passes approval requests to the callback of a program that uses the library. Each request has its own socket.

use crate::launcher::approval::answer::{Answer, Pending};
use crate::protocol::channel::Channel;
use crate::proxy::async_channel::AsyncReceiver;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

/// A program that does not read its channel must not block the event loop.
const SEND_TIMEOUT: Duration = Duration::from_millis(1);

/// The launcher's side: sends `request` over `program_channel`, and waits for the answer.
pub(super) async fn query_callback(program_channel: &Channel, request: &Pending) -> io::Result<Answer> {
    let (launcher_end, program_end) = Channel::create_pair()?;
    launcher_end.send(request, &[])?;
    // A message this short is written atomically, even if several launchers share the socket.
    program_channel.send_with_timeout(&(), SEND_TIMEOUT, &[program_end.as_fd()])?;
    drop(program_end);
    let (answer, _) = AsyncReceiver::new(launcher_end.into())?.receive().await?;
    Ok(answer)
}

/// The program's side: calls `callback` for each request. Returns when every launcher has closed its end.
pub fn serve_approval_requests(launcher_channel: &Channel, mut callback: impl FnMut(&Pending) -> Answer) {
    while let Ok(((), sockets)) = launcher_channel.receive() {
        for channel in sockets.into_iter().map(Channel::from) {
            // The send fails if the request has timed out in the meantime.
            _ = channel.receive().and_then(|(request, _)| channel.send(&callback(&request), &[]));
        }
    }
}
