//! Makes a git command that updates the worktree complete or change nothing.
//!
//! A transaction spans one git command and its git subprocesses. A step is an interval in which it holds `index.lock`.
//! Within a step, allowed changes are applied with their pre-images in `rollback_log`, and changes to restricted paths
//! wait in `overlay`. When git releases the lock, `review` decides on those together, and they are installed or the
//! command is rolled back.
//!
//! Any process can claim to be git. It gains nothing by that: each staged change is authorized before it is installed.

mod command;
mod entry_state;
pub mod handler;
mod installer;
pub mod known_contents;
mod operation;
mod overlay;
mod review;
mod rollback_log;
pub mod table;
