//! Turns the fields of a CSI request into the engine's types, and the engine's errors into codes.

use std::path::{Component, Path, PathBuf};

use api::{VolumeId, local_volume::Filesystem, names::InvalidVolumeId};
use engine::{CopyFailure, Error};
use tonic::{Code, Result, Status};

use super::proto::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};
use crate::remotes::PublishError;

pub(super) fn status(error: Error) -> Status {
    let code = match &error {
        Error::Missing(_) | Error::Elsewhere(_) | Error::NothingAt(_) => Code::NotFound,
        Error::Occupied(_) => Code::AlreadyExists,
        Error::Busy | Error::Unfinished { .. } | Error::AwaitsCopy => Code::Aborted,
        Error::Copy(failure) => match failure {
            CopyFailure::NoSource(_) | CopyFailure::NoSnapshot(_) => Code::NotFound,
            CopyFailure::OtherMode { .. } | CopyFailure::OtherSectors { .. } => Code::InvalidArgument,
            CopyFailure::TooSmall { .. } => Code::OutOfRange,
            CopyFailure::NoRecord | CopyFailure::Corrupt | CopyFailure::ViewLost | CopyFailure::CannotGrow(_) => {
                Code::DataLoss
            }
            CopyFailure::RawInUse { .. }
            | CopyFailure::TooLong { .. }
            | CopyFailure::FrozenByAnother
            | CopyFailure::ThawedByAnother
            | CopyFailure::NoGuard(_) => Code::FailedPrecondition,
            _ => Code::Internal,
        },
        Error::NoSpace { .. } => Code::ResourceExhausted,
        Error::Unmarked(_) | Error::Unreadable { .. } | Error::InUse { .. } | Error::Unusable(_) => {
            Code::FailedPrecondition
        }
        Error::Truncated { .. } | Error::Replaced(_) | Error::Damaged { .. } => Code::DataLoss,
        Error::Host(_) => Code::Internal,
    };
    Status::new(code, error.to_problem().to_string())
}

pub(super) fn host_status(error: host::Error) -> Status {
    status(error.into())
}

pub(super) fn publish_status(error: PublishError) -> Status {
    match error {
        PublishError::NotAPodsVolume => invalid(error),
        // At a code that it takes for final, kubelet would remove a volume that is mounted already.
        PublishError::NotReady(_) | PublishError::Host(_) => Status::unavailable(error.to_string()),
    }
}

pub(super) fn invalid(problem: impl ToString) -> Status {
    Status::invalid_argument(problem.to_string())
}

/// CSI has no unsigned figures.
pub(super) fn signed(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}

pub(super) fn required<'a>(field: &str, text: &'a str) -> Result<&'a str> {
    if text.is_empty() { Err(invalid(format!("{field} is missing"))) } else { Ok(text) }
}

/// No volume has an id that is not valid.
pub(super) fn volume_id(text: &str) -> Result<VolumeId> {
    required("volume_id", text)?.parse().map_err(|error: InvalidVolumeId| Status::not_found(error.to_string()))
}

/// One page of a list, in the order of the ids.
pub(super) struct Page {
    after: String,
    /// Zero means all.
    most: usize,
}

impl Page {
    const TOKEN: &str = "after:";

    pub(super) fn new(max_entries: i32, starting_token: &str) -> Result<Self> {
        let most = usize::try_from(max_entries).map_err(|_| invalid("max_entries is negative"))?;
        match starting_token.strip_prefix(Self::TOKEN) {
            Some(id) => Ok(Self { after: id.into(), most }),
            None if starting_token.is_empty() => Ok(Self { after: String::new(), most }),
            None => Err(Status::aborted("starting_token is not one of ours")),
        }
    }

    pub(super) fn may_have(&self, id: &VolumeId) -> bool {
        id.as_str() > self.after.as_str()
    }

    /// The token of the next page, if this one is full with `count` entries, of which `last` is the last.
    pub(super) fn next_token(&self, count: usize, last: &VolumeId) -> Option<String> {
        (count == self.most).then(|| format!("{}{last}", Self::TOKEN))
    }
}

/// A mount outside the directory that we share with kubelet would never reach the pod, which
/// would then write to the bare directory.
pub(super) fn path_under(kubelet_dir: &Path, field: &str, text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(required(field, text)?);
    if !path.starts_with(kubelet_dir) || path.components().any(|part| part == Component::ParentDir) {
        let root = kubelet_dir.display();
        return Err(invalid(format!(
            "{field} {text} is outside {root}; set the chart's kubeletDir to kubelet's --root-dir"
        )));
    }
    Ok(path)
}

impl VolumeCapability {
    pub(super) fn mode(&self) -> Mode {
        self.access_mode.unwrap_or_default().mode()
    }

    pub(super) fn is_reader(&self) -> bool {
        matches!(self.mode(), Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly)
    }

    /// The filesystem that it asks for, or `default` if it leaves that open.
    pub(super) fn filesystem(&self, default: Filesystem) -> Result<Filesystem> {
        match &self.access_type {
            Some(AccessType::Block(_)) => Ok(Filesystem::Raw),
            Some(AccessType::Mount(mount)) if mount.fs_type.is_empty() => Ok(default),
            Some(AccessType::Mount(mount)) => mount.fs_type.parse().map_err(invalid),
            None => Err(invalid("a volume capability has no access type")),
        }
    }

    /// The same, but refuses what a volume on one node cannot give.
    pub(super) fn local_filesystem(&self, default: Filesystem) -> Result<Filesystem> {
        match self.mode() {
            Mode::SingleNodeWriter
            | Mode::SingleNodeReaderOnly
            | Mode::SingleNodeSingleWriter
            | Mode::SingleNodeMultiWriter => self.filesystem(default),
            other => Err(invalid(format!(
                "access mode {} is not supported, because a volume is on one node",
                other.as_str_name()
            ))),
        }
    }

    pub(super) fn mount_flags(&self) -> Vec<String> {
        match &self.access_type {
            Some(AccessType::Mount(mount)) => mount.mount_flags.clone(),
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_outside_kubelets_directory_names_the_cure() {
        let check = |path| path_under(Path::new("/var/lib/kubelet"), "target_path", path);
        assert!(check("/var/lib/kubelet/pods/a").is_ok());
        for path in ["/var/lib/k0s/kubelet/pods/a", "/var/lib/kubelet2/a", "/var/lib/kubelet/../a", "a"] {
            assert!(check(path).unwrap_err().message().contains("kubeletDir"), "{path}");
        }
    }
}
