//! The undo journal: `changes`, `undo` and `checkpoint`.

mod changes;
mod checkpoints;
mod helpers;
mod limits;
mod properties;
mod restore;
