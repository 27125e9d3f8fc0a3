//! What the controller and the agent share. Watches fill caches, a change in a cache puts keys on
//! a queue, and a job for each key observes the caches, plans and applies.

pub mod cache;
pub mod client;
pub mod events;
pub mod probes;
pub mod queue;
pub mod watch;

pub use cache::{Cache, Cached};
pub use client::{ApiError, Client};
pub use queue::Queue;
