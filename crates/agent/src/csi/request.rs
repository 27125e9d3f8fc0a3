//! Turns the fields of a CSI request into the engine's types, and the engine's errors into codes.

use std::{
    collections::HashMap,
    path::{Component, Path, PathBuf},
};

use api::{VolumeId, attributes::Attributes};
use host::mount_options::MountOptions;
use tonic::{Code, Result, Status};

use super::proto::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};
use crate::volumes::{Error, Staging};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Missing { .. } | Error::NothingAt(_) => Code::NotFound,
            Error::Occupied(_) => Code::AlreadyExists,
            Error::Busy => Code::Aborted,
            Error::NoSpace { .. } => Code::ResourceExhausted,
            Error::Unmarked(_) | Error::Unreadable { .. } | Error::InUse { .. } | Error::Unsupported(_) => {
                Code::FailedPrecondition
            }
            Error::Truncated { .. } => Code::DataLoss,
            Error::Host(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

fn invalid(problem: impl ToString) -> Status {
    Status::invalid_argument(problem.to_string())
}

pub(super) fn volume_id(text: &str) -> Result<VolumeId> {
    text.parse().map_err(invalid)
}

/// A mount outside the directory that we share with kubelet would never reach the pod, which
/// would then write to the bare directory.
pub(super) fn path_under(kubelet_dir: &Path, field: &str, text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    if text.is_empty() {
        return Err(invalid(format!("{field} is missing")));
    }
    if !path.starts_with(kubelet_dir) || path.components().any(|part| part == Component::ParentDir) {
        let root = kubelet_dir.display();
        return Err(invalid(format!(
            "{field} {text} is outside {root}; set the chart's kubeletDir to kubelet's --root-dir"
        )));
    }
    Ok(path)
}

/// Also returns whether the access mode forbids writing.
pub(super) fn staging(
    id: &str,
    point: PathBuf,
    capability: Option<VolumeCapability>,
    context: HashMap<String, String>,
) -> Result<(Staging, bool)> {
    let id = volume_id(id)?;
    let capability = capability.ok_or_else(|| invalid("volume_capability is missing"))?;
    let Some(AccessType::Mount(mount)) = capability.access_type else {
        return Err(invalid("only volumeMode Filesystem is supported"));
    };
    let mode = capability.access_mode.unwrap_or_default().mode();
    let staging = Staging {
        id,
        location: Attributes::parse(&context.into_iter().collect()).map_err(invalid)?.location,
        filesystem: (!mount.fs_type.is_empty()).then(|| mount.fs_type.parse()).transpose().map_err(invalid)?,
        options: MountOptions::parse(&mount.mount_flags),
        point,
    };
    Ok((staging, matches!(mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly)))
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
