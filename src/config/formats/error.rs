//! The errors in another tool's settings.

use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::policy::RuleSource;

pub const SUPPORTED_FORMATS: &str = "the supported formats are sandrun's TOML, Claude Code's or OwlCoda's settings \
    (JSON with `permissions` or `sandbox`) and srt's settings (JSON with `filesystem` or `network`)";

#[derive(Debug, thiserror::Error)]
pub(super) enum ImportError {
    #[error("this is not valid {format}: {reason}")]
    Syntax { format: &'static str, reason: String },
    #[error("this is not a policy file; {SUPPORTED_FORMATS}")]
    UnrecognizedFormat,
    #[error("the file that --settings names does not exist")]
    MissingSettingsFile,
    #[error("key `{0}` occurs a second time in this object; merge the two values")]
    DuplicateKey(String),
    #[error("`{key}` has no effect here; it belongs inside `{parent}`")]
    MisplacedKey { key: String, parent: &'static str },
    #[error("unknown key `{key}`; did you mean `{suggestion}`?")]
    MisspeltKey { key: String, suggestion: &'static str },
    #[error("{0} must be an object, in braces")]
    ExpectedObject(String),
    #[error("`{key}` must be {expected}")]
    InvalidValue { key: String, expected: &'static str },
    #[error("each entry of `{0}` must be a string")]
    InvalidListEntry(String),
    #[error("each entry of `{list}` must be a string, or an object with a string `{name_key}`")]
    InvalidTarget { list: String, name_key: &'static str },
    #[error("a rule is a string, such as \"Read(./.env)\"")]
    RuleNotString,
    #[error("a rule is a string; did you mean \"{tool}({path})\"?")]
    RuleAsObject { tool: String, path: String },
    #[error("profile `{0}` extends itself")]
    ProfileCycle(String),
    #[error("no Codex permission profile is called `{0}`")]
    UnknownProfile(String),
    #[error("unknown sandbox_mode `{0}`")]
    UnknownSandboxMode(String),
    #[error("domain `{0}` must be \"allow\" or \"deny\"")]
    InvalidDomainAccess(String),
    #[error("filesystem entry `{0}` must be \"read\", \"write\" or \"deny\"")]
    InvalidPathAccess(String),
    #[error("sandrun cannot enforce `{0}`; to run without it, add ignore = [\"{0}\"] to sandrun's policy")]
    UnsupportedRestriction(String),
    #[error("sandrun cannot enforce `{0}`; only an administrator can change it")]
    UnsupportedManagedRestriction(String),
}

impl ImportError {
    pub fn into_config_error(self, source: &RuleSource) -> ConfigError {
        let kind = match self {
            Self::Syntax { .. } | Self::DuplicateKey(_) => ConfigErrorKind::Syntax,
            Self::UnrecognizedFormat => ConfigErrorKind::UnsupportedFormat,
            Self::MissingSettingsFile => ConfigErrorKind::UnreadableFile,
            Self::MisplacedKey { .. } | Self::MisspeltKey { .. } => ConfigErrorKind::UnknownKey,
            Self::RuleNotString | Self::RuleAsObject { .. } => ConfigErrorKind::InvalidRule,
            Self::UnknownProfile(_) => ConfigErrorKind::UnknownName,
            Self::ExpectedObject(_)
            | Self::InvalidValue { .. }
            | Self::InvalidListEntry(_)
            | Self::InvalidTarget { .. }
            | Self::ProfileCycle(_)
            | Self::UnknownSandboxMode(_)
            | Self::InvalidDomainAccess(_)
            | Self::InvalidPathAccess(_) => ConfigErrorKind::InvalidValue,
            Self::UnsupportedRestriction(_) | Self::UnsupportedManagedRestriction(_) => {
                ConfigErrorKind::UnsupportedRestriction
            }
        };
        ConfigError::with_location(kind, source, self)
    }
}
