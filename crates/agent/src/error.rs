//! The two ways to fail. An [`Error`] ends the process. A [`JobError`] ends one job, which its queue runs again.

use std::path::PathBuf;

use runtime::{ApiError, queue::Failure};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another agent or plugin is using {0}; stop it first")]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error("{}", .0.to_problem())]
    Pool(#[from] engine::Error),
    #[error("the socket failed: {0}")]
    Serve(#[from] tonic::transport::Error),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum JobError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{}", .0.to_problem())]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Host(#[from] host::Error),
}

impl Failure for JobError {
    fn is_expected(&self) -> bool {
        use engine::Error::{AwaitsCopy, Busy, InUse, NoSpace};
        match self {
            Self::Api(error) => error.is_stale(),
            Self::Engine(error) => matches!(error, InUse { .. } | NoSpace { .. } | Busy | AwaitsCopy),
            Self::Host(_) => false,
        }
    }
}
