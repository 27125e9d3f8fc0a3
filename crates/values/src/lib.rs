//! The values that both the API's resources and the engine are made of. They are apart from `api` so that
//! the engine needs no Kubernetes library. Doc comments on fields become descriptions in the CRDs.

pub mod bytes;
pub mod fsck;
pub mod names;
pub mod pool;
pub mod problem;
pub mod snapshot;
pub mod transfer;
pub mod volume;

pub use bytes::Bytes;
pub use names::{NodeName, VolumeId};
pub use pool::{Location, NodePool, Reserve, ThinUse};
pub use problem::{Explain, Problem};
pub use volume::{Filesystem, Orphan, RootDirectory};
