//! The errors of applying a preset.

use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::policy::RuleSource;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub(super) enum PresetError {
    #[error("the state directory of {agent}, {}, has a symlink that a run could have created", .path.display())]
    UntrustedSymlink { agent: &'static str, path: PathBuf },
    #[error("the state directory of {agent} is {}, which contains the whole home directory", .path.display())]
    ContainsHome { agent: &'static str, path: PathBuf },
    #[error("{rule} denies reading {file}, so {agent} would run without the user's settings and hooks; {remedy}")]
    UnreadableUserSettings {
        agent: &'static str,
        rule: String,
        source_location: RuleSource,
        file: String,
        remedy: String,
    },
}

impl From<PresetError> for ConfigError {
    fn from(error: PresetError) -> Self {
        match &error {
            PresetError::UntrustedSymlink { .. } | PresetError::ContainsHome { .. } => {
                Self::from_kind(ConfigErrorKind::InvalidDirectory, &error)
            }
            PresetError::UnreadableUserSettings { source_location, .. } => {
                Self::with_location(ConfigErrorKind::UnsupportedRestriction, source_location, &error)
            }
        }
    }
}
