//! Masks: dotenv files that a run reads with placeholders for their values.
//!
//! A mask is a write ask of `RuleKind::Mask`. The broker serves each file that one matches through [`dotenv`].

pub mod bound_values;
pub mod dotenv;
mod examples;
mod index_cache;
pub mod matching;
pub mod names;
mod rules;
mod tracked_files;
mod values;

pub(super) use rules::{add_configured_masks, add_default_masks, finish_masks, parse_mask};
