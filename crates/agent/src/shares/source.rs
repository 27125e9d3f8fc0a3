//! Putting a volume where its server finds it: our own from its disk, any other from a pod's mount.

use std::path::Path;

use api::{VolumeId, local_volume::State, node_exports::NodeExport};
use engine::{Error, Staging};
use host::{
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo, swap,
};

use crate::{
    Agent,
    healing::table::{KubeletMount, Table, kubelet_mount},
};

fn local_id(export: &NodeExport) -> Option<VolumeId> {
    export.local_volume.as_ref()?.parse().ok()
}

/// Mounts the volume at `point`, or says why it must not be served.
pub(super) fn provide(agent: &Agent, export: &NodeExport, point: &Path) -> Result<Option<String>, Error> {
    let Some(id) = local_id(export) else { return Ok(borrow(agent, export, point)?) };
    let volume = agent.volumes.get(id.as_str()).filter(|volume| volume.spec.state == State::Committed);
    if let Some(mount) = mountinfo::at(point)? {
        if !mount.read_only && volume.is_some_and(|volume| volume.spec.read_only) {
            engine::make_read_only(mount.device)?;
        }
        return Ok(None);
    }
    let Some(volume) = volume else {
        return Ok(Some(format!("volume {id} is not on this node")));
    };
    let (location, filesystem) = (volume.spec.location.clone(), volume.spec.filesystem);
    let read_only = volume.spec.read_only.then(|| "ro".to_owned());
    let options = MountOptions::parse(&Vec::from_iter(export.mount_options.iter().chain(&read_only)));
    agent.engine.stage(&Staging { id, location, filesystem, options, point: point.into() })?;
    tracing::info!(volume = export.volume, "mounted a volume for its NFS server");
    Ok(None)
}

fn borrow(agent: &Agent, export: &NodeExport, point: &Path) -> host::Result<Option<String>> {
    let pods_dir = agent.config.real_kubelet_dir()?.join("pods");
    let mounts = mountinfo::read()?;
    let published = mounts.iter().filter(|mount| {
        // An inline volume's directory has whatever name its pod likes.
        let of_claim =
            |found: &KubeletMount| found.volume == export.volume && export.pods.iter().any(|pod| pod == found.pod);
        kubelet_mount(&pods_dir, &mount.point).is_some_and(|found| of_claim(&found) && !found.is_sub_path)
            && Table(&mounts).is_visible(mount)
    });
    let Some(source) = published.min_by_key(|mount| mount.read_only) else {
        return Ok(Some("no pod on the node has the volume mounted".into()));
    };
    // A kernel's network filesystem does not show whether it is a part of a larger one.
    if source.device.major == 0
        && !["fuse", "btrfs", "zfs", "tmpfs"].iter().any(|kind| source.filesystem.starts_with(kind))
    {
        return Ok(Some(format!("the volume is on a server ({}) already; mount it from there", source.filesystem)));
    }
    if source.root != Path::new("/") {
        return Ok(Some(format!(
            "the volume is only a directory of a larger {} filesystem, and NFS cannot confine clients to that",
            source.filesystem
        )));
    }
    match mountinfo::at(point)? {
        Some(ours) if ours.device == source.device => Ok(None),
        Some(_) => Ok(Some("the pod's mount has been replaced; its server is about to follow".into())),
        None => {
            mount::make_point(point)?;
            Detached::private_copy(swap::open(source)?, &MountOptions::default())?.attach(point).map(|()| None)
        }
    }
}

/// Checks a volume of ours as kubelet would if a pod had it mounted, and tells its claim of a change.
pub(super) fn fault(agent: &Agent, export: &NodeExport, point: &Path) -> Result<Option<String>, Error> {
    let Some(id) = local_id(export) else { return Ok(None) };
    let fault = agent.engine.inspect(&id, point)?.fault.map(|fault| fault.to_string());
    agent.note_fault(id, fault.clone(), false);
    Ok(fault)
}

/// Unmounts the volume, unless its server still has it.
pub(super) fn release(agent: &Agent, export: &NodeExport, point: &Path) -> Result<(), Error> {
    if mountinfo::at(point)?.is_none() {
        return Ok(());
    }
    let unmounted = match local_id(export) {
        // An erase may have been waiting for this.
        Some(id) => agent.engine.unstage(&id, point).inspect(|_| agent.note_fault(id.clone(), None, true)),
        None => mount::unmount(point).map_err(Error::Host),
    };
    match unmounted {
        Err(Error::Host(error)) if error.kind() == std::io::ErrorKind::ResourceBusy => Err(Error::Busy),
        outcome => outcome.map(|_| tracing::info!(volume = export.volume, "let go of a volume that was exported")),
    }
}
