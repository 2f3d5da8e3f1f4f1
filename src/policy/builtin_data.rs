//! The tables from `policies/` that the policy engine needs. `build.rs` generates one constant for each.

include!(concat!(env!("OUT_DIR"), "/policy_tables.rs"));
