//! A real Kubernetes cluster on one Linux machine, with no Docker and no image registry.
//! The API is synchronous, and parallel tests can share one [`Cluster`].
//! docs/development.md tells how the lab works and where it differs from real machines.

mod api;
mod architecture;
mod base_images;
mod cluster;
mod command;
pub mod dist;
mod files;
pub mod guest;
pub mod helper;
pub mod image;
mod isolate;
pub mod ledger;
mod loops;
pub mod minio;
mod mounts;
mod network;
mod node;
pub mod open_files;
mod pki;
pub mod platform;
mod process;
pub mod relay;
pub mod released;
pub mod soak;
mod state;
pub mod tools;
pub mod tree;
mod wait;
pub mod workspace;

pub use api::Api;
pub use architecture::Architecture;
pub use cluster::{Cluster, Options};
pub use command::{Child, Cmd, LONG_DEADLINE, Output};
pub use guest::{in_guest, in_guest_within};
pub use isolate::isolated;
pub use loops::LoopDevice;
pub use mounts::Mount;
pub use node::Node;
pub use platform::Platform;
pub use wait::{wait_for, wait_until, wait_within};
