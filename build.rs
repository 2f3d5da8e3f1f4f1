//! Compiles the data files under `policies/` that every launch needs into Rust constants, so that no launch parses them.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::PathBuf;
use toml::de::{DeTable, DeValue};

type BuildResult<T> = Result<T, Box<dyn Error>>;

/// Each array in `built_in.rs`, with the files that are its elements.
const FILE_GROUPS: [(&str, &[&str]); 3] = [
    ("COMMON", &["base", "protected", "git"]),
    ("PROFILES", &["profiles/workspace", "profiles/read-only", "profiles/empty"]),
    ("SETS", &["sets/shared-caches", "sets/gpu", "sets/tmp-programs", "sets/dotfiles", "sets/github"]),
];

/// The keys of those files that the policy engine reads. Each becomes a constant in `policy_tables.rs`.
const POLICY_TABLE_KEYS: [&str; 7] = [
    "credential_names",
    "quantity_names",
    "credential_markers",
    "credential_parameters",
    "credential_options",
    "token_prefixes",
    "generated_directories",
];

/// Each table of `references.toml`, with the struct that it becomes.
const REFERENCE_TYPES: [(&str, &str); 5] = [
    ("git", "Git"),
    ("scripts", "Scripts"),
    ("interpreters", "Interpreter"),
    ("hook_managers", "HookManager"),
    ("agents", "Agent"),
];

fn main() -> BuildResult<()> {
    let output_directory = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let mut built_in_source = String::new();
    let mut policy_tables_source = String::new();
    for (group_name, file_names) in FILE_GROUPS {
        let mut elements = String::new();
        for file_name in file_names {
            elements += &format_data_file(file_name, |table| {
                policy_tables_source += &format_policy_tables(table);
                let short_name = file_name.rsplit('/').next().unwrap_or(file_name);
                format!("BuiltInFile {{ name: {short_name:?}, {} ..BuiltInFile::EMPTY }},", format_fields(table))
            })?;
        }
        built_in_source += &format!("pub static {group_name}: [BuiltInFile; {}] = [{elements}];\n", file_names.len());
    }
    std::fs::write(output_directory.join("built_in.rs"), built_in_source)?;
    std::fs::write(output_directory.join("masks.rs"), format_data_file("masks", format_string_lists)?)?;
    std::fs::write(output_directory.join("policy_tables.rs"), policy_tables_source)?;
    std::fs::write(output_directory.join("references.rs"), format_data_file("references", format_references)?)?;
    std::fs::write(output_directory.join("ecosystems.rs"), format_ecosystems()?)?;
    Ok(())
}

/// Formats every file of `policies/ecosystems`, and the sorted names of the variables that their strings refer to.
fn format_ecosystems() -> BuildResult<String> {
    println!("cargo::rerun-if-changed=policies/ecosystems");
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir("policies/ecosystems")? {
        names.extend(entry?.file_name().to_str().and_then(|name| name.strip_suffix(".toml")).map(String::from));
    }
    let mut elements = String::new();
    for name in names {
        elements += &format_data_file(&format!("ecosystems/{name}"), |table| {
            format!("Ecosystem {{ name: {name:?}, {} ..Ecosystem::EMPTY }},", format_fields(table))
        })?;
    }
    let is_delimiter = |character: char| !character.is_ascii_alphanumeric() && character != '_';
    let variables = BTreeSet::from_iter(elements.split('$').skip(1).filter_map(|text| text.split(is_delimiter).next()));
    let variables = Vec::from_iter(variables);
    Ok(format!(
        "pub static ECOSYSTEMS: &[Ecosystem] = &[{elements}];\npub static PATH_VARIABLES: &[&str] = &{variables:?};\n"
    ))
}

/// Parses `policies/{file_name}.toml`, and returns the Rust source that `format_table` generates for it.
fn format_data_file(file_name: &str, format_table: impl FnOnce(&DeTable) -> String) -> BuildResult<String> {
    let path = format!("policies/{file_name}.toml");
    println!("cargo::rerun-if-changed={path}");
    let text = std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?;
    let table = DeTable::parse(&text).map_err(|error| format!("cannot parse {path}: {error}"))?;
    Ok(format_table(table.get_ref()))
}

fn format_policy_tables(table: &DeTable) -> String {
    POLICY_TABLE_KEYS.iter().filter_map(|key| Some(format_string_list(key, table.get(*key)?.get_ref()))).collect()
}

fn format_string_lists(table: &DeTable) -> String {
    table.iter().map(|(key, value)| format_string_list(key.get_ref(), value.get_ref())).collect()
}

fn format_string_list(key: &str, value: &DeValue) -> String {
    format!("pub static {}: &[&str] = {};\n", key.to_uppercase(), format_expression(value))
}

fn format_references(table: &DeTable) -> String {
    String::from_iter(REFERENCE_TYPES.map(|(key, type_name)| {
        let value = table[key].get_ref();
        let static_type = if value.is_array() { format!("&[{type_name}]") } else { type_name.into() };
        format!("pub static {}: {static_type} = {};\n", key.to_uppercase(), format_struct(type_name, value))
    }))
}

/// Formats a table as a literal of `type_name`, and an array of tables as a slice of those.
fn format_struct(type_name: &str, value: &DeValue) -> String {
    match value {
        DeValue::Table(table) => format!("{type_name} {{ {} ..{type_name}::EMPTY }}", format_fields(table)),
        DeValue::Array(items) => format_slice(items.iter().map(|item| format_struct(type_name, item.get_ref()))),
        other => panic!("expected a table for {type_name}, found {other:?}"),
    }
}

/// Formats each key as a struct field, so that the compiler rejects an unknown key. `permissions` is flattened.
fn format_fields(table: &DeTable) -> String {
    String::from_iter(table.iter().map(|(key, value)| match (key.get_ref().as_ref(), value.get_ref()) {
        ("permissions", DeValue::Table(lists)) => format_fields(lists),
        (key, _) if POLICY_TABLE_KEYS.contains(&key) => String::new(),
        (key, value) => format!("{key}: {},", format_expression(value)),
    }))
}

/// Formats an array as a slice, and a table as a slice of key-value pairs.
fn format_expression(value: &DeValue) -> String {
    match value {
        DeValue::String(text) => format!("{text:?}"),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Array(items) => format_slice(items.iter().map(|item| format_expression(item.get_ref()))),
        DeValue::Table(table) => format_slice(
            table.iter().map(|(key, value)| format!("({:?}, {})", key.get_ref(), format_expression(value.get_ref()))),
        ),
        other => panic!("expected a string, boolean, array or table, found {other:?}"),
    }
}

fn format_slice(elements: impl Iterator<Item = String>) -> String {
    format!("&[{}]", Vec::from_iter(elements).join(", "))
}
