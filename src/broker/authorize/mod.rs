//! Turns policy decisions into permits, approval requests and denials.
//!
//! Only this directory can construct a [`permit::Permit`], and every filesystem change needs one for each path that it
//! affects. Each difference between a decision and the broker's result is listed in [`overrides`].

pub mod approval;
mod atomic_save;
pub mod authorizer;
pub mod evaluator;
pub mod live_policy;
mod operation;
pub mod overrides;
pub mod permit;
