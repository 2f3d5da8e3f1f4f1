//! The properties of a policy file and of a rule list that determine how a rule is parsed.

/// The format of a policy file.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Native,
    Claude,
    OwlCoda,
    /// Anthropic's sandbox-runtime.
    Srt,
    Codex,
}

/// The key that a rule list comes from, which determines its pattern syntax and which exemptions and locks apply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ListKind {
    /// A native list, or one under `permissions` in an agent's settings.
    #[default]
    Permissions,
    /// `permissions.additionalDirectories`.
    Directories,
    /// A list of another tool's sandbox configuration. A negation applies only to the rule before it.
    Sandbox,
    /// `credentials` in a sandbox configuration. `allowRead` exempts nothing from these.
    Credentials,
}
