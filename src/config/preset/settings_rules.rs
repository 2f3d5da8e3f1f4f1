//! The rules for the `[settings]` table of a preset: the files whose changes the broker validates by content.

use super::definition::SettingsTable;
use super::selected::Preset;
use crate::config::error::ConfigError;
use crate::config::merge::RuleMerger;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::policy::{PathPattern, Rights, Role, RuleKind, RuleSubject, Verdict, is_beneath};
use crate::sys::symlinks::list_traversed_symlinks;
use std::path::PathBuf;

/// Must be called after the preset's asks are added to `protection_list`.
pub(super) fn add_settings_rules(
    merger: &mut RuleMerger,
    preset: &Preset,
    protection_list: u32,
) -> Result<(), ConfigError> {
    let SettingsTable { files, temporary_files, policy_files, .. } = &preset.definition().settings;
    // No negation may apply to a deny of policy files.
    let deny_list = merger.allocate_list();
    for (text, texts, verdict, kind) in [
        ("Write(the agent's settings)", files, Verdict::Ask, RuleKind::AgentSettings),
        ("Write(!temporary files of the agent's settings)", temporary_files, Verdict::Ask, RuleKind::AgentSettings),
        ("Write(policy files)", policy_files, Verdict::Deny, RuleKind::PolicyFiles),
    ] {
        let patterns = parse_patterns(preset, texts, merger.run_paths())?;
        if patterns.is_empty() {
            continue;
        }
        let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: text.contains("(!") };
        let (role, list) =
            if verdict == Verdict::Deny { (Role::Plain, deny_list) } else { (Role::RestrictOnly, protection_list) };
        let entry = RuleEntry { text: text.into(), source: preset.create_source() };
        merger.add_rule(entry, verdict, subject, role, list).kind = kind;
    }
    Ok(())
}

/// The files to which the user's settings link, as into a dotfiles repository. The broker needs a grant on the
/// directory of each, so one that contains home is omitted.
pub(super) fn list_symlink_targets(preset: &Preset, run_paths: &RunPaths) -> Vec<PathBuf> {
    let user_files = preset.definition().settings.files.iter().filter(|text| text.starts_with('$'));
    let paths = user_files.map(|text| PathBuf::from(preset.expand_directory(text)));
    let is_trusted = |path: &PathBuf| !list_traversed_symlinks(path).any(|link| run_paths.is_untrusted_location(&link));
    let targets = paths.filter(|path| path.is_symlink()).filter(is_trusted).filter_map(|path| path.canonicalize().ok());
    let is_grantable = |target: &PathBuf| {
        target.is_file()
            && !run_paths.is_untrusted_location(target)
            && target.parent().is_some_and(|directory| !run_paths.home.starts_with(directory))
    };
    targets.filter(is_grantable).collect()
}

/// A pattern that starts with `./` applies in the workspace and in the start directory.
fn parse_patterns(preset: &Preset, texts: &[String], run_paths: &RunPaths) -> Result<Vec<PathPattern>, ConfigError> {
    let RunPaths { workspace, cwd, .. } = run_paths;
    let mut all_patterns = Vec::new();
    for text in texts {
        let subject = preset.parse_rule(&format!("Write({text})"), Verdict::Ask, run_paths)?;
        let RuleSubject::Path { patterns, .. } = subject else { continue };
        for pattern in patterns {
            if text.starts_with("./")
                && cwd != workspace
                && is_beneath(cwd, workspace)
                && let Ok(relative_root) = pattern.root.strip_prefix(workspace)
            {
                all_patterns.push(PathPattern { root: cwd.join(relative_root), ..pattern.clone() });
            }
            all_patterns.push(pattern);
        }
    }
    Ok(all_patterns)
}
