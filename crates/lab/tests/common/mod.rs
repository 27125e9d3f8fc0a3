//! What the test programs that have a cluster share. Each has a function `start` that makes its own,
//! and a constant `AT_ONCE` that says how many tests may share it.
#![allow(dead_code, unused_imports, reason = "no program uses all of it")]

pub mod backups;
pub mod bucket;
mod calls;
mod convert;
pub mod front;
pub mod jobs;
pub mod ledger;
pub mod moves;
mod postgresql;
mod remote;
mod scene;
mod share;
pub mod snapshots;
mod turn;

pub use scene::{Scene, eventually, merged, until};
pub use turn::Turn;
