//! Launching, limiting and ending processes.

mod broker_confinement;
mod command_rules;
mod faults;
mod isolation;
mod kernel_features;
mod launch;
mod limits;
mod outer_domain;
mod service_filters;
mod shutdown;
mod signal_restart;
mod sub_runs;
