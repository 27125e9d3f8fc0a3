//! A snapshot is up to three objects: the user's VolumeSnapshot, its content, and the LocalSnapshot of its node.
//! Any of them can be missing, or hidden from the user. This module links them, and says how the snapshot stands.

mod progress;
mod source;
pub mod take;

use std::collections::{BTreeMap, HashMap};

use api::{
    LocalSnapshot, Problem, condition,
    local_snapshot::Method,
    local_volume::{self, reason},
    names::DRIVER,
    persistent_volume::Volume,
    volume_snapshot::{VolumeSnapshot, VolumeSnapshotContent},
};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

pub use self::source::{Source, waiting_claim, waiting_clone, waiting_snapshot};
use super::cluster::{Cluster, named, volume_of};

#[derive(Clone, Copy, Default)]
pub struct Linked<'a> {
    pub snapshot: Option<&'a VolumeSnapshot>,
    pub content: Option<&'a VolumeSnapshotContent>,
    pub local: Option<&'a LocalSnapshot>,
}

#[derive(Debug, PartialEq)]
pub enum State {
    Pending,
    Copying,
    Ready,
    /// It is whole, and has no VolumeSnapshot.
    Unbound,
    Faulty(Problem),
    Deleting,
}

/// What `status` and `snapshot` print of one snapshot.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// `namespace/name` of its VolumeSnapshot.
    pub name: Option<String>,
    pub id: Option<String>,
    pub claim: Option<String>,
    pub node: Option<String>,
    pub taken_at: Option<Timestamp>,
    pub size_bytes: Option<u64>,
    pub room_bytes: Option<u64>,
    pub method: Option<Method>,
    pub pause_milliseconds: Option<u32>,
    pub progress: Option<Progress>,
    /// For a fault, its reason.
    pub state: String,
    /// The cause of a fault, then the cure.
    pub problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub percent: u64,
}

/// Every snapshot that is ours, or is meant to become ours.
pub fn all(cluster: &Cluster) -> Vec<Linked<'_>> {
    let locals: HashMap<_, _> = cluster.local_snapshots.iter().map(|local| (local.name_any(), local)).collect();
    let mut without_content: BTreeMap<_, _> = locals.iter().collect();
    let mut snapshots: BTreeMap<_, _> = cluster.snapshots.iter().map(|snapshot| (snapshot.key(), snapshot)).collect();
    let mut all = Vec::new();
    for content in &cluster.contents {
        let key = content.snapshot_key();
        let snapshot = snapshots.get(&key).copied().filter(|snapshot| belong_together(content, snapshot));
        if snapshot.is_some() {
            snapshots.remove(&key);
        }
        if content.is_ours() {
            let id = content.snapshot_id().to_string();
            without_content.remove(&id);
            all.push(Linked { snapshot, content: Some(content), local: locals.get(&id).copied() });
        }
    }
    let ours = snapshots.into_values().filter(|snapshot| is_meant_for_us(cluster, snapshot));
    all.extend(ours.map(|snapshot| Linked { snapshot: Some(snapshot), ..Linked::default() }));
    // One that is taken for a copy to another node is that copy's business.
    for copy in cluster
        .locals
        .iter()
        .filter(|local| local.spec.transfer.as_ref().is_some_and(|from| from.snapshot_of.is_some()))
    {
        if let Some(source) = &copy.spec.source {
            without_content.remove(&source.id);
        }
    }
    // With the contents hidden, each snapshot would be listed twice.
    if !cluster.hides::<VolumeSnapshotContent>() {
        all.extend(without_content.into_values().map(|local| Linked { local: Some(local), ..Linked::default() }));
    }
    all
}

/// The objects of this VolumeSnapshot. Another driver's content is among them.
pub fn link<'a>(cluster: &'a Cluster, snapshot: &'a VolumeSnapshot) -> Linked<'a> {
    let content =
        named(&cluster.contents, &snapshot.content_name()).filter(|content| belong_together(content, snapshot));
    let local = content.and_then(|content| named(&cluster.local_snapshots, content.snapshot_id().as_str()));
    Linked { snapshot: Some(snapshot), content, local }
}

/// They are bound, or name each other and are about to be.
fn belong_together(content: &VolumeSnapshotContent, snapshot: &VolumeSnapshot) -> bool {
    let name_each_other = content.name_any() == snapshot.content_name() && content.snapshot_key() == snapshot.key();
    content.is_bound_to(snapshot) || (name_each_other && content.snapshot_uid().is_none())
}

/// For a VolumeSnapshot with no content: its class is ours, or its claim's volume is.
fn is_meant_for_us(cluster: &Cluster, snapshot: &VolumeSnapshot) -> bool {
    let class =
        snapshot.spec.volume_snapshot_class_name.as_ref().and_then(|name| named(&cluster.snapshot_classes, name));
    let volume = || {
        let claim = cluster.claim(&snapshot.claim_key()?)?;
        named(&cluster.volumes, volume_of(claim)?).map(Volume::parse)
    };
    class.is_some_and(|class| class.driver == DRIVER) || volume().is_some_and(|volume| volume.driver() == Some(DRIVER))
}

impl Linked<'_> {
    /// `namespace/name` of the VolumeSnapshot that it has, or had.
    pub fn key(&self) -> Option<String> {
        let of_origin =
            || self.local?.spec.origin.as_ref().map(|origin| format!("{}/{}", origin.namespace, origin.name));
        self.snapshot.map(VolumeSnapshot::key).or_else(|| Some(self.content?.snapshot_key())).or_else(of_origin)
    }

    pub fn node(&self) -> Option<String> {
        self.local.map(|local| local.spec.node.to_string()).or_else(|| Some(self.content?.handle()?.node.0))
    }

    /// The agent's own words come first, because only they have the cure by itself.
    pub fn fault(&self) -> Option<Problem> {
        let of_content = || self.content?.status.as_ref()?.error.as_ref()?.message.as_deref();
        let of_snapshot = || self.snapshot.filter(|snapshot| !snapshot.is_ready())?.error();
        let reported = || of_content().or_else(of_snapshot).map(|message| Problem::new(reason::FAILED, message));
        self.local.and_then(LocalSnapshot::fault).or_else(reported)
    }

    pub fn has_failed_for_good(&self) -> bool {
        self.local.is_some_and(LocalSnapshot::has_failed_for_good)
    }

    /// Whether its agent is copying it, or zeroing it.
    pub fn is_at_work(&self) -> bool {
        self.local
            .and_then(|local| condition::ready(local.conditions()))
            .is_some_and(|ready| ready.reason == reason::WORKING)
    }

    /// When its deletion was asked for.
    pub fn deleted_at(&self) -> Option<Timestamp> {
        let of_snapshot = self.snapshot.and_then(|snapshot| snapshot.metadata.deletion_timestamp.as_ref());
        Some(of_snapshot.or_else(|| self.content?.metadata.deletion_timestamp.as_ref())?.0)
    }

    pub fn state(&self) -> State {
        let is_being_erased = self.local.is_some_and(|local| local.spec.state == local_volume::State::Erase);
        if self.deleted_at().is_some() {
            State::Deleting
        } else if let Some(fault) = self.fault() {
            State::Faulty(fault)
        } else if is_being_erased {
            State::Deleting
        } else if self.snapshot.is_some_and(VolumeSnapshot::is_ready) {
            State::Ready
        } else if self.snapshot.is_none() && self.local.is_some_and(LocalSnapshot::is_ready) {
            State::Unbound
        } else if self.is_at_work() || (self.local.is_none() && self.taken_at().is_some()) {
            State::Copying
        } else {
            State::Pending
        }
    }

    fn taken_at(&self) -> Option<Timestamp> {
        let of_snapshot = || Some(self.snapshot?.status.as_ref()?.creation_time.as_ref()?.0);
        of_snapshot().or_else(|| self.local?.creation_time())
    }

    pub fn summary(&self) -> Summary {
        let status = self.local.and_then(|local| local.status.clone()).unwrap_or_default();
        let recorded_claim =
            || Some(self.local?.spec.origin.as_ref()?.claim_name.clone()).filter(|name| !name.is_empty());
        let size = status.size.or_else(|| self.snapshot?.status.as_ref()?.restore_size);
        let state = self.state();
        let progress = status.progress.filter(|_| state == State::Copying).map(|progress| Progress {
            done_bytes: progress.done.0,
            total_bytes: progress.total.0,
            percent: (progress.done.0.saturating_mul(100) / progress.total.0.max(1)).min(100),
        });
        Summary {
            name: self.key(),
            id: self.local.map(ResourceExt::name_any).or_else(|| Some(self.content?.handle()?.id.to_string())),
            claim: self
                .snapshot
                .and_then(|snapshot| snapshot.spec.source.persistent_volume_claim_name.clone())
                .or_else(recorded_claim),
            node: self.node(),
            taken_at: self.taken_at(),
            size_bytes: size.map(|size| size.0),
            room_bytes: status.room.map(|room| room.0),
            method: status.method,
            pause_milliseconds: status.pause_milliseconds,
            progress,
            problem: self.fault().map(|fault| fault.to_string()),
            state: match state {
                State::Faulty(fault) => fault.reason.into(),
                state => format!("{state:?}"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::cluster::tests::{cluster, take_snapshot, unready_snapshot};

    #[test]
    fn each_snapshot_is_listed_once_with_its_state() {
        type Edit = fn(&mut Value);
        let cases: [(&str, Edit); 9] = [
            ("Ready", |_| {}),
            ("Ready", |all| {
                all["contents"] = json!([]);
                all["hidden_kinds"] = json!(["VolumeSnapshotContent"]);
            }),
            ("Copying", |all| unready_snapshot(all, "Working", "")),
            ("NoSpace", |all| unready_snapshot(all, "NoSpace", "")),
            ("Deleting", |all| all["snapshots"][0]["metadata"]["deletionTimestamp"] = all["now"].clone()),
            ("Unbound", |all| all["snapshots"] = json!([])),
            ("Unbound Pending", |all| {
                all["snapshots"][0]["metadata"]["uid"] = json!("later");
                all["snapshots"][0]["status"] = Value::Null;
            }),
            ("Failed", |all| {
                all["contents"] = json!([]);
                all["local_snapshots"] = json!([]);
                all["snapshots"][0]["status"] = json!({"error": {"message": "no class"}});
            }),
            ("", |all| {
                all["contents"][0]["spec"]["driver"] = json!("ebs.csi.aws.com");
                all["local_snapshots"] = json!([]);
            }),
        ];
        for (expected, edit) in cases {
            let cluster = cluster(|all| {
                take_snapshot(all, "n");
                edit(all);
            });
            assert_eq!(Vec::from_iter(all(&cluster).iter().map(|linked| linked.summary().state)).join(" "), expected);
        }
    }
}
