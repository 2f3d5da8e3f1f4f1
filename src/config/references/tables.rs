//! The tables of `policies/references.toml`, which documents their fields.

use crate::config::builtin::StringList;

/// Declares a struct whose fields are optional in the data file.
macro_rules! declare_table {
    ($name:ident { $($field:ident),* $(; $flag:ident)? }) => {
        pub struct $name {
            $(pub $field: StringList,)*
            $(pub $flag: bool,)?
        }

        impl $name {
            const EMPTY: Self = Self { $($field: &[],)* $($flag: false,)? };
        }
    };
}

declare_table!(Git {
    hook_names,
    hook_directories,
    command_keys,
    escape_keys,
    authentication_keys,
    program_keys,
    command_variables
});
declare_table!(Scripts {
    extensions,
    builtins,
    wrappers,
    wrapper_value_options,
    directory_runners,
    import_keywords,
    system_directories,
    dependency_directories,
    toolchain_directories,
    environment_files,
    startup_files
});
declare_table!(Interpreter {
    names, stop_options, value_options, preload_options, module_options, module_files; is_shell
});
declare_table!(HookManager {
    markers,
    files,
    shared_files,
    directories,
    command_keys,
    argv_keys,
    directory_keys,
    include_keys
});
declare_table!(Agent {
    presets,
    user_settings,
    project_settings,
    command_keys,
    argv_keys,
    instruction_keys,
    project_variables,
    user_instructions,
    user_directories,
    project_directories,
    ancestor_instructions
});

#[allow(clippy::needless_update, reason = "the generator does not know which fields a table omits")]
mod generated {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/references.rs"));
}
pub(super) use generated::*;

/// The interpreter whose program is `name`, with or without a version such as `3.13`.
pub(super) fn find_interpreter(name: &str) -> Option<&'static Interpreter> {
    let name = name.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.');
    INTERPRETERS.iter().find(|interpreter| interpreter.names.contains(&name))
}
