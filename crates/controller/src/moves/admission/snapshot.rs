//! What a restore is filled from.

use api::{
    LocalSnapshot,
    volume_snapshot::{VolumeSnapshot, VolumeSnapshotContent},
};
use kube::ResourceExt;

use super::{Obstacle, Stored};

impl Stored {
    /// From the VolumeSnapshot of this name in the request's namespace, the content that it names, and that one's data.
    pub fn of_snapshot(
        name: &str,
        snapshot: Option<&VolumeSnapshot>,
        content: Option<&VolumeSnapshotContent>,
        local: Option<&LocalSnapshot>,
    ) -> Result<Self, Obstacle> {
        let refusal = |what: &str| Obstacle::refuse(format!("VolumeSnapshot {name} {what}"), "name another snapshot");
        let snapshot = snapshot.ok_or_else(|| refusal("does not exist"))?;
        let content = content.filter(|content| content.is_bound_to(snapshot));
        if snapshot.metadata.deletion_timestamp.is_some() {
            return Err(refusal("is being deleted"));
        }
        if content.is_some_and(|content| !content.is_ours()) {
            return Err(refusal("is another driver's"));
        }
        let describe = || {
            let handle = content?.handle()?;
            let local = local.filter(|local| local.is_ready())?;
            let status = local.status.as_ref()?;
            let is_the_same = (&handle.node, &handle.location) == (&local.spec.node, &local.spec.location);
            let (size, filesystem) = status.size.zip(status.filesystem).filter(|_| is_the_same)?;
            Some(Self { id: local.name_any(), node: handle.node, location: handle.location, size, filesystem })
        };
        describe().ok_or_else(|| match snapshot.error() {
            Some(error) => refusal(&format!("is not ready: {error}")),
            None => Obstacle::wait(format!("VolumeSnapshot {name} is not ready yet")),
        })
    }
}
