//! Filesystem rules.

mod differential;
mod git;
mod git_transactions;
mod guest_kernel;
mod identical_rewrites;
mod masks;
mod path_rules;
mod pjdfstest;
mod properties;
mod protected_paths;
mod races;
mod reads;
mod temp_entries;
mod tool_files;
mod undo;
mod workloads;
