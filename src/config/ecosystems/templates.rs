//! Expands the paths and values of an ecosystem, which contain `~`, `$NAME` and `*`.

use super::table::Ecosystem;
use crate::config::run_paths::RunPaths;
use crate::policy::variable::{Syntax, expand_to_os_string};
use crate::policy::{normalize_path, wildcard};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Every method returns `None` or `false` for a template that refers to an unset variable without a default.
#[derive(Clone, Copy)]
pub struct TemplateExpander<'a> {
    pub ecosystem: &'static Ecosystem,
    pub run_paths: &'a RunPaths,
}

impl TemplateExpander<'_> {
    fn resolve_variable(self, name: &str) -> Option<PathBuf> {
        if name == "HOME" {
            return Some(self.run_paths.home.clone());
        }
        self.run_paths.resolve_directory_variable(name, &self.run_paths.tool_variables).or_else(|| {
            let (_, default) = self.ecosystem.directories.iter().find(|(key, _)| *key == name)?;
            self.expand_path(default)
        })
    }

    /// Expands each `$NAME` in `template`.
    pub fn expand_value(self, template: &str) -> Option<OsString> {
        expand_to_os_string(template, Syntax::Shell, |reference| self.resolve_variable(reference.body).ok_or(())).ok()
    }

    /// Returns the directory that the first component of `template` names, and the text after that component.
    fn split_root(self, template: &str) -> Option<(PathBuf, &str)> {
        let (first, suffix) = template.split_once('/').unwrap_or((template, ""));
        let root = self.resolve_variable(if first == "~" { "HOME" } else { first.strip_prefix('$')? })?;
        Some((root, suffix))
    }

    pub fn expand_path(self, template: &str) -> Option<PathBuf> {
        let (root, suffix) = self.split_root(template)?;
        Some(if suffix.is_empty() { root } else { normalize_path(&root.join(suffix)) })
    }

    /// Whether one of `templates` matches the normalized `path`. `*` is any text, including `/`.
    pub fn matches_path(self, templates: &[&str], path: &Path) -> bool {
        templates.iter().filter_map(|template| self.split_root(template)).any(|(root, pattern)| {
            path.strip_prefix(root).is_ok_and(|suffix| wildcard::matches(pattern, suffix.as_os_str().as_bytes()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::builtin::SETS;
    use crate::config::ecosystems::table::{ECOSYSTEMS, PATH_VARIABLES};
    use crate::config::test_support::create_run_paths;

    #[test]
    fn every_template_of_the_data_files_is_well_formed() {
        let tool_variables = PATH_VARIABLES.iter().map(|name| (*name, "/set")).collect();
        let run_paths = RunPaths { tool_variables, ..create_run_paths("/test".as_ref()) };
        for ecosystem in ECOSYSTEMS {
            let expander = TemplateExpander { ecosystem, run_paths: &run_paths };
            let Ecosystem { name, installed, config, scripts, empty, unreported, links, copies, .. } = ecosystem;
            let sources = links.iter().flat_map(|(_, sources)| *sources).chain(copies.iter().map(|(_, source)| source));
            for template in [*installed, config, scripts, empty, unreported].into_iter().flatten().chain(sources) {
                assert!(expander.expand_path(template).is_some(), "{name}: {template}");
            }
            let mut destinations = links.iter().map(|(path, _)| path).chain(copies.iter().map(|(path, _)| path));
            assert!(destinations.all(|path| path.starts_with("$CACHE/")), "{name}");
            assert!(installed.iter().all(|path| path.rsplit('/').skip(1).all(|name| !name.contains('*'))), "{name}");
            assert_eq!(ecosystem.programs.is_empty(), links.is_empty() && copies.is_empty(), "{name}");
            assert!(ecosystem.rule_set.is_empty() || SETS.iter().any(|set| set.name == ecosystem.rule_set), "{name}");
        }
    }

    #[test]
    fn variable_replaces_the_default_directory_and_is_never_a_pattern() {
        let ecosystem = ECOSYSTEMS.iter().find(|ecosystem| ecosystem.name == "gradle").unwrap();
        let mut run_paths = create_run_paths("/test".as_ref());
        let matches = |run_paths: &RunPaths, path: &str| {
            TemplateExpander { ecosystem, run_paths }.matches_path(&["$GRADLE_USER_HOME/init.d/*"], path.as_ref())
        };
        assert!(matches(&run_paths, "/test/home/.gradle/init.d/a"));
        run_paths.tool_variables.set("GRADLE_USER_HOME", "/g*");
        assert!(matches(&run_paths, "/g*/init.d/a"));
        assert!(!matches(&run_paths, "/go/init.d/a") && !matches(&run_paths, "/test/home/.gradle/init.d/a"));
    }
}
