//! The `[undo]` table.

use serde::{Deserialize, Serialize};
use std::time::Duration;

const DEFAULT_MAX_SIZE: u64 = 5 << 30;
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(14 * 86_400);

/// The field names are keys of the policy file. `None` selects the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UndoSettings {
    pub enabled: Option<bool>,
    pub required: Option<bool>,
    /// In bytes.
    pub max_size: Option<u64>,
    pub max_age: Option<Duration>,
}

impl UndoSettings {
    pub fn is_enabled(self) -> bool {
        self.enabled != Some(false) || self.is_required()
    }

    pub fn is_required(self) -> bool {
        self.required == Some(true)
    }

    pub fn max_size(self) -> u64 {
        self.max_size.unwrap_or(DEFAULT_MAX_SIZE)
    }

    pub fn max_age(self) -> Duration {
        self.max_age.unwrap_or(DEFAULT_MAX_AGE)
    }

    /// Of two values for a key, selects the one that keeps more.
    pub fn merge(self, other: Self) -> Self {
        Self {
            enabled: self.enabled.max(other.enabled),
            required: self.required.max(other.required),
            max_size: self.max_size.max(other.max_size),
            max_age: self.max_age.max(other.max_age),
        }
    }

    /// The part that applies without trust. A higher limit needs it too, because it takes the user's disk space.
    pub fn to_untrusted(self) -> Self {
        Self { enabled: self.enabled.filter(|is_enabled| *is_enabled), required: self.required, ..Self::default() }
    }

    /// Each key that is set and that [`Self::to_untrusted`] drops, as `undo.KEY = VALUE`.
    pub fn list_trusted_entries(self) -> Vec<String> {
        let untrusted = self.to_untrusted().list_entries();
        self.list_entries().into_iter().filter(|entry| !untrusted.contains(entry)).collect()
    }

    /// Each key that is set, as `undo.KEY = VALUE`.
    pub fn list_entries(self) -> Vec<String> {
        let values = [
            ("enabled", self.enabled.map(|value| value.to_string())),
            ("required", self.required.map(|value| value.to_string())),
            ("max_size", self.max_size.map(|value| format!("{value}B"))),
            ("max_age", self.max_age.map(|value| humantime::format_duration(value).to_string())),
        ];
        values.into_iter().filter_map(|(key, value)| Some(format!("undo.{key} = {}", value?))).collect()
    }

    /// The key, old value and new value of each setting under which `new` keeps less.
    pub fn list_reductions(self, new: Self) -> Vec<(&'static str, String, String)> {
        fn compare_values<T: PartialOrd + ToString>(
            key: &'static str,
            old: T,
            new: T,
        ) -> Option<(&'static str, String, String)> {
            (new < old).then(|| (key, old.to_string(), new.to_string()))
        }
        let reductions = [
            compare_values("undo.enabled", self.is_enabled(), new.is_enabled()),
            compare_values("undo.required", self.is_required(), new.is_required()),
            compare_values("undo.max_size", self.max_size(), new.max_size()),
            compare_values("undo.max_age", self.max_age().as_secs(), new.max_age().as_secs()),
        ];
        reductions.into_iter().flatten().collect()
    }
}
