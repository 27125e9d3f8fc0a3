//! What the controller and the agent share. Watches fill caches, a change in a cache puts keys on
//! a queue, and a job for each key observes the caches, plans and applies.

pub mod cache;
pub mod client;
mod collection;
pub mod connection;
pub mod events;
pub mod https;
mod listeners;
pub mod probes;
pub mod proxy;
pub mod queue;
pub mod signature;
mod watch;
mod wiring;

pub use cache::{Cache, Cached, Index};
pub use client::{ApiError, Client};
pub use collection::observe_writes;
pub use listeners::Listeners;
pub use queue::Queue;
pub use wiring::{Selection, Wiring};
