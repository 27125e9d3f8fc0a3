//! `orphans`: the volumes and snapshots that the agents have found and no object claims.

use anyhow::{Result, bail, ensure};
use api::{
    LocalVolume, NodeName, VolumeId,
    attributes::Attributes,
    local_snapshot::Origin,
    local_volume::{LocalVolumeSpec, Location, State},
    names::digest,
    orphan::{ERASES, Orphan},
};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::{
    cluster::{Cluster, attributes_of, is_within, named},
    output::{count, plain, sections, size, table},
    plan::{Action, Plan},
};

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Kind {
    Volume,
    Snapshot,
}

#[derive(Serialize)]
pub struct Found {
    pub kind: Kind,
    #[serde(flatten)]
    pub orphan: Orphan,
    pub node: NodeName,
    pub pool: String,
    pub location: Location,
}

#[derive(Serialize)]
pub struct List {
    pub orphans: Vec<Found>,
    /// Why there may be more.
    pub notes: Vec<String>,
}

impl Kind {
    /// A snapshot that was not finished has no record, and is known only by its id.
    fn of(orphan: &Orphan) -> Self {
        let has_snapshot_id = orphan.id.parse().is_ok_and(|id: VolumeId| id.is_snapshot());
        if orphan.snapshot.is_some() || has_snapshot_id { Self::Snapshot } else { Self::Volume }
    }
}

impl Found {
    /// The VolumeSnapshot that a snapshot was taken for.
    pub fn origin(&self) -> Option<&Origin> {
        self.orphan.snapshot.as_ref()?.origin.as_ref()
    }

    /// The instant of a snapshot.
    pub fn taken(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.orphan.snapshot.as_ref()?.taken).ok()
    }

    /// `namespace/name` of its last claim, or of its VolumeSnapshot.
    fn owner(&self) -> Option<String> {
        let of_snapshot = self.origin().map(|origin| format!("{}/{}", origin.namespace, origin.name));
        of_snapshot.or_else(|| self.orphan.claim.clone())
    }

    pub fn attributes(&self) -> Attributes {
        Attributes { node: self.node.clone(), pool: self.pool.clone(), location: self.location.clone() }
    }

    pub fn describe(&self) -> String {
        format!("{} ({} in pool {} on {})", self.orphan.id, size(self.orphan.size), self.pool, self.node)
    }
}

pub fn list(cluster: &Cluster, namespace: Option<&str>) -> List {
    let mut orphans = Vec::new();
    let mut notes = Vec::new();
    for node in cluster.storage_nodes.iter().filter(|node| !node.spec.pools.is_empty()) {
        let name = NodeName(node.name_any());
        if !cluster.is_served(node) {
            notes.push(format!("{name} was not searched, because its agent does not run"));
            continue;
        }
        for pool in &node.spec.pools {
            let Some(report) = node.current_report_on(pool).filter(|report| report.was_measured()) else {
                let problem = node.current_report_on(pool).and_then(|report| report.problem.as_deref());
                let why = problem.unwrap_or("its agent has not reported on it yet");
                notes.push(format!("pool {} on {name} was not searched: {why}", pool.name));
                continue;
            };
            let unlisted = (report.orphan_count as usize).saturating_sub(report.orphans.len());
            if unlisted > 0 {
                let more = count(unlisted, "orphan");
                notes.push(format!(
                    "pool {} on {name} has {more} more, which show once these are dealt with",
                    pool.name
                ));
            }
            // The report is a moment older than the objects.
            let is_claimed = |id: &str| {
                let has_local_volume = named(&cluster.locals, id).is_some_and(|local| local.spec.node == name);
                let mut of_volumes = cluster.volumes_with_handle(id).into_iter().filter_map(attributes_of);
                let has_local_snapshot = named(&cluster.local_snapshots, id)
                    .is_some_and(|local| local.spec.node == name && local.spec.location == report.location);
                has_local_volume || has_local_snapshot || of_volumes.any(|attributes| attributes.node == name)
            };
            let unclaimed = report.orphans.iter().filter(|orphan| !is_claimed(&orphan.id));
            orphans.extend(unclaimed.map(|orphan| Found {
                kind: Kind::of(orphan),
                orphan: orphan.clone(),
                node: name.clone(),
                pool: report.name.clone(),
                location: report.location.clone(),
            }));
        }
    }
    if cluster.pools.is_empty() {
        notes.push("only pools are searched, and there is none; apply your StoragePools".into());
    }
    let unseen = cluster.nodes.iter().filter(|node| named(&cluster.storage_nodes, &node.name_any()).is_none());
    notes.extend(
        unseen.map(|node| format!("{} was not searched, because the controller has not seen it", node.name_any())),
    );
    orphans.retain(|found| is_within(namespace, found.owner().as_deref()));
    orphans.sort_by_cached_key(Found::owner);
    List { orphans, notes }
}

impl List {
    pub fn render(&self) -> String {
        let of_kind = |kind| self.orphans.iter().filter(move |found| found.kind == kind);
        let volumes = of_kind(Kind::Volume).map(|found| {
            let claim = plain(found.orphan.claim.as_deref().unwrap_or("unknown"));
            [found.orphan.id.clone(), found.node.to_string(), found.pool.clone(), size(found.orphan.size), claim]
        });
        let snapshots = of_kind(Kind::Snapshot).map(|found| {
            let taken = found.taken().map_or("unfinished".into(), |taken| taken.to_string());
            let name = plain(found.owner().as_deref().unwrap_or("unknown"));
            [found.orphan.id.clone(), found.node.to_string(), found.pool.clone(), size(found.orphan.size), taken, name]
        });
        let page = if self.orphans.is_empty() {
            "No orphans.\n".into()
        } else {
            sections([
                table(["ID", "NODE", "POOL", "SIZE", "LAST CLAIM"], volumes),
                table(["SNAPSHOT ID", "NODE", "POOL", "ROOM", "TAKEN", "LAST NAME"], snapshots),
            ])
        };
        self.notes.iter().fold(page, |page, note| format!("{page}Note: {note}\n"))
    }
}

/// Whether the volume with this id is healthy on a node that is up. An orphan with the same id is then a stray
/// copy. A node leaves one behind if it goes away while it makes a volume.
pub fn has_healthy_original(cluster: &Cluster, id: &str) -> bool {
    named(&cluster.locals, id).is_some_and(|local| {
        let is_available = local.current_ready().is_some_and(api::Condition::is_true);
        is_available && local.spec.state == State::Committed && cluster.is_up(local.spec.node.as_str()) == Some(true)
    })
}

fn ensure_snapshot_is_free(cluster: &Cluster, id: &str) -> Result<()> {
    ensure!(!cluster.hides_snapshots(), "{id} may be in use: you may not list {}", cluster.hidden_kinds.join(", "));
    if let Some(content) = cluster.content_of(id) {
        bail!("{id} is not free to erase: VolumeSnapshotContent {} has that handle", content.name_any());
    }
    ensure!(named(&cluster.local_snapshots, id).is_none(), "{id} is not free to erase: it has a LocalSnapshot");
    Ok(())
}

/// One wrong name refuses them all.
pub fn plan_erasure(cluster: &Cluster, namespace: Option<&str>, ids: &[String], node: Option<&str>) -> Result<Plan> {
    let list = list(cluster, namespace);
    let mut plan = Plan::default();
    for id in std::collections::BTreeSet::from_iter(ids) {
        if list.orphans.iter().any(|found| found.orphan.id == *id && found.kind == Kind::Snapshot) {
            ensure_snapshot_is_free(cluster, id)?;
        }
        let is_copy = has_healthy_original(cluster, id);
        let name = if is_copy { format!("copy-{}", digest(id)) } else { id.clone() };
        let is_listed_copy = is_copy && list.orphans.iter().any(|found| found.orphan.id == *id);
        if let Some(volume) = cluster.volumes_with_handle(id).first().filter(|_| !is_listed_copy) {
            bail!("{id} is not free to erase: PersistentVolume {} has that handle", volume.name_any());
        }
        ensure!(
            named(&cluster.locals, &name).is_none(),
            "{id} has a LocalVolume; if an interrupted erasure left it, it is deleted within two minutes"
        );
        let candidates = list
            .orphans
            .iter()
            .filter(|found| found.orphan.id == *id && node.is_none_or(|node| found.node.as_str() == node));
        let found = match Vec::from_iter(candidates)[..] {
            [found] => found,
            [] => bail!("there is no orphan {id}; `mountwright orphans` lists them"),
            [one, other, ..] => bail!("both {} and {} exist; choose with --node", one.describe(), other.describe()),
        };
        if found.orphan.incomplete {
            plan.notes.push(format!("{id} is not whole, and may be being copied to {} just now", found.node));
        }
        let volume = LocalVolumeSpec::committed(
            found.attributes(),
            found.orphan.size,
            found.orphan.filesystem.unwrap_or_default(),
            None,
        );
        let spec = LocalVolumeSpec { state: State::Erase, ..volume };
        let owner_kind = match found.kind {
            Kind::Volume => "claim",
            Kind::Snapshot => "snapshot",
        };
        let owner = found.owner().unwrap_or("unknown".into());
        let summary = format!("erase {} for good, with the data of {owner_kind} {owner}", found.describe());
        if is_copy {
            plan.notes
                .push(format!("this is a copy; the volume {id} that its claim has is on another node, and stays"));
        }
        let mut request = LocalVolume::labelled(&name, spec);
        request.annotations_mut().insert(ERASES.into(), id.clone());
        plan.add(summary, [Action::Erase(request.into())]);
    }
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::cluster::tests::{SNAPSHOT_ID, bind, cluster, orphan, orphan_snapshot, report, take_snapshot};

    #[test]
    fn snapshots_have_a_table_of_their_own_and_follow_their_namespace() {
        let unfinished = json!({"id": VolumeId::for_snapshot("b").as_str(), "size": "1Mi"});
        let cluster = cluster(|all| {
            report(all)["orphans"] = json!([orphan("a", "other/a"), orphan_snapshot(SNAPSHOT_ID, 0), unfinished])
        });
        let expected = "\
ID   NODE   POOL   SIZE   LAST CLAIM
a    n      p      32Mi   other/a

SNAPSHOT ID                             NODE   POOL   ROOM   TAKEN                  LAST NAME
snap-3e23e8160039594a33894f6564e1b134   n      p      1Mi    unfinished             unknown
snap-ba7816bf8f01cfea414140de5dae2223   n      p      8Mi    1970-01-01T00:00:00Z   team/monday
";
        assert_eq!(anstream::adapter::strip_str(&list(&cluster, None).render()).to_string(), expected);
        assert_eq!(
            Vec::from_iter(list(&cluster, Some("team")).orphans.iter().map(|found| &found.orphan.id)),
            [SNAPSHOT_ID]
        );
    }

    #[test]
    fn a_snapshot_is_erased_only_if_no_content_can_name_it() {
        type Edit = fn(&mut serde_json::Value);
        let cases: [(&str, Edit); 5] = [
            ("with the data of snapshot team/monday", |_| {}),
            ("there is no orphan", |all| take_snapshot(all, "n")),
            ("VolumeSnapshotContent snapcontent-s has that handle", |all| take_snapshot(all, "old-name")),
            ("VolumeSnapshotContent snapcontent-s has that handle", |all| {
                take_snapshot(all, "n");
                all["local_snapshots"] = json!([]);
            }),
            ("you may not list VolumeSnapshotContent", |all| all["hidden_kinds"] = json!(["VolumeSnapshotContent"])),
        ];
        for (expected, edit) in cases {
            let cluster = cluster(|all| {
                report(all)["orphans"] = json!([orphan_snapshot(SNAPSHOT_ID, 0)]);
                edit(all);
            });
            let outcome = plan_erasure(&cluster, None, &[SNAPSHOT_ID.into()], None)
                .map_or_else(|error| error.to_string(), |plan| plan.steps[0].summary.clone());
            assert!(outcome.contains(expected), "{outcome}");
        }
    }

    #[test]
    fn only_a_listed_orphan_that_nothing_holds_is_erased() {
        let cluster = cluster(|all| {
            report(all)["orphans"] = json!([orphan("free", "team/a"), orphan("moved", "team/data")]);
            bind(all, "moved", "old-name");
        });
        let erase = |namespace, ids: &[&str]| {
            let ids = Vec::from_iter(ids.iter().map(ToString::to_string));
            plan_erasure(&cluster, namespace, &ids, None)
                .map(|plan| plan.steps.len())
                .map_err(|error| error.to_string())
        };
        assert_eq!(erase(None, &["free", "free"]), Ok(1));
        assert!(erase(None, &["free", "typo"]).unwrap_err().contains("no orphan typo"));
        assert!(erase(Some("other"), &["free"]).unwrap_err().contains("no orphan free"));
        assert!(erase(None, &["moved"]).unwrap_err().contains("has that handle"));
    }

    #[test]
    fn a_stray_copy_is_erased_only_while_the_real_volume_is_sound() {
        let erase = |status: &str| {
            let cluster = cluster(|all| {
                report(all)["orphans"] = json!([orphan("a", "team/data")]);
                bind(all, "a", "other");
                let mut other = all["nodes"][0].clone();
                let mut conditions = other["status"]["conditions"].clone();
                (other["metadata"]["name"], conditions[0]["status"]) = (json!("other"), json!(status));
                all["nodes"].as_array_mut().unwrap().push(other);
                all["locals"] = json!([{"metadata": {"name": "a"}, "status": {"conditions": conditions}, "spec":
                    {"state": "Committed", "node": "other", "pool": "p", "location": {"directory": "/p"}, "size": "32Mi", "filesystem": "xfs"}}]);
            });
            plan_erasure(&cluster, None, &["a".into()], None).map(|mut plan| plan.steps.remove(0).actions.remove(0))
        };
        assert!(
            matches!(erase("True"), Ok(Action::Erase(order)) if order.spec.node.as_str() == "n" && order.name_any() != "a")
        );
        assert!(erase("False").is_err());
    }
}
