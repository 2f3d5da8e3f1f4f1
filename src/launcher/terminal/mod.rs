//! The launcher keeps the user's terminal, and gives the command a pty of its own.
//!
//! The command therefore cannot read, answer or overwrite an approval prompt.

mod input;
mod line_discipline;
mod output;
mod prompt_view;
mod pty;
mod relay;
mod user_terminal;
mod waiters;

pub(super) use relay::{Terminal, TerminalEvent, TerminalRegistration};
