//! What the test programs that have a cluster share. Each has a function `start` that makes its own.
#![allow(dead_code, reason = "no program uses all of it")]

pub mod bucket;
mod convert;
pub mod ledger;
mod remote;
mod scene;
mod share;

pub use scene::{Scene, eventually, merged};
