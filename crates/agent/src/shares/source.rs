//! Putting a volume where its server finds it: our own from its disk, any other from a pod's mount.

use std::path::Path;

use api::{VolumeId, local_volume::State, node_exports::NodeExport};
use host::{
    Context,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo, swap,
};

use crate::{
    Agent, Job,
    healing::table::{Table, kubelet_mount},
    volumes::{Error, Staging},
};

fn local_id(export: &NodeExport) -> Option<VolumeId> {
    export.local_volume.as_ref()?.parse().ok()
}

/// Mounts the volume at `point`, or says why it must not be served.
pub(super) fn provide(agent: &Agent, export: &NodeExport, point: &Path) -> Result<Option<String>, Error> {
    let Some(id) = local_id(export) else { return Ok(borrow(agent, &export.volume, point)?) };
    if mountinfo::at(point)?.is_some() {
        return Ok(None);
    }
    let Some(volume) = agent.volumes.get(id.as_str()).filter(|volume| volume.spec.state == State::Committed) else {
        return Ok(Some(format!("volume {id} is not on this node")));
    };
    let (location, filesystem) = (volume.spec.location.clone(), volume.spec.filesystem);
    let options = MountOptions::parse(&export.mount_options);
    agent.engine.stage(&Staging { id, location, filesystem, options, point: point.into() })?;
    tracing::info!(volume = export.volume, "mounted a volume for its NFS server");
    Ok(None)
}

fn borrow(agent: &Agent, volume: &str, point: &Path) -> host::Result<Option<String>> {
    let pods_dir = agent.config.kubelet_dir.canonicalize().context(|| "find kubelet's directory")?.join("pods");
    let mounts = mountinfo::read()?;
    let published = mounts.iter().filter(|mount| {
        kubelet_mount(&pods_dir, &mount.point).is_some_and(|found| found.volume == volume && !found.is_sub_path)
            && Table(&mounts).is_visible(mount)
    });
    let Some(source) = published.min_by_key(|mount| mount.read_only) else {
        return Ok(Some("no pod on the node has the volume mounted".into()));
    };
    if source.filesystem.starts_with("nfs") {
        return Ok(Some("the volume is on an NFS server already; mount it from there".into()));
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

/// Unmounts the volume, unless its server still has it.
pub(super) fn release(agent: &Agent, export: &NodeExport, point: &Path) -> Result<(), Error> {
    if mountinfo::at(point)?.is_none() {
        return Ok(());
    }
    let unmounted = match local_id(export) {
        // An erase may have been waiting for this.
        Some(id) => agent.engine.unstage(&id, point).inspect(|_| agent.queue.add(Job::Volume(id.clone()))),
        None => mount::unmount(point).map_err(Error::Host),
    };
    match unmounted {
        Err(Error::Host(error)) if error.kind() == std::io::ErrorKind::ResourceBusy => Err(Error::Busy),
        outcome => outcome.map(|_| tracing::info!(volume = export.volume, "let go of a volume that was exported")),
    }
}
