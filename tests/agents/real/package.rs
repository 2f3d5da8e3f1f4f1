//! Installs an agent's package on first use.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const CLAUDE_CODE: AgentPackage = AgentPackage::Npm("@anthropic-ai/claude-code@2.1.358");
pub const CODEX: AgentPackage = AgentPackage::Npm("@openai/codex@0.177.4");

/// A package name with its version.
#[derive(Clone, Copy)]
pub enum AgentPackage {
    Npm(&'static str),
    PyPi(&'static str),
}

impl AgentPackage {
    /// Installs the package beneath `$SANDRUN_TEST_AGENTS` or Cargo's temporary directory, and returns the path of
    /// `program` in it.
    pub fn install_program(self, program: &str) -> PathBuf {
        let (Self::Npm(name) | Self::PyPi(name)) = self;
        let root = std::env::var_os("SANDRUN_TEST_AGENTS").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
        let prefix = Path::new(&root).join(name.replace(['/', '@', '='], "_"));
        std::fs::create_dir_all(&prefix).unwrap();
        // Concurrent tests share a package. The marker distinguishes a complete installation from an interrupted one.
        let lock_file = File::create(prefix.join("install.lock")).unwrap();
        lock_file.lock().unwrap();
        let marker = prefix.join("installed");
        if !marker.exists() {
            let script = match self {
                Self::Npm(_) => r#"npm install --global --no-audit --prefix "$1" "$2""#,
                Self::PyPi(_) => r#"python3 -m venv "$1" && "$1/bin/pip" install --quiet "$2""#,
            };
            let status = Command::new("sh").args(["-c", script, "sh"]).arg(&prefix).arg(name).status().unwrap();
            assert!(status.success(), "installing {name} failed with {status}");
            File::create(marker).unwrap();
        }
        prefix.join("bin").join(program)
    }
}
