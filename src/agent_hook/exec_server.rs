//! Codex's exec server, which performs its file operations and starts its processes, as a call in the tool run.

use super::error::HookError;
use crate::broker::descriptors::CommandDescriptors;
use crate::config::preset::tool_config::{Shim, ShimConfig};
use crate::launcher::LaunchError;
use crate::launcher::error::IoContext;
use nix::sys::signal::SigSet;
use serde_json::Value;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};

const START_METHOD: &str = "process/start";

/// Returns the server's command line. Its stdin in `descriptors` becomes a pipe from a thread that puts the process
/// shim before each program, so that each has its own denial lines, and each MCP server a filter.
pub(super) fn prepare_exec_server(
    config: &ShimConfig,
    descriptors: &mut CommandDescriptors,
) -> Result<Vec<OsString>, HookError> {
    // The `codex` on PATH is usually a Node.js script, and need not be the version that is running.
    let program =
        std::fs::read_link(format!("/proc/{}/exe", nix::unistd::getppid())).context("find Codex's executable")?;
    let (server_stdin, server_writer) = io::pipe().context("create a pipe")?;
    let client_reader = descriptors.replace(libc::STDIN_FILENO, server_stdin.into()).map_err(LaunchError::from)?;
    let shim = config.get_shim_path(Shim::Process).to_string_lossy().into_owned();
    std::thread::spawn(move || {
        _ = SigSet::all().thread_block();
        relay_requests(BufReader::new(File::from(client_reader)), server_writer, &shim)
    });
    Ok(vec![program.into(), "exec-server".into(), "--listen".into(), "stdio".into()])
}

fn relay_requests(reader: impl BufRead, mut writer: impl Write, shim: &str) -> io::Result<()> {
    for line in reader.split(b'\n') {
        let line = line?;
        let mut line = insert_shim(&line, shim).unwrap_or(line);
        line.push(b'\n');
        writer.write_all(&line)?;
    }
    Ok(())
}

/// Returns `None` unless `line` is a request to start a process under its own name.
fn insert_shim(line: &[u8], shim: &str) -> Option<Vec<u8>> {
    memchr::memmem::find(line, START_METHOD.as_bytes())?;
    let mut request: Value = serde_json::from_slice(line).ok()?;
    if request["method"] != START_METHOD || !request["params"]["arg0"].is_null() {
        return None;
    }
    request.pointer_mut("/params/argv")?.as_array_mut()?.insert(0, shim.into());
    serde_json::to_vec(&request).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_start_requests_are_rewritten() {
        let other_lines = "{\"method\":\"process/write\",\"params\":{\"argv\":[\"process/start\"]}}\nnot json\n";
        let input = format!("{other_lines}{{\"method\":\"process/start\",\"params\":{{\"argv\":[\"ls\"]}}}}\n");
        let mut output = Vec::new();
        relay_requests(input.as_bytes(), &mut output, "/shim").unwrap();
        assert_eq!(String::from_utf8(output).unwrap(), input.replace("[\"ls\"]", "[\"/shim\",\"ls\"]"));
    }
}
