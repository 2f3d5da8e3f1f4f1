//! Follows an agent's instruction files, such as `CLAUDE.md`, and their `@path` imports.

use super::collector::ReferenceCollector;
use super::scope::ShellScope;
use super::tables::Agent;
use crate::git::repository::expand_home;
use crate::policy::is_beneath;
use crate::sys::symlinks::canonicalize_existing_prefix;
use std::path::{Path, PathBuf};

/// Grants an instruction file, and follows its `@path` imports.
pub(super) fn follow_instructions(collector: &mut ReferenceCollector, file: &Path, scope: &ShellScope) {
    if scope.is_following(file) || !collector.count_step(scope) {
        return;
    }
    let Some(text) = collector.read_text(file) else { return };
    let scope = &mut scope.clone();
    // Markdown often contains example keys, so it is not searched for credentials.
    let is_markdown = canonicalize_existing_prefix(file).extension().is_some_and(|extension| extension == "md");
    collector.grant_unless_secret(file, if is_markdown { "" } else { &text }, scope);
    scope.file_stack.push(file.into());
    let mut bases = Vec::from_iter(
        [file, &canonicalize_existing_prefix(file)].into_iter().filter_map(Path::parent).map(PathBuf::from),
    );
    bases.dedup();
    for import in list_imports(&text) {
        for base in &bases {
            let scope = &mut scope.clone();
            let path = collector.join_path(base, &expand_home(import.as_ref(), &collector.run_paths().home), scope);
            let is_explicit = import.starts_with(['~', '/', '.']) || import.ends_with(".md");
            if path.is_file() || is_explicit && !path.exists() {
                collector.protect_path(&path);
                follow_instructions(collector, &path, scope);
            }
        }
    }
}

/// Protects the instruction files above the workspace. Grants them if `is_active`: the preset in use is `agent`'s.
pub(super) fn follow_ancestor_instructions(collector: &mut ReferenceCollector, agent: &Agent, is_active: bool) {
    let run_paths = collector.run_paths();
    for directory in run_paths.workspace.ancestors().skip(1) {
        if !is_active && !collector.is_beneath_writable_root(directory) {
            continue;
        }
        for name in agent.ancestor_instructions {
            let file = directory.join(name);
            collector.protect_path(&file);
            if collector.is_missing(&file) {
                continue;
            }
            // A directory below home can have been the workspace of a run, so its symlinks and imports grant nothing.
            if is_beneath(&run_paths.home, directory) {
                follow_instructions(collector, &file, &ShellScope { is_trusted: is_active, ..ShellScope::default() });
            } else if is_active
                && file.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
                && canonicalize_existing_prefix(&file) == file
            {
                collector.grant_verified_path(file);
            }
        }
    }
}

/// The path of each `@path` outside code spans and fenced blocks.
fn list_imports(text: &str) -> Vec<String> {
    let (mut imports, mut is_fenced) = (Vec::new(), false);
    for line in text.lines() {
        let is_fence = ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
        is_fenced ^= is_fence;
        if is_fenced || is_fence || !line.contains('@') {
            continue;
        }
        let line = line.replace("\\ ", "\0");
        for word in line.split('`').step_by(2).flat_map(str::split_whitespace) {
            let Some(path) = word.trim_start_matches(['(', '*']).strip_prefix('@') else { continue };
            let path = path.split('#').next().unwrap_or(path).trim_end_matches([',', '.', ';', ':', ')', '*']);
            imports.extend((!path.is_empty()).then(|| path.replace('\0', " ")));
        }
    }
    imports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imports_exclude_code_and_trailing_punctuation() {
        let text = "See @a.md#top, (@~/b\\ c.md) and `@d.md`; mail e@example.com.\n```\n@f.md\n```\n**@g.md**";
        assert_eq!(list_imports(text), ["a.md", "~/b c.md", "g.md"]);
    }
}
