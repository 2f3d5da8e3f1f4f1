//! Finds at launch the files that git, a shell or an agent would later execute or load outside the sandbox, by
//! following the configuration that references them.

mod agents;
pub mod checkouts;
mod collector;
mod expansion;
mod git;
pub mod granted_directories;
mod hook_manager_uses;
mod hook_managers;
mod imports;
mod instructions;
mod interpreter_arguments;
mod limits;
pub(super) mod rules;
mod scope;
mod script_file;
mod scripts;
mod settings;
mod shell_state;
mod startup_files;
mod tables;
