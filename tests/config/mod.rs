//! Integration tests of policy loading.

mod dotenv;
mod imported_settings;
mod loading;
mod malformed_input;
mod references;
mod subdirectories;
mod variables;
mod widening;
