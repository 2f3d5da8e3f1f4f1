//! Runs commands under allow, ask and deny rules that the Linux kernel enforces.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! sandrun::init();
//! let sandbox = sandrun::Sandbox::builder(".").deny("Read(.env)").ask("Write(src/**)").load()?;
//! let status = sandbox.command_asking("make", |_| sandrun::Answer::Once)?.arg("test").status()?;
//! # Ok(()) }
//! ```
//!
//! Start with [`Sandbox::builder`]. Set `SANDRUN_DEBUG=1` in a command's environment to get its launcher's debug log
//! on stderr.
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]

// The layers, in dependency order: each module imports only those declared before it. The blank lines keep rustfmt
// from sorting them.
mod text;

mod sync;

#[allow(unsafe_code)]
mod sys;

mod output;

mod policy;

mod git;

mod config;

mod plan;

mod protocol;

mod run_log;

mod undo;

mod broker;

mod proxy;

mod analysis;

mod launcher;

mod mcp;

mod agent_hook;

mod selftest;

mod api;

mod cli;

pub use api::{Action, Builder, Decision, Error, Sandbox, UndoOptions, UndoReport, init};
#[doc(hidden)]
pub use cli::main;
pub use config::error::ConfigErrorKind;
pub use launcher::{Answer, Pending};
pub use policy::{Unmatched, Verdict};
pub use protocol::ask_details::{FileChange, FileStatus};
pub use undo::changes::{Change, ChangeStatus};

/// Exposes the private modules to the project's tests and fuzz targets. It has no stability guarantee.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub mod sys {
        pub use crate::sys::*;
    }
    pub mod policy {
        pub use crate::policy::*;
    }
    pub mod git {
        pub use crate::git::*;
    }
    pub mod config {
        pub use crate::config::*;
    }
    pub mod plan {
        pub use crate::plan::*;
    }
    pub mod protocol {
        pub use crate::protocol::*;
    }
    pub mod run_log {
        pub use crate::run_log::*;
    }
    pub mod undo {
        pub use crate::undo::*;
    }
    pub mod broker {
        pub use crate::broker::*;
    }
    pub mod proxy {
        pub use crate::proxy::*;
    }
    pub mod analysis {
        pub use crate::analysis::*;
    }
    pub mod launcher {
        pub use crate::launcher::*;
    }
    pub mod mcp {
        pub use crate::mcp::*;
    }
}
