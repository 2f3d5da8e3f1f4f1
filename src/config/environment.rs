//! A list of environment variables.

use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// The variables that list the directories in which programs, libraries and modules are looked up.
const SEARCH_PATH_VARIABLES: [&str; 6] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB"];

/// Environment variables in their original order. It is passed explicitly, so that no code reads the process's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Environment(Vec<(OsString, OsString)>);

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Environment {
    fn from_iter<T: IntoIterator<Item = (K, V)>>(variables: T) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Environment {
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    /// Returns the value of `name` if it is an absolute path. The XDG specification requires ignoring a relative one.
    pub fn get_absolute_path(&self, name: &str) -> Option<&Path> {
        self.get(name).map(Path::new).filter(|path| path.is_absolute())
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.remove(name);
        self.0.push((name.into(), value.into()));
    }

    pub fn remove(&mut self, name: &str) {
        self.retain(|key, _| key != name);
    }

    /// Removes each directory that is relative or fails `is_safe` from the search paths, for an unsandboxed program.
    pub fn filter_search_paths(mut self, is_safe: impl Fn(&Path) -> bool) -> Self {
        for name in SEARCH_PATH_VARIABLES {
            let Some(search_path) = self.get(name) else { continue };
            let directories = std::env::split_paths(search_path).filter(|path| path.is_absolute() && is_safe(path));
            let filtered = std::env::join_paths(directories).unwrap_or_default();
            // An empty search path would mean the working directory.
            if filtered.is_empty() { self.remove(name) } else { self.set(name, filtered) }
        }
        self
    }

    pub fn retain(&mut self, mut predicate: impl FnMut(&OsStr, &OsStr) -> bool) {
        self.0.retain(|(name, value)| predicate(name, value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }
}
