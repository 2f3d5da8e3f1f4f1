//! Reports the `${NAME}` references in `.mcp.json` whose variable does not reach the server.

use crate::config::diagnostics::{Diagnostic, DiagnosticKind};
use crate::config::environment::Environment;
use crate::config::run_paths::RunPaths;
use crate::policy::variable::{Syntax, expand_to_string};
use crate::sys::paths::read_bounded_file;
use crate::text::Escaped;
use serde_json::Value;
use std::collections::BTreeSet;
use std::convert::Infallible;

/// Returns a warning for each server that references a variable which is set in `env`, but not in the agent's
/// `environment`. Claude Code passes such a reference to the server as literal text.
pub(super) fn list_withheld_references(
    run_paths: &RunPaths,
    env: &Environment,
    environment: &Environment,
) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for directory in run_paths.cwd.ancestors().take_while(|directory| directory.starts_with(&run_paths.workspace)) {
        let path = directory.join(".mcp.json");
        let Ok(Some(bytes)) = read_bounded_file(&path) else { continue };
        let document: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        for (server_name, entry) in document["mcpServers"].as_object().into_iter().flatten() {
            let names = list_referenced_names(&entry.to_string());
            for name in names.iter().filter(|name| env.get(name).is_some() && environment.get(name).is_none()) {
                let message = format!(
                    "{}: server {} uses ${{{name}}}, which is withheld; to pass it, bind it under [secrets.{name}], or \
                     allow Env({name})",
                    run_paths.format_path(&path),
                    Escaped(server_name),
                );
                warnings.push(Diagnostic::without_location(DiagnosticKind::Warning, message));
            }
        }
    }
    warnings
}

fn list_referenced_names(text: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let Ok(_) = expand_to_string::<_, Infallible>(text, Syntax::BracedOnly, |reference| {
        names.insert(reference.name().to_owned());
        Ok("")
    });
    names
}
