//! The labels that `check` prints for how a rule is enforced.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleStrength {
    /// Enforced by Landlock even if the broker has a bug.
    Kernel,
    /// The kernel confines the command, and the broker enforces the rule on what it does for the command.
    KernelAndBroker,
    /// The command can reach the host only through the proxy, which enforces the rule on each request.
    Proxy,
    /// Applied before the command starts.
    Launcher,
    /// Checked at `execve`, and possible to bypass.
    Guard,
    NotEnforced,
}

impl RuleStrength {
    pub fn as_label(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::KernelAndBroker => "kernel+broker",
            Self::Proxy => "proxy",
            Self::Launcher => "launcher",
            Self::Guard => "guard",
            Self::NotEnforced => "not enforced",
        }
    }
}
