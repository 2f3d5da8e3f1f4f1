//! The `[first_start]` table of a preset: makes an agent that has no login use the API key in a variable.
//!
//! Otherwise it would reject the proxy's base URL, or offer to store the key's placeholder as the user's login.

use crate::config::environment::Environment;
use crate::policy::wildcard;
use crate::sys::paths::read_bounded_file;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FirstStartTable {
    /// The table applies only if this key of `[secrets]` is set.
    pub secret: String,
    /// Replaces `secret` if it is set.
    preferred_secret: Option<PreferredSecret>,
    /// The table does not apply if one of these variables is set.
    #[serde(default)]
    unless_variables: Vec<String>,
    /// Nor if one of these files contains one of its texts. A file name can have a wildcard.
    unless_files: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The contents of files that the launch creates if they are missing.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
    /// `$URL` expands to the proxy's base URL, and `$SECRET` to `secret`.
    #[serde(default)]
    pub arguments: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PreferredSecret {
    name: String,
    /// With one of these arguments, the agent reads the variable itself.
    unless_arguments: Vec<String>,
}

impl FirstStartTable {
    /// Returns the table if it applies to the agent's `arguments`.
    /// `variables` is the launcher's environment, and `expand_directory` replaces the `$NAME` that starts a path.
    pub fn into_applicable(
        mut self,
        arguments: &[String],
        variables: &Environment,
        expand_directory: impl Fn(&str) -> OsString,
    ) -> Option<Self> {
        let is_set = |name: &String| variables.get(name).is_some_and(|value| !value.is_empty());
        if let Some(secret) = self.preferred_secret.take().filter(|secret| is_set(&secret.name)) {
            if arguments.iter().any(|argument| secret.unless_arguments.contains(argument)) {
                return None;
            }
            self.secret = secret.name;
        }
        let is_applicable = is_set(&self.secret)
            && !self.unless_variables.iter().any(is_set)
            && !self.unless_files.iter().any(|(pattern, texts)| has_text(expand_directory(pattern).as_ref(), texts));
        is_applicable.then_some(self)
    }
}

/// Whether a file that `pattern` matches contains one of `texts`, or cannot be read.
fn has_text(pattern: &Path, texts: &[String]) -> bool {
    let name_pattern = pattern.file_name().unwrap_or_default().to_string_lossy();
    let entries = pattern.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    entries.filter(|entry| wildcard::matches(&*name_pattern, entry.file_name().as_bytes())).any(|entry| {
        let Ok(bytes) = read_bounded_file(&entry.path()) else { return true };
        bytes.is_some_and(|bytes| texts.iter().any(|text| memchr::memmem::find(&bytes, text.as_bytes()).is_some()))
    })
}
