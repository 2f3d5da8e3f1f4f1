//! Fixtures for the fuzz targets. They use no file and no network.

use sandrun::internals::config::run_paths::RunPaths;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

/// Less than the size of a socket's buffer.
const MAX_INPUT_BYTES: usize = 96 << 10;

pub fn create_run_paths() -> RunPaths {
    RunPaths {
        cwd: "/h/w".into(),
        workspace: "/h/w".into(),
        outermost_repository: "/h/w".into(),
        home: "/h".into(),
        workspace_granted: true,
        config: "/h/.config".into(),
        state: "/h/.state".into(),
        runtime: "/h/.run".into(),
        cache: "/h/.cache".into(),
        tmp: "/t".into(),
        run_id: "0".into(),
        tool_variables: Default::default(),
    }
}

/// Returns a socket whose peer has sent `bytes` and closed.
pub fn create_socket_with_input(bytes: &[u8]) -> OwnedFd {
    let (mut peer, socket) = UnixStream::pair().unwrap();
    peer.write_all(&bytes[..bytes.len().min(MAX_INPUT_BYTES)]).unwrap();
    socket.into()
}

/// Passes `bytes` to `read` as a `TcpStream`. The parsers only read, so it is a Unix socket, which needs no port.
pub fn read_from_stream<T>(bytes: &[u8], read: impl AsyncFnOnce(TcpStream) -> T) -> T {
    thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap());
    let stream = std::net::TcpStream::from(create_socket_with_input(bytes));
    stream.set_nonblocking(true).unwrap();
    RUNTIME.with(|runtime| runtime.block_on(async { read(TcpStream::from_std(stream).unwrap()).await }))
}
