//! Parses sandrun's own TOML format. The doc comments of the table fields are the descriptions in the JSON Schema.

use crate::config::diagnostics::suggest_spelling;
use crate::config::dialect::Dialect;
use crate::config::document::{PolicyDocument, PolicySection, RuleList};
use crate::config::error::{ConfigError, ConfigErrorKind};
use crate::config::host_bindings::{BindingOrigin, HostBinding, create_binding_error};
use crate::config::secrets::SecretBinding;
use crate::config::source_text::{LineIndex, RuleEntry};
use crate::policy::limits::parse_size;
use crate::policy::{Limits, ParseError, UndoSettings, Unmatched, Verdict, parse_duration};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use toml::Spanned;

const FORMAT_VERSION: u32 = 1;

pub type SpannedString = Spanned<String>;

/// Declares the top-level table and the `[agents.NAME]` table, which share the keys in `section`. `serde(flatten)` cannot
/// do that, because it supports neither `deny_unknown_fields` nor `Spanned`.
macro_rules! declare_tables {
    (
        section { $($(#[$section_attribute:meta])* $key:ident: $section_type:ty,)* }
        top_level { $($top_level_fields:tt)* }
    ) => {
        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[schemars(rename = "Agent")]
        struct SectionTable {
            $($(#[$section_attribute])* $key: $section_type,)*
        }

        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[schemars(rename = "File")]
        struct TopLevelTable {
            $($(#[$section_attribute])* $key: $section_type,)*
            $($top_level_fields)*
        }

        impl TopLevelTable {
            fn take_section(&mut self) -> SectionTable {
                SectionTable { $($key: std::mem::take(&mut self.$key),)* }
            }
        }
    };
}

declare_tables! {
    section {
        /// The base set of grants: workspace, read-only or empty.
        #[schemars(with = "Option<String>")]
        profile: Option<SpannedString>,
        permissions: PermissionsTable,
        limits: LimitsTable,
        undo: UndoTable,
        /// Enforce reads with Landlock alone: native speed, but denied reads are not reported.
        kernel_reads: bool,
        /// The verdict on a host, a local port or a `sandrun request` that no rule matches. If unset, the terminal asks.
        #[schemars(with = "Option<Unmatched>")]
        unmatched: Option<SpannedString>,
        /// Built-in rule sets to add: shared-caches, gpu, tmp-programs, dotfiles, github.
        #[schemars(with = "Vec<String>")]
        include: Vec<SpannedString>,
        /// Environment variables to set for the command.
        #[schemars(with = "BTreeMap<String, String>")]
        env: BTreeMap<String, SpannedString>,
        /// Variables whose values stay outside the sandbox, and are sent only to their hosts.
        #[schemars(with = "BTreeMap<String, SecretTable>")]
        secrets: BTreeMap<SpannedString, SecretTable>,
    }
    top_level {
        /// The format version of this file.
        #[schemars(with = "Option<u32>")]
        version: Option<Spanned<u32>>,
        /// Settings that apply only with `--agent NAME`.
        agents: BTreeMap<String, SectionTable>,
        /// Paths to exempt from the built-in protections.
        #[schemars(with = "Vec<String>")]
        unprotect: Vec<SpannedString>,
        /// Rules of imported settings files to omit, exactly as they are written there.
        #[schemars(with = "Vec<String>")]
        ignore: Vec<SpannedString>,
        /// The settings files to import: claude, owlcoda. The default is all.
        #[schemars(with = "Option<Vec<String>>")]
        import: Option<Vec<SpannedString>>,
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Permissions")]
pub struct PermissionsTable {
    /// Rules for the operations that are allowed.
    #[schemars(with = "Vec<String>")]
    allow: Vec<SpannedString>,
    /// Rules for the operations that need approval.
    #[schemars(with = "Vec<String>")]
    ask: Vec<SpannedString>,
    /// Rules for the operations that are denied. A deny overrides every allow and ask.
    #[schemars(with = "Vec<String>")]
    deny: Vec<SpannedString>,
    /// Path patterns of dotenv files that are read with a placeholder for each value.
    #[schemars(with = "Vec<String>")]
    mask: Vec<SpannedString>,
}

impl PermissionsTable {
    pub fn into_lists(self, lines: &LineIndex) -> Vec<RuleList> {
        [(Verdict::Deny, self.deny), (Verdict::Ask, self.ask), (Verdict::Allow, self.allow)]
            .into_iter()
            .map(|(verdict, texts)| RuleList { verdict, entries: create_entries(texts, lines) })
            .collect()
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct LimitsTable {
    /// Wall-clock time, such as "10m".
    #[schemars(with = "Option<String>")]
    timeout: Option<SpannedString>,
    /// CPU time of the whole run.
    #[schemars(with = "Option<String>")]
    cpu: Option<SpannedString>,
    /// Memory of the whole run, such as "2GiB".
    #[schemars(with = "Option<String>")]
    memory: Option<SpannedString>,
    /// The maximum number of concurrent processes and threads.
    processes: Option<NonZeroU64>,
    /// The maximum size of a written file.
    #[schemars(with = "Option<String>")]
    file_size: Option<SpannedString>,
    /// The number of denials after which the run is terminated.
    refusals: Option<u64>,
    /// The number of MCP tool calls after which the run is terminated.
    tool_calls: Option<u64>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct UndoTable {
    /// Journal the run's changes, for `sandrun changes` and `sandrun undo`. The default is true.
    enabled: Option<bool>,
    /// Deny a change that cannot be journaled.
    required: Option<bool>,
    /// The total size of this workspace's journals. The default is "5GiB".
    #[schemars(with = "Option<String>")]
    max_size: Option<SpannedString>,
    /// How long a journal is kept. The default is "14d".
    #[schemars(with = "Option<String>")]
    max_age: Option<SpannedString>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct SecretTable {
    /// The hosts that receive the value over HTTPS, such as "api.example.com". Use either this, or `url` and `via`.
    #[schemars(with = "Option<Vec<String>>")]
    hosts: Option<Spanned<Vec<String>>>,
    /// With `hosts`: a program and its arguments, whose output is the value. The default is the variable.
    command: Option<Vec<String>>,
    /// The base URL whose host receives the value, such as "https://api.example.com/v1".
    #[schemars(with = "Option<String>")]
    url: Option<SpannedString>,
    /// With `url`: the variable from which the command reads its base URL.
    via: Option<String>,
}

/// Generates the JSON Schema of a policy file.
pub fn generate_schema() -> schemars::Schema {
    schemars::schema_for!(TopLevelTable)
}

pub fn parse_native_policy(text: &str, lines: &LineIndex) -> Result<PolicyDocument, ConfigError> {
    let mut table: TopLevelTable = deserialize_toml(text, lines)?;
    if let Some(version) = table.version.take_if(|version| *version.get_ref() != FORMAT_VERSION) {
        let message = format!("unsupported policy version {version}, expected {FORMAT_VERSION}; upgrade sandrun");
        let location = lines.get_source(version.span().start);
        return Err(ConfigError::with_location(ConfigErrorKind::UnsupportedFormat, &location, message));
    }
    let mut document = PolicyDocument::new(lines.file().clone(), Dialect::Native);
    document.main = convert_section(table.take_section(), lines)?;
    for (name, section) in table.agents {
        document.agents.insert(name, convert_section(section, lines)?);
    }
    document.unprotect = create_entries(table.unprotect, lines);
    document.ignore = create_entries(table.ignore, lines);
    document.import = table.import.map(|names| create_entries(names, lines));
    Ok(document)
}

pub fn deserialize_toml<T: DeserializeOwned>(text: &str, lines: &LineIndex) -> Result<T, ConfigError> {
    let deserializer =
        toml::Deserializer::parse(text).map_err(|error| convert_toml_error(ConfigErrorKind::Syntax, &error, lines))?;
    T::deserialize(deserializer).map_err(|error| {
        // serde's message has the form: unknown field `denny`, expected one of `allow`, `ask`, `deny`
        let mut quoted_names = error.message().split('`').skip(1).step_by(2);
        let (kind, hint) = match quoted_names.next().filter(|_| error.message().starts_with("unknown field")) {
            Some("allow" | "ask" | "deny" | "mask") => {
                (ConfigErrorKind::UnknownKey, Some("put it under [permissions]".into()))
            }
            Some(unknown_key) => {
                let suggestion = suggest_spelling(unknown_key, quoted_names);
                (ConfigErrorKind::UnknownKey, suggestion.map(|key| format!("did you mean `{key}`?")))
            }
            None => {
                let expects_string = error.message().ends_with("expected a string");
                (ConfigErrorKind::InvalidValue, expects_string.then(|| "write the value in quotes".into()))
            }
        };
        let error = convert_toml_error(kind, &error, lines);
        match hint {
            Some(hint) => error.with_hint(&hint),
            None => error,
        }
    })
}

fn convert_toml_error(kind: ConfigErrorKind, error: &toml::de::Error, lines: &LineIndex) -> ConfigError {
    let location = lines.get_source(error.span().map_or(0, |span| span.start));
    ConfigError::with_location(kind, &location, error.message().replace('\n', "; "))
}

fn create_entry(text: SpannedString, lines: &LineIndex) -> RuleEntry {
    RuleEntry { source: lines.get_source(text.span().start), text: text.into_inner() }
}

pub fn create_entries(texts: Vec<SpannedString>, lines: &LineIndex) -> Vec<RuleEntry> {
    texts.into_iter().map(|text| create_entry(text, lines)).collect()
}

fn convert_section(mut table: SectionTable, lines: &LineIndex) -> Result<PolicySection, ConfigError> {
    let env = convert_variables(table.env, lines)?;
    let limits = convert_limits(table.limits, lines)?;
    let mut secrets = Vec::new();
    let mut host_bindings = Vec::new();
    for (name, secret) in table.secrets {
        let RuleEntry { text: name, source } = create_entry(name, lines);
        match secret {
            SecretTable { url: Some(url), via: Some(via), hosts: None, command: None } => {
                secrets.push(SecretBinding::new(name, create_entry(url, lines), via)?);
            }
            SecretTable { command: Some(command), .. } if command.is_empty() => {
                return Err(create_binding_error(&name, &source, "`command` is empty"));
            }
            SecretTable { hosts: Some(hosts), command, url: None, via: None } => {
                let source = lines.get_source(hosts.span().start);
                host_bindings.push(HostBinding::new(
                    name,
                    hosts.get_ref(),
                    command.unwrap_or_default(),
                    BindingOrigin::Configured,
                    source,
                )?);
            }
            _ => {
                return Err(create_binding_error(
                    &name,
                    &source,
                    "expected `hosts` and an optional `command`, or `url` and `via`",
                ));
            }
        }
    }
    Ok(PolicySection {
        profile: table.profile.map(|name| create_entry(name, lines)),
        masks: create_entries(std::mem::take(&mut table.permissions.mask), lines),
        lists: table.permissions.into_lists(lines),
        limits,
        undo: convert_undo_settings(table.undo, lines)?,
        kernel_reads: table.kernel_reads,
        unmatched: table.unmatched.map(|text| parse_unmatched(create_entry(text, lines))).transpose()?,
        include: create_entries(table.include, lines),
        env,
        secrets,
        host_bindings,
    })
}

fn parse_unmatched(RuleEntry { text, source }: RuleEntry) -> Result<Unmatched, ConfigError> {
    text.parse().map_err(|error| {
        ConfigError::with_location(ConfigErrorKind::InvalidValue, &source, format!("unmatched = \"{text}\": {error}"))
    })
}

fn convert_variables(
    table: BTreeMap<String, SpannedString>,
    lines: &LineIndex,
) -> Result<Vec<(String, RuleEntry)>, ConfigError> {
    let mut variables = Vec::new();
    for (name, value) in table {
        let value = create_entry(value, lines);
        if name.is_empty() || name.contains(['=', '\0']) || value.text.contains('\0') {
            let message =
                format!("env.`{name}`: the name must be non-empty and without `=` or NUL, and the value without NUL");
            return Err(ConfigError::with_location(ConfigErrorKind::InvalidValue, &value.source, message));
        }
        variables.push((name, value));
    }
    Ok(variables)
}

fn convert_limits(table: LimitsTable, lines: &LineIndex) -> Result<Limits, ConfigError> {
    Ok(Limits {
        timeout: parse_limit(table.timeout, lines, parse_duration)?,
        cpu: parse_limit(table.cpu, lines, parse_duration)?,
        memory: parse_limit(table.memory, lines, parse_size)?,
        processes: table.processes.map(NonZeroU64::get),
        file_size: parse_limit(table.file_size, lines, parse_size)?,
        refusals: table.refusals,
        tool_calls: table.tool_calls,
    })
}

fn convert_undo_settings(table: UndoTable, lines: &LineIndex) -> Result<UndoSettings, ConfigError> {
    Ok(UndoSettings {
        enabled: table.enabled,
        required: table.required,
        max_size: parse_limit(table.max_size, lines, parse_size)?,
        max_age: parse_limit(table.max_age, lines, parse_duration)?,
    })
}

fn parse_limit<T>(
    text: Option<SpannedString>,
    lines: &LineIndex,
    parse_value: fn(&str) -> Result<T, ParseError>,
) -> Result<Option<T>, ConfigError> {
    let Some(RuleEntry { text, source }) = text.map(|text| create_entry(text, lines)) else { return Ok(None) };
    parse_value(&text)
        .map(Some)
        .map_err(|error| ConfigError::with_location(ConfigErrorKind::InvalidValue, &source, error))
}
