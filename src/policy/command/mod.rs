//! `Bash` rules: shell lexing, the invocations that a rule is matched against, and command patterns.

pub mod invocation;
pub mod pattern;
pub mod script;
pub mod shell_lexer;
mod shell_token;
