//! `LocalSnapshot`: what the controller asks of a node for one snapshot, and what its agent did. As with a
//! LocalVolume, only `spec.state` asks for anything. Deleting the object erases nothing.

use std::{fmt, str::FromStr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::snapshot::{DEFAULT_MAX_PAUSE, Method, Origin, OrphanSnapshot};

use crate::{
    Bytes, Condition, NodeName, Problem, VolumeId, condition,
    local_volume::{Filesystem, Location, Source, State, reason},
    names::NODE_LABEL,
};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "LocalSnapshot",
    status = "LocalSnapshotStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "One snapshot on one node, named by its id. Read it; Mountwright writes it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".spec.state"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#,
    printcolumn = r#"{"name": "Room", "type": "string", "jsonPath": ".status.room"}"#,
    printcolumn = r#"{"name": "Namespace", "type": "string", "jsonPath": ".spec.origin.namespace"}"#,
    printcolumn = r#"{"name": "Snapshot", "type": "string", "jsonPath": ".spec.origin.name"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.state == oldSelf.state || self.state == 'Erase' || oldSelf.state == 'Provisioning'")
        .message("state moves one way: Provisioning, Committed, Erase"),
    validation = Rule::new("self.node == oldSelf.node && self.location == oldSelf.location")
        .message("a snapshot cannot move: node and location are fixed")
)]
#[serde(rename_all = "camelCase")]
/// What the controller asks of the node.
pub struct LocalSnapshotSpec {
    /// `Provisioning`: take it. `Committed`: its instant is published, so finish and keep it, but never take it
    /// again. `Erase`: destroy it. The state never moves back.
    pub state: State,
    /// The node that holds it.
    pub node: NodeName,
    /// Where it is on the node, which is where its volume is.
    pub location: Location,
    /// The volume to take it of. Absent: the object was made from a snapshot's handle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// The VolumeSnapshot that it is taken for, or that its handle was given to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// What the node's agent did.
pub struct LocalSnapshotStatus {
    /// `Ready` is true when the snapshot is whole and on its disk. With the reason `GivenUp` it has failed for good.
    pub conditions: Vec<Condition>,
    /// The instant whose contents it has, once that is fixed.
    pub creation_time: Option<MicroTime>,
    /// The size of its volume, which is the least that a claim from it must have.
    pub size: Option<Bytes>,
    /// Its volume's filesystem; `none` for a raw block volume.
    pub filesystem: Option<Filesystem>,
    /// What it takes of its pool, once it is whole.
    pub room: Option<Bytes>,
    /// How far the copy has come, while it is under way.
    pub progress: Option<Progress>,
    /// How the volume was held at that instant.
    pub method: Option<Method>,
    /// The longest that the volume's writers can have waited.
    pub pause_milliseconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// What has been copied.
    pub done: Bytes,
    /// What is in use in the source.
    pub total: Bytes,
}

impl LocalSnapshot {
    /// The object, with the label by which its node's agent finds it.
    pub fn labelled(id: &VolumeId, spec: LocalSnapshotSpec) -> Self {
        let mut local = Self::new(id.as_str(), spec);
        local.metadata.labels = Some([(NODE_LABEL.into(), local.spec.node.label())].into());
        local
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    /// The `Ready` condition, if the agent has written it for the spec as it is now.
    pub fn current_ready(&self) -> Option<&Condition> {
        condition::ready(self.conditions()).filter(|ready| ready.observed_generation == self.metadata.generation)
    }

    pub fn is_ready(&self) -> bool {
        self.spec.state != State::Erase && condition::is_ready(self.conditions())
    }

    pub fn has_failed_for_good(&self) -> bool {
        condition::ready(self.conditions()).is_some_and(|ready| ready.reason == reason::GIVEN_UP)
    }

    /// Why it cannot be taken, or is no longer whole. A copy that is under way is no fault.
    pub fn fault(&self) -> Option<Problem> {
        let ready = condition::ready(self.conditions())?;
        let is_fault = !ready.is_true() && ![reason::WORKING, reason::ERASED].contains(&ready.reason.as_str());
        is_fault.then(|| ready.to_problem())
    }

    pub fn creation_time(&self) -> Option<jiff::Timestamp> {
        Some(self.status.as_ref()?.creation_time.as_ref()?.0)
    }
}

/// A VolumeSnapshotContent's `snapshotHandle`. It says where the data is, so it needs no object to find that.
#[derive(Clone, Debug, PartialEq)]
pub struct Handle {
    pub id: VolumeId,
    pub node: NodeName,
    pub location: Location,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not the handle of a snapshot, which is like snap-ID:NODE:directory:/PATH")]
pub struct InvalidHandle(pub String);

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, place) = match &self.location {
            Location::Directory(path) => ("directory", path),
            Location::VolumeGroup(name) => ("volumeGroup", name),
            Location::ThinPool(name) => ("thinPool", name),
            Location::HostPath(path) => ("hostPath", path),
        };
        write!(f, "{}:{}:{kind}:{place}", self.id, self.node)
    }
}

impl FromStr for Handle {
    type Err = InvalidHandle;

    fn from_str(text: &str) -> Result<Self, InvalidHandle> {
        let invalid = || InvalidHandle(text.into());
        let [id, node, kind, place] = text.trim().splitn(4, ':').collect::<Vec<_>>()[..] else { return Err(invalid()) };
        let is_name = |name: &str, marks: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let location = match (kind, place.split_once('/')) {
            ("directory", Some(("", _))) => Location::directory(place),
            ("volumeGroup", None) if is_name(place, "+_.-") => Location::lvm(place, None),
            ("thinPool", Some((group, thin))) if is_name(group, "+_.-") && is_name(thin, "+_.-") => {
                Location::lvm(group, Some(thin))
            }
            _ => return Err(invalid()),
        };
        let id = id.parse().ok().filter(VolumeId::is_snapshot).ok_or_else(invalid)?;
        if !is_name(node, ".-") {
            return Err(invalid());
        }
        Ok(Self { id, node: node.into(), location })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "snap-ba7816bf8f01cfea414140de5dae2223";

    /// Clusters and their backups hold these. Never edit them.
    #[test]
    fn a_stored_handle_keeps_its_meaning() {
        for (place, location) in [
            ("directory:/srv/a:b c", Location::Directory("/srv/a:b c".into())),
            ("volumeGroup:vg", Location::VolumeGroup("vg".into())),
            ("thinPool:vg/thin", Location::ThinPool("vg/thin".into())),
        ] {
            let text = format!("{ID}:n1.example:{place}");
            let handle = Handle { id: ID.parse().unwrap(), node: "n1.example".into(), location };
            assert_eq!((text.parse(), handle.to_string()), (Ok(handle), text));
        }
    }

    #[test]
    fn a_handle_names_only_a_snapshot_in_a_pool() {
        for text in [
            ID.to_owned(),
            "pvc-1:n1:directory:/srv".into(),
            format!("{ID}::directory:/srv"),
            format!("{ID}:n1:directory:srv"),
            format!("{ID}:n1:hostPath:/srv"),
            format!("{ID}:n1:volumeGroup:--all"),
            format!("{ID}:n1:thinPool:vg"),
        ] {
            assert_eq!(text.parse::<Handle>(), Err(InvalidHandle(text.clone())));
        }
    }
}
