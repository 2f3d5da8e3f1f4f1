//! The agents' published packages, each run against the mock model. These tests are ignored by default, because they
//! install the packages. Run those of Claude Code and Codex, as root, with:
//!
//!     cargo test --test integration -- --ignored agents::real::claude agents::real::codex

mod claude;
mod claude_rules;
mod codex;
mod interactive;
mod other_agents;
mod package;
mod scenario;
