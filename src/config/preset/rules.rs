//! The rules of a preset: those that its file lists, and those that follow from its `[state]` table.

use super::selected::Preset;
use super::settings_rules::{add_settings_rules, list_symlink_targets};
use super::state::{STORES_NAME, StateLayout, encode_project_key, join_entry};
use super::tool_config::SHIM_DIRECTORY;
use crate::config::builtin::EVERY_PROFILE;
use crate::config::builtin_rules::{add_literal_paths, resolve_grant_roots};
use crate::config::error::ConfigError;
use crate::config::masks::add_default_masks;
use crate::config::merge::RuleMerger;
use crate::config::rule_parser::RuleParser;
use crate::config::source_text::RuleEntry;
use crate::policy::path::component::ComponentPattern;
use crate::policy::path::pattern::{Segment, escape_pattern};
use crate::policy::{PathPattern, Rights, Role, Rule, RuleKind, RuleSubject, Verdict};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The broker denies creating, replacing or removing a symlink at any ancestor of a denied path. A deny on this unused
/// name beneath a path has only that effect.
const SYMLINK_GUARD: &str = ".sandrun-symlink-guard";
const GRANT_ROLE: Role = Role::Profile(EVERY_PROFILE);

/// Adds the rules of `preset`. Its grants apply under every profile. Its denies and asks are added to
/// `protection_list`.
pub fn add_preset_rules(merger: &mut RuleMerger, preset: &Preset, protection_list: u32) -> Result<(), ConfigError> {
    let grant_list = merger.allocate_list();
    let mut builder = PresetRuleBuilder { merger, preset, grant_list, protection_list, shared_patterns: Vec::new() };
    for variable in preset.definition().directories.keys() {
        // With `Role::Plain`, an approval grants the write although no allow covers it.
        builder.add_rule(&format!("Write(${variable})"), Verdict::Ask, Role::Plain)?;
    }
    for list in preset.rule_lists() {
        let role = match list.verdict {
            Verdict::Allow => GRANT_ROLE,
            Verdict::Ask => Role::RestrictOnly,
            Verdict::Deny => Role::Plain,
        };
        for entry in &list.entries {
            builder.add_rule(&entry.text, list.verdict, role)?;
        }
    }
    for text in &preset.definition().unreported {
        builder.add_rule(text.get_ref(), Verdict::Allow, Role::Unreported)?;
    }
    for pattern in &preset.definition().writable {
        builder.add_shared_write_grant(pattern)?;
    }
    for target in list_symlink_targets(preset, builder.merger.run_paths()) {
        builder.add_linked_settings_rules(&target)?;
    }
    builder.grant_unprotected_paths();
    if let Some(layout) = &preset.setup().state {
        builder.add_state_rules(layout)?;
    }
    let shared = std::mem::take(&mut builder.shared_patterns);
    builder.add_symlink_guards("Write(symlinks in state that the agent uses outside)", shared);
    if let Some(program) = preset.shim_program() {
        add_shim_rules(merger, preset, program, grant_list);
    }
    add_default_masks(merger, &preset.create_source(), preset.setup().directories.values())?;
    add_settings_rules(merger, preset, protection_list)
}

/// Lets the run execute the shims, which link to `program`, and keeps it from replacing them.
fn add_shim_rules(merger: &mut RuleMerger, preset: &Preset, program: &Path, grant_list: u32) {
    add_literal_paths(
        merger,
        "Read(sandrun)",
        preset.name(),
        Verdict::Allow,
        vec![program.into()],
        GRANT_ROLE,
        grant_list,
    );
    let (paths, list) = (vec![merger.run_paths().tmp.join(SHIM_DIRECTORY)], merger.allocate_list());
    add_literal_paths(merger, "Write(sandrun's shims)", preset.name(), Verdict::Deny, paths, Role::Plain, list).kind =
        RuleKind::Base;
}

struct PresetRuleBuilder<'a, 'b> {
    merger: &'a mut RuleMerger<'b>,
    preset: &'a Preset,
    grant_list: u32,
    protection_list: u32,
    /// The patterns that a run can write in the agent's real directories, other than the store.
    shared_patterns: Vec<PathPattern>,
}

impl PresetRuleBuilder<'_, '_> {
    fn create_entry(&self, text: &str) -> RuleEntry {
        RuleEntry { text: text.into(), source: self.preset.create_source() }
    }

    fn parse_rule(&self, text: &str, verdict: Verdict) -> Result<RuleSubject, ConfigError> {
        self.preset.parse_rule(text, verdict, self.merger.run_paths())
    }

    fn push_rule(&mut self, text: &str, verdict: Verdict, subject: RuleSubject, role: Role) -> &mut Rule {
        let list = if verdict == Verdict::Allow { self.grant_list } else { self.protection_list };
        self.merger.add_rule(self.create_entry(text), verdict, subject, role, list)
    }

    fn add_rule(&mut self, text: &str, verdict: Verdict, role: Role) -> Result<(), ConfigError> {
        let mut subject = self.parse_rule(text, verdict)?;
        if let RuleSubject::Path { rights: Rights::READ, patterns, .. } = &mut subject
            && role == GRANT_ROLE
        {
            // `resolve_grant_roots` drops missing paths, but the launcher or the run can still create these.
            let directories = &self.preset.setup().directories;
            let is_state = |path: &Path| directories.values().any(|directory| path == directory);
            let is_deferred = |pattern: &mut PathPattern| {
                is_state(&pattern.root)
                    || pattern.root.parent().is_some_and(is_state)
                        && !pattern.root.symlink_metadata().is_ok_and(|metadata| !metadata.is_file())
            };
            let deferred = Vec::from_iter(patterns.extract_if(.., is_deferred));
            resolve_grant_roots(self.merger, patterns);
            for pattern in deferred {
                patterns.push(if is_state(&pattern.root) { pattern } else { anchor_at_parent(pattern) });
            }
        }
        self.push_rule(text, verdict, subject, role);
        Ok(())
    }

    /// Grants writing `pattern`, and exempts it from the protections of the directories above it.
    fn add_write_grant(&mut self, pattern: &str) -> Result<(), ConfigError> {
        let text = format!("Write({pattern})");
        let mut subject = self.parse_rule(&text, Verdict::Allow)?;
        if let RuleSubject::Path { patterns, .. } = &mut subject
            && let Some(file) = patterns.pop_if(|pattern| pattern.segments.is_empty() && pattern.root.is_file())
        {
            patterns.push(anchor_at_parent(file));
        }
        let grant = self.push_rule(&text, Verdict::Allow, subject, GRANT_ROLE);
        if pattern == "$STORE" {
            grant.kind = RuleKind::AgentStore;
        }
        self.add_rule(&format!("*(!{pattern})"), Verdict::Ask, Role::RestrictOnly)
    }

    /// As `add_write_grant`, for state that the unconfined agent uses too. It would write through a symlink left there.
    fn add_shared_write_grant(&mut self, pattern: &str) -> Result<(), ConfigError> {
        self.add_write_grant(pattern)?;
        if let RuleSubject::Path { patterns, .. } = self.parse_rule(&format!("Write({pattern})"), Verdict::Deny)? {
            self.shared_patterns
                .extend(patterns.iter().flat_map(|pattern| [pattern.clone(), pattern.to_descendants()]));
        }
        Ok(())
    }

    /// Lets the agent save the settings file `target`, which is outside its own directories.
    fn add_linked_settings_rules(&mut self, target: &Path) -> Result<(), ConfigError> {
        let directory = target.parent().and_then(Path::to_str).map(escape_pattern);
        let name = target.file_name().and_then(|name| name.to_str()).map(escape_pattern);
        let Some((directory, name)) = directory.zip(name) else { return Ok(()) };
        self.add_rule(&format!("Write({directory}/{name})"), Verdict::Ask, Role::Plain)?;
        for pattern in &self.preset.definition().settings.linked_temporary_names {
            self.add_shared_write_grant(&format!("{directory}/{}", pattern.replace("NAME", &name)))?;
        }
        Ok(())
    }

    /// Grants the `unprotect` entries that are in a state directory, because no other rule grants those paths.
    fn grant_unprotected_paths(&mut self) {
        let no_variables = BTreeMap::new();
        // Unlike `parse_unprotect_entry`, this parses each entry as an allow, because the result is a grant.
        let parser = RuleParser::new_native(Verdict::Allow, self.merger.run_paths(), Some(&no_variables));
        for entry in self.merger.unprotect_entries() {
            let text = entry.text.trim();
            let subject = if text.ends_with(')') {
                parser.parse(text).ok()
            } else {
                parser.parse_path_rule(Rights::FILE, text).ok()
            };
            // `parse_unprotect_entry` reports an invalid entry.
            let Some(RuleSubject::Path { rights, mut patterns, negated: false }) = subject else { continue };
            let directories = &self.preset.setup().directories;
            patterns.retain(|pattern| directories.values().any(|directory| pattern.root.starts_with(directory)));
            if !patterns.is_empty() {
                let subject = RuleSubject::Path { rights, patterns, negated: false };
                let entry = RuleEntry { text: format!("unprotect {text}"), source: entry.source.clone() };
                self.merger.add_rule(entry, Verdict::Allow, subject, GRANT_ROLE, self.grant_list);
            }
        }
    }

    fn add_state_rules(&mut self, layout: &StateLayout) -> Result<(), ConfigError> {
        let table = &layout.table;
        let to_pattern = |name: &str| format!("${}/{}", table.directory, escape_pattern(name.trim_end_matches('/')));
        for name in &table.settings {
            self.add_rule(&format!("Read({})", to_pattern(name)), Verdict::Allow, GRANT_ROLE)?;
            // Unlike the grant, the ask also covers the target of a symlink.
            self.add_rule(&format!("Write({})", to_pattern(name)), Verdict::Ask, Role::RestrictOnly)?;
        }
        self.add_rule(&format!("Read({}/*)", to_pattern(STORES_NAME)), Verdict::Deny, Role::Plain)?;
        self.add_write_grant("$STORE")?;
        if let Some(projects) = &table.projects {
            self.add_rule(&format!("Read({}/*)", to_pattern(projects)), Verdict::Deny, Role::Plain)?;
            // The store keeps the symlinks of earlier runs that started in other subdirectories.
            let key = encode_project_key(&self.merger.run_paths().workspace);
            self.add_rule(&format!("Read({}/{key}-*)", to_pattern(projects)), Verdict::Allow, Role::Unreported)?;
        }
        let project_entries = layout.list_project_entries();
        for name in table.shared.iter().chain(&project_entries) {
            self.add_shared_write_grant(&to_pattern(name))?;
        }
        if !table.subdirectory.is_empty() {
            self.add_rule(&format!("*(!$RUN_STATE/{})", table.subdirectory), Verdict::Ask, Role::RestrictOnly)?;
        }

        // If the agent replaced one of these symlinks, the change would be discarded with the run's directory.
        let run_directory = layout.get_run_directory();
        let symlink_names = table.settings.iter().chain(&table.shared).chain(&table.workspace);
        let patterns = symlink_names.map(|name| PathPattern::from_literal(join_entry(&run_directory, name))).collect();
        self.add_symlink_guards("Write(links to the agent's state; make this change outside)", patterns);
        Ok(())
    }

    fn add_symlink_guards(&mut self, text: &str, mut patterns: Vec<PathPattern>) {
        for pattern in &mut patterns {
            if pattern.segments.is_empty() {
                pattern.root.push(SYMLINK_GUARD);
            } else {
                pattern.segments.push(Segment::Component(ComponentPattern::Literal(SYMLINK_GUARD.as_bytes().into())));
            }
        }
        let subject = RuleSubject::Path { rights: Rights::WRITE, patterns, negated: false };
        // A separate list keeps every negation from applying to this deny.
        let list = self.merger.allocate_list();
        self.merger.add_rule(self.create_entry(text), Verdict::Deny, subject, Role::Plain, list);
    }
}

/// The same pattern, rooted at the parent directory. The broker then serves the file by name, whereas a Landlock
/// grant needs a file that exists and is lost when that is replaced.
fn anchor_at_parent(mut pattern: PathPattern) -> PathPattern {
    if let Some(name) = pattern.root.file_name() {
        pattern.segments.insert(0, Segment::Component(ComponentPattern::Literal(name.as_bytes().into())));
        pattern.root.pop();
    }
    pattern
}
