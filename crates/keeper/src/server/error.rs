//! Why the NFS server does not run. The agent gets the cause and the cure in the keeper's report.

use std::io;

use api::{
    Explain,
    node_exports::{InvalidNetwork, InvalidPath},
};

use crate::process::Exit;

#[derive(Debug, thiserror::Error)]
pub(super) enum ServerError {
    #[error("{0:?} is not an export's name")]
    InvalidName(String),
    #[error(transparent)]
    InvalidPath(#[from] InvalidPath),
    #[error(transparent)]
    InvalidNetwork(#[from] InvalidNetwork),
    #[error("the NFS server's image lacks {0}")]
    NoSyncLibrary(&'static str),
    #[error("the NFS server {0}")]
    Exited(Exit),
    #[error("the NFS server does not serve: {0}")]
    NeverServed(io::Error),
    #[error(transparent)]
    Host(#[from] host::Error),
}

impl Explain for ServerError {
    fn cure(&self) -> Option<String> {
        match self {
            Self::InvalidPath(error) => error.cure(),
            Self::InvalidNetwork(error) => error.cure(),
            Self::NoSyncLibrary(_) => Some("build it from Mountwright's Containerfile".into()),
            Self::InvalidName(_) | Self::Exited(_) | Self::NeverServed(_) | Self::Host(_) => None,
        }
    }
}
