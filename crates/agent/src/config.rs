//! The agent's settings, and the paths on the node that follow from them.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use api::{NodeName, distribution::Distribution, names::DRIVER};
use host::Context;

use crate::error::Error;

pub struct Config {
    pub node: NodeName,
    /// Kubelet's `--root-dir`. The agent must see it at the same path as kubelet does.
    pub kubelet_dir: PathBuf,
    /// Where the agent finds the node's `/`.
    pub host_root: PathBuf,
    /// The chart's value.
    pub distribution: Option<Distribution>,
    /// Other vendors' CSI drivers whose pods' mounts are repaired too.
    pub other_drivers: Vec<String>,
}

impl Config {
    /// Kubelet's directory as the calling thread's mount table spells it.
    pub(crate) fn real_kubelet_dir(&self) -> host::Result<PathBuf> {
        self.kubelet_dir.canonicalize().context(|| "find kubelet's directory")
    }

    /// The driver's own directory.
    pub(crate) fn home(&self) -> PathBuf {
        home_in(&self.kubelet_dir)
    }
}

/// The driver's own directory, for one spelling of kubelet's.
pub(crate) fn home_in(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER)
}

/// Makes the directory and locks it. The engine's locks live in one process, so there must be no second process.
pub(crate) fn lock_home(home: &Path) -> Result<File, Error> {
    let step = || format!("use {}", home.display());
    DirBuilder::new().recursive(true).mode(0o700).create(home).context(step)?;
    let lock = File::open(home).context(step)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(home.to_owned())),
        Err(TryLockError::Error(error)) => Err(host::Error::new(step(), error).into()),
    }
}
