//! Creates an agent's state directories, the workspace's store, and the agent's private directory in each run.

mod files;
mod filtered_copy;
mod run_directory;
mod session_import;
mod store;
mod sub_run;

pub use run_directory::{SavedEntry, create_run_directory};
pub use store::prepare_store;
pub use sub_run::{inherit_run_directory, narrow_run_directory};
