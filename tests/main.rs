//! The real binary on the real kernel, as root and as an ordinary user.

mod agents;
mod analysis;
mod approval;
mod architecture;
mod cli;
mod config;
mod fs;
mod net;
mod process;
mod stored_formats;
mod support;
mod terminal;
mod toolchains;
