//! The tool names with which a rule can start.

use super::diagnostics::suggest_spelling;
use crate::policy::Rights;

/// The tools whose argument is a path pattern, with the rights that each stands for.
const PATH_TOOLS: &[(&str, Rights)] = &[
    ("Read", Rights::READ),
    ("Write", Rights::WRITE),
    ("Edit", Rights::WRITE),
    ("*", Rights::FILE),
    ("Socket", Rights::CONNECT),
    ("Glob", Rights::READ),
    ("Grep", Rights::READ),
    ("LS", Rights::READ),
    ("MultiEdit", Rights::WRITE),
    ("NotebookEdit", Rights::WRITE),
    ("UpdateFile", Rights::WRITE),
    ("Delete", Rights::WRITE),
];
const NON_PATH_TOOLS: &[&str] = &["Bash", "Net", "Http", "GitPush", "WebFetch", "Listen", "Env"];

/// Tools that exist only inside an agent. An imported file may name others.
pub(super) const AGENT_TOOLS: &[&str] = &[
    "WebSearch",
    "Task",
    "Agent",
    "Skill",
    "SlashCommand",
    "TodoWrite",
    "TodoRead",
    "NotebookRead",
    "PowerShell",
    "Monitor",
    "BashOutput",
    "KillShell",
    "ExitPlanMode",
    "EnterPlanMode",
    "AskUserQuestion",
    "LSP",
    "REPL",
    "Cd",
    "Artifact",
];

/// Returns `None` if the argument of `tool` is not a path pattern.
pub(super) fn get_path_rights(tool: &str) -> Option<Rights> {
    PATH_TOOLS.iter().find(|(name, _)| *name == tool).map(|(_, rights)| *rights)
}

/// Yields the tools whose rules sandrun enforces.
pub(super) fn list_enforced_tools() -> impl Iterator<Item = &'static str> {
    PATH_TOOLS.iter().map(|(name, _)| *name).chain(NON_PATH_TOOLS.iter().copied())
}

/// Returns the enforced tool that `word` equals or is a likely misspelling of.
pub(super) fn find_similar_tool(word: &str) -> Option<&'static str> {
    list_enforced_tools()
        .find(|name| *name == word)
        .or_else(|| suggest_spelling(word, list_enforced_tools().filter(|name| name.len() > 2)))
}

/// Whether `word` has the form of a tool name, as opposed to a file name such as `Dockerfile` or `LICENSE`.
pub(super) fn is_tool_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.contains(char::is_lowercase)
        && word.chars().all(char::is_alphanumeric)
        && !word.ends_with("file")
}
