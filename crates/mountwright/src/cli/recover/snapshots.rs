//! A VolumeSnapshot and a pre-provisioned content for each orphan snapshot. The controller rebuilds the rest.
//!
//! The VolumeSnapshot is created first. A snapshot stops being an orphan once it has a content, so a run that is cut
//! short between the two leaves an orphan, and the next run knows its VolumeSnapshot by the content that this names.

use std::{cmp::Reverse, collections::HashSet};

use api::{
    Explain, NodeName,
    local_snapshot::{Handle, Origin},
    local_volume::{Filesystem, Location},
    names::{DRIVER, digest},
    orphan::RECOVERED,
    volume_snapshot::{
        ContentSource, DeletionPolicy, SnapshotSource, VolumeSnapshot, VolumeSnapshotContent,
        VolumeSnapshotContentSpec, VolumeSnapshotSpec,
    },
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt};

use crate::cli::{
    cluster::{Cluster, named},
    orphans::Found,
    plan::{Action, Plan},
};

/// Kubernetes allows 253 characters, and a suffix takes 9.
const NAME_BEFORE_SUFFIX: usize = 244;
const SUFFIX_DIGITS: usize = 8;

/// Why an orphan is left out.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("{0} has the same id")]
    SameId(String),
    #[error("it is a snapshot that was not finished, or has no record that can be read")]
    Unfinished,
    #[error("its record names no VolumeSnapshot")]
    NoOrigin(Handle),
    #[error("the cluster lacks Kubernetes' snapshot CRDs")]
    NoKinds,
    #[error("you may not list {0}")]
    Hidden(String),
    #[error("its namespace {0} does not exist, or is being deleted")]
    NoNamespace(String),
    #[error("{object} has it on node {node}, in {location}")]
    Elsewhere { object: String, node: NodeName, location: Location, node_has_left: bool },
    #[error("{0} is being deleted")]
    BeingDeleted(String),
    #[error("the name {0} is taken by other data")]
    NameTaken(String),
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::SameId(_) => "erase the wrong one".into(),
            Self::Unfinished => {
                "if you are copying it here, let that finish, with its record. Otherwise erase it".into()
            }
            Self::NoOrigin(handle) => {
                format!("write a VolumeSnapshotContent with the snapshotHandle {handle}, or erase it")
            }
            Self::NoKinds => {
                "install them, or set the chart's snapshots.createDefinitions=true, and run this again".into()
            }
            Self::Hidden(_) => "run this as a user who may".into(),
            Self::NoNamespace(_) => "create it, and run this again".into(),
            Self::Elsewhere { node, node_has_left: true, .. } => format!(
                "if that is this machine's old name, recover its volumes, run `kubectl mountwright node forget {node}`, \
                 and run this again"
            ),
            Self::Elsewhere { .. } => {
                "to use the one that was found, set that snapshot's content to Retain, delete the \
                content and its VolumeSnapshot, and run this again"
                    .into()
            }
            Self::BeingDeleted(_) => "run this again when that has gone".into(),
            Self::NameTaken(_) => return None,
        })
    }
}

pub(super) fn add_all(plan: &mut Plan, cluster: &Cluster, mut chosen: Vec<&Found>) {
    // Of two that had one name, the later had it last.
    chosen.sort_by_key(|found| Reverse(found.taken()));
    let mut taken_keys: HashSet<String> = cluster.snapshots.iter().map(VolumeSnapshot::key).collect();
    let waiting_contents = cluster.contents.iter().filter(|content| content.snapshot_uid().is_none());
    taken_keys.extend(waiting_contents.map(VolumeSnapshotContent::snapshot_key));
    for found in &chosen {
        let twin = chosen.iter().find(|other| other.orphan.id == found.orphan.id && !std::ptr::eq(**other, *found));
        let outcome = match twin {
            Some(twin) => Err(Refusal::SameId(twin.describe())),
            None => add(plan, cluster, found, &mut taken_keys),
        };
        if let Err(refusal) = outcome {
            super::refuse(plan, found, &refusal);
        }
    }
}

/// `taken_keys` has `namespace/name` of each VolumeSnapshot that exists, is awaited by a content, or is planned.
fn add(plan: &mut Plan, cluster: &Cluster, found: &Found, taken_keys: &mut HashSet<String>) -> Result<(), Refusal> {
    let id = &found.orphan.id;
    if found.orphan.snapshot.is_none() || found.orphan.incomplete {
        return Err(Refusal::Unfinished);
    }
    let filesystem = found.orphan.filesystem.ok_or(Refusal::Unfinished)?;
    let handle = Handle {
        id: id.parse().map_err(|_| Refusal::Unfinished)?,
        node: found.node.clone(),
        location: found.location.clone(),
    };
    if cluster.lacks_snapshot_kinds {
        return Err(Refusal::NoKinds);
    }
    if cluster.hides_snapshots() {
        return Err(Refusal::Hidden(cluster.hidden_kinds.join(", ")));
    }
    check_place(cluster, &handle)?;
    if let Some(content) = cluster.content_of(id) {
        if content.metadata.deletion_timestamp.is_some() {
            return Err(Refusal::BeingDeleted(format!("its VolumeSnapshotContent {}", content.name_any())));
        }
        plan.notes.push(format!("{id} has the VolumeSnapshotContent {} already", content.name_any()));
        return Ok(());
    }
    let origin = found.origin().ok_or_else(|| Refusal::NoOrigin(handle.clone()))?;
    let namespace = &origin.namespace;
    if lacks_namespace(cluster, namespace) {
        return Err(Refusal::NoNamespace(namespace.clone()));
    }
    let content_name = format!("recovered-{id}");
    if named(&cluster.contents, &content_name).is_some() {
        return Err(Refusal::NameTaken(content_name));
    }

    let of_earlier_run = cluster.snapshots.iter().find(|snapshot| {
        snapshot.metadata.namespace.as_ref() == Some(namespace) && snapshot.content_name() == content_name
    });
    let mut actions = Vec::new();
    let name = match of_earlier_run {
        Some(snapshot) if snapshot.metadata.deletion_timestamp.is_some() => {
            return Err(Refusal::BeingDeleted(format!("its VolumeSnapshot {}", snapshot.key())));
        }
        Some(snapshot) => snapshot.name_any(),
        None => {
            let name = free_name(origin, id, taken_keys)?;
            taken_keys.insert(format!("{namespace}/{name}"));
            actions.push(Action::CreateSnapshot(snapshot(cluster, origin, &name, &content_name).into()));
            name
        }
    };
    if name != origin.name {
        plan.notes
            .push(format!("{id} gets the name {name}, because {namespace}/{} stands for other data", origin.name));
    }
    actions.push(Action::CreateContent(content(&handle, filesystem, origin, &name, &content_name).into()));
    plan.add(format!("recover {} as VolumeSnapshot {namespace}/{name}", found.describe()), actions);
    Ok(())
}

/// A handle cannot be changed, and one id has one LocalSnapshot. So no object may have this id in another place.
fn check_place(cluster: &Cluster, found: &Handle) -> Result<(), Refusal> {
    let id = found.id.as_str();
    let of_content = cluster.content_of(id).and_then(|content| {
        let handle = content.handle()?;
        Some((format!("VolumeSnapshotContent {}", content.name_any()), handle.node, handle.location))
    });
    let of_local = named(&cluster.local_snapshots, id)
        .map(|local| (format!("LocalSnapshot {id}"), local.spec.node.clone(), local.spec.location.clone()));
    for (object, node, location) in of_content.into_iter().chain(of_local) {
        if node != found.node || location != found.location {
            let node_has_left = cluster.is_up(node.as_str()).is_none();
            return Err(Refusal::Elsewhere { object, node, location, node_has_left });
        }
    }
    Ok(())
}

fn lacks_namespace(cluster: &Cluster, name: &str) -> bool {
    let Some(namespaces) = &cluster.namespaces else { return false };
    named(namespaces, name).is_none_or(|namespace| namespace.metadata.deletion_timestamp.is_some())
}

fn free_name(origin: &Origin, id: &str, taken_keys: &HashSet<String>) -> Result<String, Refusal> {
    let is_free = |name: &str| !taken_keys.contains(&format!("{}/{name}", origin.namespace));
    if is_free(&origin.name) {
        return Ok(origin.name.clone());
    }
    let start: String = origin.name.chars().take(NAME_BEFORE_SUFFIX).collect();
    let distinct = format!("{}-{}", start.trim_end_matches('.'), &digest(id)[..SUFFIX_DIGITS]);
    if is_free(&distinct) { Ok(distinct) } else { Err(Refusal::NameTaken(distinct)) }
}

fn snapshot(cluster: &Cluster, origin: &Origin, name: &str, content_name: &str) -> VolumeSnapshot {
    // Kubernetes' snapshot-controller binds no VolumeSnapshot whose class is missing.
    let class = named(&cluster.snapshot_classes, &origin.class_name).filter(|class| class.driver == DRIVER);
    let spec = VolumeSnapshotSpec {
        source: SnapshotSource { volume_snapshot_content_name: Some(content_name.into()), ..Default::default() },
        volume_snapshot_class_name: class.map(ResourceExt::name_any),
    };
    let mut snapshot = VolumeSnapshot::new(name, spec);
    snapshot.metadata.namespace = Some(origin.namespace.clone());
    snapshot.annotations_mut().insert(RECOVERED.into(), "true".into());
    snapshot
}

fn content(
    handle: &Handle,
    filesystem: Filesystem,
    origin: &Origin,
    name: &str,
    content_name: &str,
) -> VolumeSnapshotContent {
    let spec = VolumeSnapshotContentSpec {
        driver: DRIVER.into(),
        deletion_policy: DeletionPolicy::Retain,
        source: ContentSource { snapshot_handle: Some(handle.to_string()), ..Default::default() },
        volume_snapshot_ref: ObjectReference {
            api_version: Some(VolumeSnapshot::api_version(&()).into()),
            kind: Some(VolumeSnapshot::kind(&()).into()),
            namespace: Some(origin.namespace.clone()),
            name: Some(name.into()),
            ..Default::default()
        },
        volume_snapshot_class_name: Some(origin.class_name.clone()).filter(|class| !class.is_empty()),
        source_volume_mode: Some(if filesystem == Filesystem::Raw { "Block" } else { "Filesystem" }.into()),
    };
    let mut content = VolumeSnapshotContent::new(content_name, spec);
    content.annotations_mut().insert(RECOVERED.into(), "true".into());
    content
}

#[cfg(test)]
mod tests {
    use api::VolumeId;
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::{
        cluster::tests::{SNAPSHOT_ID, cluster, orphan_snapshot, report, take_snapshot},
        recover,
    };

    fn plan(edit: impl FnOnce(&mut Value)) -> Plan {
        let cluster = cluster(|all| {
            report(all)["orphans"] = json!([orphan_snapshot(SNAPSHOT_ID, 1)]);
            edit(all);
        });
        recover::plan(&cluster, None, &[])
    }

    fn made(plan: &Plan) -> Vec<Value> {
        let objects = plan.steps.iter().flat_map(|step| &step.actions).map(|action| match action {
            Action::CreateSnapshot(snapshot) => json!(snapshot),
            Action::CreateContent(content) => json!(content),
            other => panic!("{other:?}"),
        });
        objects.collect()
    }

    #[test]
    fn a_recovered_snapshot_is_retained_and_has_its_old_name() {
        let made = made(&plan(|all| report(all)["orphans"][0]["filesystem"] = json!("none")));
        let [snapshot, content] = &made[..] else { panic!("{made:?}") };
        assert_eq!([&snapshot["metadata"]["namespace"], &snapshot["metadata"]["name"]], ["team", "monday"]);
        assert_eq!(snapshot["spec"], json!({"source": {"volumeSnapshotContentName": content["metadata"]["name"]}}));
        let expected = json!({"driver": DRIVER, "deletionPolicy": "Retain", "sourceVolumeMode": "Block", "volumeSnapshotClassName": "s",
            "source": {"snapshotHandle": format!("{SNAPSHOT_ID}:n:directory:/p")},
            "volumeSnapshotRef": {"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot", "namespace": "team", "name": "monday"}});
        assert_eq!(content["spec"], expected);
    }

    #[test]
    fn the_later_of_two_gets_their_name_and_a_run_that_is_cut_short_makes_just_the_rest() {
        let later = VolumeId::for_snapshot("later");
        let two =
            |all: &mut Value| report(all)["orphans"].as_array_mut().unwrap().push(orphan_snapshot(later.as_str(), 2));
        let whole = made(&plan(two));
        assert_eq!(whole[0]["metadata"]["name"], "monday");
        assert_eq!(whole[1]["metadata"]["name"], format!("recovered-{later}"));
        assert_eq!(whole[2]["metadata"]["name"], format!("monday-{}", &digest(SNAPSHOT_ID)[..8]));
        for cut in 0..=whole.len() {
            let rest = plan(|all| {
                two(all);
                let of_kind =
                    |kind: &str| Value::from_iter(whole[..cut].iter().filter(|made| made["kind"] == kind).cloned());
                all["snapshots"] = of_kind("VolumeSnapshot");
                all["contents"] = of_kind("VolumeSnapshotContent");
            });
            assert_eq!(made(&rest), whole[cut..]);
            assert_eq!(rest.refused, [""; 0]);
        }
    }

    #[test]
    fn a_name_that_was_made_again_is_left_to_its_new_data() {
        let plan = plan(|all| {
            take_snapshot(all, "n");
            all["contents"] = json!([]);
            all["local_snapshots"] = json!([]);
        });
        let made = made(&plan);
        assert_ne!(made[0]["metadata"]["name"], "monday");
        assert_eq!(made[1]["spec"]["volumeSnapshotRef"]["name"], made[0]["metadata"]["name"]);
        assert!(plan.notes[0].contains("team/monday stands for other data"), "{:?}", plan.notes);
    }

    #[test]
    fn what_cannot_be_recovered_is_left_out_with_its_cure_and_never_becomes_a_volume() {
        type Edit = fn(&mut Value);
        let cases: [(&str, Edit); 8] = [
            ("not finished", |all| {
                report(all)["orphans"] =
                    json!([{"id": SNAPSHOT_ID, "size": "8Mi", "filesystem": "xfs", "claim": "team/data"}])
            }),
            ("with the snapshotHandle snap-", |all| report(all)["orphans"][0]["snapshot"]["origin"] = Value::Null),
            ("createDefinitions", |all| all["lacks_snapshot_kinds"] = json!(true)),
            ("you may not list VolumeSnapshot", |all| all["hidden_kinds"] = json!(["VolumeSnapshot"])),
            ("namespace team does not exist", |all| all["namespaces"] = json!([])),
            ("node forget old", |all| take_snapshot(all, "old")),
            ("snapcontent-s has it on node n", |all| {
                take_snapshot(all, "n");
                all["contents"][0]["status"]["snapshotHandle"] = json!(format!("{SNAPSHOT_ID}:n:directory:/old"));
                all["local_snapshots"][0]["spec"]["location"]["directory"] = json!("/old");
            }),
            ("has the same id", |all| {
                report(all)["orphans"] = json!([orphan_snapshot(SNAPSHOT_ID, 1), orphan_snapshot(SNAPSHOT_ID, 1)])
            }),
        ];
        for (words, edit) in cases {
            let plan = plan(edit);
            assert!(plan.steps.is_empty() && plan.refused[0].contains(words), "{words}: {:?}", plan.refused);
        }
    }
}
