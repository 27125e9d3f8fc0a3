//! Puts a volume where its NFS server finds it. A local volume is mounted from its disk. Any other volume
//! is a copy of the mount that kubelet has made for a pod.

use std::{io::ErrorKind, path::Path};

use api::{Problem, VolumeId, local_volume::State, node_exports::NodeExport};
use engine::{Error, Staging};
use host::{
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    swap,
};

use super::{NOT_SERVING, Shares};
use crate::mount_table::{KubeletMount, Table, kubelet_mount};

fn local_id(export: &NodeExport) -> Option<VolumeId> {
    export.local_volume.as_ref()?.parse().ok()
}

impl Shares {
    /// Mounts the volume at `point`, or says why it must not be served.
    pub(super) fn mount_volume(&self, export: &NodeExport, point: &Path) -> Result<Option<Problem>, Error> {
        let Some(id) = local_id(export) else { return Ok(self.copy_pods_mount(export, point)?) };
        let volume = self.volumes.get(id.as_str()).filter(|volume| volume.spec.state == State::Committed);
        if let Some(mount) = mountinfo::at(point)? {
            if !mount.read_only && volume.is_some_and(|volume| volume.spec.read_only) {
                engine::make_read_only(mount.device)?;
            }
            return Ok(None);
        }
        let Some(volume) = volume else {
            return Ok(Some(Problem::new(NOT_SERVING, format!("volume {id} is not on this node"))));
        };
        let mut options = export.mount_options.clone();
        if volume.spec.read_only {
            options.push("ro".into());
        }
        let staged = self.volumes.engine.stage(&Staging {
            id: id.clone(),
            location: volume.spec.location.clone(),
            filesystem: volume.spec.filesystem,
            options: MountOptions::parse(&options),
            point: point.into(),
        });
        self.volumes.record_mounting(&id, &staged);
        staged?;
        tracing::info!(volume = export.volume, "mounted a volume for its NFS server");
        Ok(None)
    }

    fn copy_pods_mount(&self, export: &NodeExport, point: &Path) -> host::Result<Option<Problem>> {
        let pods_dir = self.config.real_kubelet_dir()?.join("pods");
        let mounts = mountinfo::read()?;
        let source = match choose_pods_mount(export, &pods_dir, &mounts) {
            Ok(source) => source,
            Err(refusal) => return Ok(Some(refusal)),
        };
        match mountinfo::at(point)? {
            Some(ours) if ours.device == source.device => Ok(None),
            Some(_) => {
                Ok(Some(Problem::new(NOT_SERVING, "the pod's mount has been replaced; its server is about to follow")))
            }
            None => {
                mount::make_point(point)?;
                Detached::private_copy(swap::open(source)?, &MountOptions::default())?.attach(point)?;
                Ok(None)
            }
        }
    }

    /// Checks a local volume as kubelet would if a pod had it mounted, and returns its fault.
    pub(super) fn check_volume(&self, export: &NodeExport, point: &Path) -> Result<Option<Problem>, Error> {
        let Some(id) = local_id(export) else { return Ok(None) };
        Ok(self.volumes.engine.inspect(&id, point)?.fault)
    }

    /// Unmounts the volume, unless its server still has it open.
    pub(super) fn unmount_volume(&self, export: &NodeExport, point: &Path) -> Result<(), Error> {
        if mountinfo::at(point)?.is_none() {
            return Ok(());
        }
        let unmounted = match local_id(export) {
            Some(id) => self.volumes.engine.unstage(&id, point).inspect(|_| self.volumes.record_unstaged(id.clone())),
            None => mount::unmount(point).map_err(Error::Host),
        };
        match unmounted {
            Ok(_) => {
                tracing::info!(volume = export.volume, "unmounted a volume that was exported");
                Ok(())
            }
            Err(Error::Host(error)) if error.kind() == ErrorKind::ResourceBusy => Err(Error::Busy),
            Err(error) => Err(error),
        }
    }
}

/// The mount to serve, a writable one if there is a choice. NFS clients can reach all of a filesystem,
/// so the volume must be a whole one.
fn choose_pods_mount<'a>(export: &NodeExport, pods_dir: &Path, mounts: &'a [Mount]) -> Result<&'a Mount, Problem> {
    let table = Table::new(mounts);
    // The pod counts too, because an inline volume's directory has whatever name its pod likes.
    let is_of_the_claim = |found: KubeletMount| {
        !found.is_sub_path && found.volume == export.volume && export.pods.iter().any(|pod| pod == found.pod)
    };
    let published = mounts
        .iter()
        .filter(|mount| kubelet_mount(pods_dir, &mount.point).is_some_and(is_of_the_claim) && table.is_visible(mount));
    let Some(source) = published.min_by_key(|mount| mount.read_only) else {
        return Err(Problem::new(NOT_SERVING, "no pod on the node has the volume mounted"));
    };
    let kind = &source.filesystem;
    // A kernel's network filesystem does not show whether it is a part of a larger one.
    let is_on_this_node =
        source.device.major != 0 || ["fuse", "btrfs", "zfs", "tmpfs"].iter().any(|local| kind.starts_with(local));
    if !is_on_this_node {
        let cause = format!("the volume is on a server ({kind}) already");
        return Err(Problem::new(NOT_SERVING, cause).with_cure("mount it from there"));
    }
    if source.root != Path::new("/") {
        let cause = format!(
            "the volume is only a directory of a larger {kind} filesystem, and NFS cannot confine clients to that"
        );
        return Err(Problem::new(NOT_SERVING, cause));
    }
    Ok(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_local_filesystem_that_the_claims_own_pod_has_is_served() {
        let export = NodeExport { volume: "v".into(), pods: vec!["ours".into()], ..Default::default() };
        for (device, root, pod, kind, is_served) in [
            ("8:1", "/", "ours", "ext4", true),
            ("0:9", "/", "ours", "fuse.s3fs", true),
            ("8:1", "/", "another", "ext4", false),
            ("8:1", "/part", "ours", "ext4", false),
            ("0:9", "/", "ours", "ceph", false),
        ] {
            let line = format!("2 1 {device} {root} /pods/{pod}/volumes/kubernetes.io~csi/v/mount rw - {kind} x rw");
            let mounts = mountinfo::parse(line.as_bytes()).unwrap();
            assert_eq!(choose_pods_mount(&export, Path::new("/pods"), &mounts).is_ok(), is_served, "{line}");
        }
    }
}
