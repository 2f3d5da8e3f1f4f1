//! The files of `policies/ecosystems`, which `build.rs` compiles into constants.

use crate::config::builtin::StringList;
use crate::config::environment::Environment;
use crate::policy::Policy;

/// The text of the one rule that grants every `installed` path.
pub const INSTALLED_TOOLS_TEXT: &str = "Read(installed tools)";

pub type StringTable = &'static [(&'static str, &'static str)];
pub type ListTable = &'static [(&'static str, StringList)];

// Defines `ECOSYSTEMS`, and `PATH_VARIABLES`: the sorted names of the variables that they refer to.
include!(concat!(env!("OUT_DIR"), "/ecosystems.rs"));

/// One file. Each field is the TOML key of the same name, which `docs/tools.md` describes.
pub struct Ecosystem {
    pub name: &'static str,
    /// The `include` name that enables the file. Empty if it always applies.
    pub rule_set: &'static str,
    pub directories: StringTable,
    pub installed: StringList,
    pub distributions: ListTable,
    pub redacted: StringList,
    pub config: StringList,
    pub scripts: StringList,
    pub empty: StringList,
    pub secret_keys: StringList,
    pub omitted_keys: StringList,
    pub appended_lines: StringTable,
    pub unreported: StringList,
    pub env: StringTable,
    pub caches: StringTable,
    pub cache_options: ListTable,
    pub online_caches: StringTable,
    pub registries: StringList,
    pub installed_env: StringTable,
    pub programs: StringList,
    pub links: ListTable,
    pub unlinked: StringList,
    pub copied_names: StringList,
    pub inherited: StringList,
    pub overwritten: StringList,
    pub copies: StringTable,
}

impl Ecosystem {
    pub const EMPTY: Self = Self {
        name: "",
        rule_set: "",
        directories: &[],
        installed: &[],
        distributions: &[],
        redacted: &[],
        config: &[],
        scripts: &[],
        empty: &[],
        secret_keys: &[],
        omitted_keys: &[],
        appended_lines: &[],
        unreported: &[],
        env: &[],
        caches: &[],
        cache_options: &[],
        online_caches: &[],
        registries: &[],
        installed_env: &[],
        programs: &[],
        links: &[],
        unlinked: &[],
        copied_names: &[],
        inherited: &[],
        overwritten: &[],
        copies: &[],
    };

    /// An opt-in file applies only if the run and each of its outer runs include it.
    pub fn is_enabled(&self, policy: &Policy) -> bool {
        self.rule_set.is_empty()
            || policy.iter_chain().all(|policy| policy.settings().rule_sets.iter().any(|name| name == self.rule_set))
    }
}

/// Returns the variables of `env` that an ecosystem refers to and whose value is an absolute path.
pub fn select_path_variables(env: &Environment) -> Environment {
    env.iter()
        .filter(|(_, value)| value.as_encoded_bytes().starts_with(b"/"))
        .filter(|(name, _)| name.to_str().is_some_and(|name| PATH_VARIABLES.binary_search(&name).is_ok()))
        .collect()
}
