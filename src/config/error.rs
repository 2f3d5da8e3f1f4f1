//! The error that stops a policy from loading.

use crate::policy::rule::RuleSource;
use crate::text::Escaped;
use std::fmt;

/// The category of a [`ConfigError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// A policy file is missing, is not a regular file, or cannot be read.
    UnreadableFile,
    /// A policy file is not valid UTF-8, TOML or JSON.
    Syntax,
    /// A policy file has a key that its format does not define.
    UnknownKey,
    /// A key has a value of the wrong type or form.
    InvalidValue,
    /// The text of a rule does not parse.
    InvalidRule,
    /// No profile, rule set, agent or import has the given name.
    UnknownName,
    /// A command-line option, such as `--var`, has an invalid value.
    InvalidOption,
    /// A rule length, rule count or secret binding count exceeds its limit.
    LimitExceeded,
    /// A policy file has a format or format version that this release cannot read.
    UnsupportedFormat,
    /// An imported settings file has a restriction that sandrun cannot enforce.
    UnsupportedRestriction,
    /// `--strict` is set, and a rule is skipped, untrusted or not enforced.
    StrictViolation,
    /// A secret binding is invalid or conflicts with another.
    SecretBinding,
    /// The trust file of the workspace cannot be read or written.
    TrustStore,
    /// The home, workspace or agent state directory is missing or unsafe.
    InvalidDirectory,
    /// The policy files of a git revision cannot be read.
    Revision,
}

/// A failure to load a policy, with its category and source location.
#[derive(Clone, Debug, thiserror::Error)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    location: Option<RuleSource>,
    message: String,
}

impl ConfigError {
    /// Creates an error that has no source location.
    pub fn from_kind(kind: ConfigErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, location: None, message: message.to_string() }
    }

    /// Creates an error at the file and line, or the option, in `location`.
    pub fn with_location(kind: ConfigErrorKind, location: &RuleSource, message: impl fmt::Display) -> Self {
        Self { location: Some(location.clone()), ..Self::from_kind(kind, message) }
    }

    /// The category of the failure.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    /// The file and line, or the option, that caused the failure.
    pub fn location(&self) -> Option<&RuleSource> {
        self.location.as_ref()
    }

    /// The description without the location. Unlike the `Display` output, it is not escaped for a terminal.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(super) fn with_hint(self, hint: &str) -> Self {
        Self { message: format!("{}; {hint}", self.message), ..self }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_located_message(formatter, self.location(), &self.message)
    }
}

/// Writes `FILE:LINE: MESSAGE`. `message` is escaped because it can quote a repository's files.
pub(super) fn write_located_message(
    formatter: &mut fmt::Formatter<'_>,
    location: Option<&RuleSource>,
    message: &str,
) -> fmt::Result {
    if let Some(location) = location {
        write!(formatter, "{location}: ")?;
    }
    write!(formatter, "{}", Escaped(message))
}
