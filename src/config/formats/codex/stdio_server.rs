//! A stdio MCP server of Codex, and where it is defined.

pub struct StdioServer {
    pub name: String,
    pub command: String,
    pub cwd: Option<String>,
    pub origin: ServerOrigin,
}

pub enum ServerOrigin {
    /// A layer that Codex loads at launch.
    Config,
    /// A project that the user has neither trusted nor distrusted. Codex loads its files once the user trusts it.
    UndecidedProject,
    /// Holds the server's keys other than `command` and `cwd`.
    Plugin(toml_edit::InlineTable),
}
